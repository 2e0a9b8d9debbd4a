"""Watches the operations of a loss for outputs and targets that are broadcast against each other."""

from collections.abc import Callable, Sequence
from itertools import product

import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from polytrain.losses.broadcasting import refuse_crossed_rows
from polytrain.nn import sizes
from polytrain.utils import tree
from polytrain.utils.tree import Tree

_Recorded = tuple[Sequence[tf.Tensor], Sequence[tf.Tensor]]
"""Its inputs and its results."""


class BroadcastCheck:
    """Calls a loss, and checks each trace of it, or else the first eager call that has several rows."""

    def __init__(self, sums: Callable[[Tree, Tree], Tree]) -> None:
        self._sums, self._was_checked = sums, False

    def __call__(self, outputs: Tree, targets: Tree) -> Tree:
        if self._was_checked and tf.executing_eagerly():
            return self._sums(outputs, targets)
        operations: list[_Recorded] = []

        def record(
            kind: str,
            inputs: Sequence[tf.Tensor],
            attrs: object,
            results: Sequence[tf.Tensor],
            *_: object,
            **__: object,
        ) -> None:
            if tf.compat.as_str(kind) not in ("Shape", "Size", "Rank"):
                operations.append((inputs, results))

        op_callbacks.add_op_callback(record)
        try:
            sums = self._sums(outputs, targets)
        finally:
            op_callbacks.remove_op_callback(record)
        # A graph for any number of rows comes after others, which were checked.
        if isinstance(rows := sizes.rows(targets), int):
            _check(operations, outputs, targets)
            self._was_checked = rows > 1
        return sums


def _check(operations: list[_Recorded], outputs: Tree, targets: Tree) -> None:
    rows = tree.count_rows(targets)
    from_outputs, from_targets = (set(map(id, tree.leaves(part))) for part in (outputs, targets))
    for inputs, results in operations:
        of_outputs = [tensor for tensor in inputs if id(tensor) in from_outputs]
        of_targets = [tensor for tensor in inputs if id(tensor) in from_targets]
        for three in product(of_outputs, of_targets, results):
            if all(tensor.shape.rank is not None for tensor in three):
                output, target, result = (tuple(tensor.shape) for tensor in three)
                refuse_crossed_rows(output, target, result, rows)
        if of_outputs or of_targets:
            (from_outputs if of_outputs else from_targets).update(map(id, results))
