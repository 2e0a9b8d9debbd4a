"""Tells which releases have trained a run."""

import json
from contextlib import suppress

from polytrain.storage.paths import AnyPath
from polytrain.version import __version__

_UNREADABLE = (OSError, ValueError, LookupError, TypeError, RecursionError)


def run_versions(run: AnyPath) -> list[str]:
    """The release of each start, in order. The last one wrote the run's settings.

    A run that was copied without its `environment.json` still has the manifests of its checkpoints.
    """
    with suppress(*_UNREADABLE):
        if versions := [str(start["polytrain"]) for start in json.loads((run / "environment.json").read())]:
            return versions
    saved, versions = run / "checkpoints", []
    for name in sorted(name for name in saved.names() if name.startswith("step-")):
        with suppress(*_UNREADABLE):
            versions.append(str(json.loads((saved / name / "manifest.json").read())["polytrain"]))
    return versions or [__version__]
