"""Runs a network over inputs that are too large for it, in overlapping windows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import reduce
from itertools import product

import numpy as np

from polytrain.errors import PolytrainError, require_count, require_number


@dataclass(frozen=True)
class Windows:
    """Runs a model on overlapping windows of inputs that are too large for it. Pass it as
    `Loader(windows=...)`.

    The model's input and output must each be one channels-last array. The windows' outputs are blended with
    weights that fall towards their edges. An input that is smaller than a window is padded with zeros.

    Args:
        size: A window's size along each spatial axis.
        overlap: The share of its side by which a window overlaps the next, at the least.
        flips: Spatial axes, counted from 0. Each window is also run mirrored along each of them, and the
            outputs are averaged.
        margin: The number of cells at each end of an axis for which the model gives no output, as one number or
            one for each axis.

    Examples:
        >>> loader = data.Loader(np.ones((1, 20, 30, 3)), windows=data.Windows((16, 16)))
        >>> Trainer(nn.Conv2d(3, 2, 1)).predict(loader).shape
        (1, 20, 30, 2)
    """

    size: Sequence[int]
    _: KW_ONLY
    overlap: float = 0.5
    flips: Sequence[int] = ()
    margin: Sequence[int] | int = 0

    def __post_init__(self) -> None:
        require_number("The windows' overlap", self.overlap, below=1)
        for side in self._inner.tolist():
            require_count("Each side of a window, less its margins,", side)

    @property
    def _inner(self) -> np.ndarray:
        return np.subtract(self.size, np.multiply(2, self.margin))

    def first(self, inputs: np.ndarray) -> np.ndarray:
        """Returns the window at the first corner of the batch `inputs`, which shows the shape that the model is
        given.
        """
        return self._cut(inputs, [0] * len(self.size))

    def run(self, network: Callable[[np.ndarray], np.ndarray], inputs: np.ndarray) -> np.ndarray:
        """Returns the blended outputs for a batch. It holds only them and one window in memory.

        Args:
            network: A function from a batch of windows to their outputs, in NumPy.
            inputs: The batch of whole inputs.
        """
        self.first(inputs)
        sides, inner = inputs.shape[1:-1], self._inner
        ramps = [np.minimum(np.arange(n) + 1, n - np.arange(n)) for n in inner]
        starts = [self._starts(side, n) for side, n in zip(sides, inner, strict=True)]
        # The weights are a product over axes, so each axis is scaled to add up to 1 on its own.
        shares = [_shares(*axis) for axis in zip(sides, starts, ramps, strict=True)]
        total = None
        for corner in product(*starts):
            outputs = self._mirrored(network, self._cut(inputs, np.subtract(corner, self.margin).tolist()))
            if total is None:
                total = np.zeros((len(inputs), *sides, outputs.shape[-1]), outputs.dtype)
            weights = reduce(np.multiply.outer, [share[at] for share, at in zip(shares, corner, strict=True)])
            whole, part = overlap_of(corner, inner.tolist(), sides)
            total[:, *whole] += outputs[:, *part] * weights[..., None].astype(outputs.dtype)
        assert total is not None
        return total

    def _starts(self, side: int, size: int) -> list[int]:
        if side <= size:
            return [(side - size) // 2]
        count = math.ceil((side - size) / max(1, int(size * (1 - self.overlap)))) + 1
        return np.linspace(0, side - size, count).round().astype(int).tolist()

    def _cut(self, inputs: np.ndarray, corner: Sequence[int]) -> np.ndarray:
        if getattr(inputs, "ndim", 0) != len(self.size) + 2:
            raise PolytrainError(
                f"Windows of {tuple(self.size)} need each input as one array with those axes and channels."
            )
        window = np.zeros((len(inputs), *self.size, inputs.shape[-1]), inputs.dtype)
        whole, part = overlap_of(corner, self.size, inputs.shape[1:-1])
        window[:, *part] = inputs[:, *whole]
        return window

    def _mirrored(self, network: Callable[[np.ndarray], np.ndarray], window: np.ndarray) -> np.ndarray:
        axes = [(), *((axis + 1,) for axis in self.flips)]
        outputs = network(np.concatenate([np.flip(window, flipped) for flipped in axes]))
        if getattr(outputs, "shape", ())[1:-1] != tuple(self._inner):
            raise PolytrainError(
                f"For windows, the model must give one array with {tuple(self._inner.tolist())} cells a row."
            )
        return np.mean(
            [np.flip(part, flipped) for part, flipped in zip(np.split(outputs, len(axes)), axes, strict=True)],
            0,
        )


def overlap_of(
    corner: Sequence[int], size: Sequence[int], sides: Sequence[int]
) -> tuple[list[slice], list[slice]]:
    """Where a window at `corner` meets an array of `sides`: in the array, and in the window."""
    whole = [
        slice(max(at, 0), max(min(at + n, side), 0)) for at, n, side in zip(corner, size, sides, strict=True)
    ]
    return whole, [
        slice(met.start - at, max(met.stop, met.start) - at) for met, at in zip(whole, corner, strict=True)
    ]


def _shares(side: int, starts: Sequence[int], ramp: np.ndarray) -> dict[int, np.ndarray]:
    total, overlaps = np.zeros(side), {at: overlap_of([at], [len(ramp)], [side]) for at in starts}
    for (whole,), (part,) in overlaps.values():
        total[whole] += ramp[part]
    return {at: ramp[part] / total[whole] for at, ((whole,), (part,)) in overlaps.items()}
