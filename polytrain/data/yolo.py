"""YOLO's text files, one for each image."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from polytrain.data import faults, files, splits
from polytrain.data.annotations import AnnotatedImage, Annotations, Objects
from polytrain.data.plain_yaml import read_yaml
from polytrain.errors import PolytrainError

_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "class_names.txt")
_MOST_CLASSES = 100_000
# Tools round, and let a box stand out a little.
_MOST_SHARE = 1.5


def read_yolo(root: Path, images: files.FileIndex) -> Iterator[tuple[str | None, Annotations]]:
    """An image without a text file has no objects. Gives nothing if no image has one."""
    texts = {_key(path, root): path for path in files.find_files(root, (".txt",))}
    pairs = [(path, texts.get(_key(path, images.folder))) for path in images.paths]
    if not any(text for _, text in pairs):
        return
    names = _class_names(root)
    found = faults.each(lambda own: _read(own + 1, *pairs[own], images.folder, names), range(len(pairs)))
    count = 1 + max((int(image.objects.labels.max(initial=0)) for image in found), default=0)
    parts = {image.name: splits.split_named_in(Path(image.name).parent) for image in found}
    if {"train", "val"} <= (lists := splits.lists_in(root)).keys():
        known = {files.same_spelling(Path(image.name).stem): number for number, image in enumerate(found)}
        if not {*parts.values()} - {None}:
            parts = {
                found[number].name: part for number, part in splits.listed(lists, known, splits.stem_of_line)
            }
    for part in dict.fromkeys(parts.values()):
        own = [image for image in found if parts.get(image.name, "") == part]
        classes = names or list(map(str, range(count)))
        yield part, Annotations(own, classes, list(range(len(classes))))


def _key(path: Path, root: Path) -> tuple[str, ...]:
    *folders, name = files.same_spelling(path.relative_to(root).with_suffix("").as_posix()).split("/")
    return *(folder for folder in folders if folder.lower() not in ("images", "labels")), name


def _class_names(root: Path) -> list[str] | None:
    for path in sorted(root.glob("*.y*ml")):
        if (
            not files.is_hidden(path.name)
            and isinstance(document := read_yaml(path), dict)
            and "names" in document
        ):
            names = document["names"]
            if isinstance(names, dict) and set(names) == set(range(len(names))):
                names = [names[label] for label in range(len(names))]
            if (
                not isinstance(names, list)
                or not names
                or None in names
                or len(set(map(str, names))) < len(names)
            ):
                raise PolytrainError(
                    f"{path} has no usable names. List each class once, or number them from 0."
                )
            return [files.same_spelling(str(name)) for name in names]
    found = [path for path in files.find_files(root, _NAME_FILES) if path.name.lower() in _NAME_FILES]
    return files.read_class_names(found[0]) if found else None


def _read(
    number: int, image: Path, text: Path | None, root: Path, names: Sequence[str] | None
) -> AnnotatedImage:
    rows, classes = [], len(names) if names else _MOST_CLASSES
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
    return AnnotatedImage(number, image.relative_to(root).as_posix(), Objects.of(rows), None, text or image)
