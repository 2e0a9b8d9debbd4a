"""Data that is on a GPU already, which stays there where the strategy takes it so."""

from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from polytrain.data.loading import generators
from polytrain.utils import tree
from polytrain.utils.arrays import as_numpy
from polytrain.utils.tree import Tree


@cache
def _adapter_for(kind: type) -> Any:
    adapters = (adapter for adapter in generators.loading_modules() if hasattr(adapter, "TENSOR_TYPE"))
    return next((adapter for adapter in adapters if issubclass(kind, adapter.TENSOR_TYPE)), None)


def is_on_device(leaf: Any) -> bool:
    adapter = _adapter_for(type(leaf))  # type: ignore[arg-type]
    return adapter is not None and adapter.is_on_device(leaf)


def has_any(batch: Tree) -> bool:
    return any(map(is_on_device, tree.leaves(batch)))


def converted(tensor: Any, float_type: np.dtype) -> Any:
    """As `to_array`, on the device."""
    return _adapter_for(type(tensor)).converted(tensor, float_type)  # type: ignore[arg-type]


def on_host(batch: Tree) -> Tree:
    """Waits for the device, if any of the batch is there."""
    if not has_any(batch):
        return batch
    return tree.map_leaves(lambda leaf: as_numpy(leaf) if is_on_device(leaf) else leaf, batch)


def copied(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy(order="K")
    return leaf.clone() if is_on_device(leaf) else leaf


class Downloads:
    """Gives batches to `consume` as NumPy arrays, in order and without waiting for the device.

    A batch on the host is consumed at once, and any other in the first call after its copy has arrived.
    """

    def __init__(self, consume: Callable[[Tree], None]) -> None:
        self._consume = consume
        self._pending: deque[tuple[Tree, list[Any]]] = deque()

    def __call__(self, batch: Tree) -> None:
        if not self._pending and not has_any(batch):
            return self._consume(batch)
        events = []

        def start(leaf: Any) -> Any:
            if not is_on_device(leaf):
                return copied(leaf)
            array, event = _adapter_for(type(leaf)).start_download(leaf)  # type: ignore[arg-type]
            events.append(event)
            return array

        self._pending.append((tree.map_leaves(start, batch), events))
        while self._pending and all(event.query() for event in self._pending[0][1]):
            self._consume(self._pending.popleft()[0])

    def finish(self) -> None:
        """Waits for the rest."""
        while self._pending:
            batch, events = self._pending.popleft()
            for event in events:
                event.synchronize()
            self._consume(batch)
