"""Reads images and masks as users' tools save them."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from polytrain.data.io import tiffs
from polytrain.data.io.cache import FileCache
from polytrain.data.io.libraries import library, opencv
from polytrain.errors import DamagedFile, PolytrainError, warn
from polytrain.storage.paths import Location

if TYPE_CHECKING:
    from PIL.Image import Image

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".jpe")
IMAGE_SUFFIXES = (*JPEG_SUFFIXES, ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
UNREAD_SUFFIXES = (".jp2", ".jxl", ".avif", ".heic", ".heif", ".dcm", ".exr", ".tga", ".dng")
MOST_PIXELS = 80_000_000

_DEEP_SUFFIXES = (".png", ".ppm", ".pgm", *tiffs.SUFFIXES)
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)

Colours = dict[tuple[int, int, int], int]


def _too_large(path: Path) -> PolytrainError:
    return PolytrainError(f"{path} has over {MOST_PIXELS:,} pixels, the limit for an image. Shrink or tile it.")


@contextmanager
def _opened(path: Path) -> Iterator["Image"]:
    pillow = library("PIL.Image")
    try:
        with pillow.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise _too_large(path)
            yield image
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
        raise _too_large(path) from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or is not an image"
        if path.name.lower().endswith(UNREAD_SUFFIXES):
            cause = f"polytrain does not read {path.suffix} files, which need converting to PNG or JPEG"
        raise DamagedFile(path, cause) from None


def _upright(image: "Image") -> "Image":
    library("PIL.ImageOps").exif_transpose(image, in_place=True)
    image.info.pop("transparency", None)
    return image


def _deep_tiff(path: Path) -> tiffs.TiffHeader | None:
    """Pillow reads few of those, and cuts the others down to 8 bits."""
    if not tiffs.is_tiff(path):
        return None
    if (header := tiffs.header(path)).height * header.width > MOST_PIXELS:
        raise _too_large(path)
    return None if header.is_ordinary else header


def image_size(path: Path, cache: FileCache) -> tuple[int, int]:
    """The height and width that `read_image` gives, from the header alone."""

    def read() -> bytes:
        if header := _deep_tiff(path):
            return struct.pack("<II", header.height, header.width)
        with _opened(path) as image:
            # Pillow would decode all of a PNG file to look for an orientation after its pixels.
            is_plain = image.format == "PNG" and not _mentions_orientation(path.read_bytes())
            is_turned = not is_plain and image.getexif().get(_ORIENTATION) in _QUARTER_TURNS
            return struct.pack("<II", *(image.size if is_turned else image.size[::-1]))

    return struct.unpack("<II", cache.get("size", path, read))


def _mentions_orientation(png: bytes) -> bool:
    return not png.endswith(b"IEND\xaeB`\x82") or any(word in png for word in (b"eXIf", b"exif", b"xmp"))


def is_deep(path: Path) -> bool:
    """Whether 8-bit RGB would lose some of its bits or bands."""
    if _deep_tiff(path):
        return True
    with _opened(path) as image:
        return image.mode.startswith(("I", "F"))


def require_visible(path: Path, cache: FileCache) -> None:
    """Refuses a 16-bit image that is almost black in its highest 8 bits, which are all that RGB keeps."""

    def is_dark() -> bytes:
        with suppress(PolytrainError):  # reported when it is read as a sample
            if is_deep(path) and (pixels := read_bands(path)).dtype.kind != "f" and pixels.itemsize > 1:
                return bytes([bool(0 < pixels.max() < 2**12)])
        return b"\0"

    if path.name.lower().endswith(_DEEP_SUFFIXES) and cache.get("dark", path, is_dark)[0]:
        raise PolytrainError(
            f"{path} uses at most 12 of its 16 bits, and the run reads images as 8-bit RGB, in which it is almost black. "
            "Save it with 8 bits, or stretch its values to the whole range."
        )


def read_bands(path: Path) -> np.ndarray:
    """The values as the file stores them, upright, of the shape (height, width, bands)."""
    if _deep_tiff(path) or tiffs.is_tiff(path):
        return tiffs.read(path)
    with _opened(path) as image:
        pixels = np.asarray(_upright(image).convert("RGB") if image.mode in ("P", "CMYK") else _upright(image))
    return np.atleast_3d(pixels.astype(np.uint16) if pixels.dtype == np.int32 else pixels)


def thumbnail(path: Path, side: int) -> np.ndarray:
    """Grey and square, in uint8."""
    pillow = library("PIL.Image")
    if is_deep(path):
        grey = np.nan_to_num(read_bands(path)[..., 0].astype(np.float32).clip(-1e30, 1e30))
        small = np.asarray(pillow.fromarray(grey).resize((side, side), pillow.Resampling.BOX))
        return (255 * (small - small.min()) / (np.ptp(small) or 1)).astype(np.uint8)
    with _opened(path) as image:
        image.draft("L", (16 * side, 16 * side))
        return np.asarray(_upright(image).convert("L").resize((side, side), pillow.Resampling.BILINEAR))


def read_image(path: Location) -> np.ndarray:
    """Reads an image file as RGB in uint8, of the shape (height, width, 3).

    The image is turned upright by its EXIF orientation. Grey, palette, RGBA, CMYK and 16-bit files are
    converted.

    Args:
        path: The file.

    Raises:
        PolytrainError: The file is damaged or too large, or it holds floating-point pixels.
    """
    path = Path(path)
    if (header := _deep_tiff(path)) and (header.dtype.kind == "f" or header.bands not in (1, 3, 4)):
        raise PolytrainError(
            f"{path} holds {header.bands} bands of {'floating-point' if header.dtype.kind == 'f' else header.dtype.name} "
            "pixels, which cannot be read as RGB. Save all images alike, and train with data.pixels=bands."
        )
    with _opened(path) as image:
        is_plain = image.format == "JPEG" and image.mode == "RGB" and image.getexif().get(_ORIENTATION, 1) == 1
        if is_plain and (pixels := _decode_jpeg(path.read_bytes())) is not None:
            return pixels
        if (image := _upright(image)).mode.startswith("I"):
            if 0 < np.asarray(image).max() < 2**12:
                warn(
                    "Some 16-bit images use only their lowest 12 bits, and the highest 8 are read, so they come out "
                    "almost black. Stretch their values to the whole range, or train with data.pixels=bands."
                )
            # Pillow would clip 16-bit grey at 255.
            return np.repeat((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8)[..., None], 3, -1)
        if image.mode == "F":
            raise PolytrainError(f"{path} holds floating-point pixels of unknown range. Use 8 or 16 bits.")
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _decode_jpeg(content: bytes) -> np.ndarray | None:
    """The same pixels as Pillow's, without its two copies. OpenCV fills in a file that is cut short, so it gets none."""
    cv2 = opencv()
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    return cv2.imdecode(np.frombuffer(content, np.uint8), flags) if content.endswith(b"\xff\xd9") else None


