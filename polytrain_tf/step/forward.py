"""Calls a built model on one replica, in the Trainer's precision."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import tensorflow as tf

from polytrain.data.loading.batch import Shard
from polytrain.losses.base import Loss
from polytrain.nn.twins import Built
from polytrain.step import manual
from polytrain.step.program import Program
from polytrain.step.whole_batch.calls import SplitCalls, Verdicts
from polytrain.step.whole_batch.plan import Split
from polytrain.utils import tree
from polytrain.utils.tree import Tree, WholeBatch
from polytrain_tf import precision, variables
from polytrain_tf.native.base import TensorFlowModel
from polytrain_tf.step import whole_batch
from polytrain_tf.step.forward_pass import ForwardPass
from polytrain_tf.translation.model import TranslatedModel


class Forward:
    """What training and evaluation share. `loss` is the translation of one that is written for torch."""

    def __init__(
        self, program: Program, built: Built, current_pass: ForwardPass, loss: Loss | None, device: str
    ) -> None:
        self._given, self.program = program, program if loss is None else replace(program, loss=loss)
        self.built, self.current_pass, self._device = built, current_pass, device
        self.buffers = [built.tensors[name] for name in built.changing_buffers()]
        """Those that a pass in training mode changes."""
        self.verdicts: Verdicts = {}

    def run(self, inputs: Tree) -> Tree:
        with self.scope():
            loss: Any = self.program.loss
            computes_loss = type(inputs) is WholeBatch and not isinstance(self.built, TranslatedModel)
            outputs = loss.compute(self.built, inputs.batch) if computes_loss else self.built.network(inputs)
        self.built.require_buffers_in_place()
        return tree.map_leaves(precision.widened, outputs)

    def scope(self) -> AbstractContextManager[object]:
        half_type, current = self.program.precision.half_type, self.current_pass
        if not isinstance(self.built, TensorFlowModel):
            return precision.autocast(half_type)
        # Each forward pass of a manual step draws afresh.
        current.draws += 1 << 20
        seed = None if current.seed is None else tf.add(current.seed, [0, current.draws])
        return self.built.passing(half_type, seed)

    def backup(self) -> list[tf.Tensor]:
        return [tf.identity(variable) for variable in self.buffers]

    def restore(self, backup: list[tf.Tensor]) -> None:
        for variable, value in zip(self.buffers, backup, strict=True):
            variables.assign_here(variable, value)

    def intercepting(self, enabled: bool = True) -> AbstractContextManager[None]:
        """Inside, the model's calls can be split."""
        return whole_batch.interception(self._given, self.built).installed() if enabled else nullcontext()

    def evaluating(self) -> AbstractContextManager[None]:
        """Inside, the model takes a batch in as many parts as the evaluation asks for."""
        if self.program.whole_batch.evaluation_parts == 1:
            return nullcontext()
        return SplitCalls.for_evaluation(self.program, self._lone_replica(), self.verdicts).active()

    def rehearse(self, shards: Sequence[Shard], split: Split | None, phase: str | None) -> Tree:
        """Runs a step's forward passes eagerly, and changes nothing. With a `split`, that tries the model's calls."""
        self.built.set_mode(True, phase)
        with (
            tf.device(self._device),
            self._given.preserving_buffers(self.built.root),
            self.intercepting(split is not None),
        ):
            shards = [Shard(*tree.map_leaves(tf.constant, shard[:2])) for shard in shards]
            calls = split and SplitCalls(self.program, self._lone_replica(), self.verdicts, split, 0)
            before = self.backup()
            self.current_pass.seed, self.current_pass.draws = tf.constant([0, 0]), 0
            try:
                with calls.active() if calls else nullcontext():
                    inputs, targets, _ = calls.joined(shards) if calls else shards[0]
                    if self.program.step is None:
                        return self.run(inputs)
                    with self.scope():
                        return manual.rehearse(self.program, self.built.root, inputs, targets)
            finally:
                self.current_pass.seed = None
                self.restore(before)

    def _lone_replica(self) -> whole_batch.TensorFlowReplica:
        return whole_batch.TensorFlowReplica(self.program, self.built, self.current_pass, 0, None)
