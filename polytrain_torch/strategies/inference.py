"""The passes of a strategy that train nothing: evaluation, prediction and trials."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from polytrain.data.loading.batch import Shard
from polytrain.errors import PolytrainError
from polytrain.losses.model_loss import ModelLoss
from polytrain.nn import statistics, twins
from polytrain.step import manual
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.step.values import Moments, Scored
from polytrain.step.whole_batch.calls import SplitCalls
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_torch import arrays
from polytrain_torch.step.forward import Forward, Network
from polytrain_torch.step.training import TrainingStep

_WITHOUT_GRADIENT = re.compile("(does not|doesn't) require grad")


class Inference(FullStrategy):
    """`SingleDevice` adds the rest."""

    def _use(self, forward: Forward, step: TrainingStep) -> None:
        self._forward, self._step = forward, step
        self._evaluate: Callable[[tuple[str | None, bool, int], Tree], Tree] = self._evaluate_eagerly
        if forward.is_graphed:
            self._evaluate = forward.graphed(self._evaluate_eagerly, keep=4, metrics=self.program.metrics)

    def eval_step(self, shards: Sequence[Shard], phase: str | None) -> list[Scored]:
        return [tree.map_leaves(arrays.kept, self._evaluated(*shards[0][:2], phase, scoring=True))]

    def to_host(self, scores: list[Scored]) -> list[Scored]:
        return arrays.all_to_host(scores)

    def predict_step(self, inputs: Sequence[Tree], phase: str | None) -> list[Tree]:
        return [arrays.all_to_host(self._evaluated(inputs[0], None, phase, scoring=False))]

    def score(self, outputs: Tree, targets: Tree) -> Scored:
        put = self._forward.accelerator.put
        with self._forward.placement.on_use():
            placed = tree.map_leaves(lambda leaf: leaf if type(leaf) is int else put(leaf), (outputs, targets))
            return arrays.all_to_host(self.program.score(*placed))

    def _evaluated(self, inputs: Tree, targets: Tree, phase: str | None, scoring: bool) -> Tree:
        self._forward.set_mode(False, phase)
        static = phase, scoring, self.program.whole_batch.evaluation_parts
        return self._evaluate(static, self._forward.put(inputs, targets))

    @torch.no_grad()
    def _evaluate_eagerly(self, static: tuple[str | None, bool, int], pair: Tree) -> Tree:
        with self._forward.chosen_kernels(), self._evaluating() as model:
            outputs = self._forward.run(model, pair[0])
        with self._forward.placement.on_use():
            return self.program.score(outputs, pair[1]) if static[1] else outputs

    @contextmanager
    def _evaluating(self) -> Iterator[Network]:
        """Gives the model. One that is compiled could be neither cut into nor watched."""
        plan, forward, step = self.program.whole_batch, self._forward, self._step
        with torch.set_grad_enabled(plan.needs_gradients):
            if plan.evaluation_parts == 1:
                is_watched = plan.evaluates_whole and isinstance(self.program.loss, ModelLoss)
                yield forward.eager_model if is_watched else forward.model
                return
            calls = SplitCalls.for_evaluation(self.program, step.replica, step.verdicts)
            with step.replica.intercepting(), calls.active():
                yield forward.eager_model

    def probe(self, inputs: Tree, phase: str | None) -> Tree:
        forward = self._forward
        forward.set_mode(False, phase)
        return self._tried(inputs, lambda placed: arrays.all_to_host(forward.run(forward.eager_model, placed)))

    def rehearse(self, shard: Shard, phase: str | None) -> Tree:
        forward = self._forward

        # FSDP would wait for the backward pass.
        @torch.set_grad_enabled(not self.is_sharded or self.program.whole_batch.needs_gradients)
        def run(pair: Tree) -> Tree:
            if self.program.step is None:
                return forward.run(forward.eager_model, pair[0])
            with forward.half_precision(), forward.placement.on_use():
                return manual.rehearse(self.program, forward.built.root, *pair)

        forward.built.set_mode(True, phase)
        self._step.is_valid = True
        return self._tried(shard[:2], run)

    def _tried(self, batch: Tree, run: Callable[[Tree], Tree]) -> Tree:
        """A pass that leaves no trace. It takes the memory for gradients only if the user's code asks for some."""
        plan, built = self.program.whole_batch, self._forward.built
        try:
            with (
                twins.blaming_layers(built, batch),
                self.program.preserving_buffers(built.root),
                self._evaluating(),
            ):
                return run(tree.map_leaves(self._forward.accelerator.put, batch))
        except (RuntimeError, PolytrainError) as error:
            if plan.needs_gradients or not _WITHOUT_GRADIENT.search(f"{error} {error.__cause__}"):
                raise
        plan.needs_gradients = True
        return self._tried(batch, run)

    @torch.no_grad()
    def batch_moments(self, inputs: Tree, phase: str | None) -> list[tuple[str, Moments]]:
        forward, seen = self._forward, []

        def observe(name: str, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            mean, variance = statistics.moments(x)
            size = statistics.values_per_channel(x)
            seen.append((name, Moments(size, arrays.to_host(mean), arrays.to_host(variance))))
            return mean, variance, variance

        forward.set_mode(False, phase)
        with self._observing(observe):
            forward.run(forward.eager_model, tree.map_leaves(forward.accelerator.put, inputs))
        return seen

    @contextmanager
    def _observing(self, observe: Callable[[str, Tensor], Tree]) -> Iterator[None]:
        """Inside, batch norm takes its statistics from `observe`. What it changes is put back."""
        if native := self._forward.native:
            with native.preserved(), native.observing(observe):
                yield
            return
        built = self._forward.built
        built.mode, norms = None, built.batch_norms()
        pools = {name: layer.pool for name, layer in norms.items()}
        self._step.buffers.take()
        try:
            for name, layer in norms.items():
                layer.training, layer.pool = True, partial(observe, name)
            yield
        finally:
            self._step.buffers.restore()
            for name, layer in norms.items():
                layer.pool = pools[name]
