"""What all strategies do beside training: build the model, evaluate it, and read and write its state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain.data.loading.batch import Shard
from polytrain.errors import PolytrainError
from polytrain.losses.model_loss import ModelLoss
from polytrain.native.calling import Caller
from polytrain.native.models import NativeModel
from polytrain.nn import statistics, twins
from polytrain.nn.graph import Capturer
from polytrain.step.options import Device
from polytrain.step.program import CUDA_GRAPHS, Program
from polytrain.step.strategies import base as core
from polytrain.step.values import Moments, Scored
from polytrain.step.whole_batch.plan import Split
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import of_model
from polytrain_keras import models as keras
from polytrain_tf import compile_cache, devices, layers, variables
from polytrain_tf.step import whole_batch
from polytrain_tf.step.replica import AllReduce, ReplicaStep
from polytrain_tf.step.tracing import Traced
from polytrain_tf.translation import losses
from polytrain_tf.translation.interpreter import Runner
from polytrain_tf.translation.model import Translated
from polytrain_tf.updates.base import KerasUpdate
from polytrain_tf.updates.translated import TranslatedUpdate


class BaseStrategy(core.BaseStrategy):
    backend = "tf"
    splits_calls = traces_steps = True
    _all_reduce: AllReduce | None = None
    _translated: Translated | None = None
    _revision = 0
    _capturer: Capturer | None = None
    """Of a loss or metrics that are written for torch."""

    def setup(self, program: Program) -> None:
        super().setup(program)
        if program.compile == CUDA_GRAPHS or program.precision.engine is not None:
            option = program.precision.engine or program.compile
            raise PolytrainError(f"{option} belongs to torch. Use that backend, or compile=True for XLA.")
        if program.compile is True:
            compile_cache.enable()
        devices.configure(program.device)
        self.devices = self._join(program.device)
        self._only_device = self.devices[0] if self._all_reduce is None else None
        if isinstance(program.model, NativeModel) and program.model.backend != self.backend:
            self._translated = Translated(program.model)
        if program.is_built:
            self._build()

    def build_for(self, inputs: Tree) -> None:
        assert isinstance(self.program.model, NativeModel)
        self.program.model.build(inputs)
        self._build()

    def _build(self) -> None:
        program = self.program
        factory = layers.Factory(self.devices[0], program.dtype)
        model: Any = program.model
        with self._scope():
            if self._translated is not None:
                self._translated.place(program, factory.current_pass, self.devices[0])
                self._built: twins.Built = self._translated
            elif isinstance(program.model, NativeModel):
                model.place(program, self._only_device)
                program.refresh()
                self._built = model
            else:
                self._built = twins.build(model, factory, program.seed, program.dtype)
                if (caller := Caller(model)).takes_several:
                    self._built.wrapper = partial(caller, self._built.root)
            self._translate_loss(factory.current_pass)
            self._step = ReplicaStep(
                program if self._loss is None else replace(program, loss=self._loss),
                self._built,
                factory.current_pass,
                self._all_reduce,
                self.static_shapes,
            )
        for update in self._step.updates.values():
            if isinstance(update, KerasUpdate):
                with self._on_only_device():
                    update.build(self._only_device)
        self._structure = program.structure()
        self._pass = factory.current_pass
        self._evaluate, self._observe = self._traced(self._trace_evaluate), self._traced(self._trace_observe)

    def _translate_loss(self, current_pass: layers.Pass) -> None:
        """Evaluation runs torch's losses and metrics in torch, so only a training step needs the translation."""
        program, translated = self.program, self._translated
        if translated is not None:
            self._capturer = None if losses.scores_portably(program) else translated.capturer
        elif not isinstance(program.model, NativeModel) and not isinstance(program.loss, ModelLoss):
            self._capturer = losses.capturer_of(program.loss, always=bool(self._built.translated()))
        self._loss = None
        if self._capturer is not None and program.loss is not None and not losses.is_portable(program.loss):
            run = (
                translated.run_function
                if translated
                else Runner(self._capturer, {}, current_pass, devices.is_accelerator(self.devices[0]))
            )
            self._loss = losses.TranslatedLoss(program.loss, self._capturer, run)

    def verify(self, inputs: Tree, outputs: Tree, targets: Tree, phase: str | None) -> None:
        """Compare what is translated with its original. Before training there are `outputs`, which the loss is tried on."""
        if self._translated is not None:
            self._flush()
            self._translated.verify(inputs, outputs is not None, phase)
        if self._loss is not None and outputs is not None and targets is not None:
            self._loss.verify(outputs, targets, self.devices[0])

    def _enter_mode(self, training: bool, phase: str | None) -> None:
        """Before a translated model runs."""
        if self._translated is not None and self._translated.has_new_settings(training, phase):
            self._forget_graphs()

    def _forget_graphs(self) -> None:
        self._evaluate.forget()

    def _flush(self) -> None:
        """Run the steps that are queued, before anything is read or changed."""
        raise NotImplementedError

    def _on_only_device(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._only_device is None else tf.device(self._only_device)

    def _follow_structure(self) -> None:
        """Build the step again if weights were frozen, unfrozen, added or replaced."""
        self.program.refresh()
        if (structure := self.program.structure()) != self._structure or self._has_new_optimizer():
            self._flush()
            state = structure.carried(self._step.optimizer_state(carried=True), self._structure)
            self._build()
            self._step.set_optimizer_state(state)

    def _has_new_optimizer(self) -> bool:
        update = self._step.updates.get("")
        return isinstance(update, TranslatedUpdate) and update.form != update.current_form()

    def _lend(self) -> Any:
        """For a translated model, its own backend's strategy with the latest weights. Else None."""
        self._flush()
        if self._translated is not None:
            self._translated.follow(always=False)
            self._translated.lend()
        return self._translated and self._translated.host

    @property
    def built(self) -> twins.Built:
        return self._built

    @property
    def native(self) -> Any:
        if host := self._lend():
            return host.native
        self._built.set_mode(False, self._built.phase)
        return self._built.root

    def eval_step(self, shards: Sequence[Shard], phase: str | None) -> list[Scored]:
        if self._capturer is not None:
            outputs = self.predict_step([shard.inputs for shard in shards], phase)
            return [self.score(own, shard.targets) for own, shard in zip(outputs, shards, strict=True)]
        self._before_reading(phase)
        return to_host(self._evaluate((phase, True, *self._parts()), [shard[:2] for shard in shards]))

    def _parts(self) -> tuple[int, ...]:
        """What a graph for evaluation depends on, if the model takes its batch in parts."""
        parts = self.program.whole_batch.evaluation_parts
        return (parts,) if parts > 1 else ()

    def _intercepting(self, enabled: bool = True) -> AbstractContextManager[None]:
        return whole_batch.interception(self.program, self._built).installed() if enabled else nullcontext()

    def _before_reading(self, phase: str | None) -> None:
        self._flush()
        if self._translated is not None:
            self._translated.follow(always=False)
            self._enter_mode(False, phase)

    def predict_step(self, inputs: Sequence[Tree], phase: str | None) -> list[Tree]:
        self._before_reading(phase)
        return to_host(self._evaluate((phase, False, *self._parts()), [(each, None) for each in inputs]))

    def score(self, outputs: Tree, targets: Tree) -> Scored:
        if self._capturer is not None:
            return self._capturer.call(self.program.score, (outputs, targets))
        # Eagerly, as each input may have a shape of its own.
        with self._on_only_device():
            return to_host(self.program.score(*tree.map_leaves(tf.constant, (outputs, targets))))

    def _trace_evaluate(self, static: tuple[Any, ...], pairs: Sequence[Tree]) -> list[Tree]:
        phase, scoring, *parts = static
        self._built.set_mode(False, phase)
        self._passes: list[Callable[[], None]] = []
        with self._intercepting(bool(parts)):
            outputs = [_with_masks(*own) for own in self._forward_each([inputs for inputs, _ in pairs])]

        def score(replica: int) -> Scored:
            if len(self._passes) == len(pairs):
                self._passes[replica]()
            return self.program.score(outputs[replica], pairs[replica][1])

        return list(map(score, range(len(pairs)))) if scoring else outputs

    def probe(self, inputs: Tree, phase: str | None) -> Tree:
        if host := self._lend():
            return host.probe(inputs, phase)
        self._built.set_mode(False, phase)
        with (
            twins.blaming_layers(self._built, inputs),
            tf.device(self.devices[0]),
            self.program.preserving_buffers(self._built.root),
            self._intercepting(bool(self._parts())),
            self._step.evaluating(),
        ):
            outputs = to_host(self._step.forward(tree.map_leaves(tf.constant, inputs)))
        if isinstance(self._built, NativeModel) and self._built.identities() != self._structure.identities:
            if self.processes > 1:
                raise PolytrainError(
                    "The model makes some of its weights at its first call, and each process would draw its own. Call "
                    "it on a batch before you make the Trainer."
                )
            self._follow_structure()
        return outputs

    def rehearse(self, shard: Shard, phase: str | None) -> Tree:
        if host := self._lend():
            return host.rehearse(shard, phase)
        return self._rehearse([shard], None, phase)

    def _rehearse(self, shards: Sequence[Shard], split: Split | None, phase: str | None) -> Tree:
        self._built.set_mode(True, phase)
        with (
            tf.device(self.devices[0]),
            self.program.preserving_buffers(self._built.root),
            self._intercepting(split is not None),
        ):
            return self._step.rehearse(
                [Shard(*tree.map_leaves(tf.constant, shard[:2])) for shard in shards], split
            )

    def batch_moments(self, inputs: Tree, phase: str | None) -> list[tuple[str, Moments]]:
        if host := self._lend():
            return host.batch_moments(inputs, phase)
        if isinstance(self._built, keras.KerasModel):
            raise PolytrainError(keras.NO_PRECISE_NORM)
        return to_host(self._observe(phase, inputs))

    def _trace_observe(self, phase: str | None, inputs: Tree) -> list[tuple[str, Moments]]:
        names = {id(layer): name for name, layer in self._built.batch_norms().items()}
        seen: list[tuple[str, Moments]] = []

        def observe(layer: Any, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            mean, variance = statistics.moments(x)
            seen.append((names[id(layer)], Moments(statistics.values_per_channel(x), mean, variance)))
            return mean, variance

        self._built.set_mode(False, phase)
        self._pass.observe = observe
        try:
            with tf.device(self.devices[0]):
                self._step.forward(inputs)
        finally:
            self._pass.observe = None
        return seen

    def weights(self, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        self._flush()
        if self._translated is not None:
            self._translated.follow(always=False)
        tensors = self._built.tensors
        return variables.read(of_model(tensors) if names is None else {name: tensors[name] for name in names})

    def set_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._flush()
        if self._translated is not None:
            return self._translated.set_weights(arrays)
        if isinstance(self._built, keras.KerasModel) and self._built.revision != self._revision:
            self._revision = self._built.revision
            self._forget_graphs()
        return variables.write(self._built.tensors, arrays)

    def optimizer_state(self) -> dict[str, np.ndarray]:
        self._flush()
        return self._step.optimizer_state()

    def set_optimizer_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._flush()
        self._step.set_optimizer_state(arrays)

    def new_average(self) -> variables.Average:
        self._flush()
        return variables.Average(self._built.tensors, self.devices[0], self.program.dtype, self._flush)

    def running_statistics(self) -> list[str]:
        return self._built.running_statistics()

    @contextmanager
    def profile(self, folder: Path) -> Iterator[None]:
        self._flush()
        with tf.profiler.experimental.Profile(str(folder)):
            yield
            self._flush()

    def peak_memory(self) -> int | None:
        return (
            tf.config.experimental.get_memory_info(self.devices[0])["peak"]
            if "GPU" in self.devices[0]
            else None
        )

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, (tf.errors.ResourceExhaustedError, MemoryError))

    def describe(self) -> dict[str, Any]:
        return {
            "backend": self.backend,
            "tensorflow": tf.__version__,
            "strategy": type(self).__name__,
            "devices": self.devices * self.processes,
        }

    # What a strategy with several replicas replaces.

    def _join(self, device: Device) -> list[str]:
        """The devices of this process's replicas."""
        return [devices.choose(device)]

    def _scope(self) -> AbstractContextManager[Any]:
        return tf.device(self.devices[0])

    def _traced(self, function: Callable[[Any, Tree], Tree]) -> Traced:
        compile, is_native = self.program.compile, isinstance(self._built, NativeModel)
        return Traced(
            function,
            compile is False,
            bool(compile),
            self._only_device,
            is_native and compile is None,
            not compile,
        )

    def _on_replicas(
        self, function: Callable[[Tree, Any], Tree], arrays: Sequence[Tree], static: Sequence[Any]
    ) -> list[Tree]:
        """`function(arrays[r], static[r])` on each local replica `r`."""
        with self._scope():
            return [function(arrays[0], static[0])]

    def _forward_each(self, inputs: Sequence[Tree]) -> list[Tree]:
        """The model's outputs and their Keras masks, for up to one batch on each local replica."""

        def forward(own: Tree, _: None) -> Tree:
            with self._step.evaluating():
                outputs = self._step.forward(own)
            if len(inputs) > 1:
                self._passes.append(whole_batch.noted_pass(self.program, self._built))
            return outputs, list(map(keras.mask_of, tree.leaves(outputs)))

        return self._on_replicas(forward, inputs, [None] * len(inputs))


def _with_masks(outputs: Tree, masks: Sequence[tf.Tensor | None]) -> Tree:
    """A tensor that leaves a TPU's computation is a new one, without its mask."""
    for leaf, mask in zip(tree.leaves(outputs), masks, strict=True):
        if mask is not None:
            leaf._keras_mask = mask
    return outputs


def to_host(results: Tree) -> Tree:
    return tree.map_leaves(lambda leaf: np.asarray(leaf.numpy()) if tf.is_tensor(leaf) else leaf, results)
