"""What one replica does in a training step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from polytrain.data.loading.batch import Shard
from polytrain.errors import PolytrainError
from polytrain.losses.base import Weights
from polytrain.native.optimizers import NativeOptimizer
from polytrain.nn import statistics
from polytrain.optim.rules import is_fusable
from polytrain.step import manual
from polytrain.step.program import Program
from polytrain.step.update import Outcome
from polytrain.step.update_rule import rule_of
from polytrain.step.weighing import NO_GRADIENT, normalise
from polytrain.step.whole_batch.calls import SplitCalls
from polytrain.step.whole_batch.plan import Split
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_tf import precision, variables
from polytrain_tf.step.broadcasting import BroadcastCheck
from polytrain_tf.step.forward import Forward
from polytrain_tf.step.local_replicas import LocalReplicas
from polytrain_tf.step.shared_buffers import SharedBuffers
from polytrain_tf.step.whole_batch import ReplicaCallbacks, TensorFlowReplica
from polytrain_tf.translation.losses import TranslatedLoss
from polytrain_tf.translation.model import TranslatedModel
from polytrain_tf.updates.base import TFKerasUpdate, TFUpdate
from polytrain_tf.updates.rule import FusedUpdate, TFRuleUpdate
from polytrain_tf.updates.translated import TranslatedUpdate

DeviceResults = tuple[dict[str, tf.Tensor], tf.Tensor, tf.Tensor | None]
"""A replica's part of each term, the gradient's norm and the loss scale."""


class Carry(NamedTuple):
    """What one micro-batch hands to the next."""

    totals: Weights
    buffers: list[tf.Tensor]
    """Their values from before the step, which a skipped step puts back."""
    terms: dict[str, tf.Tensor]
    gradients: dict[str, tf.Tensor]
    scores: Tree = None
    """What the training metrics made of the last micro-batch. It is taken out before the next."""


class ReplicaStep:
    """A step is `begin`, `accumulate` for each micro-batch, and `finish`. Only the first and last communicate."""

    def __init__(self, forward: Forward, replicas: LocalReplicas) -> None:
        self.forward, self._all_reduce, self._has_static_shapes = (
            forward,
            replicas.all_reduce,
            replicas.static_shapes,
        )
        self._program, self._built, self._pass = forward.program, forward.built, forward.current_pass
        program = forward.program
        self.updates = {name: self._update_for(part) for name, part in program.parts.items()}
        self._buffers = self._all_reduce and SharedBuffers(self._built, self._all_reduce)
        self._constraints = program.parameters.constraints()
        # A translated loss is checked in its own framework.
        self._sums = (
            program.objective.sums
            if isinstance(program.loss, TranslatedLoss)
            else BroadcastCheck(program.objective.sums)
        )

    def _update_for(self, program: Program) -> TFUpdate:
        if not isinstance(program.optimizer, NativeOptimizer):
            return (FusedUpdate if is_fusable(rule_of(program)) else TFRuleUpdate)(program, self._built)
        if isinstance(self._built, TranslatedModel):
            return TranslatedUpdate(program, self._built)
        return TFKerasUpdate(program, self._built, self._all_reduce is not None)

    @contextmanager
    def _training(
        self, valid: bool, seed: tf.Tensor | None, replica: TensorFlowReplica | None, persistent: bool = False
    ) -> Iterator[tf.GradientTape]:
        self._pass.seed, self._pass.draws = seed, 0
        self._pool_moments(valid)
        try:
            with tf.GradientTape(persistent, watch_accessed_variables=False) as tape:
                tape.watch(self._parameters())
                if replica is not None:
                    replica.tape = tape
                yield tape
            if self._buffers:
                self._buffers.note_writes()
        finally:
            self._pass.seed = self._pass.pool = None

    def _parameters(self) -> list[tf.Variable]:
        return [variable for update in self.updates.values() for variable in update.parameters.values()]

    def _pool_moments(self, valid: bool) -> None:
        def pooled(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            if self._program.auto_accumulate is not None:
                raise PolytrainError(
                    'On TensorFlow, accumulate="auto" cannot undo synchronised batch norm. Give a number, or set '
                    "sync_batch_norm=false in a recipe."
                )
            return statistics.pooled_moments(x, valid, self._summed, precision.available(tf.float64))

        if self._all_reduce is not None:
            self._pass.pool = pooled

    def begin(self, shards: Sequence[Shard], rows: int | None) -> Carry:
        """`rows` is the size of the whole batch, if that is known. The inputs are needed only for their masks."""
        all_reduce = self._all_reduce

        def summed(weights: list[Weights]) -> list[tf.Tensor]:
            assert all_reduce is not None
            return tf.unstack(all_reduce([tf.stack(list(map(_widest, weights)))])[0])

        totals = self._program.total_weights(shards, rows, all_reduce and summed)
        if len(shards) > 1 or self._program.auto_accumulate is not None:
            # The totals pass from graph to graph.
            totals = tree.map_leaves(_widest, totals)
        return Carry(totals, self.forward.backup(), {}, {})

    def accumulate(
        self, carry: Carry, shard: Shard, seed: tf.Tensor | None, replica: TensorFlowReplica | None = None
    ) -> Carry:
        with self._training(shard.valid, seed, replica) as tape:
            outputs = self.forward.run(shard.inputs)
            terms = normalise(self._sums(outputs, shard.targets), carry.totals, shard.valid)
            loss = self._scaled("", list(terms.values()))
        if not (gradients := self._gradients("", tape, loss)):
            raise PolytrainError(NO_GRADIENT)
        return carry._replace(
            terms=_added(carry.terms, terms),
            gradients=_added(carry.gradients, gradients),
            scores=self._program.objective.training_scores(outputs, shard.targets),
        )

    def joined_step(
        self, shards: Sequence[Shard], split: Split, seed: tf.Tensor | None, rates: tf.Tensor | None
    ) -> tuple[Carry | DeviceResults, Tree]:
        """A step whose loss sees the whole batch, with its training scores. Without `rates`, `finish` is left to do."""
        index = int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))
        links = ReplicaCallbacks(self._summed, self._pool_moments, self._parameters())
        replica = TensorFlowReplica(self._program, self._built, self._pass, index, links)
        calls = SplitCalls(self._program, replica, self.forward.verdicts, split, 0)
        with calls.active():
            whole = calls.joined(shards)
            carry = self.begin([whole], None)
            if self._program.step is not None:
                return self.manual_step(carry, [whole], seed, rates, replica, calls.note_update), None
            carry = self.accumulate(carry, whole, seed, replica)
        scores, carry = carry.scores if whole.valid else None, carry._replace(scores=None)
        return carry if rates is None else self.finish(carry, rates), scores

    def finish(self, carry: Carry, rates: tf.Tensor) -> DeviceResults:
        """Reduce, clip and update."""
        outcome = self.updates[""].apply(self._reduced("", carry.gradients), tf.unstack(rates))
        return self._after_update(carry, outcome)

    def manual_step(
        self,
        carry: Carry,
        shards: Sequence[Shard],
        seed: tf.Tensor | None,
        rates: tf.Tensor,
        replica: TensorFlowReplica | None = None,
        note_update: Callable[[str], None] | None = None,
    ) -> DeviceResults:
        """A step of the user's own, in place of `accumulate` and `finish`."""
        terms, outcomes = carry.terms, []
        gradients: dict[str, tf.Tensor] = {}

        @contextmanager
        def scope(shard: Shard) -> Iterator[None]:
            self._pool_moments(shard.valid)
            # Unordered, a graph would run the micro-batches at once, and need the memory of all.
            earlier = [gradient for gradient in gradients.values() if isinstance(gradient, tf.Tensor)]
            with tf.control_dependencies(earlier), self.forward.scope():
                yield

        with self._training(shards[0].valid, seed, replica, persistent=True) as tape:
            for name, share, _, is_last in manual.manual_losses(
                self._program, self._built.root, shards, carry.totals, scope, note_update
            ):
                loss, terms = self._scaled(name, [share]), _added(terms, {name: precision.widened(share)})
                with tape.stop_recording():
                    gradients = _added(gradients, self._gradients(name, tape, loss))
                    if is_last:
                        if not gradients:
                            raise manual.no_gradient(name)
                        part_rates = tf.unstack(rates[self._program.rates_of(name)])
                        outcomes.append(self.updates[name].apply(self._reduced(name, gradients), part_rates))
                        gradients = {}
        return self._after_update(carry._replace(terms=terms), Outcome.of_all(outcomes))

    def _scaled(self, optimizer: str, terms: list[tf.Tensor]) -> tf.Tensor:
        return self.updates[optimizer].scaled(tf.add_n([tf.cast(term, self._program.dtype) for term in terms]))

    def _gradients(self, optimizer: str, tape: tf.GradientTape, loss: tf.Tensor) -> dict[str, tf.Tensor]:
        parameters = self.updates[optimizer].parameters
        found = zip(parameters, tape.gradient(loss, list(parameters.values())), strict=True)
        gradients = {name: gradient for name, gradient in found if gradient is not None}
        # A Keras optimizer updates otherwise from an embedding's slices than from their sum, so it gets them as they are.
        is_fixed = self._has_static_shapes or (self._all_reduce is not None and tf.executing_eagerly())
        if (
            isinstance(self.updates[optimizer], TFKerasUpdate)
            and self._program.micro_batches == 1
            and not is_fixed
        ):
            return gradients
        return {name: tf.convert_to_tensor(gradient) for name, gradient in gradients.items()}

    def _reduced(self, optimizer: str, gradients: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        if self._all_reduce is None:
            return gradients
        if tf.executing_eagerly():
            # Each replica may have taken a branch of its own.
            parameters = self.updates[optimizer].parameters
            [users] = self._all_reduce([tf.constant([float(name in gradients) for name in parameters])])
            gradients = {
                name: gradients[name] if name in gradients else tf.zeros_like(parameter)
                for (name, parameter), count in zip(parameters.items(), users.numpy(), strict=True)
                if count
            }
        return dict(zip(gradients, self._all_reduce(list(gradients.values())), strict=True))

    def _after_update(self, carry: Carry, outcome: Outcome) -> DeviceResults:
        for name, constrain in self._constraints.items():
            weight = self._built.tensors[name]
            variables.assign_here(weight, constrain(tf.identity(weight)))

        if self.forward.buffers:
            tf.cond(outcome.applied, lambda: None, lambda: self.forward.restore(carry.buffers))
        if self._buffers:
            self._buffers.share()
        return carry.terms, outcome.norm, outcome.scale

    def optimizer_state(self, carried: bool = False) -> dict[str, np.ndarray]:
        states = {
            name: part.carried_state() if carried else part.state() for name, part in self.updates.items()
        }
        return states[""] if "" in states else Program.merged_state(states)

    def set_optimizer_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, update in self.updates.items():
            update.set_state(Program.state_of(name, arrays) if name else arrays)

    def _summed(self, x: tf.Tensor) -> tf.Tensor:
        all_reduce = self._all_reduce
        assert all_reduce is not None

        @tf.custom_gradient
        def summed(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            return all_reduce([x])[0], lambda gradient: all_reduce([gradient])[0]

        return summed(x)


def _widest(value: float | tf.Tensor) -> tf.Tensor:
    dtype = precision.available(tf.float64)
    return tf.cast(value, dtype) if tf.is_tensor(value) else tf.constant(value, dtype)


def _added(before: dict[str, tf.Tensor], new: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    return before | {name: before[name] + value if name in before else value for name, value in new.items()}
