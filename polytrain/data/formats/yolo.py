"""YOLO's text files, one for each image."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from polytrain.data.formats.annotations import AnnotatedImage, Annotations, Objects
from polytrain.data.formats.outlines import Outline
from polytrain.data.io import files
from polytrain.data.io.plain_yaml import read_yaml
from polytrain.data.listing import account, choices, faults, splits
from polytrain.errors import PolytrainError, warn

_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "class_names.txt")
_MOST_CLASSES = 100_000
# Tools round, and let a box stand out a little.
_MOST_SHARE = 1.5

_Listed = list[tuple[Path, str | None, Path]]
"""An image, its split, and the file or folder that says so."""


def read_yolo(given: Path, root: Path, images: files.FileIndex) -> Iterator[tuple[str | None, Annotations]]:
    """An image without a text file has no objects. Gives nothing if no image has one."""
    texts: dict[tuple[str, ...], list[Path]] = {}
    for path in choices.current().allowed(files.find_files(root, (".txt",))):
        texts.setdefault(_key(path, root), []).append(path)
    if not given.is_file() and not any(_key(path, images.folder) in texts for path in images.paths):
        return
    settings, document = (given, read_yaml(given)) if given.is_file() else _settings(root)
    names = _class_names(root, settings, document)
    listed = _as_settings_say(settings, document, images, is_named=given.is_file()) or _by_names(root, images)
    pairs = [(path, part, _text_of(path, images.folder, texts)) for path, part, _ in listed]
    pairs = _without_unlabelled_folders(pairs)
    if not any(text for _, _, text in pairs):
        return
    images.add(path for path, _, _ in pairs)
    found = faults.each(
        lambda own: (own[1][1], _read(own[0], own[1][0], own[1][2], images.folder, names)), enumerate(pairs, 1)
    )
    count = 1 + max((int(image.objects.labels.max(initial=0)) for _, image in found), default=0)
    for part in dict.fromkeys(part for part, _ in found):
        classes = names or list(map(str, range(count)))
        yield (
            part,
            Annotations([image for own, image in found if own == part], classes, list(range(len(classes)))),
        )


def _key(path: Path, root: Path) -> tuple[str, ...]:
    *folders, name = files.same_spelling(path.relative_to(root).with_suffix("").as_posix()).split("/")
    return *(folder for folder in folders if folder.lower() not in ("images", "labels")), name


def _text_of(image: Path, folder: Path, texts: dict[tuple[str, ...], list[Path]]) -> Path | None:
    if not image.is_relative_to(folder):
        before, found, after = image.with_suffix(".txt").as_posix().rpartition("/images/")
        return next(
            filter(
                Path.is_file, [Path(f"{before}/labels/{after}" if found else after), image.with_suffix(".txt")]
            ),
            None,
        )
    if not (found_texts := texts.get(_key(image, folder))):
        return None
    *others, last = found_texts
    for other in () if choices.current().keeps_repeats else others:
        if files.read_lines(other) != files.read_lines(last):
            raise PolytrainError(
                f"{other} and {last} give {image.name} different labels. Take one out, or name the right "
                "folder with data.labels."
            )
    return last


def _without_unlabelled_folders(
    pairs: list[tuple[Path, str | None, Path | None]],
) -> list[tuple[Path, str | None, Path | None]]:
    """All their objects would be learnt, or scored, as background."""
    if choices.current().keeps_repeats:
        return pairs
    folders = {
        path.parent
        for path, _, text in pairs
        if text or re.search("(?i)background|negative|empty", path.parent.name)
    }
    account.leave_out(
        {path.parent for path, _, _ in pairs} - folders - {own for each in folders for own in each.parents},
        "no image in that folder has a label file",
    )
    return [own for own in pairs if own[0].parent in folders]


def _settings(root: Path) -> tuple[Path | None, Any]:
    documents = {
        path: read_yaml(path) for path in sorted(root.glob("*.y*ml")) if not files.is_hidden(path.name)
    }
    found = [(path, own) for path, own in documents.items() if isinstance(own, dict) and "names" in own]
    facts = {str([own.get(key) for key in ("names", "train", "val", "test")]) for _, own in found}
    if len(facts) > 1 and not choices.current().keeps_repeats:
        raise PolytrainError(
            f"{found[0][0]} and {found[-1][0]} describe the data differently. Give one of them as --data."
        )
    return found[0] if found else (None, {})


def _as_settings_say(settings: Path | None, document: Any, images: files.FileIndex, is_named: bool) -> _Listed:
    if settings is None or not document.get("train") or (choices.current().keeps_repeats and not is_named):
        return []
    places: dict[str, list[Path]] = {}
    for part in ("train", "val", "test"):
        entries = document.get(part) or (document.get("valid") if part == "val" else None) or []
        found = [
            (own, _located(str(own), settings, document.get("path")))
            for own in (entries if isinstance(entries, list) else [entries])
        ]
        if (lost := next((own for own, path in found if path is None), None)) is not None and part != "test":
            cause = f"{settings} has {lost!r} for {part}, and there is no such folder or list"
            if is_named:
                raise PolytrainError(f"{cause}. Mend it there, or give the folder as --data.")
            warn(f"{cause}, so the split follows from the folders' names.")
            return []
        # A file that names one folder for two splits has only the first.
        if (own := [path for _, path in found if path]) not in places.values():
            places[part] = own
    listed: _Listed = []
    for part, path in ((part, path) for part, own in places.items() for path in own):
        account.use("split", [path] if path.is_file() else [])
        listed += [
            (image, part, path) for image in (_in_list(path, images) if path.is_file() else _in_folder(path))
        ]
    return listed


def _located(entry: str, settings: Path, base: object) -> Path | None:
    """The file was often written on another machine, or for a folder one level up, so the path's last parts may do."""
    parts = Path(entry.replace("\\", "/")).parts
    tails = [settings.parent.joinpath(*parts[at:]) for at in range(len(parts)) if parts[at] not in ("..", "/")]
    whole = [settings.parent / str(base or "") / entry, settings.parent / entry]
    is_inside = [path for path in whole if ".." not in path.parts]
    found = next(filter(Path.exists, [*is_inside, *tails[:1], *whole, *tails]), None)
    return found and Path(os.path.normpath(found))


