"""Tries one call of a module, to see whether it may be made in parts and made again."""

import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from polytrain import ops
from polytrain.data.loading import generators
from polytrain.ops import Tensor
from polytrain.step.options import Precision
from polytrain.step.rollback import Rollback
from polytrain.step.splitting import OutOfMemory
from polytrain.step.whole_batch import pieces, rows
from polytrain.step.whole_batch.replica import Replica
from polytrain.step.whole_batch.rows import MOST_ROWS, Dependence
from polytrain.utils import tree
from polytrain.utils.tree import Tree


@dataclass(frozen=True)
class CallTrial:
    replica: Replica
    module: object
    call: Callable[[list[Tree], bool], Tree]
    """It takes the leaves of the arguments, and with the flag, runs in evaluation mode."""
    precision: Precision
    is_cut: Sequence[bool]
    """For each leaf, whether it has the rows."""
    lengths: Sequence[int]
    """Those of the parts that the call would be made in."""

    def is_pure(self, leaves: list[Tree], most_outputs: int | None) -> bool:
        """Whether it gives tensors with rows, gives the same again, and leaves nothing behind that a loss could read."""
        masked = self._are_masked(leaves)
        with self._trying(None, gradients=True):
            expected = self._copied(tree.leaves(self.call(self._copied(leaves), False)))
        with self._trying(None) as has_changed_more:
            try:
                # The first call may fill a cache.
                found = self.call(self._copied(leaves), False)
            except RuntimeError as error:
                self._raise_if_fatal(error)
                return False  # it takes gradients itself
            warm, given, position = self._rollback(), self._copied(leaves), _position()
            self.call(given, False)
            if warm.has_changed() or has_changed_more() or position != _position():
                return False
        # Keras's attention takes the masks off its inputs.
        if self._are_masked(given) != masked or (most_outputs is not None and len(expected) > most_outputs):
            return False
        has_rows = all(pieces.form_of(leaf) or isinstance(leaf, pieces.PLAIN) for leaf in expected)
        return has_rows and rows.are_close((found, given), (expected, leaves), self.precision)

    def dependence(self, leaves: list[Tree]) -> Dependence:
        """In evaluation mode."""
        # A model that squeezes its outputs cannot take a single row.
        tried = rows.whole_and_parts(self._count, 1 if 1 in self.lengths else self._count // 2)
        try:
            outputs = [tree.leaves(self._outputs(leaves, some, evaluating=True)) for some in tried]
        except Exception as error:
            self._raise_if_fatal(error)
            return Dependence.UNKNOWN
        return rows.dependence([list(filter(pieces.is_tensor, found)) for found in outputs], self.precision)

    def mixes_in_training(self, leaves: list[Tree]) -> bool:
        try:
            return rows.depends_on_other_rows(
                lambda some: self._outputs(leaves, some, evaluating=False), self._count, self.precision
            )
        except Exception as error:
            self._raise_if_fatal(error)
            return False

    @property
    def _count(self) -> int:
        """The rows to try. More than a part has may not fit in memory."""
        return min(MOST_ROWS, max(*self.lengths, 2))

    def _outputs(self, leaves: list[Tree], some: list[int], evaluating: bool) -> Tree:
        def taken(x: Tensor) -> Tensor:
            """From all over `x`, as neighbours may be copies of one sample."""
            stride = max(x.shape[0] // MOST_ROWS, 1)
            return ops.concat([x[row * stride % x.shape[0] :][:1] for row in some])

        pairs = zip(leaves, self.is_cut, strict=True)
        given = [self.replica.with_mask(taken, leaf) if is_cut else leaf for leaf, is_cut in pairs]
        with self._trying(False if evaluating else None):
            return self.call(given, evaluating)

    def _rollback(self) -> Rollback:
        return Rollback([self.module], self.replica.ignored(self.module))

    @contextmanager
    def _trying(self, training: bool | None, gradients: bool = False) -> Iterator[Callable[[], bool]]:
        before = self._rollback()
        try:
            with (
                generators.preserved({**generators.in_use(), **self.replica.random_sources()}),
                self.replica.trying(self.module, training, gradients) as has_changed_more,
            ):
                yield has_changed_more
        finally:
            before.restore()

    def _raise_if_fatal(self, error: Exception) -> None:
        if isinstance(error, OutOfMemory) or self.replica.is_fatal(error):
            raise error

    def _copied(self, leaves: list[Tree]) -> list[Tree]:
        """A module may change its inputs in place."""
        return [self.replica.copied(leaf) if pieces.is_tensor(leaf) else leaf for leaf in leaves]

    def _are_masked(self, leaves: list[Tree]) -> list[bool]:
        return [self.replica.mask_of(leaf) is not None for leaf in leaves]


def _position() -> bytes:
    """Of the generators of Python and NumPy."""
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))
