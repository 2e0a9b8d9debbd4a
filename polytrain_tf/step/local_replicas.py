"""The replicas of this process, and how a function is traced and run on them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import tensorflow as tf

from polytrain.native.models import NativeModel
from polytrain.step.program import Program
from polytrain.utils.tree import Tree
from polytrain_tf.step.tracing import Function, Traced

AllReduce = Callable[[list[tf.Tensor]], list[tf.Tensor]]


class LocalReplicas:
    """One replica, alone. A subclass has a `tf.distribute.Strategy`."""

    all_reduce: AllReduce | None = None
    static_shapes = False

    def __init__(self, program: Program, devices: list[str]) -> None:
        self._program, self.devices = program, devices
        self.only_device = devices[0] if self.all_reduce is None else None

    def scope(self) -> AbstractContextManager[object]:
        """Surrounds the making of variables."""
        return tf.device(self.devices[0])

    def on_only_device(self) -> AbstractContextManager[object]:
        return nullcontext() if self.only_device is None else tf.device(self.only_device)

    def traced(self, function: Function) -> Traced:
        compile, model = self._program.compile, self._program.model
        return Traced(
            function,
            eager=compile is False,
            xla=bool(compile),
            device=self.only_device,
            may_run_eagerly=compile is None and isinstance(model, NativeModel) and model.backend == "tf",
            relaxes=not compile,
        )

    def run(self, function: Function, static: Sequence[object], arrays: Sequence[Tree]) -> list[Tree]:
        """`function(static[r], arrays[r])` on each local replica `r`."""
        with self.scope():
            return [function(static[0], arrays[0])]

    def map(self, function: Callable[[Tree], Tree], inputs: Sequence[Tree]) -> list[Tree]:
        """A function of rows, on up to one batch for each local replica."""
        return self.run(lambda _, batch: function(batch), [None] * len(inputs), inputs)
