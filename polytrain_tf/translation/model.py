"""A torch model as the model of a TensorFlow strategy. Its weights live in variables, and go back to the user's object."""

import zlib
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from polytrain import backends
from polytrain.errors import PolytrainError, warn
from polytrain.native.models import NativeModel
from polytrain.native.optimizers import NativeOptimizer
from polytrain.nn.twins import Built
from polytrain.nn.verifying import Comparison
from polytrain.step.options import Device, Precision
from polytrain.step.program import Program
from polytrain.utils.tree import Tree, WholeBatch
from polytrain_tf import devices, variables
from polytrain_tf.step.forward_pass import ForwardPass
from polytrain_tf.translation import interpreter
from polytrain_tf.translation.observer import Observer

_MANY_CAPTURES = 5


class TranslatedModel(Built):
    def __init__(self, source: NativeModel) -> None:
        super().__init__({"": source.root})
        self.source = source
        self._source_is_current = True
        """Whether the user's object holds the latest weights, and so may have changed them."""
        self._was_read, self._captures = True, 0
        self._checksums: dict[str, int] = {}
        """Of the weights in the user's object, when the variables last equalled them."""

    def place(self, program: Program, current_pass: ForwardPass, device: str) -> None:
        """Inside the strategy's scope. It is called again when the model's structure has changed."""
        if program.step is not None:
            raise PolytrainError(
                'A step of your own cannot be translated. Train its torch models with backend="torch", or wrap each in '
                "nn.from_torch and write the step in polytrain.ops."
            )
        self.update_source()
        self._program, source = program, self.source
        self.host: Any = backends.adapters()[source.backend].strategy("single")
        """A strategy of the model's own backend, for the passes that are not steps."""
        precision = Precision("fp64" if program.dtype == np.float64 else "fp32")
        optimizer = program.optimizer if isinstance(program.optimizer, NativeOptimizer) else None
        self.host.setup(
            replace(program, optimizer=optimizer, precision=precision, device=Device("cpu"), compile=None)
        )
        if source.has_half_weights:
            raise PolytrainError(
                'The model has weights in half precision. For backend="tf", call model.float() first.'
            )
        self.capturer = source.capturer()
        earlier, kernels = dict(self.tensors), source.kernels()
        self.tensors.clear()
        for name, value in (weights := self.capturer.weights()).items():
            value = value.transpose(variables.kernel_axes(value.ndim)) if name in kernels else value
            variable = earlier.get(name)
            if variable is None or variable.shape != value.shape:
                self._checksums |= _checksums({name: weights[name]})
                variable = variables.create(
                    value, name, trainable=not program.entries[name].is_buffer, kernel=name in kernels
                )
            self.tensors.update(dict.fromkeys((name, *program.entries[name].aliases), variable))
        self.run_function = interpreter.GraphRunner(
            self.capturer, self.tensors, current_pass, devices.is_accelerator(device), source.synchronised()
        )
        self._observer = Observer(device)
        self._settings: dict[Hashable, Hashable] = {}
        self._verified: set[Hashable] = set()
        self.follow()

    def update_source(self) -> None:
        """Bring the user's object up to date."""
        if not self._source_is_current:
            self.host.set_weights(variables.read(self.tensors))
            self._checksums = _checksums(self.capturer.weights())
        self._source_is_current, self._was_read = True, False

    def follow(self, always: bool = True) -> None:
        """Take over what the user may have done to their object since it was last brought up to date."""
        if self._source_is_current and (always or (self.source.is_watched and not self._was_read)):
            before, self._checksums = self._checksums, _checksums(weights := self.capturer.weights())
            changed = {
                name: weight for name, weight in weights.items() if self._checksums[name] != before.get(name)
            }
            variables.write(self.tensors, changed)
            self._was_read = True

    def before_step(self) -> None:
        self.follow(self.source.is_watched)
        self._source_is_current = False

    def set_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        variables.write(self.tensors, arrays)
        if self._source_is_current:
            self.host.set_weights(arrays)
            self._checksums = {
                name: checksum for name, checksum in self._checksums.items() if name not in arrays
            }

    def set_mode(self, training: bool, phase: str | None) -> None:
        self.training, self.phase, self.mode = training, phase, (training, phase)
        if self.source.mode != self.mode:
            self.source.set_mode(training, phase)

    def has_new_settings(self, training: bool, phase: str | None) -> bool:
        """Whether the graphs of this mode are outdated, as the user has changed a part's mode or attributes."""
        self.set_mode(training, phase)
        now = self.capturer.settings()
        before, self._settings[self.mode] = self._settings.get(self.mode, now), now
        self._captures += now != before
        if now != before and self._captures == _MANY_CAPTURES:
            warn(
                "A value that the model or its loss reads keeps changing, and each change is captured anew, which is "
                "slow. Keep it in a buffer, and change that in place."
            )
        return now != before

    def forward(self, inputs: Tree) -> Tree:
        """The outputs, or for a whole batch, the model's own loss."""
        return self.run_function("forward", self._in_torch, inputs)

    network = property(lambda self: self.forward)

    def _in_torch(self, inputs: Tree) -> Tree:
        loss: Any = self._program.loss
        return (
            loss.compute(self.source, inputs.batch)
            if type(inputs) is WholeBatch
            else self.source.network(inputs)
        )

    def verify(self, inputs: Tree, training: bool, phase: str | None) -> None:
        self.update_source()
        self.set_mode(training, phase)
        if (key := (self.mode, self.capturer.settings())) not in self._verified:
            compare = partial(Comparison, self.capturer, self._observer, "forward", self._in_torch, (inputs,))
            compare(0 if training else None).verify(type(self.root).__name__)
            self._verified.add(key)

    def changing_buffers(self) -> list[str]:
        """A constant table is listed too, as only a capture would tell."""
        return [name for name, entry in self._program.entries.items() if entry.is_buffer]

    def is_random(self) -> bool:
        return True


def _checksums(weights: Mapping[str, np.ndarray]) -> dict[str, int]:
    """torch counts no change that is made through `.data`, and writing a variable costs ten times as much as this."""
    return {name: zlib.crc32(weight.ravel("K").data) for name, weight in weights.items()}
