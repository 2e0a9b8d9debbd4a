"""Boxes in CSV files, one a line."""

from collections.abc import Iterator
from pathlib import Path

from polytrain.data import faults, tables
from polytrain.data.annotations import AnnotatedImage, Annotations, Objects

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_box_tables(given: Path, root: Path) -> Iterator[tuple[str | None, Annotations]]:
    """A line with a file's name alone is an image without objects."""
    labels: dict[str, int] = {}
    boxes: dict[tuple[str | None, str, Path], list[list[float]]] = {}

    def add(row: tables.Row) -> None:
        own = boxes.setdefault((row.split(root), row.text("image"), row.file), [])
        if any(row.cells.get(column) for column in _CORNERS):
            left, top, right, bottom = map(row.number, _CORNERS)
            label = labels.setdefault(row.text("label"), len(labels))
            own.append([left, top, right - left, bottom - top, label, 0, (right - left) * (bottom - top)])

    faults.each(add, tables.find_rows(given, ["image", "label", *_CORNERS]))
    parts: dict[str | None, list[AnnotatedImage]] = {}
    for number, ((part, name, file), rows) in enumerate(boxes.items(), 1):
        parts.setdefault(part, []).append(AnnotatedImage(number, name, Objects.of(rows), None, file))
    for part, images in parts.items():
        yield part, Annotations(images, list(labels))
