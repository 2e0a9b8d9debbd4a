"""Labelled videos, and the clips that are cut from them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from polytrain.data.datasets.decoding import VIDEO_SUFFIXES, FrameCache, first_frame
from polytrain.data.io import files, tables
from polytrain.data.listing import account, faults, splits
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.fingerprints import Fingerprint, digest, file_digest
from polytrain.data.samples import Sample, Transform
from polytrain.data.transforms.images import resize
from polytrain.errors import PolytrainError


def find_videos(folder: Path) -> list[Path]:
    """The video files in and below `folder`, or else its folders of frames."""
    return files.find_files(folder, VIDEO_SUFFIXES) or list(
        dict.fromkeys(path.parent for path in files.find_files(folder))
    )


class Videos:
    """Reads labelled videos, as a sequence of `Sample`s whose `image` holds all frames of one.

    The attribute `classes` holds the names of the classes.

    Args:
        root: A folder in UCF101's layout, or one with a folder for each class that holds video files or folders
            of frames.
        split: `"train"`, `"val"` or `"test"`.
        classes: The names of the classes, in the order of their labels. By default they come from
            `classInd.txt`, or are the folders' names, sorted.
        side: The length of the shorter side at which frames are decoded, in pixels.
        fold: Which of UCF101's pairs of training and test lists is used.
        val_share: The share of the videos that is held out if the files make no split.
        cache: The cache of decoded frames, which the video recipes supply. Without it, no frames are written to
            disk.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        split: str = "train",
        *,
        classes: Sequence[str] | None = None,
        side: int = 128,
        fold: int = 1,
        val_share: float = 0.2,
        cache: FrameCache | None = None,
        context: DataContext | None = None,
    ) -> None:
        root = files.require_folder(root)
        paths = [path for path in find_videos(root) if root not in (path, path.parent)]
        if not paths:
            raise PolytrainError(
                f"{root} holds no videos in class folders. Lay the data out as CLASS/VIDEO.mp4."
            )
        parts = [splits.split_named_in(path.parent.parent.relative_to(root)) for path in paths]
        found, sources = sorted({_class_of(path) for path in paths}), None
        account.layout("a folder for each class")
        lists = splits.split_lists(root) if splits.is_made(parts) else {}
        if index := next(iter(sorted([*root.glob("classInd.txt"), *root.glob("*/classInd.txt")])), None):
            found = [line.split(None, 1)[-1] for line in files.read_lines(index) if not line.startswith("#")]
            lists = {name: index.with_name(f"{name}list{fold:02d}.txt") for name in ("train", "test")}
            account.layout("UCF101's lists")
            account.use("classes", [index])
        if lists:
            listed = splits.listed(
                lists, {_key(path.as_posix()): n for n, path in enumerate(paths)}, _key_of_line
            )
            paths, parts = [paths[number] for number, _ in listed], [part for _, part in listed]
            sources = [lists[part] for _, part in listed]
        self.classes = list(
            classes or (found if index else tables.require_distinct(found, "Join their folders"))
        )
        label_of = {name: label for label, name in enumerate(self.classes)}
        for folder in dict.fromkeys(path.parent for path in paths if _class_of(path) not in label_of):
            faults.report_class(folder, self.classes)
        known = [number for number, path in enumerate(paths) if _class_of(path) in label_of]
        paths, parts = [paths[number] for number in known], [parts[number] for number in known]
        names = [_class_of(path) for path in paths]
        groups = [splits.source_of(path.relative_to(root).as_posix()) for path in paths]
        mentions = splits.Mentions(paths, [sources[at] for at in known] if sources else paths)
        account.use("videos", paths)
        # UCF101's protocol has one held-out list, and every published score is measured on it.
        chosen, self.is_split_made = splits.pick(
            parts, groups, names, split, val_share, mentions, test_validates=True if index else None
        )
        self.paths, self.labels = [paths[n] for n in chosen], [label_of[names[n]] for n in chosen]
        self.names = [path.relative_to(root).as_posix() for path in self.paths]
        self.side, self.cache = side, cache or FrameCache(None, 0)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        return Sample(self.cache.read(self.paths[index], self.side), self.labels[index])

    def fingerprint(self, index: int) -> Fingerprint:
        """Returns digests of the sample at `index`, by which a run knows it after its file was renamed."""
        return Fingerprint(file_digest(self.paths[index]), digest(str(self.labels[index])))

    def video_file(self, index: int) -> Path:
        """Returns the file, or the folder of frames, of the video at `index`."""
        return self.paths[index]

    def _glance(self, index: int) -> bytes:
        return b"" if (frame := first_frame(self.paths[index], 16)) is None else frame.tobytes()


def _class_of(path: Path) -> str:
    return files.class_name(path.parent.name)


def _key(path: str) -> str:
    """CLASS/NAME. UCF101's own lists and folders differ in case."""
    name = "/".join(files.same_spelling(path).replace("\\", "/").lower().split("/")[-2:])
    return name.rpartition(".")[0] if name.endswith(VIDEO_SUFFIXES) else name


def _key_of_line(line: str) -> str:
    return _key(re.sub(r"\s+\d+$", "", line))


@dataclass(frozen=True)
class _Clips:
    frames: int
    interval: int
    size: int

    def _cut(self, video: np.ndarray, at: float, top: int, left: int, side: int) -> np.ndarray:
        """`at` runs from 0 to 1 over the video. One that is too short loops."""
        start = round(at * max(len(video) - (self.frames - 1) * self.interval - 1, 0))
        numbers = (start + self.interval * np.arange(self.frames)) % len(video)
        frames = np.asarray(video)[numbers, top : top + side, left : left + side]
        return np.stack([resize(Sample(frame), self.size, self.size).image for frame in frames])


@dataclass(frozen=True)
class RandomClip(_Clips):
    """A square whose side is a share within `scale` of the shorter side. `augment` treats all frames alike."""

    scale: tuple[float, float] = (1.0, 1.0)
    augment: Transform | None = None

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        sides = np.array(sample.image.shape[1:3])
        side = max(1, round(sides.min() * min(rng.uniform(*self.scale), 1)))
        top, left = rng.integers(sides - side, endpoint=True).tolist()
        clip = self._cut(sample.image, rng.random(), top, left, side)
        if self.augment is not None:
            clip = self.augment(Sample(clip.reshape(-1, self.size, 3)), rng).image.reshape(clip.shape)
        return sample._replace(image=clip)


@dataclass(frozen=True)
class EvenClips(_Clips):
    """`count` clips from the centre, evenly spread in time, on a new first axis."""

    count: int = 1
    scale: float = 1.0

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        height, width = sample.image.shape[1:3]
        side = max(1, round(min(height, width) * min(self.scale, 1)))
        times = np.linspace(0, 1, self.count) if self.count > 1 else [0.5]
        clips = [self._cut(sample.image, at, (height - side) // 2, (width - side) // 2, side) for at in times]
        return sample._replace(image=np.stack(clips))
