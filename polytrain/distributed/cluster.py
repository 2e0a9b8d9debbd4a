"""Reads this process's place in the job from what its launcher left in the environment."""

import json
import os
import re
import socket
from collections.abc import Mapping
from typing import NamedTuple

from polytrain.errors import PolytrainError


class Cluster(NamedTuple):
    launcher: str | None = None
    """"horovod", "torchrun", "tf_config" or "slurm". `polytrain.launch` sets torchrun's variables."""
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    host: str = "127.0.0.1"
    """Where rank 0 is reached. Not known under Horovod."""
    port: int = 0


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
            return Cluster("horovod", rank, size, local_rank, host="")
    if "RANK" in env and "WORLD_SIZE" in env:
        place = int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0))
        return Cluster("torchrun", *place, env["MASTER_ADDR"], int(env["MASTER_PORT"]))
    if (config := json.loads(env.get("TF_CONFIG") or "{}")).get("cluster"):
        tasks = [
            (kind, index)
            for kind in ("chief", "worker")
            for index in range(len(config["cluster"].get(kind, [])))
        ]
        addresses = [config["cluster"][kind][index].rpartition(":") for kind, index in tasks]
        rank = tasks.index((config["task"]["type"], int(config["task"]["index"])))
        local_rank = sum(host == addresses[rank][0] for host, _, _ in addresses[:rank])
        return Cluster("tf_config", rank, len(tasks), local_rank, addresses[0][0], int(addresses[0][2]))
    # A batch script has SLURM_NTASKS too, but only what srun starts belongs to a step.
    if "SLURM_STEP_NUM_TASKS" in env:
        place = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"])
        # Below the ports that Linux hands out itself, and different for jobs that share a node.
        port = 20000 + 2 * ((int(env["SLURM_JOB_ID"]) * 7 + int(env.get("SLURM_STEP_ID", 0))) % 5000)
        host = env.get("MASTER_ADDR") or _first_node(env["SLURM_STEP_NODELIST"])
        return Cluster("slurm", *place, host, int(env.get("MASTER_PORT", port)))
    return Cluster()


def _first_node(nodes: str) -> str:
    """`gpu[07-09,12],cpu1` starts with `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listen(host: str, port: int = 0) -> socket.socket:
    """A server for the job's other processes. It is open to the network only if they reach `host` over it."""
    return socket.create_server(("127.0.0.1" if host in ("localhost", "127.0.0.1") else "", port), backlog=1024)
