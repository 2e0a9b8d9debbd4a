"""Reads the TIFF files of microscopes and satellites, which have more depth or more bands than a photograph."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from polytrain.data.io.libraries import library
from polytrain.errors import DamagedFile, PolytrainError
from polytrain.storage.paths import starts_with

SUFFIXES = (".tif", ".tiff")
_MOST_VALUES = 2**30
_GREY, _RGB = (0, 1), 2


class TiffHeader(NamedTuple):
    height: int
    width: int
    bands: int
    dtype: np.dtype
    is_ordinary: bool
    """Whether it has 8 bits or fewer, and is a picture in grey or in colour, perhaps with transparency."""


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, TiffHeader, int | None, int]]:
    """The file's main image, its header, the axis of its bands, and its orientation."""
    tifffile = library("tifffile")
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    try:
        with tifffile.TiffFile(path) as file:
            series, page = file.series[0], file.series[0].keyframe
            every = zip(series.axes, series.shape, strict=True)
            sized = [(axis, side) for axis, side in every if side > 1 or axis in "YX"]
            axes, sides = [axis for axis, _ in sized], [side for _, side in sized]
            if len(sides) > 3 or math.prod(sides) > _MOST_VALUES:
                raise PolytrainError(
                    f"{path} has the shape {tuple(sides)}. An image has two sides and its bands, and at most "
                    f"{_MOST_VALUES:,} values. Save each plane or tile in a file of its own."
                )
            named = [axes.index(axis) for axis in "SC" if axis in axes]
            axis = None if len(sides) < 3 else named[0] if named else 0 if sides[0] <= sides[2] else 2
            bands = 1 if axis is None else sides.pop(axis)
            orientation = int(page.tags.valueof("Orientation", 1))
            is_picture = bands == page.samplesperpixel and (
                page.photometric not in (*_GREY, _RGB)
                or (bands - sum(map(bool, page.extrasamples)) in (1, 3) and bands <= 4)
            )
            height, width = sides[::-1] if orientation > 4 else sides
            is_ordinary = series.dtype.itemsize == 1 and series.dtype.kind in "ub" and is_picture
            yield series, TiffHeader(height, width, bands, series.dtype, is_ordinary), axis, orientation
    except (PolytrainError, MemoryError):
        raise
    except Exception as error:  # the codecs have errors of their own
        raise DamagedFile(path, getattr(error, "strerror", None) or "it is damaged, or is no image") from None


def is_tiff(path: Path) -> bool:
    """A file may have another format than its name says."""
    return path.name.lower().endswith(SUFFIXES) and starts_with(path, b"II|MM")


def header(path: Path) -> TiffHeader:
    with _opened(path) as (_, found, _, _):
        return found


def read(path: Path) -> np.ndarray:
    """Upright, with the bands last."""
    with _opened(path) as (series, found, axis, orientation):
        sides = [found.width, found.height] if orientation > 4 else [found.height, found.width]
        sides.insert(2 if axis is None else axis, found.bands)
        pixels = np.moveaxis(series.asarray(maxworkers=1).reshape(sides), 2 if axis is None else axis, 2)
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
