"""What the formats that list an image's shapes by their class's name share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from polytrain.data.formats import outlines
from polytrain.data.formats.annotations import AnnotatedImage, Objects
from polytrain.data.io.files import same_spelling
from polytrain.errors import PolytrainError, listing, warn

Shape = tuple[str, list[np.ndarray | outlines.Patch]]
"""An object's class, and its parts."""


class Collector:
    def __init__(self) -> None:
        self.labels: dict[str, int] = {}
        self._count = 0
        self._skipped: dict[str, Path] = {}

    def label(self, name: object) -> int:
        if not (name := same_spelling(str(name or "").strip())):
            raise ValueError("a shape has no label")
        return self.labels.setdefault(name, len(self.labels))

    def image(self, name: str, size: tuple[int, int], shapes: Sequence[Shape], source: Path) -> AnnotatedImage:
        boxes = [outlines.box_of(parts) for _, parts in shapes]
        rows = [
            [*box, self.label(own), 0, box[2] * box[3]] for box, (own, _) in zip(boxes, shapes, strict=True)
        ]
        self._count += 1
        parts: list[outlines.Outline] = [own for _, own in shapes]
        return AnnotatedImage(self._count, name, Objects.of(rows), size if all(size) else None, source, parts)

    def skip(self, kind: str, source: Path) -> None:
        self._skipped.setdefault(kind, source)

    def warn_of_skipped(self) -> None:
        if kinds := [f"{kind} (as in {path})" for kind, path in self._skipped.items()]:
            warn(f"Shapes without an area are left out: {listing(kinds)}.")


@contextmanager
def blaming(where: object, tool: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError, OSError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise PolytrainError(
            f"{where} is not as {tool} writes it: {cause}. Mend it there, or export it again."
        ) from None
