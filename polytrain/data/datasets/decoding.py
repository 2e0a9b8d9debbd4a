"""Decodes videos and folders of frames at a small size, and keeps the result on disk."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np

from polytrain.data.io.documents import by_numbers
from polytrain.data.io.images import MOST_PIXELS, read_image
from polytrain.data.io.libraries import library
from polytrain.data.listing.folders import find_files
from polytrain.data.samples import Sample
from polytrain.data.transforms.images import resize
from polytrain.errors import DamagedFile, PolytrainError
from polytrain.storage.caches import cache_folder
from polytrain.storage.paths import Location

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

VIDEO_SUFFIXES = (".avi", ".mp4", ".mov", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv")
MOST_DECODED_BYTES = 2**31

_MOST_ASPECT = 100
_CONTAINERS = "avi,mov,matroska,mpeg,mpegts,mpegvideo,asf"


def _shrunk(height: int, width: int, side: int | None) -> tuple[int, int]:
    if side and max(height, width) > _MOST_ASPECT * min(height, width):
        raise PolytrainError(f"A video has frames of {width}x{height} pixels. Crop them to {_MOST_ASPECT}:1.")
    factor = side / min(height, width) if side else 1
    return round(height * factor), round(width * factor)


def frame_files(folder: Path) -> list[Path]:
    return sorted(find_files(folder), key=by_numbers)


def _require_room(path: Path, frames: int, size: tuple[int, ...]) -> None:
    if 3 * frames * size[0] * size[1] > MOST_DECODED_BYTES:
        raise PolytrainError(f"{path} decodes to over 2 GB, the limit for a video. Cut it into shorter ones.")


def _stated_frames(path: Path) -> int:
    """By the header, or 0 where that does not say. Of a video that `frames_of` has opened."""
    if path.is_dir():
        return len(find_files(path))
    with _open(path) as video:
        stream = video.streams.video[0]
        return stream.frames or int((video.duration or 0) / 1e6 * (stream.average_rate or 0))


def _open(path: Path) -> "InputContainer":
    # A playlist under a video's name would open other files and addresses.
    options = {"format_whitelist": _CONTAINERS}
    return library("av").open(str(path.absolute()), options=options, metadata_errors="ignore")


def _images(folder: Path, side: int) -> Iterator[np.ndarray]:
    size = None
    for path in frame_files(folder):
        image = read_image(path)
        size = size or _shrunk(image.shape[0], image.shape[1], side)
        yield resize(Sample(image), *size).image


def frames_of(path: Path, side: int | None = None) -> Iterator[np.ndarray]:
    av = library("av")
    try:
        with _open(path) as video:
            stream, size, count = video.streams.video[0], None, 0
            if stream.width * stream.height > MOST_PIXELS:
                raise PolytrainError(f"{path} has over {MOST_PIXELS:,} pixels a frame. Shrink it.")
            reformatter = av.video.reformatter.VideoReformatter()
            for count, frame in enumerate(video.decode(stream), 1):  # noqa: B007
                size = size or _shrunk(frame.height, frame.width, side)
                small = reformatter.reformat(frame, size[1], size[0], "rgb24", interpolation="AREA", threads=1)
                yield np.rot90(small.to_ndarray(), round(frame.rotation / 90))
            if size is not None and _ends_early(stream, count, frame):
                raise DamagedFile(path, f"it is cut short after {count} frames")
    except (av.FFmpegError, IndexError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is damaged, or is not a video"
        raise DamagedFile(path, cause) from None


def frame_rate(path: Path) -> Fraction:
    """Of a video that `frames_of` has read."""
    with _open(path) as video:
        return Fraction(video.streams.video[0].average_rate or 25).limit_denominator(1001)


def _ends_early(stream: "VideoStream", count: int, last: "VideoFrame") -> bool:
    """A decoder stops without a word where a file does. Whole files often lack a frame or two of their header's."""
    if stream.frames:
        reached = (last.pts or 0) * (stream.time_base or 0) * (stream.average_rate or 0) + 1
        return max(count, reached) < 0.95 * stream.frames - 2
    clock = re.findall(r"[\d.]+", stream.metadata.get("DURATION", "")) or ["0"] * 3
    hours, minutes, seconds = map(float, clock[:3])
    return last.time is not None and last.time < 0.95 * (3600 * hours + 60 * minutes + seconds) - 0.5


def decode(path: Path, side: int) -> np.ndarray:
    """All frames as uint8 RGB, with `side` as their shorter side."""
    frames: list[np.ndarray] = []
    for frame in (_images if path.is_dir() else frames_of)(path, side):
        _require_room(path, len(frames) + 1 if frames else _stated_frames(path), frame.shape)
        frames.append(frame)
    if not frames:
        raise DamagedFile(path, "it holds no frames")
    return np.stack(frames)


def first_frame(path: Path, side: int) -> np.ndarray | None:
    return next((_images if path.is_dir() else frames_of)(path, side), None)


class FrameCache:
    """Decoded videos in `folder`, by path and size. A changed file is decoded again. Past `limit` bytes, or where
    the folder cannot be written, videos are decoded at each use.
    """

    def __init__(self, folder: Location | None, limit: float) -> None:
        self.folder = Path(folder or cache_folder("videos")).expanduser()
        self._room = limit
        with suppress(OSError):
            for entry in self.folder.glob("*/*.npy"):
                with suppress(OSError):
                    self._room -= entry.stat().st_size
        self._entries: dict[tuple[Path, int], Path] = {}

    def read(self, path: Path, side: int) -> np.ndarray:
        if (entry := self._entries.get((path, side))) is None:
            entry = self._entries[path, side] = self._entry(path, side)
        with suppress(OSError, ValueError, EOFError):
            return np.load(entry, mmap_mode="r")
        frames = decode(path, side)
        if frames.nbytes <= self._room:
            self._room -= frames.nbytes
            with suppress(OSError):
                _save(entry, frames)
        return frames

    def _entry(self, path: Path, side: int) -> Path:
        try:
            states = [(part.name, part.stat()) for part in (frame_files(path) if path.is_dir() else [path])]
        except OSError as error:
            raise DamagedFile(path, error.strerror) from None
        stamps = [(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in states]
        return self.folder / _key((str(path.resolve()), side)) / f"{_key(stamps)}.npy"


def _key(value: object) -> str:
    """Any change to it orphans the videos that users' caches hold."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def _save(entry: Path, frames: np.ndarray) -> None:
    """Several threads and processes may write one entry at the same time."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=entry.parent) as scratch:
        np.save(partial := Path(scratch, entry.name), frames)
        for outdated in {*entry.parent.glob("*.npy")} - {entry}:
            outdated.unlink()
        partial.replace(entry)
