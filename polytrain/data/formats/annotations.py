"""Objects in images, in the one form that every file format is read into."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polytrain.data.formats.outlines import Outline
from polytrain.errors import PolytrainError


class Objects(NamedTuple):
    boxes: np.ndarray
    """(n, 4) in float64: left, top, width and height in pixels, which keeps COCO's numbers exact."""
    labels: np.ndarray
    crowd: np.ndarray
    """Crowds and difficult objects. They are not trained on, and finding one is neither right nor wrong."""
    areas: np.ndarray

    @staticmethod
    def of(rows: Sequence[Sequence[float]]) -> "Objects":
        """From rows of a box's four numbers, its label, its crowd flag and its area."""
        table = np.array(rows, np.float64).reshape(-1, 7)
        return Objects(table[:, :4], table[:, 4].astype(np.int64), table[:, 5] != 0, table[:, 6])


class Detections(NamedTuple):
    """The detections in one image, with boxes as in `Objects`."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


class AnnotatedImage(NamedTuple):
    id: int | str
    name: str
    """The image's file, as its annotation names it."""
    objects: Objects
    size: tuple[int, int] | None = None
    source: Path | None = None
    """The file that holds the annotation."""
    outlines: Sequence[Outline] = ()
    """One for each object, where they were read."""


class Annotations(NamedTuple):
    images: list[AnnotatedImage]
    classes: list[str]
    category_ids: list[int] | None = None
    split: str | None = None
    """The one that the files give these images."""


def to_corners(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1)


def from_corners(boxes: np.ndarray) -> np.ndarray:
    boxes = np.asarray(boxes, np.float64).reshape(-1, 4)
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1)


def by_split(
    images: Iterable[tuple[str | None, AnnotatedImage]], classes: Iterable[str], ids: list[int] | None = None
) -> list[Annotations]:
    parts: dict[str | None, list[AnnotatedImage]] = {}
    for split, image in images:
        parts.setdefault(split, []).append(image)
    return [Annotations(part, list(classes), ids, split) for split, part in parts.items()]


@contextmanager
def parsing(what: Callable[[], str]) -> Iterator[None]:
    """Turns what fails on a malformed document into an error, which `what` begins."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, OSError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise PolytrainError(f"{what()}: {cause}. Mend it there, or export it again.") from None
