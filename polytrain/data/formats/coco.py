"""COCO's JSON files of annotations and of results."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polytrain.data.formats import outlines
from polytrain.data.formats.annotations import AnnotatedImage, Annotations, Detections, Objects, parsing
from polytrain.data.io.documents import read_json, same_spelling
from polytrain.errors import PolytrainError, listing
from polytrain.storage.paths import replace_text, starts_with

_JsonObject = dict[str, Any]


class _Entries:
    """Goes through the lists in a file, and knows the entry that a fault is in."""

    def __init__(self, path: Path) -> None:
        self._path, self._where = path, "it"

    def of(self, name: str, entries: object) -> Iterator[_JsonObject]:
        if not isinstance(entries, list):
            raise PolytrainError(f"{self._path} has no list of {name}. Export it again in COCO's format.")
        for number, entry in enumerate(entries):
            self._where = f"entry {number} of its {name}"
            yield entry

    def fault(self) -> str:
        return f"{self._path} has a fault in {self._where}"


def _number(value: float | str) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{value} is not a finite number")
    return number


def _box(entry: _JsonObject) -> list[float]:
    if not isinstance(box := entry["bbox"], list) or len(box) != 4:
        raise ValueError("its bbox must be [left, top, width, height]")
    return [_number(side) for side in box]


def _known(entry: _JsonObject, key: str, indices: dict[int | str, int]) -> int:
    if entry[key] not in indices:
        raise ValueError(f"its {key} is {entry[key]!r}, and the known ones are {listing(map(repr, indices))}")
    return indices[entry[key]]


def _add(indices: dict[int | str, int], key: int | str) -> None:
    if key in indices:
        raise ValueError(f"the id {key!r} is used twice")
    indices[key] = len(indices)


def _outline(entry: _JsonObject) -> outlines.Outline:
    given = entry.get("segmentation")
    if isinstance(given, dict) or not given:
        return given or None
    polygons = given if isinstance(given[0], list) else [given]
    return [outlines.polygon(points) for points in polygons if points] or None


def read_coco(path: Path, with_outlines: bool = False) -> Annotations:
    """`info` and `licenses` may be absent. By default nothing is a crowd, and an area is its box's."""
    document, entries = read_json(path), _Entries(path)
    document = document if isinstance(document, dict) else {}
    labels: dict[int | str, int] = {}
    numbers: dict[int | str, int] = {}
    classes, headers = [], []
    with parsing(entries.fault):
        for entry in entries.of("categories", document.get("categories")):
            _add(labels, entry["id"])
            classes.append((same_spelling(str(entry.get("name", entry["id"])).strip()), int(entry["id"])))
        for entry in entries.of("images", document.get("images")):
            _add(numbers, entry["id"])
            size = int(entry.get("height") or 0), int(entry.get("width") or 0)
            headers.append((entry["id"], str(entry.get("file_name", "")), size if all(size) else None))
        rows: list[list[list[float]]] = [[] for _ in headers]
        shapes: list[list[outlines.Outline]] = [[] for _ in headers]
        for entry in entries.of("annotations", document.get("annotations", [])):
            outline = _outline(entry) if with_outlines or not entry.get("bbox") else None
            if outline and not entry.get("bbox") and (with_outlines or isinstance(outline, list)):
                entry["bbox"] = outlines.box_of(outline) if isinstance(outline, list) else [0, 0, 0, 0]
            box, area = _box(entry), entry.get("area")
            shapes[_known(entry, "image_id", numbers)].append(outline)
            area = box[2] * box[3] if area is None else _number(area)
            row = [*box, _known(entry, "category_id", labels), int(entry.get("iscrowd") or 0), area]
            rows[_known(entry, "image_id", numbers)].append(row)
    images = [
        AnnotatedImage(key, name, Objects.of(objects), size, path, drawn if with_outlines else ())
        for (key, name, size), objects, drawn in zip(headers, rows, shapes, strict=True)
    ]
    return Annotations(images, [name for name, _ in classes], [key for _, key in classes])


def read_results(path: Path, truth: Annotations) -> list[Detections]:
    """The detections in each image of `truth`."""
    numbers = {image.id: number for number, image in enumerate(truth.images)}
    labels: dict[int | str, int] = {key: label for label, key in enumerate(truth.category_ids or ())}
    rows: list[list[list[float]]] = [[] for _ in truth.images]
    with parsing((entries := _Entries(path)).fault):
        for entry in entries.of("detections", read_json(path)):
            row = [*_box(entry), _number(entry["score"]), _known(entry, "category_id", labels)]
            rows[_known(entry, "image_id", numbers)].append(row)
    tables = (np.array(table, np.float64).reshape(-1, 6) for table in rows)
    return [Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int64)) for table in tables]


def is_results_file(path: Path) -> bool:
    """Whether it starts as `write_results` leaves one."""
    return starts_with(path, rb'\[(\]|\{"image_id": )')


def write_results(
    path: Path, found: Iterable[tuple[_JsonObject, Detections]], category_ids: Sequence[int]
) -> None:
    """Each image's detections come with the keys that name it, such as `image_id`."""
    entries = [
        {**keys, "category_id": category_ids[label], "bbox": box, "score": score}
        for keys, detections in found
        for box, score, label in zip(*(part.tolist() for part in detections), strict=True)
    ]
    replace_text(path, json.dumps(entries))
