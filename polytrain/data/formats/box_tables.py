"""Boxes in CSV files, one a line."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from polytrain.data.formats.annotations import AnnotatedImage, Annotations, Objects
from polytrain.data.io import files, tables
from polytrain.data.listing import faults
from polytrain.errors import PolytrainError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_box_tables(
    given: Path, root: Path, images: files.FileIndex
) -> Iterator[tuple[str | None, Annotations]]:
    """A line with a file's name alone is an image without objects. If no corner is past 1, all are shares of the sides."""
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
    are_shares = all(max(row[0] + row[2], row[1] + row[3]) < 1.5 for rows in boxes.values() for row in rows)
    for number, ((part, name, file), rows) in enumerate(boxes.items(), 1):
        if are_shares and rows:
            with suppress(PolytrainError):  # reported when the image is looked for
                height, width = files.image_size(images.find(name, file))
                rows = (np.array(rows) * [width, height, width, height, 1, 1, width * height]).tolist()
        parts.setdefault(part, []).append(AnnotatedImage(number, name, Objects.of(rows), None, file))
    for part, own in parts.items():
        yield part, Annotations(own, list(labels))