def read_mask(path: Location, colours: Colours | None = None) -> np.ndarray:
    """Reads a mask as an array of class indices, of the shape (height, width).

    Args:
        path: A grey or palette image, whose values are the indices, a colour image, or one of SBD's `.mat`
            files.
        colours: The label of each `(red, green, blue)`, which a colour image needs.

    Raises:
        PolytrainError: The file is damaged, or it holds a colour that has no label.
    """
    if (path := Path(path)).suffix.lower() == ".mat":
        return _read_sbd_mask(path)
    with _opened(path) as image:
        pixels = np.asarray(_upright(image).getchannel(0) if image.mode in ("LA", "PA") else _upright(image))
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
    known, place_values = sorted(colours), np.array([2**16, 2**8, 1])
    codes, wanted = np.array(known) @ place_values, pixels @ place_values
    found = np.searchsorted(codes, wanted).clip(max=len(codes) - 1)
    if (unknown := codes[found] != wanted).any():
        raise PolytrainError(
            f"{path} holds the colour {pixels[unknown][0].tolist()}, which belongs to no class. Add it to "
            "data.colours or data.ignore_colours, or save the mask without smoothing."
        )
    return np.array([colours[colour] for colour in known], np.min_scalar_type(max(colours.values())))[found]


def _read_sbd_mask(path: Path) -> np.ndarray:
    loadmat = library("scipy.io").loadmat
    try:
        record = loadmat(path, variable_names=["GTcls"])["GTcls"]
        return np.ascontiguousarray(record["Segmentation"][0, 0], np.uint8)
    except Exception:  # scipy raises many kinds for a damaged file
        raise DamagedFile(path, "it is damaged, or has no GTcls.Segmentation") from None
