"""Tells which releases have trained a run."""

import re
from contextlib import suppress

from polytrain.storage.paths import AnyPath, read_json
from polytrain.storage.values import Json
from polytrain.version import __version__


def run_versions(run: AnyPath) -> list[str]:
    """The release of each start, in order. The last one wrote the run's settings.

    A run that was copied without its `environment.json` still has the manifests of its checkpoints.
    """
    return (
        [str(start["polytrain"]) for start in recorded_starts(run)] or manifest_versions(run) or [__version__]
    )


def recorded_starts(run: AnyPath) -> list[dict[str, Json]]:
    starts = read_json(run / "environment.json")
    is_record = isinstance(starts, list) and all(
        isinstance(start, dict) and {"started", "step", "polytrain"} <= start.keys() for start in starts
    )
    return starts if is_record else []


def manifest_versions(run: AnyPath) -> list[str]:
    saved, names = run / "checkpoints", []
    with suppress(OSError):
        names = sorted(name for name in saved.names() if re.fullmatch(r"step-\d{8,}", name))
    manifests = (read_json(saved / name / "manifest.json") for name in names)
    return [
        str(manifest["polytrain"])
        for manifest in manifests
        if isinstance(manifest, dict) and {"format", "polytrain"} <= manifest.keys()
    ]
