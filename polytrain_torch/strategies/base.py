"""What all strategies do beside training: build the model, evaluate it, and read and write its state."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polytrain.data.loading.batch import Shard
from polytrain.errors import PolytrainError
from polytrain.losses.model_loss import ModelLoss
from polytrain.native.models import NativeModel
from polytrain.nn import statistics, twins
from polytrain.step import manual
from polytrain.step.graphs.python_state import Roots
from polytrain.step.options import Device
from polytrain.step.program import CUDA_GRAPHS, Program
from polytrain.step.strategies import base as core
from polytrain.step.values import Moments, Scored
from polytrain.step.whole_batch.calls import SplitCalls, Verdicts
from polytrain.utils import tree
from polytrain.utils.tree import Tree, Whole
from polytrain.utils.weight_names import of_model
from polytrain_keras.models import KerasModel
from polytrain_torch import accelerators, arrays, layers, updates
from polytrain_torch.copies import Average, Backup
from polytrain_torch.graphs.capturing import Graphed
from polytrain_torch.kernels import products
from polytrain_torch.step import calling
from polytrain_torch.step.placement import Placement
from polytrain_torch.step.randomness import Randomness
from polytrain_torch.step.whole_batch import Links, TorchReplica

NO_SCOPE = nullcontext()
_WITHOUT_GRADIENT = re.compile("(does not|doesn't) require grad")
_NO_MEMORY = ("out of memory", "can't allocate memory", "bad_alloc", "_STATUS_ALLOC_FAILED")


class BaseStrategy(core.BaseStrategy):
    backend = "torch"
    splits_calls = True
    _valid = True
    """Whether the rows that the model is running on count, and are no padding."""

    def setup(self, program: Program) -> None:
        super().setup(program)
        self._accelerator = accelerator = self._join(program.device)
        accelerator.require(program.precision)
        self.device, self._put = accelerator.device, accelerator.put
        self.takes_tensors = self.device.type == "cuda"
        self._placement = Placement(program, self.device)
        self._randomness = Randomness(program, accelerator, self.rank, self.processes)
        if program.is_built:
            with self._device_scope():
                self._build()

    @contextmanager
    def _device_scope(self) -> Iterator[None]:
        """Inside, what names no device takes the Trainer's. Keras would take the first GPU."""
        keras: Any = sys.modules.get("keras")
        is_on_torch = keras is not None and keras.backend.backend() == "torch"
        with self._accelerator.current(), keras.device(str(self.device)) if is_on_torch else NO_SCOPE:
            yield

    def build_for(self, inputs: Tree) -> None:
        assert isinstance(self.program.model, NativeModel)
        with self._device_scope():
            self.program.model.build(inputs)
            self._build()

    def _build(self) -> None:
        program = self.program
        model: Any = program.model
        self._native: Any = model if isinstance(program.model, NativeModel) else None
        self._built = self._place()
        self._placement.apply()
        if self._native is not None:
            self._native.device = self.device
        else:
            trained = {id(self._built.tensors[name]) for name in program.trained}
            for tensor in self._built.tensors.values() if trained else ():
                tensor.requires_grad_(id(tensor) in trained)
        self._update = self._new_update()
        self._statistics = (
            Backup(self._built.tensors[name] for name in self._built.changing_buffers())
            if self._native is None
            else self._native.backup()
        )
        self._model = self._eager_model = self._with_own_loss(self._update.model)
        if program.compile is True:
            if program.step is not None:
                raise PolytrainError(
                    f'torch.compile cannot follow a step of your own. Use compile="{CUDA_GRAPHS}".'
                )
            self._model = self._compiled(self._model)
        self._is_graphed = program.compile == CUDA_GRAPHS
        self._replica = TorchReplica(program, self._built, self.device, self.rank, self._links())
        self._verdicts: Verdicts = {}
        self._evaluate = self._graphed(self._evaluate_eagerly, [("metrics", program.metrics)], keep=4)

    def _links(self) -> Links:
        return Links(self.gather, lambda x: x, self._part_scope, self.is_out_of_memory, is_sharded=False)

    @contextmanager
    def _part_scope(self, key: Any, valid: bool) -> Iterator[None]:
        """The backward pass makes a call again outside the scope that it was first made in."""
        before, self._valid = self._valid, valid
        try:
            with self._placement.on_use() if key is None else NO_SCOPE:
                yield
        finally:
            self._valid = before

    @contextmanager
    def _evaluating(self) -> Iterator[Any]:
        """Gives the model. One that is compiled could be neither cut into nor watched."""
        plan = self.program.whole_batch
        with torch.set_grad_enabled(plan.needs_gradients):
            if plan.evaluation_parts == 1:
                is_watched = plan.evaluates_whole and isinstance(self.program.loss, ModelLoss)
                yield self._eager_model if is_watched else self._model
                return
            calls = SplitCalls.for_evaluation(self.program, self._replica, self._verdicts)
            with self._replica.intercepting(), calls.active():
                yield self._eager_model

    def _place(self) -> twins.Built:
        """The model, with its weights on the device."""
        program = self.program
        if not isinstance(program.model, NativeModel):
            return self._twins(layers.Factory(self.device, self._accelerator.channels_last))
        program.model.place(program, self.device)
        return program.model

    def _twins(self, factory: twins.TwinFactory) -> twins.Built:
        model: Any = self.program.model
        built = twins.build(model, factory, self.program.seed, self.program.dtype)
        built.wrapper = calling.taking_inputs(built.root)
        return built

    def _new_update(self) -> updates.Update:
        return updates.choose(self.program, self._built, self._accelerator)

    def _with_own_loss(self, network: Any) -> Any:
        if not isinstance(self.program.loss, ModelLoss):
            return network
        return calling.WithOwnLoss(network, self._built, self.program, self.device)

    def _compiled(self, model: Any) -> Any:
        return torch.compile(model)

    def _graphed(
        self, function: Callable[[Any, Tree], Tree], others: list[tuple[str, Any]], keep: int
    ) -> Callable[[Any, Tree], Tree]:
        """`others` are the user's objects that `function` calls beside the model and the loss."""
        if not self._is_graphed:
            return function
        if not isinstance(self._accelerator, accelerators.CUDA) or self.program.precision.engine is not None:
            cause = (
                "apex waits for it"
                if self.device.type == "cuda"
                else f"the device is {self._accelerator.name()}"
            )
            raise PolytrainError(
                f'compile="{CUDA_GRAPHS}" needs a CUDA device and no apex, but {cause}. Leave it out.'
            )
        roots = [
            ("model", self._built.root),
            ("loss", self.program.loss),
            ("a host tensor", self._placement.copies),
        ]
        # A step may refer to its Trainer, whose own records change at each step.
        return Graphed(function, Roots([*roots, *others], ignored=[self, self._built]), self.device, keep)

    @property
    def built(self) -> twins.Built:
        return self._built

    @property
    def native(self) -> Any:
        self._set_mode(False, self._built.phase)
        # The caller may change the mode.
        self._built.mode = None
        return self._built.root

    def _run(self, model: Any, inputs: Tree) -> Tree:
        """The outputs, in the type of the weights."""
        if type(inputs) is Whole and self.program.compile is not True:
            with self._placement.on_use():
                return self._run_in_precision(model, inputs)
        return self._run_in_precision(model, inputs)

    def _run_in_precision(self, model: Any, inputs: Tree) -> Tree:
        if self.program.precision.half_type is None and not self._built.has_half_weights:
            return model(inputs)
        try:
            with self._half_precision():
                outputs = model(inputs)
        except RuntimeError as error:
            if self.program.precision.half_type is None and re.search("BFloat16|Half", str(error)):
                raise PolytrainError(
                    f"The model has frozen weights in half precision, and float32 values reach them: {error} Set "
                    'precision="bf16" or "fp16" to match, or make the model float32.'
                ) from error
            raise
        return arrays.widened_outputs(outputs)

    def _half_precision(self) -> AbstractContextManager[Any]:
        half_type = self.program.precision.half_type
        if half_type is None or self._update.casts_model:
            return NO_SCOPE
        if isinstance(self._built, KerasModel):
            return self._built.mixed(half_type)
        return self._accelerator.autocast(getattr(torch, half_type))

    def _chosen_kernels(self) -> AbstractContextManager[Any]:
        if self._native and self.program.device.onednn_linear and not self.program.compile:
            return products.on_onednn(self._built.root)
        return NO_SCOPE

    def eval_step(self, shards: Sequence[Shard], phase: str | None) -> list[Scored]:
        return [tree.map_leaves(arrays.kept, self._evaluated(shards[0][:2], phase, scoring=True))]

    def to_host(self, scores: list[Scored]) -> list[Scored]:
        return arrays.all_to_host(scores)

    def predict_step(self, inputs: Sequence[Tree], phase: str | None) -> list[Tree]:
        return [arrays.all_to_host(self._evaluated((inputs[0], None), phase, scoring=False))]

    def score(self, outputs: Tree, targets: Tree) -> Scored:
        with self._placement.on_use():
            placed = tree.map_leaves(
                lambda leaf: leaf if type(leaf) is int else self._put(leaf), (outputs, targets)
            )
            return arrays.all_to_host(self.program.score(*placed))

    def _evaluated(self, pair: Tree, phase: str | None, scoring: bool) -> Tree:
        self._set_mode(False, phase)
        return self._evaluate(
            (phase, scoring, self.program.whole_batch.evaluation_parts), self._put_pair(*pair)
        )

    def _put_pair(self, inputs: Tree, targets: Tree) -> tuple[Tree, Tree]:
        targets = tree.map_leaves(self._put, targets)
        is_shared = type(inputs) is Whole and targets is not None
        return Whole(targets) if is_shared else tree.map_leaves(self._put, inputs), targets

    @torch.no_grad()
    def _evaluate_eagerly(self, static: tuple[str | None, bool, int], pair: Tree) -> Tree:
        with self._chosen_kernels(), self._evaluating() as model:
            outputs = self._run(model, pair[0])
        with self._placement.on_use():
            return self.program.score(outputs, pair[1]) if static[1] else outputs

    def probe(self, inputs: Tree, phase: str | None) -> Tree:
        self._set_mode(False, phase)
        return self._tried(inputs, lambda placed: arrays.all_to_host(self._run(self._eager_model, placed)))

    def rehearse(self, shard: Shard, phase: str | None) -> Tree:
        # FSDP would wait for the backward pass.
        @torch.set_grad_enabled(not self._links().is_sharded or self.program.whole_batch.needs_gradients)
        def run(pair: Tree) -> Tree:
            if self.program.step is None:
                return self._run(self._eager_model, pair[0])
            with self._half_precision(), self._placement.on_use():
                return manual.rehearse(self.program, self._built.root, *pair)

        self._built.set_mode(True, phase)
        self._valid = True
        return self._tried(shard[:2], run)

    def _tried(self, batch: Tree, run: Callable[[Tree], Tree]) -> Tree:
        """A pass that leaves no trace. It takes the memory for gradients only if the user's code asks for some."""
        plan = self.program.whole_batch
        try:
            with (
                twins.blaming_layers(self._built, batch),
                self.program.preserving_buffers(self._built.root),
                self._evaluating(),
            ):
                return run(tree.map_leaves(self._put, batch))
        except (RuntimeError, PolytrainError) as error:
            if plan.needs_gradients or not _WITHOUT_GRADIENT.search(f"{error} {error.__cause__}"):
                raise
        plan.needs_gradients = True
        return self._tried(batch, run)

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
        if self._native:
            with self._native.preserved(), self._native.observing(observe):
                self._run(self._eager_model, tree.map_leaves(self._put, inputs))
            return seen
        self._built.mode, norms = None, self._built.batch_norms()
        pools = {name: layer.pool for name, layer in norms.items()}
        self._statistics.take()
        try:
            for name, layer in norms.items():
                layer.training, layer.pool = True, partial(observe, name)
            self._run(self._eager_model, tree.map_leaves(self._put, inputs))
        finally:
            self._statistics.restore()
            for name, layer in norms.items():
                layer.pool = pools[name]
        return seen

    def weights(self, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        self._settle()
        return self._update.weights(list(of_model(self._built.tensors)) if names is None else names)

    def set_weights(self, values: Mapping[str, np.ndarray]) -> None:
        if values:
            self._settle()
            self._update.forget(values)
            arrays.resize_buffers(self._built.tensors, values)
            self._update.set_weights(values)

    def _settle(self) -> None:
        """Before the host reads or writes any state."""
        self._update.set_training(False)
        if self._native:
            self._native.require_buffers_in_place()

    def optimizer_state(self) -> dict[str, np.ndarray]:
        self._settle()
        return self._update.state() | self._randomness.state()

    def set_optimizer_state(self, values: Mapping[str, np.ndarray]) -> None:
        self._settle()
        self._update.set_state(values)
        self._randomness.set_state(values)

    def new_average(self) -> Average:
        return Average(self._built.root, self._built.tensors)

    def running_statistics(self) -> list[str]:
        return self._built.running_statistics()

    def profile(self, folder: Path) -> AbstractContextManager[None]:
        return self._accelerator.profile(folder)

    def peak_memory(self) -> int | None:
        return self._accelerator.peak_memory()

    def is_out_of_memory(self, error: BaseException) -> bool:
        is_torchs = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _NO_MEMORY)
        return is_torchs or isinstance(error, MemoryError)

    def describe(self) -> dict[str, Any]:
        return {
            "backend": self.backend,
            "torch": str(torch.__version__),
            "strategy": type(self).__name__,
            "devices": [self._accelerator.name()] * self.processes,
            "threads": torch.get_num_threads(),
        }

    def _set_mode(self, training: bool, phase: str | None) -> None:
        self._update.set_training(training)
        if self._built.mode != (training, phase):
            self._built.set_mode(training, phase)

    def _join(self, device: Device) -> accelerators.CPU:
        return accelerators.choose(device)
