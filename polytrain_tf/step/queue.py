"""Several training steps in one call of a graph."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_tf.step.tracing import Function, Traced

_MOST_STEPS, _MOST_BYTES = 25, 32 * 2**20


class QueueResults(NamedTuple):
    """The results of one call, still on the device."""

    values: tf.Tensor
    steps: int
    form: Tree

    def read(self) -> list[Tree]:
        return [tree.with_leaves(self.form, row) for row in self.values.numpy()[: self.steps]]


class StepQueue:
    """Holds steps back until there are enough, their shapes change, or `flush` is called.

    The strategy flushes before it lets anything be read or changed, so a call ends wherever a hook looks.
    The number of steps is an input of the graph, so a short call needs no new one.
    """

    def __init__(
        self,
        step: Function,
        traced: Callable[[Function], Traced],
        dtype: np.dtype,
        keep: Callable[[QueueResults], None],
    ) -> None:
        self._step, self.call, self._dtype, self._keep = step, traced(self._trace), dtype, keep
        self._key: Hashable = None
        self._waiting = 0
        self._forms: dict[Hashable, Tree] = {}

    def add(self, static: Hashable, arrays: Tree, admits: Callable[[Hashable, Tree], bool] | None) -> bool:
        """Returns False for a step that is not taken, as `admits` does not want a graph for its shapes."""
        key = static, tree.signature(arrays)
        if key != self._key:
            self.flush()
            if admits is not None and not admits(static, arrays):
                return False
            size = sum(leaf.nbytes for leaf in tree.leaves(arrays))
            self._key, self._capacity = key, int(np.clip(_MOST_BYTES // size, 1, _MOST_STEPS))
            self._buffers = [
                np.zeros((self._capacity, *leaf.shape), leaf.dtype) for leaf in tree.leaves(arrays)
            ]
            self._stacked = tree.with_leaves(arrays, self._buffers)
        for buffer, leaf in zip(self._buffers, tree.leaves(arrays), strict=True):
            buffer[self._waiting] = leaf
        self._waiting += 1
        # The first step of a shape runs at once, so that compiling counts as warm-up and its errors come early.
        if self._waiting == self._capacity or key not in self._forms:
            self.flush()
        return True

    def forget(self) -> None:
        self.flush()
        self._forms.clear()
        self.call.forget()

    def flush(self) -> None:
        steps, self._waiting = self._waiting, 0
        if steps:
            values = self.call(self._key, (self._stacked, np.array(steps, np.int32)))
            self._keep(QueueResults(values, steps, self._forms[self._key]))

    def _trace(self, key: tuple[Hashable, Hashable], arguments: Tree) -> tf.Tensor:
        stacked, count = arguments

        def body(index: tf.Tensor, rows: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
            results = self._step(key[0], tree.map_leaves(lambda leaf: tf.gather(leaf, index), stacked))
            self._forms[key] = tree.map_leaves(lambda _: 0, results)
            return index + 1, rows.write(
                index, tf.stack([tf.cast(leaf, self._dtype) for leaf in tree.leaves(results)])
            )

        rows = tf.TensorArray(self._dtype, size=self._capacity)
        return tf.while_loop(lambda index, _: index < count, body, (0, rows), parallel_iterations=1)[1].stack()
