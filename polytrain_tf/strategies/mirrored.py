"""TensorFlow's MirroredStrategy, and what its other strategies share with it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache

import tensorflow as tf

from polytrain.distributed.network import loopback
from polytrain.errors import PolytrainError, require_count
from polytrain.step.options import Device
from polytrain.step.program import Program
from polytrain.utils.tree import Tree
from polytrain_tf import devices
from polytrain_tf.step import replica_count
from polytrain_tf.step.local_replicas import LocalReplicas
from polytrain_tf.step.tracing import Function, Traced
from polytrain_tf.strategies.single import SingleDevice


class DistributedReplicas(LocalReplicas):
    def __init__(self, program: Program, engine: tf.distribute.Strategy, name: str) -> None:
        super().__init__(program, list(engine.extended.worker_devices))
        self._engine, self._name = engine, name

    def all_reduce(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        # The engine reads the destination from each tensor's device, which a function's argument lacks.
        return tf.distribute.get_replica_context().all_reduce("SUM", list(map(tf.identity, tensors)))

    def scope(self) -> AbstractContextManager[object]:
        return self._engine.scope()

    def traced(self, function: Function) -> Traced:
        if self._program.compile:
            raise PolytrainError(f"{self._name} cannot compile its step with XLA. Leave compile out.")
        return super().traced(function)

    def run(self, function: Function, static: Sequence[object], arrays: Sequence[Tree]) -> list[Tree]:
        # Each replica is traced by itself, so its shapes and Python values may differ from the others'.
        results: list[Tree] = [None] * len(arrays)

        def run_replica() -> None:
            replica = tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group)
            if (local := int(replica) % len(self.devices)) < len(arrays):
                results[local] = function(static[local], arrays[local])

        with replica_count.hidden():
            self._engine.run(run_replica)
        return results


class Mirrored(SingleDevice):
    """Trains several replicas in one process, with `tf.distribute.MirroredStrategy`.

    Args:
        devices: The number of GPUs to use, or a list of device names. By default all GPUs are used. Without GPUs, a
            number splits the CPU into that many logical devices, which is good only for tests.
        cross_device_ops: A `tf.distribute.CrossDeviceOps` that sums the gradients, in place of TensorFlow's choice.
    """

    def __init__(
        self,
        devices: int | Sequence[str] | None = None,
        *,
        cross_device_ops: tf.distribute.CrossDeviceOps | None = None,
    ) -> None:
        self._wanted, self._cross_device_ops = devices, cross_device_ops

    def _join(self, device: Device) -> LocalReplicas:
        names = self._wanted if isinstance(self._wanted, Sequence) else _first_devices(device, self._wanted)
        self.engine = _engine(tuple(names), self._cross_device_ops)
        return DistributedReplicas(self.program, self.engine, type(self).__name__)


@cache
def _engine(
    names: tuple[str, ...], cross_device_ops: tf.distribute.CrossDeviceOps | None
) -> tf.distribute.Strategy:
    """Shared between Trainers, as two MirroredStrategies would give their collectives the same keys."""
    if cross_device_ops is None and all("CPU" in name.upper() for name in names):
        cross_device_ops = tf.distribute.ReductionToOneDevice()
    else:
        loopback.choose_for_engines()  # NCCL listens even within one process
    return tf.distribute.MirroredStrategy(list(names), cross_device_ops)


def _first_devices(device: Device, count: int | None) -> list[str]:
    kind = "GPU" if devices.uses_gpu(device) else "CPU"
    if count is not None and require_count("Mirrored's devices", count) > 1 and kind == "CPU":
        with suppress(RuntimeError):  # TensorFlow has started, and its devices are fixed
            parts = [tf.config.LogicalDeviceConfiguration()] * count
            tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    names = [found.name for found in tf.config.list_logical_devices(kind)]
    if kind == "GPU" and len(allowed := devices.allowed_gpus()) < len(tf.config.get_visible_devices("GPU")):
        names = [names[index] for index in allowed]
    if len(names) < (needed := count or 1):
        advice = "Make the Trainer before any other TensorFlow call" if kind == "CPU" else "Ask for fewer"
        raise PolytrainError(
            f"Mirrored needs {needed} {kind} devices, and TensorFlow has {len(names)}. {advice}."
        )
    return names[:count]
