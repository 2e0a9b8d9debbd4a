"""What TensorFlow's strategies ask of a native model."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property

import tensorflow as tf

from polytrain.native.models import NativeModel
from polytrain_tf.step import randomness


class TensorFlowModel(NativeModel):
    backend, takes_text = "tf", True
    revision = 0
    """Counts the loads after which layers have derived new constants, and so outdated any graph."""

    @cached_property
    def _draws(self) -> randomness.Draws:
        return randomness.Draws()

    def optimizer_variables(self) -> Mapping[str, tf.Variable]:
        """What a Keras optimizer is built for."""
        return self.tensors

    def choosing_kernels(self, has_cudnn: bool | None = None) -> AbstractContextManager[None]:
        """By default, those of the device that it was placed on."""
        return nullcontext()

    @contextmanager
    def passing(self, half_type: str | None, seed: tf.Tensor | None) -> Iterator[None]:
        """Surrounds a forward pass, whose random operations then draw from the step's seed."""
        with self._draws.seeded(seed), randomness.refusing_python_draws():
            yield
