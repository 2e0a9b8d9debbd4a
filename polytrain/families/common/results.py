"""What `predict` finds, and the files that it writes, which never replace anything but earlier results."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from polytrain.data.datasets import decoding
from polytrain.data.io import nifti
from polytrain.errors import PolytrainError
from polytrain.families.common import drawing
from polytrain.migration.folders import result_shown_by
from polytrain.storage.contents import PREDICTIONS, Inventory, checksum_of
from polytrain.storage.paths import starts_with

CLASSES, DETECTIONS = "predictions.csv", "detections.json"
_MAKER = "polytrain predict"
_FIRST_BYTES = (
    rb'(\x89PNG|\xff\xd8).*%b|file,class,probability\r\n|\[(\]|\{"image_id": \d+, "file_name": )'
    % _MAKER.encode()
)
_MOST_STEM_BYTES = 224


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


def is_video(path: Path) -> bool:
    return path.name.lower().endswith(decoding.VIDEO_SUFFIXES)


def stems(paths: Sequence[Path], out: Path, endings: Sequence[str], others: Sequence[Path] = ()) -> list[str]:
    """One for each input, so that files of one name from two folders do not replace each other.

    `others` are the files that are read, where those are not `paths`.
    """
    chosen: dict[str, str] = {}
    for path in paths:
        whole = Path(path.name.removesuffix(".gz")).stem
        stem = first = whole if len(os.fsencode(whole)) <= _MOST_STEM_BYTES else whole[: _MOST_STEM_BYTES // 4]
        number = 1
        while stem.lower() in chosen:
            number += 1
            stem = f"{first}-{number}"
        chosen[stem.lower()] = stem
    inputs = {path.resolve() for path in others or paths}
    targets = [out / f"{stem}{ending}" for stem in chosen.values() for ending in endings]
    if clash := inputs & {target.resolve() for target in targets}:
        raise PolytrainError(f"A result would replace the input {min(clash)}. Choose another --out folder.")
    require_replaceable(out, *(target.name for target in targets))
    return list(chosen.values())


def require_replaceable(out: Path, *names: str) -> None:
    """Only an earlier result is replaced, and not once the user has corrected it."""
    earlier = Inventory(out, PREDICTIONS)
    for name in names:
        if os.path.lexists(file := out / name) and not (
            earlier.owns(name) if name in earlier.checksums else _looks_like_a_result(file, earlier.exists)
        ):
            raise PolytrainError(
                f"A result would replace {file}, which is no earlier result, or was edited since. Choose another --out "
                "folder."
            )


def _looks_like_a_result(file: Path, has_inventory: bool) -> bool:
    """For a file that no inventory lists, as after a kill."""
    if file.is_symlink() or not file.is_file():
        return False
    if file.name.endswith(".nii.gz"):
        return nifti.is_prediction(file)
    if starts_with(file, _FIRST_BYTES):
        return True
    return (
        not has_inventory and (main := result_shown_by(file)) is not None and _looks_like_a_result(main, False)
    )


@contextmanager
def writing_to(out: Path) -> Iterator[Path]:
    """Makes the folder. The files that are written to it meanwhile go into its inventory."""

    def stamps() -> set[tuple[str, int]]:
        with os.scandir(out) as entries:
            files = (entry for entry in entries if entry.is_file(follow_symlinks=False))
            return {(file.name, file.stat().st_mtime_ns) for file in files if not file.name.startswith(".")}

    try:
        out.mkdir(parents=True, exist_ok=True)
        before = stamps()
        try:
            yield out
        finally:
            inventory = Inventory(out, PREDICTIONS)
            if written := stamps() - before:
                for name, _ in written:
                    inventory.add(name, checksum_of(out / name))
                inventory.save()
    except OSError as error:
        raise PolytrainError(f"Cannot write to {out}: {error.strerror}. Choose another folder.") from None


def save_picture(path: Path, image: np.ndarray) -> None:
    # JPEG holds no longer side.
    step = max(image.shape) // 65_500 + 1
    Image.fromarray(image[::step, ::step]).save(path, quality=90, comment=_MAKER)


def save_mask(path: Path, mask: np.ndarray, maker: str = _MAKER) -> None:
    picture = Image.fromarray(mask.astype(np.uint16 if mask.max() > 255 else np.uint8))
    if picture.mode == "L":
        picture.putpalette(drawing.palette().tobytes())
    notes = PngInfo()
    notes.add_text("Software", maker)
    picture.save(path, pnginfo=notes)


class PictureWriter(ExitStack):
    """Writes `NAME-KIND.jpg` for an image, and `NAME-KIND.mp4` for the frames of a video."""

    def __init__(self, paths: Sequence[Path], out: Path, kind: str, others: Sequence[str] = ()) -> None:
        super().__init__()
        endings = [f"-{kind}.jpg", *others, *[f"-{kind}.mp4"] * any(map(is_video, paths))]
        self.stems = dict(zip(paths, stems(paths, out, endings), strict=True))
        self._out, self._kind = out, kind

    def save(self, prediction: Prediction, picture: np.ndarray) -> Path:
        name = f"{self.stems[prediction.file]}-{self._kind}"
        if prediction.frame is None:
            save_picture(file := self._out / f"{name}.jpg", picture)
            return file
        file = self._out / f"{name}.mp4"
        if prediction.frame == 0:
            self.close()
            self._add_frame = self.enter_context(_video(file, decoding.frame_rate(prediction.file)))
        self._add_frame(picture)
        return file


@contextmanager
def _video(file: Path, rate: Fraction) -> Iterator[Callable[[np.ndarray], None]]:
    import av

    with file.open("wb") as content, av.open(content, "w", "mp4") as video:
        stream = video.add_stream("h264", rate)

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
