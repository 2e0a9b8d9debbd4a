"""Brings a run's `split.json` into today's form.

Release 0.1.0 recorded only names, and only for a split that it had made. Where the data gives the split in a list or
in annotations, today's readers find the same samples there, so long as copies are kept. Class folders and YOLO's are
read by other rules now, so their samples are listed here.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from polytrain.data.datasets.listed_images import has_class_folders
from polytrain.data.formats.annotation_files import kind_of
from polytrain.data.formats.pairing import stem_of
from polytrain.data.io.documents import same_spelling
from polytrain.data.listing import splits
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.fingerprints import file_digest
from polytrain.data.listing.folders import base_folders, is_hidden, name_within
from polytrain.migration import Steps, is_at_most, migrate
from polytrain.migration.versions import run_versions
from polytrain.storage.contents import is_output
from polytrain.storage.paths import AnyPath

_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
_ALL_FILES = ("",)
_SPLIT_FOLDERS = {"train": ("train", "training"), "val": ("val", "valid", "validation", "test")}


@dataclass
class _StoredSplit:
    document: dict[str, Any]
    then: Mapping[str, Any]
    """The run's `data` keys."""
    now: Mapping[str, Any]
    """Those of this command."""

    @property
    def root(self) -> Path:
        return Path(self.now["root"])


def migrated_split(
    document: dict[str, Any] | None, run: AnyPath, then: Mapping[str, Any], now: Mapping[str, Any]
) -> dict[str, Any] | None:
    """`document` is the run's `split.json`, if it has one. `then` and `now` are the run's `data` keys and today's."""
    if document is None:
        if not is_at_most(version := run_versions(run)[-1], "0.2.0"):
            return None
        document = {"train": [], "val": [], "digests": []}
    elif "test_is_apart" in document:
        return document
    else:
        version = "0.2.0" if "digests" in document else "0.1.0"  # the file names no release
    stored = _StoredSplit(document, then, now)
    return migrate(stored, version, _STEPS).document


def _find(folder: Path, suffixes: tuple[str, ...] = _IMAGES) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not is_hidden(name) and not is_output(Path(parent, name))]
        found += [Path(parent, name) for name in names if name.lower().endswith(suffixes) and name[0] != "."]
    return sorted(found, key=lambda path: same_spelling(path.as_posix()))


def _subfolders(folder: Path) -> dict[str, Path]:
    found = (path for path in folder.iterdir() if path.is_dir() and not is_hidden(path.name))
    return dict(sorted((same_spelling(path.name), path) for path in found))


def _split_named_in(path: Path) -> str | None:
    """The word `testing` named no split."""
    return splits.split_named_in(str(path).lower().replace("testing", ""))


def _first_format(stored: _StoredSplit) -> str | None:
    """The first that was found won, where today a folder that can be read in two ways is refused."""
    if not stored.now["root"] or not (root := stored.root).is_dir() or stored.then.get("labels"):
        return None
    # A recipe may have any name, so its keys tell classification and detection.
    if "keep_groups" in stored.then and not stored.then.get("columns"):
        return "folders" if has_class_folders([str(path.relative_to(root)) for path in _find(root)]) else None
    if "category_ids" not in stored.then:
        return None
    kinds = set(map(kind_of, _find(root, (".json", ".xml"))))
    stems = {path.stem for path in _find(Path(stored.now.get("images") or root))}
    kinds |= {"yolo" for path in _find(root, (".txt",)) if path.stem in stems}
    return next((kind for kind in ("coco", "voc", "yolo") if kind in kinds), None)


def _class_folders(root: Path) -> dict[str, list[Path]]:
    top, sides = {name.lower(): path for name, path in _subfolders(root).items()}, {}
    for side, names in _SPLIT_FOLDERS.items():
        classes = next(filter(None, (_subfolders(top[name]) for name in names if name in top)), {})
        sides[side] = [path for folder in classes.values() for path in _find(folder)]
    return sides


