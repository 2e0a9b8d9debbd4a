"""Reads images, masks and lists as users' tools save them."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from polytrain.errors import DamagedFile, PolytrainError
from polytrain.runs.places import Place

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
MOST_PIXELS = 80_000_000
MOST_LIST_BYTES = 256 * 2**20

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)

Colours = dict[tuple[int, int, int], int]


@cache
def opencv() -> Any:
    import cv2

    # The loader has threads of its own.
    cv2.setNumThreads(0)
    return cv2


def require_folder(path: str | os.PathLike[str]) -> Path:
    folder = Path(path).expanduser()
    if not folder.is_dir():
        cause = "is a file" if folder.exists() else "does not exist"
        raise PolytrainError(f"The data folder {folder} {cause}. Give the folder that holds the data set.")
    return folder


def data_folder(path: str | os.PathLike[str]) -> Path:
    """A list of samples stands for the folder that it is in."""
    given = Path(path).expanduser()
    return (
        given.parent if given.is_file() and given.suffix.lower() in (".csv", ".tsv") else require_folder(given)
    )


def near_the_top(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """The files in `folder`, and then those one level down."""
    found = (path for pattern in ("*", "*/*") for path in sorted(folder.glob(pattern)))
    shown = (path for path in found if not any(map(is_hidden, path.relative_to(folder).parts)))
    return [path for path in shown if path.name.lower().endswith(suffixes) and path.is_file()]


def same_spelling(name: str) -> str:
    """macOS stores an accent as a character of its own, and text files mostly do not."""
    return unicodedata.normalize("NFC", name)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def find_files(folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[Path]:
    """The files in and below `folder`, in an order that is the same on every system."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not is_hidden(name)]
        found += [
            Path(parent, name) for name in names if name.lower().endswith(suffixes) and not is_hidden(name)
        ]
    return sorted(found, key=lambda path: same_spelling(path.as_posix()))


def read_bytes(path: Path | Place, limit: int, kind: str) -> bytes:
    file = path if isinstance(path, Place) else Place(str(path))
    try:
        if file.size() > limit:
            raise PolytrainError(f"{path} is over {limit // 2**20:,} MB, the limit for {kind}. Split it.")
        return file.read()
    except OSError as error:
        raise PolytrainError(f"Cannot read {path}: {error.strerror or 'it does not exist'}.") from None


def read_text(path: Path | Place) -> str:
    try:
        text = read_bytes(path, MOST_LIST_BYTES, "a list").decode("utf-8-sig")
        if "\0" in text:
            raise UnicodeError
    except UnicodeError:
        raise PolytrainError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return same_spelling(text.replace("\r\n", "\n").replace("\r", "\n"))


def read_lines(path: Path | Place) -> list[str]:
    """The lines that are not blank, without the spaces round them."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def read_class_names(path: Path | Place) -> list[str]:
    # labelme's lists start with a name for the ignored label, which is no class.
    names = [line for line in read_lines(path) if line != "__ignore__" and not line.startswith("# ")]
    if not names:
        raise PolytrainError(f"{path} is empty. Write one class a line, in the order of the labels.")
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise PolytrainError(f"{path} names {name!r} {times} times. Give each class a name of its own.")
    return names


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from PIL import Image

    too_large = (
        f"{path} has over {MOST_PIXELS:,} pixels, the limit for an image. Shrink it, or cut it into tiles."
    )
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise PolytrainError(too_large)
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise PolytrainError(too_large) from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or is not an image"
        raise DamagedFile(path, cause) from None


def _upright(image: Any) -> Any:
    from PIL import ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    return image


def image_size(path: Path) -> tuple[int, int]:
    """The height and width that `read_image` gives, from the header alone."""
    with _opened(path) as image:
        return image.size if image.getexif().get(_ORIENTATION) in _QUARTER_TURNS else image.size[::-1]


def read_image(path: str | os.PathLike[str]) -> np.ndarray:
    """RGB in uint8, turned upright by its EXIF orientation."""
    with _opened(Path(path)) as image:
        is_plain = image.format == "JPEG" and image.mode == "RGB" and image.getexif().get(_ORIENTATION, 1) == 1
        if is_plain and (pixels := _decode_jpeg(Path(path).read_bytes())) is not None:
            return pixels
        image = _upright(image)
        if image.mode.startswith("I"):
            # Pillow would clip 16-bit grey at 255.
            return np.repeat((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8)[..., None], 3, -1)
        if image.mode == "F":
            raise PolytrainError(
                f"{path} holds floating-point pixels of unknown range. Save it with 8 or 16 bits."
            )
        image.info.pop("transparency", None)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _decode_jpeg(content: bytes) -> np.ndarray | None:
    """The same pixels as Pillow's, without its two copies. OpenCV fills in a file that is cut short, so it gets none."""
    cv2 = opencv()
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    return cv2.imdecode(np.frombuffer(content, np.uint8), flags) if content.endswith(b"\xff\xd9") else None


