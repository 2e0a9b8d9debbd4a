"""TensorFlow's MultiWorkerMirroredStrategy."""

import json
import os
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from polytrain.distributed import cluster
from polytrain.distributed.channel import Channel
from polytrain.distributed.network import loopback, wildcards
from polytrain.distributed.network.addresses import exchange_addresses
from polytrain.errors import PolytrainError
from polytrain.step.options import Device
from polytrain_tf import devices
from polytrain_tf.strategies.mirrored import Replicated


class MultiWorker(Replicated):
    """Trains replicas in several processes, with `tf.distribute.MultiWorkerMirroredStrategy`.

    Under `TF_CONFIG` a process uses all the GPUs that it sees. Under other launchers it uses one.

    Args:
        communication_options: A `tf.distribute.experimental.CommunicationOptions`. By default GPUs reduce over NCCL.
    """

    # TensorFlow allows one in a process.
    _shared_engine: ClassVar[Any] = None

    def __init__(self, *, communication_options: Any = None) -> None:
        self._communication_options = communication_options

    def _join(self, device: Device) -> list[str]:
        job = cluster.detect()
        self.rank, self.processes = job.rank, job.size
        if MultiWorker._shared_engine is None:
            try:
                MultiWorker._shared_engine = _start_engine(job, device, self._communication_options)
            except RuntimeError as error:
                raise PolytrainError(
                    f"TensorFlow cannot join the other workers: {error} Make the Trainer before any other "
                    "TensorFlow call, tf.data too."
                ) from error
        names = self._use(MultiWorker._shared_engine)
        if self.engine.num_replicas_in_sync != self.processes * self.local_replicas:
            raise PolytrainError("The workers have different numbers of GPUs. Give each the same number.")
        summed = tf.function(self._sum_over_workers, [tf.TensorSpec([None], tf.int64)], autograph=False)
        self._channel = _Channel(job, summed)
        return names

    def _sum_over_workers(self, words: tf.Tensor) -> tf.Tensor:
        parts = [words, *[tf.zeros_like(words)] * (self.local_replicas - 1)]
        return self._on_replicas(lambda own, _: self._all_reduce([own])[0], parts, parts)[0]


class _Channel(Channel):
    """Moves bytes by sums of 64-bit words, in which all processes but one give zeros."""

    def __init__(self, job: cluster.Cluster, summed: Callable[[np.ndarray], tf.Tensor]) -> None:
        self.rank, self.size, self._summed = job.rank, job.size, summed

    def _all_gather(self, row: np.ndarray) -> np.ndarray:
        return self._sum(row, self.rank * len(row), self.size * len(row)).reshape(self.size, -1)

    def _broadcast(self, buffer: np.ndarray, root: int) -> None:
        total = self._sum(buffer if self.rank == root else buffer[:0], 0, len(buffer))
        if self.rank != root:
            buffer[:] = total

    def _sum(self, own: np.ndarray, start: int, length: int) -> np.ndarray:
        words = np.zeros(-(-length // 8), np.int64)
        words.view(np.uint8)[start : start + len(own)] = own
        return self._summed(words).numpy().view(np.uint8)[:length]


def _start_engine(job: cluster.Cluster, device: Device, communication_options: Any) -> Any:
    if job.launcher == "horovod":
        raise PolytrainError(
            "Horovod does not build for this TensorFlow. Start the run with --nproc, Slurm or TF_CONFIG."
        )
    has_own_gpus = _take_gpus(job, device)
    if communication_options is None and has_own_gpus:
        # Left to choose, TensorFlow would reduce over gRPC, through the host's memory.
        choices = tf.distribute.experimental
        communication_options = choices.CommunicationOptions(
            implementation=choices.CommunicationImplementation.NCCL
        )
    if job.is_local:
        loopback.choose_for_engines()
    port = _write_config(job) if job.size > 1 or job.launcher == "tf_config" else None
    if not job.is_local or port is None:
        return tf.distribute.MultiWorkerMirroredStrategy(None, communication_options)
    # TensorFlow's gRPC server runs whatever graph it is sent.
    with wildcards.binding_loopback("libtensorflow", port):
        engine = tf.distribute.MultiWorkerMirroredStrategy(None, communication_options)
    loopback.confine(port)  # for a build of TensorFlow that binds in another way
    return engine


def _take_gpus(job: cluster.Cluster, device: Device) -> bool:
    """Hide the GPUs that are not this process's. Returns whether it has any that no other worker uses, as NCCL needs."""
    gpus = tf.config.get_visible_devices("GPU")
    if not devices.uses_gpu(device):
        if gpus:
            tf.config.set_visible_devices([], "GPU")
        return False
    allowed = devices.allowed_gpus()
    if device.index(-1) >= 0 or not allowed or (job.launcher != "tf_config" and job.size > 1):
        tf.config.set_visible_devices(gpus[devices.gpu_index(device)], "GPU")
        return True
    if len(allowed) < len(gpus):
        tf.config.set_visible_devices([gpus[index] for index in allowed], "GPU")
        return True
    return not job.is_local or job.size == 1 or "CUDA_VISIBLE_DEVICES" in os.environ


def _write_config(job: cluster.Cluster) -> int:
    """Set TF_CONFIG, with loopback addresses on one machine. Returns this process's port."""
    if job.launcher == "tf_config":
        config = json.loads(os.environ["TF_CONFIG"])
    else:
        config = {
            "cluster": {"worker": exchange_addresses(job)},
            "task": {"type": "worker", "index": job.rank},
        }
    tasks, task = config["cluster"], config["task"]
    if job.is_local:
        for kind in tasks.keys() & {"chief", "worker"}:
            tasks[kind] = [f"{loopback.ADDRESS}:{address.rpartition(':')[2]}" for address in tasks[kind]]
    os.environ["TF_CONFIG"] = json.dumps(config)
    return int(tasks[task["type"]][int(task["index"])].rpartition(":")[2])
