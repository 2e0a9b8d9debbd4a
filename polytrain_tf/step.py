"""What one replica does in a training step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from polytrain import tree
from polytrain.errors import PolytrainError
from polytrain.losses.base import NO_GRADIENT, Weights, add_weights, counts_rows, normalise
from polytrain.native.optimizers import NativeOptimizer
from polytrain.nn import statistics
from polytrain.nn.twins import Built
from polytrain.program import Program
from polytrain.tree import Tree
from polytrain.turns import no_gradient, turns
from polytrain_tf import precision, variables
from polytrain_tf.layers import Pass
from polytrain_tf.native import KerasOnTensorFlow, ModuleModel
from polytrain_tf.optimizers import FusedOptimizer
from polytrain_tf.updates import KerasUpdate, Update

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
        self, program: Program, built: Built, current_pass: Pass, all_reduce: AllReduce | None
    ) -> None:
        self._program, self._built, self._pass, self._all_reduce = program, built, current_pass, all_reduce
        self.updates: dict[str, Update] = {
            name: KerasUpdate(part, built, all_reduce is not None)
            if isinstance(part.optimizer, NativeOptimizer)
            else FusedOptimizer(part, built.tensors)
            for name, part in program.parts.items()
        }
        self._statistics = [built.tensors[name] for name in built.running_statistics()]

    def forward(self, inputs: Tree) -> Tree:
        with self._passing():
            outputs = self._built.network(inputs)
        self._built.require_buffers_in_place()
        return tree.map_leaves(precision.widened, outputs)

    def _passing(self) -> AbstractContextManager[Any]:
        half_type, model = self._program.precision.half_type, self._built
        if not isinstance(model, (KerasOnTensorFlow, ModuleModel)):
            return precision.autocast(half_type)
        # Each turn of a step draws afresh.
        self._pass.draws += 1 << 20
        return model.passing(
            half_type, None if self._pass.seed is None else tf.add(self._pass.seed, [0, self._pass.draws])
        )

    @contextmanager
    def _training(
        self, live: bool, seed: tf.Tensor | None, persistent: bool = False
    ) -> Iterator[tf.GradientTape]:
        self._pass.seed, self._pass.draws = seed, 0
        if self._all_reduce is not None:
            self._pass.pool = lambda x: statistics.pooled_moments(
                x, live, self._summed, precision.available(tf.float64)
            )
        try:
            with tf.GradientTape(persistent, watch_accessed_variables=False) as tape:
                tape.watch([own for update in self.updates.values() for own in update.parameters.values()])
                yield tape
        finally:
            self._pass.seed = self._pass.pool = None

    def begin(self, targets: Sequence[Tree], live: Sequence[bool], rows: int | None) -> Carry:
        """`rows` is the size of the whole batch, if that is known."""
        weights, wide_type = (
            [self._program.loss_weights(each) for each in targets],
            precision.available(tf.float64),
        )
        totals = add_weights(weights, live)
        if counts_rows(weights[0]) and rows is not None:
            totals = rows
        elif self._all_reduce is not None:
            own = [_as_type(weight, wide_type) for weight in tree.leaves(totals)]
            totals = tree.with_leaves(totals, tf.unstack(self._all_reduce([tf.stack(own)])[0]))
        if len(targets) > 1:
            # The totals pass from graph to graph.
            totals = tree.map_leaves(lambda weight: _as_type(weight, wide_type), totals)
        return Carry(totals, [tf.identity(variable) for variable in self._statistics], {}, {})

    def accumulate(
        self, carry: Carry, inputs: Tree, targets: Tree, live: bool, seed: tf.Tensor | None
    ) -> Carry:
        assert self._program.loss is not None
        with self._training(live, seed) as tape:
            terms = normalise(self._program.loss.sums(self.forward(inputs), targets), carry.totals, live)
            loss = self._scaled("", list(terms.values()))
        if not (gradients := self._gradients("", tape, loss)):
            raise PolytrainError(NO_GRADIENT)
        return carry._replace(terms=_added(carry.terms, terms), gradients=_added(carry.gradients, gradients))

    def finish(self, carry: Carry, rates: tf.Tensor) -> Unread:
        """Reduce, clip and update."""
        norm, scale = self.updates[""].step(self._reduced(carry.gradients), rates)
        self._put_back_unless_finite(carry, norm)
        return carry.terms, norm, scale

    def take_turns(
        self, carry: Carry, pair: tuple[Tree, Tree], live: bool, seed: tf.Tensor | None, rates: tf.Tensor
    ) -> Unread:
        """A step of the user's own, in place of `accumulate` and `finish`."""
        terms, outcomes = carry.terms, []
        with self._training(live, seed, persistent=True) as tape:
            for name, share in turns(self._program, self._built.root, pair, carry.totals, live, self._passing):
                loss, terms = self._scaled(name, [share]), _added(terms, {name: precision.widened(share)})
                with tape.stop_recording():
                    if not (gradients := self._gradients(name, tape, loss)):
                        raise no_gradient(name)
                    outcomes.append(
                        self.updates[name].step(self._reduced(gradients), rates[self._program.rates_of(name)])
                    )
        norms, scales = zip(*outcomes, strict=True)
        self._put_back_unless_finite(carry, norm := tf.norm(tf.stack(norms)))
        return terms, norm, None if scales[0] is None else tf.reduce_min(scales)

    def _scaled(self, optimizer: str, terms: list[tf.Tensor]) -> tf.Tensor:
        loss = tf.add_n([tf.cast(term, self._program.dtype) for term in terms])
        return loss if (scale := self.updates[optimizer].loss_scale(loss.dtype)) is None else loss * scale

    def _gradients(self, optimizer: str, tape: tf.GradientTape, loss: tf.Tensor) -> dict[str, tf.Tensor]:
        parameters = self.updates[optimizer].parameters
        found = zip(parameters, tape.gradient(loss, list(parameters.values())), strict=True)
        return {name: tf.convert_to_tensor(gradient) for name, gradient in found if gradient is not None}

    def _reduced(self, gradients: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        if self._all_reduce is None:
            return gradients
        return dict(zip(gradients, self._all_reduce(list(gradients.values())), strict=True))

    def _put_back_unless_finite(self, carry: Carry, norm: tf.Tensor) -> None:
        def put_back() -> None:
            for variable, value in zip(self._statistics, carry.statistics, strict=True):
                variables.assign_here(variable, value)

        if self._statistics:
            tf.cond(tf.math.is_finite(norm), lambda: None, put_back)

    def optimizer_state(self) -> dict[str, np.ndarray]:
        states = {name: update.state() for name, update in self.updates.items()}
        return states[""] if "" in states else self._program.joined_state(states)

    def set_optimizer_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, update in self.updates.items():
            update.set_state(self._program.state_of(name, arrays) if name else arrays)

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
