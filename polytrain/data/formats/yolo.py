"""YOLO's text files, one for each image."""

import os
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import yaml

from polytrain.data.formats.annotations import AnnotatedImage, Annotations, Objects, by_split
from polytrain.data.formats.outlines import Outline
from polytrain.data.io.documents import read_class_names, read_lines, read_text, same_spelling
from polytrain.data.io.images import image_size
from polytrain.data.io.plain_yaml import read_yaml
from polytrain.data.listing import splits
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.file_index import FileIndex
from polytrain.data.listing.folders import find_files, is_hidden
from polytrain.errors import PolytrainError, warn

_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "class_names.txt")
_MOST_CLASSES = 100_000
# Tools round, and let a box stand out a little.
_MOST_SHARE = 1.5


def read_yolo(given: Path, root: Path, images: FileIndex, context: DataContext) -> list[Annotations]:
    """An image without a text file has no objects. Gives nothing if no image has one."""
    texts = defaultdict(list)
    for path in filter(context.gives_labels, find_files(root, (".txt",), context)):
        texts[_key(path, root)].append(path)
    if not given.is_file() and not any(_key(path, images.folder) in texts for path in images.paths):
        return []
    settings, document = (given, read_yaml(given)) if given.is_file() else _settings(root)
    names = _class_names(root, settings, document, context)
    places = _places(settings, document, is_named=given.is_file()) if settings else {}
    listed = _images_at(places, images, context) or _by_names(root, images, context)
    labels = {path: _text_of(path, images.folder, texts) for path, _ in listed}
    labelled = _labelled_folders(labels, context)
    if not any(labels.values()):
        return []
    listed = [(path, split) for path, split in listed if path.parent in labelled]
    images.add(path for path, _ in listed)

    def read(number: int) -> tuple[str | None, AnnotatedImage]:
        path, split = listed[number]
        objects, outlines = _read_objects(labels[path], path, len(names or ()) or _MOST_CLASSES, context)
        name = (path.relative_to(images.folder) if path.is_relative_to(images.folder) else path).as_posix()
        return split, AnnotatedImage(number + 1, name, objects, None, labels[path] or path, outlines)

    found = context.read_all(read, range(len(listed)))
    count = 1 + max((int(image.objects.labels.max(initial=0)) for _, image in found), default=0)
    classes = names or list(map(str, range(count)))
    return by_split(found, classes, list(range(len(classes))))


def _key(path: Path, root: Path) -> tuple[str, ...]:
    *folders, name = same_spelling(path.relative_to(root).with_suffix("").as_posix()).split("/")
    return *(folder for folder in folders if folder.lower() not in ("images", "labels")), name


def _text_of(image: Path, folder: Path, texts: dict[tuple[str, ...], list[Path]]) -> Path | None:
    if not image.is_relative_to(folder):
        before, found, after = (beside := image.with_suffix(".txt")).as_posix().rpartition("/images/")
        return next(filter(Path.is_file, [Path(f"{before}/labels/{after}") if found else beside, beside]), None)
    for other in (candidates := texts.get(_key(image, folder), []))[:-1]:
        if read_lines(other) != read_lines(candidates[-1]):
            raise PolytrainError(
                f"{other} and {candidates[-1]} give {image.name} different labels. Take one out, or name the right "
                "folder with data.labels."
            )
    return candidates[-1] if candidates else None


def _labelled_folders(labels: dict[Path, Path | None], context: DataContext) -> set[Path]:
    """All the objects in the other folders would be learnt, or scored, as background."""
    every = {image.parent for image in labels}
    folders = {image.parent for image, text in labels.items() if text}
    folders |= {folder for folder in every if re.search("(?i)background|negative|empty", folder.name)}
    above = {parent for folder in folders for parent in folder.parents}
    context.usage.leave_out(every - folders - above, "no image in that folder has a label file")
    return folders


def _settings(root: Path) -> tuple[Path | None, dict[str, object]]:
    documents = ((path, read_yaml(path)) for path in sorted(root.glob("*.y*ml")) if not is_hidden(path.name))
    found = [(path, keys) for path, keys in documents if isinstance(keys, dict) and "names" in keys]
    if len({str(list(map(keys.get, ("names", "train", "val", "test")))) for _, keys in found}) > 1:
        raise PolytrainError(
            f"{found[0][0]} and {found[-1][0]} describe the data differently. Give one as --data."
        )
    return found[0] if found else (None, {})


