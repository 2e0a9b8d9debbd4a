"""Cuts up images that are too large for a network to take at once."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from polytrain.data.samples import Sample
from polytrain.families.common.samples import View


class Tile(NamedTuple):
    outer: tuple[slice, slice]
    """What the network sees."""
    inner: tuple[slice, slice]
    """The part of the image that this tile answers for."""

    @property
    def within(self) -> tuple[slice, ...]:
        """Where `inner` lies in `outer`."""
        return tuple(
            slice(a.start - b.start, a.stop - b.start) for a, b in zip(self.inner, self.outer, strict=True)
        )


def tiles(size: Sequence[int], side: int | None, margin: int = 0) -> Iterator[Tile]:
    """The inner parts cover the image once. One that has no more pixels than a tile stays whole, unless it is very long."""
    if side is None or (size[0] * size[1] <= side**2 and max(size) <= 4 * side):
        side, margin = max(size), 0

    def along(length: int) -> Iterator[tuple[slice, slice]]:
        step = length if length <= side else side - 2 * margin
        for start in range(0, length, step):
            first = max(min(start - margin, length - side), 0) if margin else start
            yield slice(first, min(first + side, length)), slice(start, min(start + step, length))

    return (Tile((rows[0], columns[0]), (rows[1], columns[1])) for rows, columns in product(*map(along, size)))


class Tiled:
    """Samples with masks, of which the large ones come as several. Each pixel is still scored once."""

    def __init__(self, samples: View, side: int) -> None:
        self._samples, self._last = samples, (-1, Sample(np.zeros(0)))
        self._tiles = [(at, own) for at in range(len(samples)) for own in tiles(samples.image_size(at), side)]

    def __len__(self) -> int:
        return len(self._tiles)

    def __getitem__(self, index: int) -> Sample:
        at, tile = self._tiles[index]
        if (last := self._last)[0] != at:
            self._last = last = at, self._samples[at]
        sample: Any = last[1]
        return sample._replace(image=sample.image[tile.inner], mask=sample.mask[tile.inner])

    def names(self) -> list[str]:
        names = self._samples.names()
        return [names[at] for at, _ in self._tiles]
