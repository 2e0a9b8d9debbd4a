"""Boxes in CSV files, one a line."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from polytrain.data.formats import sample_tables
from polytrain.data.formats.annotations import AnnotatedImage, Annotations, Objects, by_split
from polytrain.data.io.images import image_size
from polytrain.data.io.tables import TableRow
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.file_index import FileIndex
from polytrain.errors import PolytrainError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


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
