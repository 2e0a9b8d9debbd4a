"""Reads images, masks and lists as users' tools save them."""

import os
import re
import struct
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from polytrain.data.io import tiffs
from polytrain.data.listing import account, choices, copies, index
from polytrain.data.listing.faults import MissingFile
from polytrain.errors import DamagedFile, PolytrainError, warn
from polytrain.runs.folder import CHECKPOINTS, ENVIRONMENT
from polytrain.storage.contents import RUN, is_output, is_run
from polytrain.storage.paths import AnyPath

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".jpe")
IMAGE_SUFFIXES = (*JPEG_SUFFIXES, ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
UNREAD_SUFFIXES = (".jp2", ".jxl", ".avif", ".heic", ".heif", ".dcm", ".exr", ".tga", ".dng")
LIST_SUFFIXES = (".csv", ".tsv", ".json", ".xml", ".yaml", ".yml")
MOST_PIXELS = 80_000_000
MOST_LIST_BYTES = 256 * 2**20
SHEET_ENDING, SHEET_MAKER = "-samples.png", "polytrain sheet"

_DEEP_SUFFIXES = (".png", ".ppm", ".pgm", *tiffs.SUFFIXES)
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
    """A file of labels stands for the folder that it is in, or for the one above a folder of annotations."""
    given = Path(path).expanduser()
    if not (given.is_file() and given.suffix.lower() in LIST_SUFFIXES):
        return require_folder(given)
    is_apart = given.suffix.lower() in (".json", ".xml") and given.parent.name.lower() in (
        "annotations",
        "labels",
    )
    return given.parent.parent if is_apart else given.parent


def near_the_top(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """The files in `folder`, and then those one level down."""
    found = (
        own / name
        for own in (folder, *subfolders(folder))
        for name in sorted(os.listdir(own))  # noqa: PTH208
        if name.lower().endswith(suffixes) and not is_hidden(name)
    )
    return [path for path in found if path.is_file()]


def subfolders(folder: Path) -> list[Path]:
    """Those that may hold data. What polytrain wrote does not."""
    with os.scandir(folder) as entries:
        found = sorted(folder / own.name for own in entries if own.is_dir() and not is_hidden(own.name))
    return [path for path in found if not (is_output(path) or _is_copy(path) or _leads_up(path))]


def _leads_up(folder: Path) -> bool:
    return folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve())


def _is_copy(folder: Path) -> bool:
    if is_copy := not choices.current().keeps_repeats and copies.is_copied_folder(folder):
        account.leave_out([folder], "that folder is a copy or a backup")
    return is_copy


def same_spelling(name: str) -> str:
    """macOS stores an accent as a character of its own, and text files mostly do not."""
    return unicodedata.normalize("NFC", name)


def class_name(name: str) -> str:
    """A folder's name as text that any file can hold, whatever the locale. Bytes that are not UTF-8 are escaped."""
    return same_spelling(name.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def by_numbers(name: str) -> str:
    """A key that sorts the numbers in names by their value, so that 10 follows 9."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_sheet(path: Path) -> bool:
    """Whether it is a picture of samples that `data check` or a dry run drew."""
    with suppress(OSError):
        return SHEET_MAKER.encode() in AnyPath(str(path)).read(256)
    return False


def data_files(root: AnyPath) -> list[str]:
    """The paths below a folder on a disk or an object store, but for hidden files and those of runs."""
    paths = root.files()
    # Only likely folders are asked, as each question to an object store takes a while.
    marks = (f"/{RUN}", f"/{ENVIRONMENT}", f"/{CHECKPOINTS}/")
    folders = {path.rpartition(mark)[0] for path in paths for mark in marks if mark in path}
    runs = tuple(f"{folder}/" for folder in folders if is_run(root / folder))
    return [path for path in paths if not path.startswith(runs) and not any(map(is_hidden, path.split("/")))]


def walk(
    folder: Path, *, with_predictions: bool = False, with_copies: bool = False
) -> Iterator[tuple[str, list[str]]]:
    """Each folder with its files' names. Links are followed, but not to a folder that is reached without them.

    Runs below it are passed over, and so are the folders of `predict`, unless its masks may serve as labels.
    """
    is_own, top = is_run if with_predictions else is_output, folder.resolve()
    followed: set[Path] = set()

    def is_wanted(path: Path) -> bool:
        if path.is_symlink():
            target = path.resolve()
            if top.is_relative_to(target) or any(map(target.is_relative_to, (top, *followed))):
                account.leave_out([path], "that link leads to a folder which is read already")
                return False
            followed.add(target)
        return not is_own(path) and (with_copies or not _is_copy(path))

    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in sorted(folders) if not is_hidden(name) and is_wanted(Path(parent, name))]
        names = [name for name in names if not is_hidden(name)]
        yield parent, [own for own in names if not (own.endswith(SHEET_ENDING) and is_sheet(Path(parent, own)))]


def find_names(
    folder: Path,
    suffixes: tuple[str, ...] = IMAGE_SUFFIXES,
    *,
    with_predictions: bool = False,
    with_copies: bool = False,
    first_only: bool = False,
) -> list[str]:
    """The paths within `folder` of the files in and below it, in an order that is the same on every system.

    An unchanged copy such as `a (1).jpg` is left out, unless `with_copies` asks for it. An image that polytrain cannot
    read counts too, so that it is refused if it is a sample, unless a converted one has its name.
    """
    found: list[str] = []
    keeps_repeats = choices.current().keeps_repeats
    # Version 0.1.0 passed over these without a word, and its runs must find the samples that they had.
    doubtful = (".jfif", ".jpe", *UNREAD_SUFFIXES) if suffixes is IMAGE_SUFFIXES else ()
    for parent, names in walk(folder, with_predictions=with_predictions):
        wanted = [name for name in names if name.lower().endswith(suffixes + doubtful)]
        if first_only and (readable := [name for name in wanted if name.lower().endswith(suffixes)]):
            return readable[:1]
        if not with_copies and not keeps_repeats:
            wanted = without_copies(parent, wanted)
        inner = Path(parent).relative_to(folder).as_posix()
        found += wanted if inner == "." else [f"{inner}/{name}" for name in wanted]
    if odd := {name for name in found if name.lower().endswith(doubtful)}:
        stems = {PurePosixPath(name).stem for name in found if name not in odd}
        passed = {name for name in odd if keeps_repeats or first_only or PurePosixPath(name).stem in stems}
        found = [name for name in found if name not in passed]
    return sorted(found, key=same_spelling)


def without_copies(folder: str, names: list[str]) -> list[str]:
    siblings = set(names)
    copied = {name for name in names if copies.original_of(folder, name, siblings)}
    account.leave_out((Path(folder, name) for name in copied), "an unchanged copy adds nothing")
    return [name for name in names if name not in copied]


def find_files(folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES, **options: bool) -> list[Path]:
    return [folder / name for name in find_names(folder, suffixes, **options)]


def read_bytes(path: Path | AnyPath, limit: int, kind: str) -> bytes:
    file = path if isinstance(path, AnyPath) else AnyPath(str(path))
    try:
        if file.size() > limit:
            raise PolytrainError(f"{path} is over {limit // 2**20:,} MB, the limit for {kind}. Split it.")
        return file.read()
    except OSError as error:
        raise PolytrainError(f"Cannot read {path}: {error.strerror or 'it does not exist'}.") from None


def read_text(path: Path | AnyPath) -> str:
    try:
        text = read_bytes(path, MOST_LIST_BYTES, "a list").decode("utf-8-sig")
        if "\0" in text:
            raise UnicodeError
    except UnicodeError:
        raise PolytrainError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return same_spelling(text.replace("\r\n", "\n").replace("\r", "\n"))


def read_lines(path: Path | AnyPath) -> list[str]:
    """The lines that are not blank, without the spaces round them."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def read_class_names(path: Path | AnyPath) -> list[str]:
    # labelme's lists start with a name for the ignored label, which is no class.
    names = [line for line in read_lines(path) if line != "__ignore__" and not line.startswith("# ")]
    if not names:
        raise PolytrainError(f"{path} is empty. Write one class a line, in the order of the labels.")
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise PolytrainError(f"{path} names {name!r} {times} times. Give each class a name of its own.")
    return names


def _too_large(path: Path) -> PolytrainError:
    return PolytrainError(
        f"{path} has over {MOST_PIXELS:,} pixels, the limit for an image. Shrink it, or cut it into tiles."
    )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from PIL import Image

    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise _too_large(path)
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large(path) from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or is not an image"
        if path.name.lower().endswith(UNREAD_SUFFIXES):
            cause = f"polytrain does not read {path.suffix} files, which need converting to PNG or JPEG"
        raise DamagedFile(path, cause) from None


def _upright(image: Any) -> Any:
    from PIL import ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    return image


def _deep_tiff(path: Path) -> tiffs.Header | None:
    """Pillow reads few of those, and cuts the others down to 8 bits."""
    if not path.name.lower().endswith(tiffs.SUFFIXES) or not tiffs.is_tiff(path):
        return None
    if (found := tiffs.header(path)).height * found.width > MOST_PIXELS:
        raise _too_large(path)
    return None if found.is_ordinary else found


def image_size(path: Path) -> tuple[int, int]:
    """The height and width that `read_image` gives, from the header alone."""

    def read() -> bytes:
        if found := _deep_tiff(path):
            return struct.pack("<II", found.height, found.width)
        with _opened(path) as image:
            # Pillow would decode all of a PNG file to look for an orientation after its pixels.
            is_plain = image.format == "PNG" and not _mentions_orientation(path)
            is_turned = not is_plain and image.getexif().get(_ORIENTATION) in _QUARTER_TURNS
            return struct.pack("<II", *(image.size if is_turned else image.size[::-1]))

    return struct.unpack("<II", index.remembered("size", 8, path, read))


def _mentions_orientation(png: Path) -> bool:
    content = png.read_bytes()
    return not content.endswith(b"IEND\xaeB`\x82") or any(
        word in content for word in (b"eXIf", b"exif", b"xmp")
    )


def is_deep(path: Path) -> bool:
    """Whether 8-bit RGB would lose some of its bits or bands."""
    if _deep_tiff(path):
        return True
    with _opened(path) as image:
        return image.mode.startswith(("I", "F"))


def require_visible(path: Path) -> None:
    """Refuse a 16-bit image that is almost black in its highest 8 bits, which are all that RGB keeps."""

    def is_dark() -> bytes:
        with suppress(PolytrainError):  # reported when it is read as a sample
            if is_deep(path) and (pixels := read_bands(path)).dtype.kind != "f" and pixels.itemsize > 1:
                return bytes([bool(0 < pixels.max() < 2**12)])
        return b"\0"

    if path.name.lower().endswith(_DEEP_SUFFIXES) and index.remembered("dark", 1, path, is_dark)[0]:
        raise PolytrainError(
            f"{path} uses at most 12 of its 16 bits, and the run reads images as 8-bit RGB, in which it is almost black. "
            "Save it with 8 bits, or stretch its values to the whole range."
        )


def read_bands(path: Path) -> np.ndarray:
    """The values as the file stores them, upright, of the shape (height, width, bands)."""
    if path.name.lower().endswith(tiffs.SUFFIXES) and tiffs.is_tiff(path):
        _deep_tiff(path)
        return tiffs.read(path)
    with _opened(path) as image:
        pixels = np.asarray(_upright(image).convert("RGB") if image.mode in ("P", "CMYK") else _upright(image))
    return np.atleast_3d(pixels.astype(np.uint16) if pixels.dtype == np.int32 else pixels)


def thumbnail(path: Path, side: int) -> np.ndarray:
    """Grey and square, in uint8."""
    from PIL import Image

    if is_deep(path):
        grey = np.nan_to_num(read_bands(path)[..., 0].astype(np.float32).clip(-1e30, 1e30))
        small = np.asarray(Image.fromarray(grey).resize((side, side), Image.Resampling.BOX))
        return (255 * (small - small.min()) / (np.ptp(small) or 1)).astype(np.uint8)
    with _opened(path) as image:
        image.draft("L", (16 * side, 16 * side))
        image.info.pop("transparency", None)
        return np.asarray(_upright(image).convert("L").resize((side, side), Image.Resampling.BILINEAR))


def read_image(path: str | os.PathLike[str]) -> np.ndarray:
    """Reads an image file as RGB in uint8, of the shape (height, width, 3).

    The image is turned upright by its EXIF orientation. Grey, palette, RGBA, CMYK and 16-bit files are
    converted.

    Args:
        path: The file.

    Raises:
        PolytrainError: The file is damaged or too large, or it holds floating-point pixels.
    """
    if (found := _deep_tiff(Path(path))) and (found.dtype.kind == "f" or found.bands not in (1, 3, 4)):
        raise PolytrainError(
            f"{path} holds {found.bands} bands of {'floating-point' if found.dtype.kind == 'f' else found.dtype.name} "
            "pixels, which cannot be read as RGB. Save all images alike, and train with data.pixels=bands."
        )
    with _opened(Path(path)) as image:
        is_plain = image.format == "JPEG" and image.mode == "RGB" and image.getexif().get(_ORIENTATION, 1) == 1
        if is_plain and (pixels := _decode_jpeg(Path(path).read_bytes())) is not None:
            return pixels
        image = _upright(image)
        if image.mode.startswith("I"):
            if 0 < np.asarray(image).max() < 2**12:
                warn(
                    "Some 16-bit images use only their lowest 12 bits, and the highest 8 are read, so they come out "
                    "almost black. Stretch their values to the whole range, or train with data.pixels=bands."
                )
            # Pillow would clip 16-bit grey at 255.
            return np.repeat((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8)[..., None], 3, -1)
        if image.mode == "F":
            raise PolytrainError(
                f"{path} holds floating-point pixels of unknown range. Save it with 8 or 16 bits."
            )
        image.info.pop("transparency", None)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


class ImageReader:
    """What the readers of image files share."""

    _read_image: Callable[[Path], np.ndarray] = staticmethod(read_image)
    """A recipe replaces this for images that keep their bands."""

    def image_file(self, index: int) -> Path:
        """Returns the file of the image at `index`."""
        return self.paths[index]  # type: ignore[attr-defined]

    def image_size(self, index: int) -> tuple[int, int]:
        """Returns the height and width of the image at `index`, without decoding it."""
        return image_size(self.image_file(index))


def _decode_jpeg(content: bytes) -> np.ndarray | None:
    """The same pixels as Pillow's, without its two copies. OpenCV fills in a file that is cut short, so it gets none."""
    cv2 = opencv()
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    return cv2.imdecode(np.frombuffer(content, np.uint8), flags) if content.endswith(b"\xff\xd9") else None


def read_mask(path: str | os.PathLike[str], colours: Colours | None = None) -> np.ndarray:
    """Reads a mask as an array of class indices, of the shape (height, width).

    Args:
        path: A grey or palette image, whose values are the indices, a colour image, or one of SBD's `.mat`
            files.
        colours: The label of each `(red, green, blue)`, which a colour image needs.

    Raises:
        PolytrainError: The file is damaged, or it holds a colour that has no label.
    """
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

    def __init__(
        self,
        folder: Path,
        suffixes: tuple[str, ...] = IMAGE_SUFFIXES,
        *,
        with_predictions: bool = False,
        paths: list[Path] | None = None,
    ) -> None:
        if paths is None:
            paths = find_files(folder, suffixes, with_predictions=with_predictions, with_copies=True)
        self.folder, self.paths = folder, paths
        self._by_stem: dict[str, list[Path]] = {}
        self._known: set[Path] = set()
        self.add(paths)

    def add(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path not in self._known:
                self._known.add(path)
                self._by_stem.setdefault(same_spelling(path.stem), []).append(path)

    def find(self, name: str, named_in: Path) -> Path:
        """`name` may lack its suffix or have another, and its folders may be another machine's."""
        given = PurePosixPath(same_spelling(name.replace("\\", "/")))
        # Thousands of folders may each hold a file of this name.
        if (
            len(given.parts) > 1
            and named_in.parent / given not in self._known
            and self.folder / given in self._known
        ):
            return self.folder / given
        found = self._by_stem.get(given.stem if given.name not in self._by_stem else given.name)
        if not found:
            raise MissingFile(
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