def _in_folder(folder: Path) -> list[Path]:
    return files.find_files(folder / "images" if (folder / "images").is_dir() else folder)


def _in_list(path: Path, images: files.FileIndex) -> list[Path]:
    def find(line: str) -> Path:
        named = Path(os.path.normpath(path.parent / line.replace("\\", "/")))
        return named if named.is_file() else images.find(line, path)

    return faults.each(find, files.read_lines(path))


def _by_names(root: Path, images: files.FileIndex) -> _Listed:
    paths = files.find_files(images.folder)
    listed = [
        (path, splits.split_named_in(path.parent.relative_to(images.folder)), path.parent) for path in paths
    ]
    parts, lists = [part for _, part, _ in listed], splits.lists_in(root)
    if any(parts) or not {"train", "val"} <= lists.keys():
        lists = splits.split_lists(root) if splits.is_made(parts) else {}
    if not lists:
        return listed
    account.use("split", lists.values())
    return [(path, part, own) for part, own in lists.items() for path in _in_list(own, images)]


def _class_names(root: Path, settings: Path | None, document: Any) -> list[str] | None:
    if settings is None:
        found = [path for path in files.find_files(root, _NAME_FILES) if path.name.lower() in _NAME_FILES]
        account.use("classes", found[:1])
        return files.read_class_names(found[0]) if found else None
    account.use("classes", [settings])
    names = document.get("names") if isinstance(document, dict) else None
    if re.search(r"\b(True|False)\b", str(names)) and not choices.current().keeps_repeats:
        # YAML reads a class called yes or no as a truth value.
        names = yaml.load(files.read_text(settings), yaml.BaseLoader).get("names", names)
        names = (
            {int(key) if str(key).isdecimal() else key: own for key, own in names.items()}
            if isinstance(names, dict)
            else names
        )
    if isinstance(names, dict) and set(names) == set(range(len(names))):
        names = [names[label] for label in range(len(names))]
    if not isinstance(names, list) or not names or None in names or len(set(map(str, names))) < len(names):
        raise PolytrainError(f"{settings} has no usable names. List each class once, or number them from 0.")
    return [files.same_spelling(str(name)) for name in names]


def _read(
    number: int, image: Path, text: Path | None, root: Path, names: Sequence[str] | None
) -> AnnotatedImage:
    rows, classes = [], len(names) if names else _MOST_CLASSES
    outlines: list[Outline] = []
    lines = [] if text is None else files.read_lines(text)
    sides = np.array(files.image_size(image)[::-1]) if lines else np.ones(2)
    for line in lines:
        try:
            label, *shares = map(float, line.split())
        except ValueError:
            label, shares = -1, []
        points = np.array(shares[: len(shares) // 2 * 2]).reshape(-1, 2)
        if (
            len(points) < 2
            or (len(shares) % 2 and len(shares) > 5)
            or not (np.abs(points) <= _MOST_SHARE).all()
        ):
            raise PolytrainError(
                f"{text} has the line {line!r:.80}. Write a class's number, then the centre, width and height as shares "
                "of the image, or a polygon."
            )
        if not 0 <= label < classes or label % 1:
            raise PolytrainError(
                f"{text} has the class {label:g}, but they run from 0 to {classes - 1}. Mend it there."
            )
        corner, size = (
            (points[0] - points[1] / 2, points[1]) if len(points) == 2 else (points.min(0), np.ptp(points, 0))
        )
        rows.append([*corner * sides, *size * sides, label, 0, (size * sides).prod()])
        # Shares are written with about six digits, which must not move a corner across a pixel's edge.
        outlines.append(None if len(points) == 2 else [(points * sides).round(2)])
    name = (image.relative_to(root) if image.is_relative_to(root) else image).as_posix()
    return AnnotatedImage(number, name, Objects.of(rows), None, text or image, outlines)
