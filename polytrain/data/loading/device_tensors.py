"""Data that is on a GPU already, which stays there where the strategy takes it so."""

from collections import deque
from collections.abc import Callable

import numpy as np

from polytrain.data.loading.frameworks import DeviceTensors, Transfer, tensors_of
from polytrain.utils import tree
from polytrain.utils.tree import Tree


def as_numpy(value: Tree) -> np.ndarray:
    """Of whatever holds numbers, which may be a tensor or a list of them."""
    if tensors := tensors_of(type(value)):
        return tensors.to_numpy(value)
    return np.asarray([as_numpy(row) for row in value] if _holds_tensors(value) else value)


def _holds_tensors(value: object) -> bool:
    if not isinstance(value, (list, tuple)) or not value:
        return False
    return tensors_of(type(value[0])) is not None or _holds_tensors(value[0])


def is_dense(leaf: Tree) -> bool:
    """Whether it is an ordinary tensor of a framework, on any device."""
    tensors = tensors_of(type(leaf))
    return tensors is not None and tensors.is_dense(leaf)


def _on_device(leaf: Tree) -> DeviceTensors | None:
    """For a tensor on a GPU, its framework's functions."""
    tensors = tensors_of(type(leaf))
    return tensors if tensors is not None and tensors.is_on_device(leaf) else None


def is_on_device(leaf: Tree) -> bool:
    return type(leaf) is not np.ndarray and _on_device(leaf) is not None


def has_any(batch: Tree) -> bool:
    return any(map(is_on_device, tree.leaves(batch)))


def on_host(batch: Tree) -> Tree:
    """Waits for the device, if any of the batch is there."""
    if not has_any(batch):
        return batch
    return tree.map_leaves(lambda leaf: as_numpy(leaf) if is_on_device(leaf) else leaf, batch)


def copied(leaf: Tree) -> Tree:
    if isinstance(leaf, np.ndarray):
        return leaf.copy(order="K")
    return tensors.copied(leaf) if (tensors := _on_device(leaf)) else leaf


class Downloads:
    """Gives batches to `consume` as NumPy arrays, in order and without waiting for the device.

    A batch on the host is consumed at once, and any other in the first call after its copy has arrived.
    """

    def __init__(self, consume: Callable[[Tree], None]) -> None:
        self._consume = consume
        self._pending: deque[tuple[Tree, list[Transfer]]] = deque()

    def __call__(self, batch: Tree) -> None:
        if not self._pending and not has_any(batch):
            return self._consume(batch)
        transfers = []

        def start(leaf: Tree) -> Tree:
            if (tensors := _on_device(leaf)) is None:
                return copied(leaf)
            array, transfer = tensors.start_download(leaf)
            transfers.append(transfer)
            return array

        self._pending.append((tree.map_leaves(start, batch), transfers))
        while self._pending and all(transfer.query() for transfer in self._pending[0][1]):
            self._consume(self._pending.popleft()[0])

    def finish(self) -> None:
        """Waits for the rest."""
        while self._pending:
            batch, transfers = self._pending.popleft()
            for transfer in transfers:
                transfer.synchronize()
            self._consume(batch)
