"""The Ray task or actor that this process runs."""

import os
import sys

from polytrain.distributed.environments import JobEnvironment
from polytrain.hooks.base import Hook
from polytrain.integrations.ray import session
from polytrain.integrations.ray.report import RayReport

_SHOWN_BY = {"GPU": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), "NPU": ("ASCEND_RT_VISIBLE_DEVICES",)}


class RayWorker(JobEnvironment):
    restarts_processes = True

    def granted_devices(self, kind: str) -> list[int]:
        """A worker may see more than its share: Ray Train shows it those of the whole group on its machine, and Ray
        hides none from a worker that asked for none.
        """
        ids = sys.modules["ray"].get_runtime_context().get_accelerator_ids().get(kind, [])
        for variable in _SHOWN_BY[kind]:
            if variable in os.environ:
                shown = [name.strip() for name in os.environ[variable].split(",")]
                return [shown.index(name) for name in ids if name in shown]
        return [int(name) for name in ids]

    def hooks(self) -> list[Hook]:
        return [RayReport()] if session.in_train_worker() else []


def detect() -> RayWorker | None:
    workers = sys.modules.get("ray._private.worker")
    return RayWorker() if workers is not None and workers.global_worker.mode == workers.WORKER_MODE else None
