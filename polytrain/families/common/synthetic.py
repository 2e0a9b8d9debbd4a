"""Made-up images of coloured rectangles, in which the colour tells the class."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from polytrain.data.samples import Sample, Samples
from polytrain.families.common.results import save_mask

CLASSES = ("grey", "red", "green", "blue")
_COLOURS = np.array([[120, 120, 120], [210, 50, 50], [50, 200, 60], [50, 70, 220]])


def scene(rng: np.random.Generator, size: tuple[int, int], labels: list[int]) -> Sample:
    """A noisy grey image with one rectangle for each of `labels`, and its mask."""
    mask = blocks(rng, size, labels)
    return Sample(painted(rng, mask), mask=mask)


def blocks(rng: np.random.Generator, size: Sequence[int], labels: Iterable[int]) -> np.ndarray:
    """A mask of any number of axes, with one block for each of `labels`."""
    mask, sides = np.zeros(size, np.uint8), np.array(size)
    for label in labels:
        extent = rng.integers(sides // 3, sides * 2 // 3, endpoint=True)
        corner = rng.integers(sides - extent, endpoint=True)
        mask[tuple(map(slice, corner, corner + extent))] = label
    return mask


def painted(rng: np.random.Generator, mask: np.ndarray) -> np.ndarray:
    return (_COLOURS[mask] + rng.integers(-30, 30, (*mask.shape, 3))).astype(np.uint8)


def write_voc(folder: Path, split: str, samples: Samples) -> list[str]:
    for name in ("JPEGImages", "SegmentationClass", "ImageSets/Segmentation"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "class_names.txt").write_text("\n".join(samples.classes) + "\n")
    names = [f"{split}{number:05d}" for number in range(len(samples))]
    (folder / f"ImageSets/Segmentation/{split}.txt").write_text("\n".join(names) + "\n")
    for name, sample in zip(names, samples, strict=True):
        Image.fromarray(sample.image).save(folder / f"JPEGImages/{name}.jpg")
        save_mask(folder / f"SegmentationClass/{name}.png", np.asarray(sample.mask), "polytrain")
    return names


def write_video(path: Path, frames: np.ndarray) -> None:
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as video:
        stream = video.add_stream("mpeg4", 25, height=frames.shape[1], width=frames.shape[2], bit_rate=10**7)
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        video.mux(stream.encode())
