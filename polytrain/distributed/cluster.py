"""Reads this process's rank in the job from what its launcher left in the environment."""

import json
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from polytrain.distributed import environments
from polytrain.distributed.network import loopback
from polytrain.errors import PolytrainError

LAUNCHED = "POLYTRAIN_LAUNCHED"
"""Set by `polytrain.launch`, which shows the cause of a failure itself."""

_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "HOROVOD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
_DEVICE_CHOOSERS = ("SLURM_STEP_NUM_TASKS", "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")


class Cluster(NamedTuple):
    launcher: str | None = None
    """"horovod", "torchrun", "tf_config" or "slurm". `polytrain.launch` sets torchrun's variables."""
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    host: str = loopback.ADDRESS
    """Where rank 0 is reached: loopback on one machine, whatever name the launcher gave. Else not known under Horovod."""
    port: int = 0

    @property
    def is_local(self) -> bool:
        """All processes are on this machine."""
        return self.host == loopback.ADDRESS


def detect(environment: Mapping[str, str] = os.environ) -> Cluster:
    """The innermost launcher wins: Slurm often starts torchrun or horovodrun."""
    try:
        return _detect(environment)
    except (KeyError, ValueError, TypeError, IndexError, AttributeError) as error:
        raise PolytrainError(
            f"The launcher's environment is incomplete or malformed ({error!r}). Set RANK, WORLD_SIZE, MASTER_ADDR "
            'and MASTER_PORT, or a TF_CONFIG with "cluster" and "task", or none of them.'
        ) from None


def _detect(env: Mapping[str, str]) -> Cluster:
    for prefix in ("HOROVOD", "OMPI_COMM_WORLD"):
        if f"{prefix}_SIZE" in env and (prefix == "HOROVOD" or "WORLD_SIZE" not in env):
            rank, size, local_rank = (int(env[f"{prefix}_{name}"]) for name in ("RANK", "SIZE", "LOCAL_RANK"))
            return Cluster("horovod", rank, size, local_rank, _chief("", _is_one_node(env, size)))
    if "RANK" in env and "WORLD_SIZE" in env:
        ranks = int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0))
        host = _chief(env["MASTER_ADDR"], _is_one_node(env, ranks[1]))
        return Cluster("torchrun", *ranks, host, int(env["MASTER_PORT"]))
    if (config := json.loads(env.get("TF_CONFIG") or "{}")).get("cluster"):
        listed = {kind: config["cluster"].get(kind, []) for kind in ("chief", "worker")}
        tasks = {(kind, index): address for kind in listed for index, address in enumerate(listed[kind])}
        hosts, _, ports = zip(*(address.rpartition(":") for address in tasks.values()), strict=True)
        rank = list(tasks).index((config["task"]["type"], int(config["task"]["index"])))
        host = _chief(hosts[0], len(set(hosts)) == 1)
        return Cluster("tf_config", rank, len(tasks), hosts[:rank].count(hosts[rank]), host, int(ports[0]))
    # A batch script has SLURM_NTASKS too, but only what srun starts belongs to a step.
    if "SLURM_STEP_NUM_TASKS" in env:
        ranks = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"])
        # Below the ports that Linux hands out itself, and different for jobs that share a node.
        port = 20000 + 2 * ((int(env["SLURM_JOB_ID"]) * 7 + int(env.get("SLURM_STEP_ID", 0))) % 5000)
        host = _chief(
            env.get("MASTER_ADDR") or _first_node(env["SLURM_STEP_NODELIST"]), _is_one_node(env, ranks[1])
        )
        return Cluster("slurm", *ranks, host, int(env.get("MASTER_PORT", port)))
    return Cluster()


def _chief(host: str, is_one_node: bool) -> str:
    return loopback.ADDRESS if is_one_node or loopback.is_loopback(host) else host


def _is_one_node(env: Mapping[str, str], size: int) -> bool:
    """Whether a launcher says that all `size` processes are here. One that started fewer knows only of a part."""
    if size == 1 or str(size) in (env.get(name) for name in _LOCAL_SIZES):
        return True
    nodes = env.get("SLURM_STEP_NODELIST")
    return env.get("SLURM_STEP_NUM_TASKS") == str(size) and nodes is not None and _first_node(nodes) == nodes


def _first_node(nodes: str) -> str:
    """`gpu[07-09,12],cpu1` starts with `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def may_be_restarted() -> bool:
    """Whether the launcher may have started this process in the place of a lost one."""
    # torchrun counts no restart when its hosts change, so its limit tells more than its count.
    counts = (os.environ.get(name, "0") for name in ("TORCHELASTIC_MAX_RESTARTS", "SLURM_RESTART_COUNT"))
    return any(count != "0" for count in counts) or environments.current().restarts_processes


def allowed_devices(count: int, kind: str = "GPU") -> list[int]:
    """Those of the `count` devices that the framework sees which this process may use. `kind` is "GPU" or "NPU"."""
    granted = environments.current().granted_devices(kind)
    return list(range(count)) if granted is None else granted


def local_device(count: int, kind: str = "GPU", local_rank: int | None = None) -> int | None:
    """Which of the `count` devices that the framework sees this process takes, or None if it was granted none.

    It is `count` or more where there are too few. `local_rank` is for a library that knows it better than the
    environment does, as Horovod may.
    """
    if (granted := environments.current().granted_devices(kind)) is not None:
        return granted[0] if granted else None
    rank, environment = _local_rank() if local_rank is None else local_rank, os.environ
    # torchrun and `launch` show all their processes the same devices.
    if not count or "TORCHELASTIC_RUN_ID" in environment or LAUNCHED in environment:
        return rank
    # Slurm's --gpus-per-task, or a wrapper script, shows each process only its share, numbered from 0.
    is_chosen = count == 1 and any(name in environment for name in _DEVICE_CHOOSERS)
    return rank % count if is_chosen or "SLURM_GPUS_PER_TASK" in environment else rank


def _local_rank() -> int:
    try:
        return detect().local_rank
    except PolytrainError:  # a process that trains alone needs no more of its launcher
        rank = os.environ.get("LOCAL_RANK", "")
        return int(rank) if rank.isdecimal() else 0
