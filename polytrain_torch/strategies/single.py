"""Training on one device, and the step that the other strategies extend."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polytrain import seeding, tree
from polytrain.data.batch import Batch, Held, Shard
from polytrain.errors import PolytrainError
from polytrain.hardware import Device
from polytrain.losses.base import NO_GRADIENT, Weights, add_weights, normalise
from polytrain.native.keras import KerasModel
from polytrain.native.models import NativeModel
from polytrain.nn import statistics, twins
from polytrain.program import CUDA_GRAPHS, Program
from polytrain.protocols import Moments, Scored, StepValues
from polytrain.tree import Tree
from polytrain.turns import turns
from polytrain_torch import accelerators, arrays, layers, updates
from polytrain_torch.copies import Average, Backup
from polytrain_torch.graphs import Graphed

Pairs = Sequence[tuple[Tree, Tree]]
"""The inputs and targets of each micro-batch, on the device."""
Unread = tuple[dict[str, Tensor], Tensor, Tensor | None]
"""A step's terms, gradient norm and loss scale."""

_AS_IT_IS = nullcontext()
_GENERATOR = "torch_generator"


class SingleDevice:
    backend = "torch"
    rank, processes, local_replicas, static_shapes = 0, 1, 1, False

    def setup(self, program: Program) -> None:
        if hasattr(self, "program"):
            raise PolytrainError(f"This {type(self).__name__} already serves a Trainer. Make one for each.")
        self.program = program
        self._accelerator = accelerator = self._join(program.device)
        accelerator.require(program.precision)
        self.device, self._put = accelerator.device, accelerator.put
        if program.is_built:
            self._build()

    def build_for(self, inputs: Tree) -> None:
        assert isinstance(self.program.model, NativeModel)
        self.program.model.build(inputs)
        self._build()

    def _build(self) -> None:
        program, accelerator = self.program, self._accelerator
        self._native: Any = program.model if isinstance(program.model, NativeModel) else None
        if isinstance(program.model, NativeModel):
            program.model.place(program, self.device)
            self._built: twins.Built = program.model
        else:
            factory = layers.Factory(self.device, accelerator.channels_last)
            self._built = twins.build(program.model, factory, program.seed, program.dtype)
        if program.groups:
            trained = {id(self._built.tensors[name]) for group in program.groups for name in group.parameters}
            for tensor in self._built.tensors.values():
                tensor.requires_grad_(id(tensor) in trained)
        self._update = updates.choose(program, self._built, accelerator)
        self._statistics = Backup(self._built.tensors[name] for name in self._built.running_statistics())
        self._is_random = self._built.is_random()
        self._model, self._sums = self._update.model, program.loss.sums if program.loss else None
        if program.compile is True:
            if program.step is not None:
                raise PolytrainError(
                    f'torch.compile cannot follow a step of your own. Use compile="{CUDA_GRAPHS}".'
                )
            self._model, self._sums = torch.compile(self._model), self._sums and torch.compile(self._sums)
        self._is_graphed = program.compile == CUDA_GRAPHS
        self._training_graph = self._graphed(self._captured_step, keep=1)
        self._evaluate = self._graphed(self._evaluate_eagerly, keep=4)
        self._mode: tuple[bool, str | None] | None = None
        self._trained_phase: str | None = None
        self._unread: list[Unread] = []
        self._held = Held(self._on_device)

    def _graphed(self, function: Callable[[Any, Tree], Tree], keep: int) -> Callable[[Any, Tree], Tree]:
        if not self._is_graphed:
            return function
        if self._accelerator.graphs is None or not self._update.on_device:
            cause = (
                f"the device is {self._accelerator.name()}"
                if self._update.on_device
                else "this update waits for the host"
            )
            raise PolytrainError(
                f'compile="{CUDA_GRAPHS}" needs a CUDA device, polytrain.optim and no apex, but {cause}. Leave it out.'
            )
        return Graphed(function, self._accelerator.graphs, keep)

    @property
    def built(self) -> twins.Built:
        return self._built

    @property
    def native(self) -> Any:
        self._set_mode(False, self._built.phase)
        # The caller may change the mode.
        self._mode = None
        return self._built.root

    def train_step(self, batch: Batch, rates: Sequence[float], phase: str | None) -> None:
        pairs = self._held(batch) if batch.repeats else self._on_device(batch)
        self._set_mode(True, phase)
        if phase != self._trained_phase:
            self._trained_phase = phase
            self._update.enter_phase()
        # A user's loader shuffles and augments with the generator that a step seeds.
        with torch.random.fork_rng([]) if self._native else _AS_IT_IS:
            self._prepare(pairs, batch)
            if self._is_random:
                self._accelerator.seed(seed := seeding.model_seed(self.program.seed, batch.step, 0, self.rank))
                if self._native:
                    self._native.seed(seed)
            self._unread.append(self._step(pairs, batch, rates))

    def native_rates(self, optimizer: str) -> list[float]:
        update: Any = self._update
        return (update.parts[optimizer] if optimizer else update).last_rates

    def _on_device(self, batch: Batch) -> Pairs:
        put = self._put
        return [
            (tree.map_leaves(put, own.inputs), tree.map_leaves(put, own.targets)) for (own,) in batch.shards
        ]

    def _step(self, pairs: Pairs, batch: Batch, rates: Sequence[float]) -> Unread:
        if not self._is_graphed:
            return self._captured_step(None, (pairs, rates))
        # A number would be frozen into the graph.
        rates_on_device = self._put(np.array(rates, np.float32))
        return tree.map_leaves(torch.clone, self._training_graph(self._trained_phase, (pairs, rates_on_device)))

    def _captured_step(self, static: Any, arguments: Tree) -> Tree:
        """The part of a step that a CUDA graph holds, which on one device is all of it."""
        pairs, rates = arguments
        live = [True] * len(pairs)
        return self._whole_step(pairs, live, add_weights(self._weights_of(pairs), live), rates)

    def _whole_step(self, pairs: Pairs, live: Sequence[bool], totals: Weights, rates: Sequence[Any]) -> Unread:
        if not isinstance(self._update, updates.SeveralUpdates):
            return self._finish(self._accumulate(pairs, live, totals), rates)
        self._statistics.take()
        self._live = live[0]
        own = turns(self.program, self._built.root, pairs[0], totals, live[0], self._half_precision)
        terms, (norm, skipped, scale) = self._update.take_turns(own, rates, self._add_up)
        self._statistics.restore(skipped)
        return terms, norm, scale

    def _weights_of(self, pairs: Pairs) -> list[Weights]:
        return [self.program.loss_weights(targets) for _, targets in pairs]

    def _accumulate(
        self,
        pairs: Pairs,
        live: Sequence[bool],
        totals: Weights,
        backward: Callable[[Tensor, bool], None] | None = None,
    ) -> dict[str, Tensor]:
        """Leaves the gradient in the parameters, and returns this replica's part of each term."""
        assert self._sums is not None
        self._statistics.take()
        self._update.zero_grad()
        terms: dict[str, Tensor] = {}
        for number, (inputs, targets) in enumerate(pairs):
            is_last = number == len(pairs) - 1
            with self._passing(live[number], is_last):
                parts = normalise(
                    self._sums(self._run(self._training_model(), inputs), targets), totals, live[number]
                )
                first, *others = parts.values()
                loss: Tensor = sum(others, first)
                if not loss.requires_grad:
                    raise PolytrainError(NO_GRADIENT)
                (backward or self._backward)(loss, is_last)
            for term, part in parts.items():
                terms[term] = terms[term] + part.detach() if number else part.detach()
        return terms

    def _finish(self, terms: dict[str, Tensor], rates: Sequence[Any]) -> Unread:
        norm, skipped, scale = self._update.step(rates)
        self._statistics.restore(skipped)
        return terms, norm, scale

    def _run(self, model: Any, inputs: Tree) -> Tree:
        """The outputs, in the type of the weights."""
        if self.program.precision.half_type is None:
            return model(inputs)
        with self._half_precision():
            outputs = model(inputs)
        return tree.map_leaves(arrays.widened, outputs)

    def _half_precision(self) -> AbstractContextManager[Any]:
        half_type = self.program.precision.half_type
        if half_type is None or self._update.casts_model:
            return _AS_IT_IS
        if isinstance(self._built, KerasModel):
            return self._built.mixed(half_type)
        return self._accelerator.autocast(getattr(torch, half_type))

    def read_steps(self) -> list[StepValues]:
        self._built.require_buffers_in_place()
        unread, self._unread = self._unread, []
        if not unread:
            return []
        flat = [
            value
            for terms, norm, scale in unread
            for value in (*terms.values(), norm, norm if scale is None else scale)
        ]
        values, steps = iter(torch.stack(flat).tolist()), []
        for terms, _, scale in unread:
            parts, norm, scale_read = {term: next(values) for term in terms}, next(values), next(values)
            steps.append(StepValues(parts, norm, None if scale is None else scale_read))
        return steps

    def eval_step(self, shards: Sequence[Shard], phase: str | None) -> list[Scored]:
        return [self._evaluated(shards[0][:2], phase, scoring=True)]

    def predict_step(self, inputs: Sequence[Tree], phase: str | None) -> list[Tree]:
        return [self._evaluated((inputs[0], None), phase, scoring=False)]

    def score(self, outputs: Tree, targets: Tree) -> Scored:
        return tree.map_leaves(
            arrays.to_host, self.program.score(*tree.map_leaves(self._put, (outputs, targets)))
        )

    def _evaluated(self, pair: Tree, phase: str | None, scoring: bool) -> Tree:
        self._set_mode(False, phase)
        return tree.map_leaves(
            arrays.to_host, self._evaluate((phase, scoring), tree.map_leaves(self._put, pair))
        )

    @torch.no_grad()
    def _evaluate_eagerly(self, static: tuple[str | None, bool], pair: Tree) -> Tree:
        outputs = self._run(self._model, pair[0])
        return self.program.score(outputs, pair[1]) if static[1] else outputs

    @torch.no_grad()
    def probe(self, inputs: Tree, phase: str | None) -> Tree:
        self._set_mode(False, phase)
        with twins.blaming_layers(self._built, inputs):
            return tree.map_leaves(
                arrays.to_host, self._run(self._update.model, tree.map_leaves(self._put, inputs))
            )

    @torch.no_grad()
    def batch_moments(self, inputs: Tree, phase: str | None) -> list[tuple[str, Moments]]:
        seen: list[tuple[str, Moments]] = []

        def observe(name: str, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            mean, variance = statistics.moments(x)
            seen.append(
                (
                    name,
                    Moments(statistics.values_per_channel(x), arrays.to_host(mean), arrays.to_host(variance)),
                )
            )
            return mean, variance, variance

        self._set_mode(False, phase)
        self._mode, norms = None, self._built.batch_norms()
        pools = {name: layer.pool for name, layer in norms.items()}
        self._statistics.take()
        try:
            for name, layer in norms.items():
                layer.training, layer.pool = True, partial(observe, name)
            with self._native.observing(observe) if self._native else _AS_IT_IS:
                self._run(self._update.model, tree.map_leaves(self._put, inputs))
        finally:
            self._statistics.restore()
            for name, layer in norms.items():
                layer.pool = pools[name]
        return seen

    def weights(self, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        return self._update.weights(list(self._built.tensors) if names is None else names)

    def set_weights(self, values: Mapping[str, np.ndarray]) -> None:
        self._update.set_weights(values)

    def optimizer_state(self) -> dict[str, np.ndarray]:
        # With it, a DataLoader shuffles the epochs after a resume as it would have.
        keeps_generator = self._native and self.processes == 1
        return self._update.state() | ({_GENERATOR: torch.get_rng_state().numpy()} if keeps_generator else {})

    def set_optimizer_state(self, values: Mapping[str, np.ndarray]) -> None:
        self._update.set_state(values)
        if _GENERATOR in values and self.processes == 1:
            torch.set_rng_state(torch.tensor(values[_GENERATOR]))

    def new_average(self) -> Average:
        return Average(self._built.tensors)

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def broadcast(self, value: Any) -> Any:
        return value

    def profile(self, folder: Path) -> AbstractContextManager[None]:
        return self._accelerator.profile(folder)

    def peak_memory(self) -> int | None:
        return self._accelerator.peak_memory()

    def is_out_of_memory(self, error: BaseException) -> bool:
        phrases = ("out of memory", "can't allocate memory")
        return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)

    def describe(self) -> dict[str, Any]:
        return {
            "backend": self.backend,
            "torch": str(torch.__version__),
            "strategy": type(self).__name__,
            "devices": [self._accelerator.name()] * self.processes,
            "threads": torch.get_num_threads(),
        }

    def _set_mode(self, training: bool, phase: str | None) -> None:
        if self._mode != (training, phase):
            self._mode = training, phase
            self._built.set_mode(training, phase)

    # What a strategy with several replicas replaces, beside `_step` and `_captured_step`.

    def _join(self, device: Device) -> accelerators.CPU:
        return accelerators.choose(device)

    def _prepare(self, pairs: Pairs, batch: Batch) -> None:
        """Before each step."""

    def _passing(self, live: bool, is_last: bool) -> AbstractContextManager[Any]:
        """Surrounds the forward and backward pass of a micro-batch. After the last, gradients are reduced."""
        return _AS_IT_IS

    def _add_up(self, gradients: list[Tensor]) -> None:
        """Sum over the replicas, in place."""

    def _training_model(self) -> Any:
        return self._model

    def _backward(self, loss: Tensor, is_last: bool) -> None:
        self._update.backward(loss, is_last)