def _places(settings: Path, document: dict[str, object], is_named: bool) -> dict[str, list[Path]]:
    """The folders and lists of each split, if the settings name them."""
    places: dict[str, list[Path]] = {}
    for split in splits.NAMES if document.get("train") else ():
        entries = document.get(split) or (split == "val" and document.get("valid")) or []
        paths = []
        for entry in entries if isinstance(entries, list) else [entries]:
            if path := _located(str(entry), settings, document.get("path")):
                paths.append(path)
            elif split != "test":
                cause = f"{settings} has {entry!r} for {split}, and there is no such folder or list"
                if is_named:
                    raise PolytrainError(f"{cause}. Mend it there, or give the folder as --data.")
                warn(f"{cause}, so the split follows from the folders' names.")
                return {}
        # A file that names one folder for two splits has only the first.
        if paths not in places.values():
            places[split] = paths
    return places


def _located(entry: str, settings: Path, base: object) -> Path | None:
    """The file was often written on another machine, or for a folder one level up, so the path's last parts may do."""
    parts = Path(entry.replace("\\", "/")).parts
    tails = [settings.parent.joinpath(*parts[at:]) for at in range(len(parts)) if parts[at] not in ("..", "/")]
    whole = [settings.parent / str(base or "") / entry, settings.parent / entry]
    inside = [path for path in whole if ".." not in path.parts]
    found = next(filter(Path.exists, [*inside, *tails[:1], *whole, *tails]), None)
    return found and Path(os.path.normpath(found))


def _images_at(
    places: dict[str, list[Path]], images: FileIndex, context: DataContext
) -> list[tuple[Path, str | None]]:
    def images_in(place: Path) -> list[Path]:
        def find(line: str) -> Path:
            named = Path(os.path.normpath(place.parent / line.replace("\\", "/")))
            return named if named.is_file() else images.find(line, place)

        if not place.is_file():
            return find_files(place / "images" if (place / "images").is_dir() else place, context=context)
        context.usage.use("split", [place])
        return context.read_all(find, read_lines(place))

    return [(image, split) for split, paths in places.items() for path in paths for image in images_in(path)]


def _by_names(root: Path, images: FileIndex, context: DataContext) -> list[tuple[Path, str | None]]:
    paths = find_files(images.folder, context=context)
    parts = [splits.split_named_in(path.parent.relative_to(images.folder)) for path in paths]
    if any(parts) or not {"train", "val"} <= (lists := splits.lists_in(root)).keys():
        lists = {} if splits.has_both_sides(parts) else splits.split_lists(root, context)
    places = {split: [path] for split, path in lists.items()}
    return _images_at(places, images, context) if lists else list(zip(paths, parts, strict=True))


def _class_names(root: Path, settings: Path | None, document: object, context: DataContext) -> list[str] | None:
    if settings is None:
        found = [path for path in find_files(root, _NAME_FILES, context) if path.name.lower() in _NAME_FILES]
        context.usage.use("classes", found[:1])
        return read_class_names(found[0]) if found else None
    context.usage.use("classes", [settings])
    names = document.get("names") if isinstance(document, dict) else None
    if re.search(r"\b(True|False)\b", str(names)):
        # YAML reads a class called yes or no as a truth value.
        names = yaml.load(read_text(settings), yaml.BaseLoader).get("names", names)
    if isinstance(names, dict):
        numbered = {str(label): name for label, name in names.items()}
        names = [numbered.get(str(label)) for label in range(len(names))]
    if not isinstance(names, list) or not names or None in names or len(set(map(str, names))) < len(names):
        raise PolytrainError(f"{settings} has no usable names. List each class once, or number them from 0.")
    return [same_spelling(str(name)) for name in names]


def _read_objects(
    text: Path | None, image: Path, classes: int, context: DataContext
) -> tuple[Objects, list[Outline]]:
    rows, lines = [], read_lines(text) if text else []
    outlines: list[Outline] = []
    sides = np.array(image_size(image, context.cache)[::-1]) if lines else np.ones(2)
    for line in lines:
        try:
            label, *shares = map(float, line.split())
        except ValueError:
            label, shares = -1, []
        points = np.array(shares[: len(shares) // 2 * 2]).reshape(-1, 2)
        is_box = len(points) == 2  # a fifth number is a score
        if not (is_box or (len(points) > 2 and len(shares) % 2 == 0)) or not (abs(points) <= _MOST_SHARE).all():
            raise PolytrainError(
                f"{text} has the line {line!r:.80}. Write a class's number, then the centre, width and height as shares "
                "of the image, or a polygon."
            )
        if not 0 <= label < classes or label % 1:
            raise PolytrainError(f"{text} has the class {label:g}, and not one of 0 to {classes - 1}. Mend it.")
        corner, size = (points[0] - points[1] / 2, points[1]) if is_box else (points.min(0), np.ptp(points, 0))
        rows.append([*corner * sides, *size * sides, label, 0, (size * sides).prod()])
        # Shares are written with about six digits, which must not move a corner across a pixel's edge.
        outlines.append(None if is_box else [(points * sides).round(2)])
    return Objects.of(rows), outlines
