"""CVAT's own XML, "CVAT for images"."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from polytrain.data.formats import outlines
from polytrain.data.formats.annotations import AnnotatedImage, Annotations
from polytrain.data.formats.shapes import Collector, Shape, blaming
from polytrain.data.io import files
from polytrain.data.io.documents import read_xml
from polytrain.data.listing import faults, splits
from polytrain.errors import PolytrainError


def read_cvat(path: Path) -> Iterator[tuple[str | None, Annotations]]:
    """By the split that an image's `subset` names, if any."""
    root, found = read_xml(path, files.MOST_LIST_BYTES), Collector()
    if root.find("track") is not None:
        raise PolytrainError(f'{path} holds the tracks of a video. Export it as "CVAT for images".')
    with blaming(path, "CVAT"):
        for name in root.iterfind("meta/*/labels/label/name"):
            found.label(name.text)
    parts: dict[str | None, list[AnnotatedImage]] = {}

    def read(image: Element) -> None:
        with blaming(f"{path}, at the image {image.get('name')!r},", "CVAT"):
            objects: dict[object, Shape] = {}
            for number, shape in enumerate(sorted(image, key=lambda own: int(own.get("z_order", 0)))):
                if (part := _part(shape)) is None:
                    found.skip(shape.tag, path)
                    continue
                key = (
                    (shape.get("label"), shape.get("group_id")) if shape.get("group_id", "0") != "0" else number
                )
                objects.setdefault(key, (shape.attrib["label"], []))[1].append(part)
            size = int(image.get("height", 0)), int(image.get("width", 0))
            subset = image.get("subset", "")
            name = f"{subset}/{image.attrib['name']}".lstrip("/")
            parts.setdefault(splits.split_named_in(Path(subset)), []).append(
                found.image(name, size, list(objects.values()), path)
            )

    faults.each(read, root.iterfind("image"))
    found.warn_of_skipped()
    return ((part, Annotations(images, list(found.labels))) for part, images in parts.items())


def _part(shape: Element) -> np.ndarray | outlines.Patch | None:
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
        if height * width > files.MOST_PIXELS:
            raise ValueError("a mask is too large")
        runs = list(map(int, shape.attrib["rle"].split(",")))
        return outlines.Patch(top, left, outlines.from_runs(runs, height * width).reshape(height, width))
    return None
