"""The accelerators that Ray gave to the task or actor that this process runs."""

import os
import sys

_SHOWN_BY = {"GPU": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), "NPU": ("ASCEND_RT_VISIBLE_DEVICES",)}


def in_worker() -> bool:
    workers = sys.modules.get("ray._private.worker")
    return workers is not None and workers.global_worker.mode == workers.WORKER_MODE


def granted(kind: str) -> list[int] | None:
    """Their places among those that the process sees, in Ray's order, or None outside Ray's workers.

    A worker may see more than its share: Ray Train shows it those of the whole group on its machine, and Ray hides
    none from a worker that asked for none.
    """
    if not in_worker():
        return None
    ids = sys.modules["ray"].get_runtime_context().get_accelerator_ids().get(kind, [])
    for variable in _SHOWN_BY[kind]:
        if variable in os.environ:
            shown = [name.strip() for name in os.environ[variable].split(",")]
            return [shown.index(name) for name in ids if name in shown]
    return [int(name) for name in ids]
