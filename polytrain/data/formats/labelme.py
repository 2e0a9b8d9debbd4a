"""The JSON files of labelme, and those of ADE20K's full release, one for each image."""

import base64
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polytrain.data.formats import outlines
from polytrain.data.formats.annotations import AnnotatedImage, Annotations
from polytrain.data.formats.shapes import Collector, Shape, blaming
from polytrain.data.io import files
from polytrain.data.io.documents import read_json
from polytrain.data.listing import faults

_POLYGONS = ("polygon", "oriented_rectangle", "rotation")


def read_labelme(paths: Sequence[Path]) -> Annotations:
    """An image is named after its JSON file, as the `imagePath` inside is often out of date."""
    found = Collector()

    def read(path: Path) -> AnnotatedImage:
        document = read_json(path)
        with blaming(path, "labelme"):
            objects: dict[object, Shape] = {}
            for number, shape in enumerate(document["shapes"]):
                if (part := _part(shape)) is None:
                    found.skip(shape["shape_type"], path)
                    continue
                # The shapes of one group are the parts of one object.
                key = number if shape.get("group_id") is None else (shape["label"], shape["group_id"])
                objects.setdefault(key, (shape["label"], []))[1].append(part)
            size = int(document.get("imageHeight") or 0), int(document.get("imageWidth") or 0)
            name = f"{path.stem}{Path(str(document.get('imagePath') or path.name)).suffix}"
            return found.image(name, size, list(objects.values()), path)

    images = faults.each(read, paths)
    found.warn_of_skipped()
    return Annotations(images, list(found.labels))


def _part(shape: dict[str, Any]) -> np.ndarray | outlines.Patch | None:
    kind, points = (shape.get("shape_type") or "polygon").strip().lower(), outlines.polygon(shape["points"])
    if kind == "rectangle":
        return outlines.rectangle(*points.min(0), *points.max(0))
    if kind == "circle":
        return outlines.ellipse(*points[0], *[math.dist(*points)] * 2)
    if kind == "mask":
        from PIL import Image

        with Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]) as patch:
            if patch.width * patch.height > files.MOST_PIXELS:
                raise ValueError("a mask is too large")
            return outlines.Patch(int(points[0, 1]), int(points[0, 0]), np.asarray(patch.convert("L")) > 0)
    if kind not in (*_POLYGONS, "point", "points", "line", "linestrip"):
        raise ValueError(f"it has a shape of the unknown type {kind!r:.40}")
    return points if kind in _POLYGONS else None


def read_ade20k(paths: Sequence[Path]) -> Annotations:
    """Only whole objects, and not their parts."""
    found = Collector()

    def read(path: Path) -> AnnotatedImage:
        document = read_json(path, errors="replace")
        with blaming(path, "ADE20K"):
            shapes: list[Shape] = [
                (own["name"], [outlines.polygon(np.column_stack([own["polygon"]["x"], own["polygon"]["y"]]))])
                for own in document["annotation"]["object"]
                if not own["parts"]["part_level"] and np.size(own["polygon"]["x"]) > 2
            ]
            height, width = map(int, document["annotation"]["imsize"][:2])
            return found.image(f"{path.stem}.jpg", (height, width), shapes, path)

    return Annotations(faults.each(read, paths), list(found.labels))
