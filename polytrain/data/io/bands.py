"""Images that keep their depth and their bands, and are standardised by the training data's statistics."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from polytrain.data.io.images import read_bands
from polytrain.errors import DamagedFile, PolytrainError

_MOST_PIXELS_MEASURED = 2**18
# GIS tools mark missing data with the type's lowest number.
NO_DATA = 1e30


def type_name(dtype: np.dtype) -> str:
    return "float32" if dtype.kind == "f" else dtype.name


@dataclass(frozen=True)
class Bands:
    """Reads a file as float32, with `(value - mean) / std` in each band. A missing value becomes 0."""

    dtype: str
    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, path: Path) -> np.ndarray:
        raw = read_bands(path)
        _require_alike(path, raw, self.dtype, len(self.mean))
        return self.standardised(raw)

    def standardised(self, raw: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            pixels = (raw.astype(np.float32) - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
            if raw.dtype.kind == "f":
                pixels[~(np.abs(raw) < NO_DATA)] = 0
        return pixels

    @staticmethod
    def measured(paths: Sequence[Path]) -> "Bands":
        values: list[np.ndarray] = []
        for path in paths:
            try:
                raw = read_bands(path)
            except DamagedFile:
                continue  # reported, or skipped, when it is read as a sample
            if not values:
                dtype, count = type_name(raw.dtype), raw.shape[-1]
            _require_alike(path, raw, dtype, count)
            pixels = raw.reshape(-1, count)[:: raw.size // _MOST_PIXELS_MEASURED + 1].astype(np.float64)
            is_known = np.abs(pixels) < NO_DATA
            pixels[~is_known] = 0
            values.append(np.stack([is_known.sum(0), pixels.sum(0), np.square(pixels).sum(0)]))
        if not values:
            raise DamagedFile(paths[0], "it is damaged, or is not an image")
        counts, sums, squares = np.sum(values, 0)
        mean = sums / np.maximum(counts, 1)
        std = np.sqrt(np.maximum(squares / np.maximum(counts, 1) - mean**2, 0))
        std = np.where(std > 1e-6 * np.abs(mean), std, 1)
        return Bands(dtype, *([float(f"{value:.8g}") for value in column] for column in (mean, std)))


def _require_alike(path: Path, raw: np.ndarray, dtype: str, count: int) -> None:
    if (type_name(raw.dtype), raw.shape[-1]) != (dtype, count):
        found = f"{path} has {raw.shape[-1]} bands of {raw.dtype.name}"
        raise PolytrainError(f"{found}, and the run's images have {count} of {dtype}. Save them all alike.")
