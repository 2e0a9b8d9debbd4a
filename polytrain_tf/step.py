"""What one replica does in a training step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from polytrain import tree
from polytrain.errors import PolytrainError
from polytrain.losses.base import NO_GRADIENT, Weights, add_weights, counts_rows, normalise
from polytrain.nn import statistics
from polytrain.nn.twins import Built
from polytrain.program import Program
from polytrain.tree import Tree
from polytrain_tf import precision, variables
from polytrain_tf.layers import Pass
from polytrain_tf.optimizers import FusedOptimizer

AllReduce = Callable[[list[tf.Tensor]], list[tf.Tensor]]


Unread = tuple[dict[str, tf.Tensor], tf.Tensor, tf.Tensor | None]
"""A replica's part of each term, the gradient's norm and the loss scale."""


class Carry(NamedTuple):
    """What one micro-batch hands to the next."""

    totals: Weights
    statistics: list[tf.Tensor]
    """Batch norm's, from before the step, which a skipped step puts back."""
    terms: dict[str, tf.Tensor]
    gradients: dict[str, tf.Tensor]


class ReplicaStep:
    """A step is `begin`, `accumulate` for each micro-batch, and `finish`. Only the first and last communicate."""

    def __init__(
        self,
        program: Program,
        built: Built,
        current_pass: Pass,
        all_reduce: AllReduce | None,
        wide_type: tf.DType,
    ) -> None:
        self._program, self._built, self._pass = program, built, current_pass
        self._all_reduce, self._wide_type = all_reduce, wide_type
        self.optimizer = FusedOptimizer(program, built.tensors)
        self._statistics = [built.tensors[name] for name in built.running_statistics()]

    def forward(self, inputs: Tree) -> Tree:
        with precision.autocast(self._program.precision.half_type):
            outputs = self._built.root(inputs)
        self._built.require_buffers_in_place()
        return outputs

    def begin(self, targets: Sequence[Tree], live: Sequence[bool], rows: int | None) -> Carry:
        """`rows` is the size of the whole batch, if that is known."""
        assert self._program.loss is not None
        weights = [self._program.loss.weights(each) for each in targets]
        totals = add_weights(weights, live)
        if counts_rows(weights[0]) and rows is not None:
            totals = rows
        elif self._all_reduce is not None:
            own = [_as_type(weight, self._wide_type) for weight in tree.leaves(totals)]
            totals = tree.with_leaves(totals, tf.unstack(self._all_reduce([tf.stack(own)])[0]))
        if len(targets) > 1:
            # The totals pass from graph to graph.
            totals = tree.map_leaves(lambda weight: _as_type(weight, self._wide_type), totals)
        return Carry(totals, [tf.identity(variable) for variable in self._statistics], {}, {})

    def accumulate(
        self, carry: Carry, inputs: Tree, targets: Tree, live: bool, seed: tf.Tensor | None
    ) -> Carry:
        assert self._program.loss is not None
        self._pass.seed, self._pass.draws = seed, 0
        if self._all_reduce is not None:
            self._pass.pool = lambda x: statistics.pooled_moments(x, live, self._summed, self._wide_type)
        try:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(list(self.optimizer.parameters.values()))
                terms = normalise(self._program.loss.sums(self.forward(inputs), targets), carry.totals, live)
                loss = tf.add_n([tf.cast(term, self._program.dtype) for term in terms.values()])
                if (scale := self.optimizer.loss_scale(loss.dtype)) is not None:
                    loss *= scale
        finally:
            self._pass.seed = self._pass.pool = None
        found = zip(
            self.optimizer.parameters,
            tape.gradient(loss, list(self.optimizer.parameters.values())),
            strict=True,
        )
        gradients = {name: tf.convert_to_tensor(gradient) for name, gradient in found if gradient is not None}
        if not gradients:
            raise PolytrainError(NO_GRADIENT)
        return carry._replace(terms=_added(carry.terms, terms), gradients=_added(carry.gradients, gradients))

    def finish(self, carry: Carry, rates: tf.Tensor) -> Unread:
        """Reduce, clip and update."""
        gradients = carry.gradients
        if self._all_reduce is not None:
            gradients = dict(zip(gradients, self._all_reduce(list(gradients.values())), strict=True))
        norm = tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(gradient) for gradient in gradients.values()]))
        if (scale := self.optimizer.loss_scale(norm.dtype)) is not None:
            norm /= scale

        def put_back() -> None:
            for variable, value in zip(self._statistics, carry.statistics, strict=True):
                variables.assign_here(variable, value)

        finite = tf.math.is_finite(norm)
        tf.cond(finite, lambda: self.optimizer.update(gradients, norm, scale, rates), put_back)
        self.optimizer.adjust_scale(scale, ~finite)
        return carry.terms, norm, scale

    def _summed(self, x: tf.Tensor) -> tf.Tensor:
        all_reduce = self._all_reduce
        assert all_reduce is not None

        @tf.custom_gradient
        def summed(x: tf.Tensor) -> tuple[tf.Tensor, Any]:
            return all_reduce([x])[0], lambda gradient: all_reduce([gradient])[0]

        return summed(x)


def _as_type(value: Any, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(value, dtype) if tf.is_tensor(value) else tf.constant(value, dtype)


def _added(before: dict[str, tf.Tensor], new: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    return before | {name: before[name] + value if name in before else value for name, value in new.items()}