def read_mask(path: str | os.PathLike[str], colours: Colours | None = None) -> np.ndarray:
    """Class indices. A palette image gives its indices, and a colour image is looked up in `colours`."""
    path = Path(path)
    if path.suffix.lower() == ".mat":
        return _read_sbd_mask(path)
    with _opened(path) as image:
        image = _upright(image)
        pixels = np.asarray(image.getchannel(0) if image.mode in ("LA", "PA") else image)
    if pixels.ndim == 2:
        return pixels.astype(np.uint8 if pixels.itemsize == 1 else np.int32, copy=False)
    if colours is not None:
        return _look_up(pixels[..., :3], colours, path)
    if (pixels[..., 1:3] != pixels[..., :1]).any():
        raise PolytrainError(
            f"{path} is a colour image, which holds no class indices. Save masks as palette or grey PNG files, or "
            "give each class's colour: data.colours=[[0,0,0],[128,0,0],...]."
        )
    return pixels[..., 0]


def _look_up(pixels: np.ndarray, colours: Colours, path: Path) -> np.ndarray:
    place_values = np.array([2**16, 2**8, 1])
    known = sorted(colours)
    codes, wanted = np.array(known) @ place_values, pixels @ place_values
    found = np.searchsorted(codes, wanted).clip(max=len(codes) - 1)
    if (unknown := codes[found] != wanted).any():
        raise PolytrainError(
            f"{path} holds the colour {pixels[unknown][0].tolist()}, which belongs to no class. Add it to "
            "data.colours or data.ignore_colours, or save the mask without smoothing."
        )
    return np.array([colours[colour] for colour in known], np.min_scalar_type(max(colours.values())))[found]


def _read_sbd_mask(path: Path) -> np.ndarray:
    from scipy.io import loadmat

    try:
        record = loadmat(path, variable_names=["GTcls"])["GTcls"]
        return np.ascontiguousarray(record["Segmentation"][0, 0], np.uint8)
    except Exception as error:  # scipy raises many kinds for a damaged file
        raise DamagedFile(
            path, f"it is damaged, or has no GTcls.Segmentation ({type(error).__name__})"
        ) from None


def _common_start(a: tuple[str, ...], b: tuple[str, ...]) -> int:
    return len(list(takewhile(bool, map(str.__eq__, a, b))))


class FileIndex:
    """Finds the files below a folder by the names that lists and annotations give them."""

    def __init__(self, folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> None:
        self.folder, self.paths = folder, find_files(folder, suffixes)
        self._by_stem: dict[str, list[Path]] = {}
        for path in self.paths:
            self._by_stem.setdefault(same_spelling(path.stem), []).append(path)

    def find(self, name: str, named_in: Path) -> Path:
        """`name` may lack its suffix or have another, and its folders may be another machine's."""
        given = PurePosixPath(same_spelling(name.replace("\\", "/")))
        found = self._by_stem.get(given.stem if given.name not in self._by_stem else given.name)
        if not found:
            raise PolytrainError(
                f"{named_in} names {given.stem if given.suffix == '.xml' else name!r}, but {self.folder} has no such "
                "file. Add the file, take the entry out, or say where images are with data.images=DIR."
            )

        def likeness(path: Path) -> tuple[int, bool, int, bool]:
            folders = _common_start(path.parts[-2::-1], given.parts[-2::-1])
            nearness = _common_start(path.parts, named_in.parts)
            # As val2017/ is in instances_val2017.json, or labels/val/ for images/val/.
            nearness += path.parent.name.lower() in f"{named_in.parent.name}/{named_in.name}".lower()
            return folders, path.name == given.name, nearness, "images" in path.parent.name.lower()

        *others, best = sorted(found, key=likeness) if len(found) > 1 else found
        if others and likeness(others[-1]) == likeness(best):
            raise PolytrainError(
                f"{named_in} names {name!r}, which may be {best} or {others[-1]}. Rename one of them."
            )
        return best
