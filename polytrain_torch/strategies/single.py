"""The strategy for one device, which the others extend: it builds the step, runs it, and reads and writes its state."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from polytrain.data.loading.batch import Batch
from polytrain.errors import PolytrainError
from polytrain.native.models import interface_of
from polytrain.nn import twins
from polytrain.step.options import Device
from polytrain.step.program import CUDA_GRAPHS, Program
from polytrain.step.values import ScoredStep, StepValues
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import of_model
from polytrain_torch import accelerators, arrays, layers, updates
from polytrain_torch.copies import DeviceAverage
from polytrain_torch.native.base import ModelOnTorch
from polytrain_torch.native.freezing import Freezing
from polytrain_torch.step import calling, placement, randomness
from polytrain_torch.step.captured import CapturedStep
from polytrain_torch.step.forward import Forward
from polytrain_torch.step.training import DeviceResults, TrainingStep
from polytrain_torch.strategies.inference import Inference

_NO_MEMORY = ("out of memory", "can't allocate memory", "bad_alloc", "_STATUS_ALLOC_FAILED")


class SingleDevice(Inference):
    """Trains on one CPU or accelerator. This is what `strategy="auto"` gives a process that was started alone."""

    backend = "torch"
    splits_calls = undoes_steps = True
    _freezing: Freezing | None = None

    def setup(self, program: Program) -> None:
        super().setup(program)
        self._unread: list[DeviceResults] = []
        self._scores: list[ScoredStep] = []
        self._fit_stack = ExitStack()
        self._native = program.model if isinstance(program.model, ModelOnTorch) else None
        self._accelerator = self._join(program.device)
        self._accelerator.require(program.precision)
        self.device = self._accelerator.device
        self.takes_tensors = self.device.type == "cuda"
        self._placement = placement.Placement(program, self.device)
        self._randomness = randomness.Randomness(program, self._accelerator, self.rank, self.processes)
        if program.is_built:
            with self._device_scope():
                self._build()

    def build_for(self, inputs: Tree) -> None:
        with self._device_scope():
            interface_of(self.program.model).build(inputs)
            self._build()

    @contextmanager
    def _device_scope(self) -> Iterator[None]:
        """Inside, what names no device takes the Trainer's. Keras would take the first GPU."""
        keras: Any = sys.modules.get("keras")
        is_on_torch = keras is not None and keras.backend.backend() == "torch"
        with self._accelerator.current(), keras.device(str(self.device)) if is_on_torch else placement.NO_SCOPE:
            yield

    def _build(self) -> None:
        program = self.program
        self.built = self._place()
        self._placement.apply()
        if self._native:
            self._native.device = self.device
        elif trained := {id(self.built.tensors[name]) for name in program.trained}:
            for tensor in self.built.tensors.values():
                tensor.requires_grad_(id(tensor) in trained)
        forward = self._new_forward()
        if program.compile is True and program.step is not None:
            raise PolytrainError(
                f'torch.compile cannot follow a step of your own. Use compile="{CUDA_GRAPHS}".'
            )
        if program.auto_accumulate is not None and not forward.update.keeps_gradients:
            raise PolytrainError('accumulate="auto" works with neither apex nor an NPU. Give a number.')
        self._update, self._structure = forward.update, program.parameters.structure()
        self._use(forward, self._new_step(forward))
        self._captured = CapturedStep(self._step, forward) if forward.is_graphed else None
        self._randomness.follow_model()

    # What a strategy with several replicas replaces.

    def _join(self, device: Device) -> accelerators.CPU:
        return accelerators.choose(device)

    def _place(self) -> twins.Built:
        """The model, with its weights on the device."""
        if not self._native:
            return calling.build(self.program, layers.Factory(self.device, self._accelerator.channels_last))
        self._native.place(self.program, self.device)
        return self._native

    def _new_forward(self) -> Forward:
        program, update = self.program, updates.choose(self.program, self.built, self._accelerator)
        eager = calling.with_model_loss(update.model, self.built, program, self.device)
        model = torch.compile(eager) if program.compile is True else eager
        return Forward(program, self.built, update, self._accelerator, self._placement, eager, model, self)

    def _new_step(self, forward: Forward) -> TrainingStep:
        return TrainingStep(forward, self._randomness, self)

    # Training.

    def train_step(self, batch: Batch, rates: Sequence[float], phase: str | None) -> None:
        if self._freezing is not None and self._freezing.has_changed():
            self._follow_hook()
        if self.program.auto_accumulate is None:
            self._unread.append(self._step.run(batch, rates, phase, self._captured))
        else:
            self._unread.append(self._step.run_or_undo(batch, rates, phase))
        if self.program.objective.logs_epoch_means and not self._step.replays:
            self._scores.append(ScoredStep.of(batch, self._step.scores))

    def read_steps(self) -> list[StepValues]:
        self.built.require_buffers_in_place()
        unread, self._unread = self._unread, []
        if not unread:
            return []
        if self._captured is None:
            self._step.buffers.narrow()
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

    def read_scores(self) -> list[ScoredStep]:
        scores, self._scores = self._scores, []
        return arrays.all_to_host(scores)

    def native_rates(self, optimizer: str) -> list[float]:
        update: Any = self._update
        return (update.parts[optimizer] if optimizer else update).last_rates

    @contextmanager
    def model_scope(self, training: bool) -> Iterator[None]:
        """Surrounds a call of the Trainer, and takes back whatever a `fit` did to the user's objects."""
        with self._device_scope():
            self._follow_structure()
            is_complete = False
            try:
                with self._fit_stack:
                    if training:
                        self._enter_fit(self._fit_stack)
                    yield
                is_complete = training
            finally:
                self._update.finish(is_complete)

    def _enter_fit(self, stack: ExitStack) -> None:
        """What it leaves in `stack` is undone at the end of the `fit`."""
        self._update.start()
        # Seeding Python's and NumPy's generators costs a tenth of a small step.
        self.runs_python = randomness.runs_users_code(self.program, self.built.root, self)
        if self._captured is not None:
            self._captured.graph.trace_again()
        if self._native:
            self._native.require_buffers_in_place()
            self._freezing = stack.enter_context(Freezing(self.program, self.built.tensors))
            stack.callback(setattr, self, "_freezing", None)
            if self._update.keeps_gradients:
                stack.callback(self._update.zero_grad)
        self._step.enter_fit(stack)

    def _follow_structure(self) -> None:
        """Build the step again if the user has frozen, unfrozen, replaced or moved parameters."""
        structure = self.program.parameters.structure()
        if structure == self._structure and (not self._native or placement.is_on(self.built.root, self.device)):
            return self._placement.apply()
        if self._update.casts_model:
            raise PolytrainError(
                "apex's AMP sets a model up once, and this one has changed. Make a new Trainer."
            )
        self._update.set_training(False)
        state = structure.carried(self._update.carried_state(), self._structure)
        self._build()
        self._update.set_carried_state(state)

    def _follow_hook(self) -> None:
        """A hook has frozen, unfrozen or moved parameters in the middle of a `fit`."""
        self._fit_stack.close()
        self.program.parameters.refresh()
        if not self.program.groups:
            raise PolytrainError("A hook has frozen all of the model's parameters. Leave some to train.")
        self._follow_structure()
        self._enter_fit(self._fit_stack)

    # State.

    @property
    def native(self) -> torch.nn.Module:
        self._forward.set_mode(False, self.built.phase)
        # The caller may change the mode.
        self.built.mode = None
        return self.built.root

    def _before_access(self) -> None:
        """Before the host reads or writes any state."""
        self._update.set_training(False)
        if self._native:
            self._native.require_buffers_in_place()

    def weights(self, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        self._before_access()
        return self._update.weights(list(of_model(self.built.tensors)) if names is None else names)

    def set_weights(self, values: Mapping[str, np.ndarray]) -> None:
        if values:
            self._before_access()
            self._update.forget(values)
            arrays.resize_buffers(self.built.tensors, values)
            self._update.set_weights(values)

    def optimizer_state(self) -> dict[str, np.ndarray]:
        self._before_access()
        return self._update.state() | self._randomness.state()

    def set_optimizer_state(self, values: Mapping[str, np.ndarray]) -> None:
        self._before_access()
        self._update.set_state(values)
        self._randomness.set_state(values)

    def new_average(self) -> DeviceAverage:
        return DeviceAverage(self.built.root, self.built.tensors)

    def profile(self, folder: Path) -> AbstractContextManager[None]:
        return self._accelerator.profile(folder)

    def peak_memory(self) -> int | None:
        return self._accelerator.peak_memory()

    def is_out_of_memory(self, error: BaseException) -> bool:
        is_torchs = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _NO_MEMORY)
        return is_torchs or isinstance(error, MemoryError)

    def describe(self) -> dict[str, object]:
        return super().describe() | {
            "torch": str(torch.__version__),
            "devices": [self._accelerator.name()] * self.processes,
            "threads": torch.get_num_threads(),
        }
