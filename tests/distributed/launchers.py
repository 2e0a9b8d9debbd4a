"""Starts the two processes of a script under each launcher."""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from polytrain.distributed.network.ports import reserve
from tests.distributed.engines import require
from tests.support.places import REPOSITORY, environment


@contextmanager
def started(commands):
    """Processes for (command, variables) pairs, none of which outlives the test."""
    with ExitStack() as stack:
        processes = []
        for command, variables in commands:
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": REPOSITORY}
            processes.append(
                stack.enter_context(
                    subprocess.Popen(list(map(str, command)), env=environment(**variables), **options)
                )
            )
            stack.callback(processes[-1].kill)
        yield processes


def finish(processes, timeout=200):
    outputs = [process.communicate(timeout=timeout)[0] for process in processes]
    return [process.returncode for process in processes], outputs


def slurm(rank, port, nodes="127.0.0.[1-2]"):
    place = {
        "PROCID": rank,
        "LOCALID": rank,
        "STEP_NUM_TASKS": 2,
        "JOB_ID": 77,
        "STEP_NODELIST": nodes,
    }
    return {f"SLURM_{name}": str(value) for name, value in place.items()} | {"MASTER_PORT": str(port)}


def tf_config(rank, addresses):
    task = {"type": "worker" if rank else "chief", "index": 0}
    return {
        "TF_CONFIG": json.dumps({"cluster": {"chief": addresses[:1], "worker": addresses[1:]}, "task": task})
    }


def under(launcher, arguments, host="127.0.0.1"):
    """The commands for `started`. torchrun and horovodrun are the real ones. For Slurm, srun's variables are set.

    `host` is this machine's name for Slurm and TF_CONFIG.
    """
    ports = [reserve(2) for _ in range(2)]
    if launcher == "torchrun":
        pytest.importorskip("torch")
        options = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", ports[0]]
        return [([sys.executable, "-m", "torch.distributed.run", *options, *arguments], {})]
    if launcher == "horovodrun":
        require("horovod")
        options = ["--gloo", "--network-interface", "lo", "-np", 2, "-H", "127.0.0.1:2"]
        return [(["horovodrun", *options, sys.executable, *arguments], {})]
    addresses = [f"{host}:{port}" for port in ports]
    variables = [
        slurm(rank, ports[0], host) if launcher == "slurm" else tf_config(rank, addresses) for rank in range(2)
    ]
    return [([sys.executable, *arguments], environment) for environment in variables]
