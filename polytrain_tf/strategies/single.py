"""The strategy for one device, which the others extend: it builds the step, runs it, and reads and writes its state."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain.data.loading.batch import Batch
from polytrain.errors import PolytrainError
from polytrain.losses.model_loss import ModelLoss
from polytrain.native.calling import Caller
from polytrain.native.models import NativeModel, interface_of
from polytrain.nn import twins
from polytrain.step.options import Device
from polytrain.step.program import CUDA_GRAPHS, Program
from polytrain.step.values import ScoredStep, StepValues
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import of_model
from polytrain_tf import compile_cache, devices, layers, variables
from polytrain_tf.native.base import TensorFlowModel
from polytrain_tf.step import forward_pass
from polytrain_tf.step.forward import Forward
from polytrain_tf.step.joined import JoinedStep
from polytrain_tf.step.local_replicas import LocalReplicas
from polytrain_tf.step.queue import QueueResults
from polytrain_tf.step.replica import DeviceResults, ReplicaStep
from polytrain_tf.step.tracing import Traced
from polytrain_tf.step.training import OUT_OF_MEMORY, TrainingStep
from polytrain_tf.strategies.inference import Inference, to_host
from polytrain_tf.translation import losses
from polytrain_tf.translation.interpreter import GraphRunner
from polytrain_tf.translation.model import TranslatedModel


class SingleDevice(Inference):
    """Trains on one CPU or GPU. This is what `strategy="auto"` gives a process that was started alone."""

    backend = "tf"
    splits_calls = traces_steps = undoes_steps = True
    _revision = 0

    def setup(self, program: Program) -> None:
        super().setup(program)
        if program.compile == CUDA_GRAPHS or program.precision.engine is not None:
            option = program.precision.engine or program.compile
            raise PolytrainError(f"{option} belongs to torch. Use that backend, or compile=True for XLA.")
        if program.compile is True:
            compile_cache.enable()
        devices.configure(program.device)
        self._replicas = self._join(program.device)
        self.devices, self.local_replicas = self._replicas.devices, len(self._replicas.devices)
        self._unread: list[list[DeviceResults] | QueueResults] = []
        self._scores: list[ScoredStep] = []
        self._native = program.model if isinstance(program.model, NativeModel) else None
        if self._native and self._native.backend != self.backend:
            self._translated = TranslatedModel(self._native)
        if program.is_built:
            self._build()

    def _join(self, device: Device) -> LocalReplicas:
        return LocalReplicas(self.program, [devices.choose(device)])

    def build_for(self, inputs: Tree) -> None:
        interface_of(self.program.model).build(inputs)
        self._build()

    def _build(self) -> None:
        program, replicas = self.program, self._replicas
        factory = layers.Factory(self.devices[0], program.dtype)
        with replicas.scope():
            self.built = self._place(factory)
            self._loss = self._translate_loss(factory.current_pass)
            forward = Forward(program, self.built, factory.current_pass, self._loss, self.devices[0])
            replica = ReplicaStep(forward, replicas)
        self._updates = replica.updates
        with replicas.on_only_device():
            for update in self._updates.values():
                update.build(replicas.only_device)
        self._structure = program.parameters.structure()
        self._trainable_flags = self._native.trainable_flags() if self._native else []
        self._use(forward)
        self._step = TrainingStep(program, replica, replicas, self, self._unread)
        self._joined = JoinedStep(self._step, replicas, self)

    def _place(self, factory: layers.Factory) -> twins.Built:
        program = self.program
        if self._translated is not None:
            self._translated.place(program, factory.current_pass, self.devices[0])
            return self._translated
        if isinstance(program.model, NativeModel):
            program.model.place(program, self._replicas.only_device)
            program.parameters.refresh()
            return program.model
        built = twins.build(program.model, factory, program.seed, program.dtype)
        if (caller := Caller(program.model)).takes_several:
            built.wrapper = partial(caller, built.root)
        return built

    def _translate_loss(self, current_pass: forward_pass.ForwardPass) -> losses.TranslatedLoss | None:
        """Evaluation runs torch's losses and metrics in torch, so only a training step needs the translation."""
        program, translated = self.program, self._translated
        if translated is not None:
            self._capturer = None if losses.scores_portably(program) else translated.capturer
        elif not self._native and not isinstance(program.loss, ModelLoss):
            self._capturer = losses.capturer_of(program.loss, always=bool(self.built.translated()))
        if self._capturer is None or program.loss is None or losses.is_portable(program.loss):
            return None
        is_accelerator = devices.is_accelerator(self.devices[0])
        run = (
            translated.run_function
            if translated
            else GraphRunner(self._capturer, {}, current_pass, is_accelerator)
        )
        return losses.TranslatedLoss(program.loss, self._capturer, run)

    def verify(self, inputs: Tree, outputs: Tree, targets: Tree, phase: str | None) -> None:
        if self._translated is not None:
            self._flush()
            self._translated.verify(inputs, outputs is not None, phase)
        if self._loss is not None and outputs is not None and targets is not None:
            self._loss.verify(outputs, targets, self.devices[0])

    # Training.

    def train_step(self, batch: Batch, rates: Sequence[float], phase: str | None) -> None:
        if self._native and self._trainable_flags:
            self._follow_hook(self._native.trainable_flags())
        if self._translated is not None:
            self._enter_mode(True, phase)
            self._translated.before_step()
            rates = self._updates[""].inputs(rates)
        given = np.array(rates, self.program.dtype)
        if self.splits_calls and (split := self.program.whole_batch.split_of(batch, self.gather)):
            scores = self._joined.run(batch, split, given, phase)
        else:
            scores = self._step.run(batch, given, phase)
        if self.program.objective.logs_epoch_means:
            self._scores.append(ScoredStep.of(batch, scores))

    @property
    def runs_python(self) -> bool:  # type: ignore[override]
        """False once steps are graphs."""
        return self._step.advance.runs_python and self._step.queue.call.runs_python

    def _flush(self) -> None:
        self._step.queue.flush()

    def read_steps(self) -> list[StepValues]:
        values = self._step.read()
        if self._translated is not None and self._translated.source.is_watched:
            self._updated_host()
        return values

    def read_scores(self) -> list[ScoredStep]:
        scores, self._scores = self._scores, []
        return to_host(scores)

    def native_rates(self, optimizer: str) -> list[float]:
        self._flush()
        return self._updates[optimizer].last_rates

    # Following the user's changes.

    @contextmanager
    def model_scope(self, training: bool) -> Iterator[None]:
        if self._native:
            self._follow_structure()
        if self._translated is not None:
            self._translated.follow()
        for update in self._updates.values() if training else ():
            update.start()
        is_complete = False
        try:
            yield
            self._flush()
            is_complete = True
        finally:
            if self._translated is not None:
                self._updated_host()
            for update in self._updates.values() if training else ():
                update.finish(is_complete)

    def probe(self, inputs: Tree, phase: str | None) -> Tree:
        outputs = super().probe(inputs, phase)
        if isinstance(self.built, NativeModel) and self.built.identities() != self._structure.identities:
            if self.processes > 1:
                raise PolytrainError(
                    "The model makes some of its weights at its first call, and each process would draw its own. Call "
                    "it on a batch before you make the Trainer."
                )
            self._follow_structure()
        return outputs

    def _follow_hook(self, flags: list[bool]) -> None:
        if flags != self._trainable_flags or self._has_new_optimizer():
            self._follow_structure()
            self._trainable_flags = flags
            if not self.program.groups:
                raise PolytrainError("A hook has frozen all of the model's weights. Leave some to train.")

    def _follow_structure(self) -> None:
        """Build the step again if weights were frozen, unfrozen, added or replaced."""
        self.program.parameters.refresh()
        if (structure := self.program.parameters.structure()) != self._structure or self._has_new_optimizer():
            self._flush()
            state = structure.carried(self._step.replica.optimizer_state(carried=True), self._structure)
            self._build()
            self._step.replica.set_optimizer_state(state)

    def _has_new_optimizer(self) -> bool:
        return self._translated is not None and self._updates[""].is_outdated()

    def _enter_mode(self, training: bool, phase: str | None) -> None:
        if self._translated is not None and self._translated.has_new_settings(training, phase):
            self._forget_graphs()

    def _graphs(self) -> tuple[Traced, ...]:
        """In the order in which checkpoints list their shapes."""
        return self._step.begin, self._step.advance, self._evaluate, self._joined.graph

    def _forget_graphs(self) -> None:
        self._step.queue.forget()
        for graph in (*self._graphs(), self._step.end):
            graph.forget()

    # State.

    @property
    def native(self) -> Any:
        if host := self._updated_host():
            return host.native
        self.built.set_mode(False, self.built.phase)
        return self.built.root

    def weights(self, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        self._flush()
        if self._translated is not None:
            self._translated.follow(always=False)
        tensors = self.built.tensors
        return variables.read(of_model(tensors) if names is None else {name: tensors[name] for name in names})

    def set_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._flush()
        if self._translated is not None:
            return self._translated.set_weights(arrays)
        if isinstance(self.built, TensorFlowModel) and self.built.revision != self._revision:
            self._revision = self.built.revision
            self._forget_graphs()
        return variables.write(self.built.tensors, arrays)

    def optimizer_state(self) -> dict[str, np.ndarray]:
        self._flush()
        return self._step.replica.optimizer_state()

    def set_optimizer_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._flush()
        self._step.replica.set_optimizer_state(arrays)

    def traced_shapes(self) -> list[object]:
        return [graph.history() for graph in self._graphs()]

    def set_traced_shapes(self, saved: Sequence[Any]) -> None:
        for graph, history in zip(self._graphs(), saved, strict=False):
            graph.set_history(history)

    def new_average(self) -> variables.DeviceAverage:
        self._flush()
        return variables.DeviceAverage(self.built.tensors, self.devices[0], self.program.dtype, self._flush)

    @contextmanager
    def profile(self, folder: Path) -> Iterator[None]:
        self._flush()
        with tf.profiler.experimental.Profile(str(folder)):
            yield
            self._flush()

    def peak_memory(self) -> int | None:
        device = self.devices[0]
        return tf.config.experimental.get_memory_info(device)["peak"] if "GPU" in device else None

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, OUT_OF_MEMORY)

    def describe(self) -> dict[str, object]:
        return super().describe() | {"tensorflow": tf.__version__, "devices": self.devices * self.processes}
