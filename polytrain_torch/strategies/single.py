"""Training on one device, and the step that the other strategies extend."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polytrain import seeding, tree
from polytrain.data.batch import Batch, Shard
from polytrain.errors import PolytrainError
from polytrain.losses.base import NO_GRADIENT, Weights, add_weights, normalise
from polytrain.nn import statistics, twins
from polytrain.program import Program
from polytrain.protocols import Moments, Scored, StepValues
from polytrain.tree import Tree
from polytrain_torch import devices, layers
from polytrain_torch.copies import Average, Backup
from polytrain_torch.optimizers import FusedOptimizer

_AS_IT_IS = nullcontext()


class SingleDevice:
    backend = "torch"
    rank, processes, local_replicas, static_shapes = 0, 1, 1, False

    def setup(self, program: Program) -> None:
        if hasattr(self, "program"):
            raise PolytrainError(f"This {type(self).__name__} already serves a Trainer. Make one for each.")
        self.program = program
        self.device = self._join(program.device)
        self._built = twins.build(program.model, layers.Factory(self.device), program.seed, program.dtype)
        self._optimizer = FusedOptimizer(program, self._built.tensors, self.device)
        if program.optimizer is not None:
            for name, tensor in self._built.tensors.items():
                tensor.requires_grad_(name in self._optimizer.parameters)
        self._statistics = Backup(self._built.tensors[name] for name in self._built.running_statistics())
        self._generator = None
        if self._built.is_random():
            on_cpu = self.device.type == "cpu"
            self._generator = (
                torch.default_generator if on_cpu else torch.cuda.default_generators[self.device.index]
            )
        self._forward = torch.compile(self._built.root) if program.compile else self._built.root
        self._to_device = partial(devices.to_device, device=self.device)
        self._mode: tuple[bool, str | None] | None = None
        self._unread: list[tuple[dict[str, Tensor], Tensor]] = []

    @property
    def native(self) -> Any:
        self._set_mode(False, self._built.root.phase)
        # The caller may change the mode.
        self._mode = None
        return self._built.root

    def train_step(self, batch: Batch, rates: Sequence[float], phase: str | None) -> None:
        terms = self._compute_gradients(batch, phase)
        norm, skipped = self._optimizer.step(rates)
        self._statistics.restore(skipped)
        self._unread.append((terms, norm))

    def _compute_gradients(self, batch: Batch, phase: str | None) -> dict[str, Tensor]:
        """Leaves the whole batch's gradient in the parameters, and returns this replica's part of each term."""
        self._set_mode(True, phase)
        loss = self.program.loss
        assert loss is not None
        shards = [micro_batch[0] for micro_batch in batch.shards]
        targets = [tree.map_leaves(self._to_device, shard.targets) for shard in shards]
        totals = self._total([loss.weights(each) for each in targets], batch)
        self._statistics.take()
        self._optimizer.zero_grad()
        terms: dict[str, Tensor] = {}
        for number, shard in enumerate(shards):
            if self._generator is not None:
                self._generator.manual_seed(
                    seeding.model_seed(self.program.seed, batch.step, number, self.rank)
                )
            with self._passing(shard, is_last=number == len(shards) - 1):
                outputs = self._train_forward(tree.map_leaves(self._to_device, shard.inputs))
                parts = normalise(loss.sums(outputs, targets[number]), totals, shard.live)
                first, *others = parts.values()
                self._backward(sum(others, first))
            for term, part in parts.items():
                terms[term] = terms[term] + part.detach() if number else part.detach()
        return terms

    def _backward(self, loss: Tensor) -> None:
        if not loss.requires_grad:
            raise PolytrainError(NO_GRADIENT)
        loss.backward()

    def read_steps(self) -> list[StepValues]:
        unread, self._unread = self._unread, []
        if not unread:
            return []
        values = iter(
            torch.stack([value for terms, norm in unread for value in (*terms.values(), norm)]).tolist()
        )
        return [StepValues({term: next(values) for term in terms}, next(values)) for terms, _ in unread]

    @torch.no_grad()
    def eval_step(self, shards: Sequence[Shard], phase: str | None) -> list[Scored]:
        self._set_mode(False, phase)
        inputs, targets = tree.map_leaves(self._to_device, shards[0][:2])
        return [tree.map_leaves(devices.to_host, self.program.score(self._forward(inputs), targets))]

    @torch.no_grad()
    def predict_step(self, inputs: Sequence[Tree], phase: str | None) -> list[Tree]:
        self._set_mode(False, phase)
        return [tree.map_leaves(devices.to_host, self._forward(tree.map_leaves(self._to_device, inputs[0])))]

    @torch.no_grad()
    def probe(self, inputs: Tree, phase: str | None) -> Tree:
        self._set_mode(False, phase)
        with twins.blaming_layers(self._built, inputs):
            return tree.map_leaves(devices.to_host, self._built.root(tree.map_leaves(self._to_device, inputs)))

    @torch.no_grad()
    def batch_moments(self, inputs: Tree, phase: str | None) -> list[tuple[str, Moments]]:
        seen: list[tuple[str, Moments]] = []

        def observe(name: str, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            mean, variance = statistics.moments(x)
            seen.append(
                (name, Moments(statistics.values_per_channel(x), *map(devices.to_host, (mean, variance))))
            )
            return mean, variance, variance

        self._set_mode(False, phase)
        self._mode, norms = None, self._built.batch_norms()
        pools = {name: layer.pool for name, layer in norms.items()}
        self._statistics.take()
        try:
            for name, layer in norms.items():
                layer.training, layer.pool = True, partial(observe, name)
            self._built.root(tree.map_leaves(self._to_device, inputs))
        finally:
            self._statistics.restore()
            for name, layer in norms.items():
                layer.pool = pools[name]
        return seen

    def weights(self, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        tensors = self._built.tensors
        return devices.copy_to_host(tensors if names is None else {name: tensors[name] for name in names})

    def set_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        devices.copy_into(self._built.tensors, arrays)

    def optimizer_state(self) -> dict[str, np.ndarray]:
        slots = devices.copy_to_host(self._optimizer.slots)
        return {name: slot.astype(np.int64) if name.endswith("/step") else slot for name, slot in slots.items()}

    def set_optimizer_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        slots = self._optimizer.slots
        devices.copy_into(slots, {name: array for name, array in arrays.items() if name in slots})

    def new_average(self) -> Average:
        return Average(self._built.tensors)

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def broadcast(self, value: Any) -> Any:
        return value

    @contextmanager
    def profile(self, folder: Path) -> Iterator[None]:
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
        profiler.export_chrome_trace(str(folder / "trace.pt.trace.json"))

    def peak_memory(self) -> int | None:
        return torch.cuda.max_memory_allocated(self.device) if self.device.type == "cuda" else None

    def describe(self) -> dict[str, Any]:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"
        return {
            "backend": self.backend,
            "torch": str(torch.__version__),
            "strategy": type(self).__name__,
            "devices": [name] * self.processes,
            "threads": torch.get_num_threads(),
        }

    def _set_mode(self, training: bool, phase: str | None) -> None:
        if self._mode != (training, phase):
            self._mode = training, phase
            self._built.set_mode(training, phase)

    # What a strategy with several replicas replaces.

    def _join(self, device: str) -> torch.device:
        return devices.choose(device)

    def _total(self, weights: Sequence[Weights], batch: Batch) -> Weights:
        """The loss's weights over all micro-batches and replicas."""
        return add_weights(weights, [micro_batch[0].live for micro_batch in batch.shards])

    def _passing(self, shard: Shard, is_last: bool) -> AbstractContextManager[Any]:
        """Surrounds the forward and backward pass of a micro-batch. After the last, gradients are reduced."""
        return _AS_IT_IS

    def _train_forward(self, inputs: Tree) -> Tree:
        return self._forward(inputs)
