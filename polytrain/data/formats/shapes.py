"""The formats that list an image's shapes by their class's name: those of labelme, CVAT and ADE20K."""

import base64
import io
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from polytrain.data.formats import outlines
from polytrain.data.formats.annotations import AnnotatedImage, Annotations, Objects, by_split, parsing
from polytrain.data.io.documents import MOST_LIST_BYTES, read_json, read_xml, same_spelling
from polytrain.data.io.images import MOST_PIXELS
from polytrain.data.io.libraries import library
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.splits import split_named_in
from polytrain.errors import PolytrainError, listing, warn

_POLYGONS = ("polygon", "oriented_rectangle", "rotation")

_Shape = tuple[object, object, outlines.OutlinePart | str]
"""Its class, its group if it has one, and its outline or, for one without an area, its kind."""


class _Collector:
    def __init__(self) -> None:
        self.labels: dict[str, int] = {}
        self._count = 0
        self._skipped: dict[str, Path] = {}

    def label(self, name: object) -> int:
        if not (name := same_spelling(str(name or "").strip())):
            raise ValueError("a shape has no label")
        return self.labels.setdefault(name, len(self.labels))

    def image(self, name: str, size: tuple[int, int], shapes: Iterable[_Shape], source: Path) -> AnnotatedImage:
        """The shapes of one group are the parts of one object."""
        objects: dict[tuple[int, object], list[outlines.OutlinePart]] = {}
        for label, group, part in shapes:
            if isinstance(part, str):
                self._skipped.setdefault(part, source)
            else:
                objects.setdefault((self.label(label), object() if group is None else group), []).append(part)
        boxes = map(outlines.box_of, objects.values())
        rows = [[*box, label, 0, box[2] * box[3]] for box, (label, _) in zip(boxes, objects, strict=True)]
        self._count += 1
        stated = size if all(size) else None
        return AnnotatedImage(self._count, name, Objects.of(rows), stated, source, list(objects.values()))

    def warn_of_skipped(self) -> None:
        if kinds := [f"{kind} (as in {path})" for kind, path in self._skipped.items()]:
            warn(f"Shapes without an area are left out: {listing(kinds)}.")


def read_labelme(paths: Sequence[Path], context: DataContext) -> Annotations:
    """An image is named after its JSON file, as the `imagePath` inside is often out of date."""

    def read(path: Path) -> AnnotatedImage:
        document = read_json(path)
        with parsing(lambda: f"{path} is not as labelme writes it"):
            size = int(document.get("imageHeight") or 0), int(document.get("imageWidth") or 0)
            name = f"{path.stem}{Path(str(document.get('imagePath') or path.name)).suffix}"
            shapes = (
                (shape.get("label"), shape.get("group_id"), _labelme_part(shape))
                for shape in document["shapes"]
            )
            return found.image(name, size, shapes, path)

    found = _Collector()
    images = context.read_all(read, paths)
    found.warn_of_skipped()
    return Annotations(images, list(found.labels))


def _labelme_part(shape: dict[str, Any]) -> outlines.OutlinePart | str:
    kind, points = (shape.get("shape_type") or "polygon").strip().lower(), outlines.polygon(shape["points"])
    if kind == "rectangle":
        return outlines.rectangle(*points.min(0), *points.max(0))
    if kind == "circle":
        return outlines.ellipse(*points[0], *[math.dist(*points)] * 2)
    if kind == "mask":
        with library("PIL.Image").open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]) as patch:
            _require_small(patch.width * patch.height)
            return outlines.Patch(int(points[0, 1]), int(points[0, 0]), np.asarray(patch.convert("L")) > 0)
    if kind not in (*_POLYGONS, "point", "points", "line", "linestrip"):
        raise ValueError(f"it has a shape of the unknown type {kind!r:.40}")
    return points if kind in _POLYGONS else kind


def _require_small(pixels: int) -> None:
    if pixels > MOST_PIXELS:
        raise ValueError("a mask is too large")


def read_ade20k(paths: Sequence[Path], context: DataContext) -> Annotations:
    """Only whole objects, and not their parts."""

    def read(path: Path) -> AnnotatedImage:
        document = read_json(path, errors="replace")
        with parsing(lambda: f"{path} is not as ADE20K writes it"):
            shapes = (
                (shape["name"], None, outlines.polygon(np.c_[shape["polygon"]["x"], shape["polygon"]["y"]]))
                for shape in document["annotation"]["object"]
                if not shape["parts"]["part_level"] and np.size(shape["polygon"]["x"]) > 2
            )
            height, width = map(int, document["annotation"]["imsize"][:2])
            return found.image(f"{path.stem}.jpg", (height, width), shapes, path)

    found = _Collector()
    return Annotations(context.read_all(read, paths), list(found.labels))


def read_cvat(path: Path, context: DataContext) -> list[Annotations]:
    """CVAT's own XML, by the split that an image's `subset` names."""
    root, found = read_xml(path, MOST_LIST_BYTES), _Collector()
    if root.find("track") is not None:
        raise PolytrainError(f'{path} holds the tracks of a video. Export it as "CVAT for images".')
    with parsing(lambda: f"{path} is not as CVAT writes it"):
        for name in root.iterfind("meta/*/labels/label/name"):
            found.label(name.text)

    def read(image: Element) -> tuple[str | None, AnnotatedImage]:
        with parsing(lambda: f"{path}, at the image {image.get('name')!r}, is not as CVAT writes it"):
            shapes = (
                (shape.get("label"), int(shape.get("group_id") or 0) or None, _cvat_part(shape))
                for shape in sorted(image, key=lambda shape: int(shape.get("z_order", 0)))
            )
            size, subset = (int(image.get("height", 0)), int(image.get("width", 0))), image.get("subset", "")
            name = f"{subset}/{image.attrib['name']}".lstrip("/")
            return split_named_in(subset), found.image(name, size, shapes, path)

    images = context.read_all(read, root.iterfind("image"))
    found.warn_of_skipped()
    return by_split(images, found.labels)


def _cvat_part(shape: Element) -> outlines.OutlinePart | str:
    def numbers(*names: str) -> list[float]:
        return [float(({"rotation": "0"} | shape.attrib)[name]) for name in names]

    if shape.tag == "box":
        return outlines.rectangle(*numbers("xtl", "ytl", "xbr", "ybr", "rotation"))
    if shape.tag == "ellipse":
        return outlines.ellipse(*numbers("cx", "cy", "rx", "ry", "rotation"))
    if shape.tag == "polygon":
        return outlines.polygon([point.split(",") for point in shape.attrib["points"].split(";")])
    if shape.tag == "mask":
        top, left, height, width = map(int, numbers("top", "left", "height", "width"))
        _require_small(height * width)
        runs = list(map(int, shape.attrib["rle"].split(",")))
        return outlines.Patch(top, left, outlines.from_runs(runs, height * width).reshape(height, width))
    return shape.tag
