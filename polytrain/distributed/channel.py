"""Gathers and broadcasts values over an engine that moves only arrays."""

from typing import TypeVar

import numpy as np

from polytrain.distributed import progress
from polytrain.distributed.messages import Incoming, Outgoing, as_bytes

T = TypeVar("T")

# An engine may copy what it is given, and may count in 32 bits.
_PIECE_BYTES = 2**24


class Channel:
    """A subclass sets `rank` and `size`, and moves the bytes."""

    rank: int
    size: int

    def gather(self, value: T) -> list[T]:
        """Each process's value, by rank. This one's is a copy too, so that a caller may merge into any of them."""
        progress.mark()
        outgoing = Outgoing(value)
        lengths = self._all_gather(as_bytes(np.array(len(outgoing.body), np.int64))).view(np.int64)[:, 0]
        rows = self._all_gather(np.frombuffer(bytearray(outgoing.body.ljust(lengths.max())), np.uint8))
        messages = [Incoming(row[:length].tobytes()) for row, length in zip(rows, lengths, strict=True)]
        for array, buffer in zip(outgoing.large, messages[self.rank].large, strict=True):
            buffer[:] = as_bytes(array)
        for root, message in enumerate(messages):
            for buffer in message.large:
                self._share(buffer, root)
        return [message.value() for message in messages]

    def broadcast(self, value: T) -> T:
        """The value of rank 0. Large arrays go from its memory straight into the others'."""
        progress.mark()
        if self.rank == 0:
            outgoing = Outgoing(value)
            head: list[np.ndarray] = [
                np.array(len(outgoing.body), np.int64),
                np.frombuffer(outgoing.body, np.uint8),
            ]
            for array in head + outgoing.large:
                self._share(as_bytes(array), 0)
            return value
        length = self._share(np.empty(8, np.uint8), 0).view(np.int64)[0]
        message = Incoming(self._share(np.empty(length, np.uint8), 0).tobytes())
        for buffer in message.large:
            self._share(buffer, 0)
        return message.value()

    def _share(self, buffer: np.ndarray, root: int) -> np.ndarray:
        for start in range(0, len(buffer), _PIECE_BYTES):
            self._broadcast(np.require(buffer[start : start + _PIECE_BYTES], None, "W"), root)
            progress.current.ticks += 1
        return buffer

    def _all_gather(self, row: np.ndarray) -> np.ndarray:
        """Each process's row of bytes, by rank. The rows have one length."""
        raise NotImplementedError

    def _broadcast(self, buffer: np.ndarray, root: int) -> None:
        """Overwrite the bytes with those of `root`."""
        raise NotImplementedError
