"""TensorFlow's MultiWorkerMirroredStrategy."""

import json
import os
import pickle
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from polytrain.distributed import cluster
from polytrain.distributed.addresses import exchange_addresses
from polytrain.errors import PolytrainError
from polytrain.hardware import Device
from polytrain_tf import devices
from polytrain_tf.strategies.mirrored import Replicated


class MultiWorker(Replicated):
    """Replicas in several processes. With TF_CONFIG a process uses all its GPUs, and under other launchers one."""

    # TensorFlow allows one in a process.
    _shared_engine: ClassVar[Any] = None

    def __init__(self, *, communication_options: Any = None) -> None:
        self._communication_options = communication_options

    def _join(self, device: Device) -> list[str]:
        place = cluster.detect()
        self.rank, self.processes = place.rank, place.size
        if MultiWorker._shared_engine is None:
            try:
                _prepare(place, device)
                MultiWorker._shared_engine = tf.distribute.MultiWorkerMirroredStrategy(
                    None, self._communication_options
                )
            except RuntimeError as error:
                raise PolytrainError(
                    f"TensorFlow cannot join the other workers: {error} Make the Trainer before any other "
                    "TensorFlow call, tf.data too."
                ) from error
        names = self._use(MultiWorker._shared_engine)
        if self.engine.num_replicas_in_sync != self.processes * self.local_replicas:
            raise PolytrainError("The workers have different numbers of GPUs. Give each the same number.")
        self._summed = tf.function(self._sum_over_workers, [tf.TensorSpec([None], tf.int64)], autograph=False)
        return names

    def _sum_over_workers(self, words: tf.Tensor) -> tf.Tensor:
        parts = [words, *[tf.zeros_like(words)] * (self.local_replicas - 1)]
        return self._on_replicas(lambda own, _: self._all_reduce([own])[0], parts, parts)[0]

    def gather(self, value: Any) -> list[Any]:
        """TensorFlow moves only tensors, so each process fills its own part of one, and they are summed."""
        content = pickle.dumps(value)
        own = np.frombuffer(content + bytes(-len(content) % 8), np.int64)
        ends = np.cumsum(self._summed(np.eye(self.processes, dtype=np.int64)[self.rank] * len(own)).numpy())
        words = np.zeros(ends[-1], np.int64)
        words[ends[self.rank] - len(own) : ends[self.rank]] = own
        return [pickle.loads(part.tobytes()) for part in np.split(self._summed(words).numpy(), ends[:-1])]

    def broadcast(self, value: Any) -> Any:
        return self.gather(None if self.rank else value)[0]


def _prepare(place: cluster.Cluster, device: Device) -> None:
    if place.launcher == "horovod":
        raise PolytrainError(
            "Horovod does not build for this TensorFlow. Start the run with --nproc, Slurm or TF_CONFIG."
        )
    gpus = tf.config.get_visible_devices("GPU")
    if gpus and "CPU" in devices.choose(device):
        tf.config.set_visible_devices([], "GPU")
    elif "GPU" in devices.choose(device) and place.launcher != "tf_config" and place.size > 1:
        devices.choose(device, place.local_rank)
        tf.config.set_visible_devices(gpus[place.local_rank], "GPU")
    if place.launcher != "tf_config" and place.size > 1:
        task = {"type": "worker", "index": place.rank}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": exchange_addresses(place)}, "task": task})
