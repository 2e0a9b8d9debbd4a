"""Recognises what polytrain 0.1.0, which kept no inventory, wrote: by a file's name and its content together."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from polytrain.storage.paths import AnyPath

# Pillow's header with no other chunk, and then the mark of the compression level that the trackers choose.
PICTURE = rb"\x89PNG.{8}IHDR.{21}IDAT\x78\x5e"
JSON_LINES, CSV_LINES = rb'\{"step": \d+, "epoch": ', rb"step,epoch\b"

_RUN_FILES = {
    r"metrics\.jsonl": JSON_LINES + rb"|\Z",
    r"metrics\.csv": CSV_LINES,
    r"summary\.json": rb'\{\s+"status": "\w+",\s+"step": ',
    r"split\.json": rb'\{\r?\n"train": \[',
    r"train\.log": rb"[\d-]{10} [\d:]{8}  (started|resumed) at step ",
    r"results\.csv": rb"run,recipe,backend,step\b",
    r"curves\.png|pictures/[\w-]+-(\d{8}|confusion)\.png": PICTURE,
    r"tensorboard/events\.out\.tfevents\.\d+\.\d{9}\.\d+": rb".*brain\.Event:2",
    r"mlperf/from-step-\d{8}\.log": rb":::MLLOG ",
    r"profile/trace\.pt\.trace\.json": rb'\s*\{\s*"schemaVersion"',
    r"profile/plugins/profile/[\d_]+/[^/]+\.xplane\.pb": rb"",
}
_FOLDERS = ("pictures", "tensorboard", "mlperf", "profile")
_SETTINGS = ("backend", "precision", "accumulate", "clip_norm", "log_every", "checkpoint_every")
_SAVED_MODEL = ("saved_model.pb", "fingerprint.pb", "variables/variables.index")


def starts_with(file: AnyPath, pattern: bytes) -> bool:
    with suppress(OSError):
        return file.is_file() and re.match(pattern, file.read(2048), re.DOTALL) is not None
    return False


def is_run(folder: AnyPath) -> bool:
    saved = folder / "checkpoints"
    with suppress(OSError):
        return bool(_starts(folder)) or any(
            is_checkpoint(saved / name) for name in saved.names() if re.fullmatch(r"step-\d{8,}", name)
        )
    return False


def is_checkpoint(folder: AnyPath) -> bool:
    manifest = _json(folder / "manifest.json")
    return isinstance(manifest, dict) and {"format", "polytrain"} <= manifest.keys()


def run_files(folder: AnyPath) -> list[str]:
    """A run's own files, but for its checkpoints."""
    names = folder.names() + [f"{inner}/{name}" for inner in _FOLDERS for name in (folder / inner).files()]
    own = [
        name
        for name in names
        for pattern, start in _RUN_FILES.items()
        if re.fullmatch(pattern, name) and starts_with(folder / name, start)
    ]
    if starts := _starts(folder):
        own += ["environment.json", "config.yaml"]
        own += ["script.py"] if any(start.get("script") for start in starts) else []
    elif (folder / "config.yaml").is_file():
        config = (folder / "config.yaml").read()
        own += ["config.yaml"] if all(f"\n{key}:".encode() in config for key in _SETTINGS) else []
    return own


def export_files(folder: Path) -> list[str]:
    """Those of a SavedModel that polytrain exported."""
    facts = _json(AnyPath(str(folder / "assets.extra/polytrain.json")))
    if not isinstance(facts, dict) or "inputs" not in facts or not (folder / _SAVED_MODEL[0]).is_file():
        return []
    shards = [f"variables/{path.name}" for path in folder.glob("variables/variables.data-?????-of-?????")]
    return [*_SAVED_MODEL, *shards, "assets.extra/polytrain.json"]


def _starts(folder: AnyPath) -> list[dict[str, Any]]:
    starts = _json(folder / "environment.json")
    is_own = isinstance(starts, list) and all(
        isinstance(start, dict) and {"started", "step", "polytrain"} <= start.keys() for start in starts
    )
    return starts if is_own else []


def _json(file: AnyPath) -> Any:
    with suppress(OSError, ValueError, RecursionError):
        return json.loads(file.read(2**24)) if file.is_file() else None
    return None