def _yolo(root: Path, folder: Path) -> dict[str, list[Path]]:
    """All images counted, whatever `data.yaml` said."""
    images = _find(folder)
    parts = {path: _split_named_in(path.parent.relative_to(folder)) for path in images}
    if {"train", "val"} <= (lists := splits.lists_in(root)).keys() and not any(parts.values()):
        known = {same_spelling(path.stem): number for number, path in enumerate(images)}
        lines = splits.look_up_lines(lists, known, splits.stem_of_line, DataContext().lenient())
        parts = {images[number]: part for number, part, _ in lines}
    order = dict.fromkeys(parts.values())
    found = {part: [path for path in images if parts.get(path, "") == part] for part in order}
    train = [path for part, paths in found.items() if part in ("train", None) for path in paths]
    return {"train": train, "val": found.get("val") or found.get("test", [])}


def _list_samples(stored: _StoredSplit) -> None:
    if stored.document["train"] or (found := _first_format(stored)) not in ("folders", "yolo"):
        return
    images = Path(stored.now.get("images") or stored.root)
    sides = _class_folders(stored.root) if found == "folders" else _yolo(stored.root, images)
    folders = base_folders(stored.now)
    for side, paths in sides.items() if all(sides.values()) else ():
        stored.document[side] = [name_within(path, folders) for path in paths]


def _note_testing_folders(stored: _StoredSplit) -> None:
    """What is called `testing` was trained on. A resumed run goes on with it, and it gives no final score."""
    if not stored.now["root"] or stored.document["train"]:
        return
    root, absent = Path(base_folders(stored.now)[0]), []
    for path in _find(root, _ALL_FILES):
        inner = path.relative_to(root)
        named = inner if path.suffix.lower() in (".json", ".csv") else inner.parent
        if splits.split_named_in(named) == "test" and _split_named_in(named) in (None, "train"):
            absent.append([inner.as_posix(), "train", file_digest(path)])
    stored.document["absent"] = absent


def _add_digests(stored: _StoredSplit) -> None:
    """Where the run's data is still there, they tell it from other data of such names."""
    document, folders = stored.document, base_folders(stored.then)
    document |= {side: [name_within(name, folders) for name in document[side]] for side in ("train", "val")}
    names = document["train"] + document["val"] if folders and stored.then["root"] != stored.now["root"] else []
    document["digests"] = [[name, file_digest(Path(folders[0], name)), None] for name in names]


def _is_runs_data(stored: _StoredSplit) -> bool:
    """Digests tell later. Without them, data elsewhere is the run's if that is gone, or has the same names and sizes."""

    def contents(keys: Mapping[str, Any]) -> set[tuple[Path, int]]:
        folders = map(Path, base_folders(keys))
        found = ((top, path) for top in folders for path in _find(top, _ALL_FILES) if path.is_file())
        return {(path.relative_to(top), path.stat().st_size) for top, path in found}

    if stored.document["digests"] or stored.then.get("root") == stored.now["root"]:
        return True
    return contents(stored.then) <= contents(stored.now)


def _keep_validation(stored: _StoredSplit) -> None:
    """A test split stood in for a missing validation split, and copies of training samples were scored."""
    stored.document |= {"test_is_apart": False, "scores_copies": _is_runs_data(stored)}
    stored.document.setdefault("epoch_length", len(stored.document["train"]))


def _keep_first_rules(stored: _StoredSplit) -> None:
    """`data.repeats=keep` meant that files were read as by 0.1.0, which took some for samples that are none today."""
    if stored.then.get("repeats", "keep") == "keep" and stored.now["root"]:
        volumes = {stem_of(path.name) for path in _find(stored.root, (".nii", ".nii.gz"))}
        folders, names = base_folders(stored.now), stored.document["val"]
        there = [name for name in names if name in volumes or any(Path(top, name).exists() for top in folders)]
        stored.document |= {"format": _first_format(stored), "on_disk": there}


_STEPS: Steps[_StoredSplit] = {
    "0.1.0": [_add_digests, _list_samples, _note_testing_folders],
    "0.2.0": [_keep_validation, _keep_first_rules],
}
