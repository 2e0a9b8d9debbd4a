"""The formats that hold only boxes: CSV files, and Pascal VOC's XML."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from polytrain.data.formats import sample_tables
from polytrain.data.formats.annotations import AnnotatedImage, Annotations, Objects, by_split
from polytrain.data.io.documents import read_xml, same_spelling
from polytrain.data.io.images import image_size
from polytrain.data.io.tables import TableRow
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.file_index import FileIndex
from polytrain.errors import PolytrainError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_WORDS = {"true": "1", "false": "0", "unspecified": "0"}


def read_box_tables(given: Path, root: Path, images: FileIndex, context: DataContext) -> list[Annotations]:
    """A line with a file's name alone is an image without objects. If no corner is past 1, all are shares of the sides."""
    labels: dict[str, int] = {}
    boxes: dict[tuple[str | None, str, Path], list[list[float]]] = {}

    def add(row: TableRow) -> None:
        rows = boxes.setdefault((sample_tables.split_of(row, root), row.text("image"), row.file), [])
        if any(row.cells.get(column) for column in _CORNERS):
            left, top, right, bottom = map(row.number, _CORNERS)
            label = labels.setdefault(row.text("label"), len(labels))
            rows.append([left, top, right - left, bottom - top, label, 0, (right - left) * (bottom - top)])

    context.read_all(add, sample_tables.find_rows(given, ["image", "label", *_CORNERS], context))
    are_shares = all(max(row[0] + row[2], row[1] + row[3]) < 1.5 for rows in boxes.values() for row in rows)
    found = []
    for number, ((split, name, file), rows) in enumerate(boxes.items(), 1):
        if are_shares and rows:
            with suppress(PolytrainError):  # reported when the image is looked for
                height, width = image_size(images.find(name, file), context.cache)
                rows = (np.array(rows) * [width, height, width, height, 1, 1, width * height]).tolist()
        found.append((split, AnnotatedImage(number, name, Objects.of(rows), None, file)))
    return by_split(found, labels)


def read_voc_xml(paths: Sequence[Path], context: DataContext) -> Annotations:
    """An image is named after its XML file, as the `filename` inside is often out of date."""
    labels: dict[str, int] = {}
    return Annotations(context.read_all(lambda pair: _read(*pair, labels), enumerate(paths, 1)), list(labels))


def _read(number: int, path: Path, labels: dict[str, int]) -> AnnotatedImage:
    root, rows = read_xml(path), []
    if root.tag != "annotation":
        raise PolytrainError(f"{path} starts with <{root.tag}>, not <annotation>. Export it as Pascal VOC.")

    def value(parent: Element, tag: str, default: str = "") -> float:
        text = (parent.findtext(tag) or "").strip() or default
        with suppress(ValueError):
            if math.isfinite(found := float(_WORDS.get(text.lower(), text))):
                return found
        raise PolytrainError(f"{path} has {text!r} for {tag} in an <{parent.tag}>. Write a number there.")

    for part in root.findall("object"):
        if not (name := same_spelling((part.findtext("name") or "").strip())):
            raise PolytrainError(f"{path} has an <object> without a <name>. Add its class.")
        left, top, right, bottom = (value(part, f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax"))
        # Some tools keep the corners in the order in which they were dragged.
        box = [min(left, right), min(top, bottom), abs(right - left), abs(bottom - top)]
        label = labels.setdefault(name, len(labels))
        rows.append([*box, label, value(part, "difficult", "0"), box[2] * box[3]])
    size = int(value(root, "size/height", "0")), int(value(root, "size/width", "0"))
    return AnnotatedImage(number, path.name, Objects.of(rows), size if all(size) else None, path)
