"""A training step as a CUDA graph."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from polytrain.data.loading.batch import Batch, Shard
from polytrain.errors import PolytrainError
from polytrain.losses.base import Weights
from polytrain.step.program import CUDA_GRAPHS
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_torch.step.forward import Forward
from polytrain_torch.step.training import DeviceResults, Terms, TrainingStep


class CapturedStep:
    """The graph holds the update too where it can. Collectives and a framework's optimizer stay outside it."""

    def __init__(self, step: TrainingStep, forward: Forward) -> None:
        program, self._step, self._accelerator = forward.program, step, forward.accelerator
        self._parameters = forward.update.parameters.values()
        # A fused kernel takes a rate that is a tensor only in float32.
        takes_rates = program.dtype == np.float32 or program.step is not None
        self._holds_update = forward.update.on_device and takes_rates and not step.is_replicated
        if not self._holds_update and program.step is not None:
            raise PolytrainError(
                f'compile="{CUDA_GRAPHS}" must capture a step of your own with its updates, which needs one device and '
                "the optimizers of polytrain.optim. Leave compile out."
            )
        rules = [part.optimizer for part in program.parts.values()] if self._holds_update else []
        function = self._whole_step if self._holds_update else self._gradients
        self.graph = forward.graphed(function, keep=1, step=program.step, optimizer=rules)

    def __call__(self, shards: list[Shard], batch: Batch, rates: Sequence[float]) -> DeviceResults:
        step = self._step
        if not self._holds_update:
            gradient = partial(self._replay_gradients, shards, step.totals(shards, batch))
            return step.finish(gradient(), rates, gradient)
        # A number would be frozen into the graph.
        arguments = [shard[:2] for shard in shards], self._accelerator.put(np.array(rates, np.float32))
        return tree.map_leaves(torch.clone, self.graph(step.phase, arguments))

    def _whole_step(self, phase: str | None, arguments: Tree) -> DeviceResults:
        pairs, rates = arguments
        shards = [Shard(*pair) for pair in pairs]
        return self._step.step_on(shards, self._step.totals(shards, None), rates)

    def _replay_gradients(self, shards: list[Shard], totals: Weights) -> Terms:
        terms, gradients, self._step.buffers.saved = self.graph(
            (self._step.phase, tuple(shard.valid for shard in shards)),
            ([shard[:2] for shard in shards], tree.map_leaves(self._accelerator.widest, totals)),
        )
        self._step.add_up([gradient for gradient in gradients if gradient is not None])
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        return tree.map_leaves(torch.clone, terms)

    def _gradients(self, static: tuple[str | None, tuple[bool, ...]], arguments: Tree) -> Tree:
        pairs, totals = arguments
        shards = [
            Shard(inputs, targets, valid) for (inputs, targets), valid in zip(pairs, static[1], strict=True)
        ]
        terms = self._step.accumulate(shards, totals)
        return terms, [parameter.grad for parameter in self._parameters], self._step.buffers.saved
