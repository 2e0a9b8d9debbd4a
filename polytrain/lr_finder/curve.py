"""The loss against the learning rate: what it suggests, and its picture."""

import io
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from polytrain.errors import PolytrainError, require_package
from polytrain.trackers.plots import draw_sweep

_FEWEST_STEPS = 10
_GAUSSIAN = np.exp(-0.5 * (np.arange(-8, 9) / 2) ** 2)


@dataclass(frozen=True, repr=False, eq=False)
class LRCurve:
    """What `Trainer.find_lr` measured. A notebook shows it as a picture."""

    rates: np.ndarray
    """The learning rate of each step that was taken."""
    losses: np.ndarray
    """The training loss of each step."""

    @cached_property
    def smoothed(self) -> np.ndarray:
        """The losses with the noise of single batches averaged out."""
        # The median keeps a loss that has exploded from leaking into the steps before it.
        steady = np.median(sliding_window_view(np.pad(self.losses, 2, "edge"), 5), axis=1)
        start = np.median(self.losses[: _FEWEST_STEPS // 2])
        smoothed = np.convolve(np.pad(np.minimum(steady, start + abs(start)), 8, "edge"), _GAUSSIAN, "valid")
        smoothed /= _GAUSSIAN.sum()
        return np.where(steady > start + abs(start), steady, smoothed)

    @cached_property
    def suggestion(self) -> float | None:
        """The rate at which the loss has made half of its fall, but at most a quarter of that where it is lowest.

        It is None if the loss did not clearly fall.
        """
        if len(self.losses) < _FEWEST_STEPS or (lowest := int(self.smoothed.argmin())) < _FEWEST_STEPS // 2:
            return None
        start = np.median(self.losses[: max(lowest // 4, 5)])
        fall = start - self.smoothed[lowest]
        noise = np.median(np.abs(np.diff(self.losses[: max(lowest, len(self.losses) // 2)])))
        if fall <= max(2 * noise, 0.01 * abs(start)):
            return None
        halfway = np.flatnonzero(self.smoothed[: lowest + 1] >= start - fall / 2).max(initial=0)
        return float(f"{min(self.rates[halfway], self.rates[lowest] / 4):.2g}")

    def draw(self) -> np.ndarray:
        """Returns the picture, as RGB values in uint8 of the shape (height, width, 3)."""
        return draw_sweep(self.rates, self.losses, self.smoothed, self.suggestion)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to `path`, whose ending, such as `.png`, chooses the format."""
        try:
            self._write(Path(path).expanduser())
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise PolytrainError(f"Cannot write {path}: {cause}. Give a path that ends in .png.") from None

    def _repr_png_(self) -> bytes:
        self._write(content := io.BytesIO(), "PNG")
        return content.getvalue()

    def _write(self, target: Path | io.BytesIO, format: str | None = None) -> None:
        require_package("PIL", "Saving the curve", "recipes")
        from PIL import Image

        Image.fromarray(self.draw()).save(target, format)

    def __repr__(self) -> str:
        return f"LRCurve(suggestion={self.suggestion}, steps={len(self.rates)})"
