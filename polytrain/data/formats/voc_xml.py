"""Pascal VOC's XML files, one for each image."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element

from polytrain.data.formats.annotations import AnnotatedImage, Annotations, Objects
from polytrain.data.io.documents import read_xml, same_spelling
from polytrain.data.listing.context import DataContext
from polytrain.errors import PolytrainError

_WORDS = {"true": "1", "false": "0", "unspecified": "0"}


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
