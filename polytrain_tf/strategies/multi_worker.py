"""TensorFlow's MultiWorkerMirroredStrategy."""

import json
import os
from typing import ClassVar, TypeAlias

import numpy as np
import tensorflow as tf

from polytrain.distributed import cluster
from polytrain.distributed.channel import Channel
from polytrain.distributed.network import loopback, wildcards
from polytrain.distributed.network.addresses import exchange_addresses
from polytrain.errors import PolytrainError
from polytrain.step.options import Device
from polytrain_tf import devices
from polytrain_tf.strategies.mirrored import DistributedReplicas
from polytrain_tf.strategies.single import SingleDevice

_Options: TypeAlias = tf.distribute.experimental.CommunicationOptions


class MultiWorker(SingleDevice):
    """Trains replicas in several processes, with `tf.distribute.MultiWorkerMirroredStrategy`.

    Under `TF_CONFIG` a process uses all the GPUs that it sees. Under other launchers it uses one.

    Args:
        communication_options: A `tf.distribute.experimental.CommunicationOptions`. By default GPUs reduce over NCCL.
    """

    # TensorFlow allows one in a process.
    _shared_engine: ClassVar[tf.distribute.Strategy | None] = None

    def __init__(self, *, communication_options: _Options | None = None) -> None:
        self._communication_options = communication_options

    def _join(self, device: Device) -> DistributedReplicas:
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
        self.engine = MultiWorker._shared_engine
        replicas = DistributedReplicas(self.program, self.engine, type(self).__name__)
        if self.engine.num_replicas_in_sync != self.processes * len(replicas.devices):
            raise PolytrainError("The workers have different numbers of GPUs. Give each the same number.")
        self._peers = _SummingChannel(job, replicas)
        return replicas


class _SummingChannel(Channel):
    """Moves bytes by sums of 64-bit words, in which all processes but one give zeros."""

    def __init__(self, job: cluster.Cluster, replicas: DistributedReplicas) -> None:
        def summed(words: tf.Tensor) -> tf.Tensor:
            parts = [words, *[tf.zeros_like(words)] * (len(replicas.devices) - 1)]
            return replicas.map(lambda part: replicas.all_reduce([part])[0], parts)[0]

        self.rank, self.size = job.rank, job.size
        self._summed = tf.function(summed, [tf.TensorSpec([None], tf.int64)], autograph=False)

    def _all_gather(self, row: np.ndarray) -> np.ndarray:
        return self._sum(row, self.rank * len(row), self.size * len(row)).reshape(self.size, -1)

    def _broadcast(self, buffer: np.ndarray, root: int) -> None:
        total = self._sum(buffer if self.rank == root else buffer[:0], 0, len(buffer))
        if self.rank != root:
            buffer[:] = total

    def _sum(self, part: np.ndarray, start: int, length: int) -> np.ndarray:
        words = np.zeros(-(-length // 8), np.int64)
        words.view(np.uint8)[start : start + len(part)] = part
        return self._summed(words).numpy().view(np.uint8)[:length]


def _start_engine(
    job: cluster.Cluster, device: Device, communication_options: _Options | None
) -> tf.distribute.Strategy:
    if job.launcher == "horovod":
        raise PolytrainError(
            "Horovod does not build for this TensorFlow. Start the run with --nproc, Slurm or TF_CONFIG."
        )
    has_private_gpus = _take_gpus(job, device)
    if communication_options is None and has_private_gpus:
        # Left to choose, TensorFlow would reduce over gRPC, through the host's memory.
        nccl = tf.distribute.experimental.CommunicationImplementation.NCCL
        communication_options = _Options(implementation=nccl)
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
