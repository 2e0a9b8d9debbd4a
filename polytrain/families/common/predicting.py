"""Runs an image recipe on files and videos, and writes the pictures of what it found."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from polytrain.data.datasets import decoding
from polytrain.families.common import drawing, results

_MOST_PIXELS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Prediction:
    """What a trained network found in one image, frame, video or volume."""

    file: Path = Path()
    """The input. For a volume in several files, it is the first."""
    frame: int | None = None
    """The number of a video's frame, counted from 0."""
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """The index of each class that was found, or of each box's class. The best comes first."""
    names: Sequence[str] = ()
    """The name of each of `labels`."""
    scores: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    """The probability or the score of each of `labels`."""
    probabilities: np.ndarray | None = None
    """In classification, the probability of every class."""
    boxes: np.ndarray | None = None
    """In detection, each box's left, top, right and bottom, in the image's pixels."""
    mask: np.ndarray | None = None
    """In segmentation, the class index of each pixel, or of each voxel in RAS orientation."""


Found = Iterator[tuple[Any, Prediction]]
"""Each input as it was read, with its prediction."""


def is_video(path: Path) -> bool:
    return path.name.lower().endswith(decoding.VIDEO_SUFFIXES)


def in_images(
    paths: Sequence[Path],
    read: Callable[[Path], np.ndarray],
    predict: Callable[[list[np.ndarray]], list[Prediction]],
    batch_size: int,
) -> Found:
    def inputs() -> Iterator[tuple[Path, int | None, np.ndarray]]:
        for path in paths:
            if not is_video(path):
                yield path, None, read(path)
                continue
            for number, frame in enumerate(decoding.frames_of(path)):
                yield path, number, np.ascontiguousarray(frame)

    for batch in batches(inputs(), lambda own: own[2], batch_size):
        for (path, number, image), own in zip(batch, predict([image for _, _, image in batch]), strict=True):
            yield image, replace(own, file=path, frame=number)


def batches(items: Iterable[Any], image_of: Callable[[Any], np.ndarray], most: int) -> Iterator[list[Any]]:
    """Of at most `most` items, and of fewer where the images are large."""
    items = iter(items)
    for first in items:
        batch, pixels = [first], image_of(first)[..., 0].size
        while len(batch) < most and 2 * pixels <= _MOST_PIXELS_AT_ONCE and (more := list(islice(items, 1))):
            batch += more
            pixels += image_of(more[0])[..., 0].size
        yield batch


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def top_classes(logits: np.ndarray, classes: Sequence[str], threshold: float | None = None) -> Prediction:
    """The best class or, with a threshold, each one whose own probability is above it."""
    chances = sigmoid(logits) if threshold is not None else np.exp(logits - np.logaddexp.reduce(logits))
    labels = np.argsort(-chances, kind="stable")[: 1 if threshold is None else (chances > threshold).sum()]
    return Prediction(
        labels=labels, names=[classes[own] for own in labels], scores=chances[labels], probabilities=chances
    )


class Pictures:
    """Writes `NAME-KIND.jpg` for an image, and `NAME-KIND.mp4` for the frames of a video."""

    def __init__(self, paths: Sequence[Path], out: Path, kind: str, others: Sequence[str] = ()) -> None:
        endings = [f"-{kind}.jpg", *others, *[f"-{kind}.mp4"] * any(map(is_video, paths))]
        self.stems = dict(zip(paths, results.stems(paths, out, endings), strict=True))
        self._out, self._kind, self._stack = out, kind, ExitStack()

    def __enter__(self) -> "Pictures":
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def save(self, prediction: Prediction, picture: np.ndarray) -> Path:
        file = (
            self._out
            / f"{self.stems[prediction.file]}-{self._kind}.{'jpg' if prediction.frame is None else 'mp4'}"
        )
        if prediction.frame is None:
            results.save_picture(file, picture)
            return file
        if prediction.frame == 0:
            self._stack.close()
            self._add = self._stack.enter_context(_video(file, decoding.frame_rate(prediction.file)))
        self._add(picture)
        return file


@contextmanager
def _video(file: Path, rate: Fraction) -> Iterator[Callable[[np.ndarray], None]]:
    import av

    with file.open("wb") as content, av.open(content, "w", "mp4") as video:
        stream: Any = video.add_stream("h264", rate)

        def add(picture: np.ndarray) -> None:
            # H.264 needs even sides.
            picture = np.pad(picture, [(0, side % 2) for side in picture.shape[:2]] + [(0, 0)], "edge")
            if not stream.codec_context.is_open:
                stream.height, stream.width = picture.shape[:2]
            video.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))

        try:
            yield add
        finally:
            video.mux(stream.encode())


def write_masks(found: Found, paths: Sequence[Path], out: Path) -> list[str]:
    """Writes each mask and an overlay, and gives a line to show for each input."""
    lines = {}
    with Pictures(paths, out, "overlay", [".png"]) as pictures:
        for image, own in found:
            assert own.mask is not None
            name = pictures.stems[own.file] + ("" if own.frame is None else f"-frame-{own.frame:06d}") + ".png"
            if own.frame is not None and (out / name).exists():
                results.require_replaceable(out, name)
            results.save_mask(out / name, own.mask)
            picture = pictures.save(own, drawing.tinted(image, own.mask))
            lines[own.file] = f"{own.file}  {out / name if own.frame is None else picture}"
    return list(lines.values())


def write_classes(found: Found, paths: Sequence[Path], out: Path, shown: Sequence[str]) -> list[str]:
    """Writes `predictions.csv`, and for a video's frames a table and a video of their own."""
    results.require_replaceable(out, results.CLASSES)
    rows: list[tuple[str, ...]] = []
    by_frame: dict[Path, list[tuple[str, ...]]] = {}
    with Pictures(list(filter(is_video, paths)), out, "classes", ["-frames.csv"]) as pictures:
        for image, own in found:
            cells = [(name, f"{chance:.4f}") for name, chance in zip(own.names, own.scores, strict=True)] or [
                ("", "")
            ]
            if own.frame is None:
                rows += [(str(own.file), *each) for each in cells]
                continue
            by_frame.setdefault(own.file, []).extend((str(own.frame), *each) for each in cells)
            text = ", ".join(
                f"{shown[label]} {chance:.0%}" for label, chance in zip(own.labels, own.scores, strict=True)
            )
            pictures.save(own, drawing.captioned(image, text))
    lines = ["  ".join(row) for row in rows]
    results.save_table(out / results.CLASSES, "file", rows)
    for path, own_rows in by_frame.items():
        results.save_table(file := out / f"{pictures.stems[path]}-frames.csv", "frame", own_rows)
        lines.append(f"{path}  {file}")
    return lines
