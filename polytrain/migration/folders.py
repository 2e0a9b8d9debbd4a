"""Recognises the files of 0.1.0, which kept no inventory, by their names and their contents together."""

import re
from pathlib import Path

from polytrain.migration.versions import manifest_versions, recorded_starts
from polytrain.storage.paths import AnyPath, read_json, starts_with

# Pillow's header with no other chunk, and then the mark of the compression level that was chosen.
_PICTURE = rb"\x89PNG.{8}IHDR.{21}IDAT\x78\x5e"
_RUN_FILES = {
    r"metrics\.jsonl": rb'\{"step": \d+, "epoch": |\Z',
    r"metrics\.csv": rb"step,epoch\b",
    r"summary\.json": rb'\{\s+"status": "\w+",\s+"step": ',
    r"split\.json": rb'\{\r?\n"train": \[',
    r"train\.log": rb"[\d-]{10} [\d:]{8}  (started|resumed) at step ",
    r"results\.csv": rb"run,recipe,backend,step\b",
    r"curves\.png|pictures/[\w-]+-(\d{8}|confusion)\.png": _PICTURE,
    r"tensorboard/events\.out\.tfevents\.\d+\.\d{9}\.\d+": rb".*brain\.Event:2",
    r"mlperf/from-step-\d{8}\.log": rb":::MLLOG ",
    r"profile/trace\.pt\.trace\.json": rb'\s*\{\s*"schemaVersion"',
    r"profile/plugins/profile/[\d_]+/[^/]+\.xplane\.pb": rb"",
}
_FOLDERS = ("pictures", "tensorboard", "mlperf", "profile")
_SETTINGS = ("backend", "precision", "accumulate", "clip_norm", "log_every", "checkpoint_every")
_SAVED_MODEL = ("saved_model.pb", "fingerprint.pb", "variables/variables.index", "assets.extra/polytrain.json")


def run_files(folder: AnyPath) -> list[str] | None:
    """What an inventory would list, or None if the folder is no run."""
    if not (starts := recorded_starts(folder)) and not manifest_versions(folder):
        return None
    names = folder.names() + [f"{inner}/{name}" for inner in _FOLDERS for name in (folder / inner).files()]
    files = [
        name
        for name in names
        for pattern, start in _RUN_FILES.items()
        if re.fullmatch(pattern, name) and starts_with(folder / name, start)
    ]
    if starts:
        has_script = any(start.get("script") for start in starts)
        return [*files, "environment.json", "config.yaml", *(["script.py"] if has_script else [])]
    has_settings = (config := folder / "config.yaml").is_file() and all(
        f"\n{key}:".encode() in config.read() for key in _SETTINGS
    )
    return [*files, "config.yaml"] if has_settings else files


def export_files(folder: AnyPath) -> list[str] | None:
    """What an inventory would list, or None if the folder is no SavedModel of polytrain's."""
    facts = read_json(folder / _SAVED_MODEL[-1])
    if not isinstance(facts, dict) or "inputs" not in facts or not (folder / _SAVED_MODEL[0]).is_file():
        return None
    shards = (
        name for name in (folder / "variables").names() if re.fullmatch(r"variables\.data-.{5}-of-.{5}", name)
    )
    return [*_SAVED_MODEL, *(f"variables/{name}" for name in shards)]


def is_unmarked_sheet(path: Path) -> bool:
    return path.name.endswith("-samples.png") and starts_with(path, _PICTURE)


def result_shown_by(picture: Path) -> Path | None:
    """The JPEG files of `predict` had no mark, so the result that one belongs to speaks for it."""
    stem, _, kind = picture.name.rpartition("-")
    results = {"overlay.jpg": f"{stem}.png", "slices.jpg": f"{stem}.nii.gz", "boxes.jpg": "detections.json"}
    return picture.with_name(results[kind]) if kind in results else None
