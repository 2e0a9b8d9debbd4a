"""A job on one machine listens on loopback, but for the ports that docs/guides/scaling.md names."""

import _socket
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from polytrain.distributed import cluster
from polytrain.distributed.network import loopback, ports, wildcards
from polytrain.distributed.network.addresses import exchange_addresses
from tests.distributed.engines import BACKENDS, require
from tests.distributed.launchers import finish, slurm, started, tf_config, under

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def tracing_binds(file):
    """The start of a command that lists each call of `bind` in `file`. It is empty where strace cannot trace."""
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=bind", "-o", file]
    works = shutil.which("strace") and not subprocess.run([*strace, "true"], capture_output=True).returncode
    return strace if works else []


@pytest.mark.parametrize(
    ("engine", "launcher"),
    [
        ("ddp", "launch"),
        ("multi-worker", "launch"),
        ("horovod", "horovodrun"),
        *(
            pytest.param(*pair, marks=pytest.mark.launchers)
            for pair in [
                ("ddp", "torchrun"),
                ("ddp", "slurm"),
                ("multi-worker", "slurm"),
                ("multi-worker", "tf_config"),
            ]
        ),
    ],
)
@pytest.mark.slow
@pytest.mark.sampled("*-launch", "*-horovodrun", "*-torchrun")
def test_two_processes_listen_on_loopback_and_merge_a_state_that_is_no_data(
    engine, launcher, tmp_path, monkeypatch
):
    require(engine)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in loopback._INTERFACE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    arguments = ["-m", "tests.distributed.exposed", BACKENDS[engine], tmp_path, os.getpid()]
    strace = tracing_binds(tmp_path / "calls") if launcher == "launch" else []
    commands = [([*strace, sys.executable, *arguments, 2], {})]
    with started(
        commands if launcher == "launch" else under(launcher, arguments, socket.gethostname())
    ) as processes:
        statuses, outputs = finish(processes)
    assert not any(statuses), outputs
    reports = [json.loads((tmp_path / f"report-{rank}").read_text()) for rank in range(2)]
    assert reports[0]["bound"]
    for report in reports:
        assert report["labels"] == [1, 9] and report["nccl"] == "lo"
        # Horovod's gloo has closed its server by now.
        assert report["own"] or engine == "horovod"
        assert all(map(loopback.is_loopback, report["bound"]))
        assert [port for is_loopback, port in report["own"] if not is_loopback] == []
        of_the_launcher = {port for is_loopback, port in report["launcher"] if not is_loopback}
        assert len(of_the_launcher) <= (launcher in ("torchrun", "horovodrun"))
    if strace:  # no process binds beyond loopback even for a moment
        hosts = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"(.*?)"', (tmp_path / "calls").read_text()))
        assert {"127.0.0.1"} <= hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_INET6])
def test_library_binds_loopback_at_one_port_and_only_inside(family):
    if not hasattr(_socket, "__file__") or not socket.has_dualstack_ipv6():
        pytest.skip("Python's sockets are no library here, or have no IPv6")

    def bound(port):
        with socket.socket(family) as probe:  # it never listens
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("", port))
            return probe.getsockname()[0].removeprefix("::ffff:")

    with wildcards.binding_loopback("_socket", port := ports.reserve()):
        assert bound(port) == "127.0.0.1" != bound(0)
        with ports.listen("127.0.0.1", port), pytest.raises(OSError, match="in use"):
            bound(port)
    assert bound(port) != "127.0.0.1"


TORCHRUN = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "node7", "MASTER_PORT": "9"}
HOROVOD = {"HOROVOD_RANK": "1", "HOROVOD_SIZE": "2", "HOROVOD_LOCAL_RANK": "0"}


@pytest.mark.parametrize(
    ("variables", "is_local"),
    [
        (TORCHRUN, False),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "1"}, False),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "2"}, True),
        (TORCHRUN | {"MASTER_ADDR": "::1"}, True),
        (TORCHRUN | slurm(1, 9, "node7"), True),
        (TORCHRUN | slurm(0, 9, "node7") | {"SLURM_STEP_NUM_TASKS": "1"}, False),
        (slurm(1, 9, "node7"), True),
        (slurm(1, 9, "node[7-8]"), False),
        (slurm(1, 9, "node7,other"), False),
        (HOROVOD | {"HOROVOD_LOCAL_SIZE": "2"}, True),
        (HOROVOD | {"HOROVOD_LOCAL_SIZE": "1"}, False),
        (tf_config(1, ["node7:1", "node7:2"]), True),
        (tf_config(1, ["node7:1", "node8:1"]), False),
    ],
)
def test_job_is_local_only_where_its_launcher_says_so(variables, is_local):
    assert cluster.detect(variables).is_local == is_local


def test_ranks_on_the_chiefs_host_are_published_under_its_name(monkeypatch):
    """As on Debian, the chief's name resolves to loopback on its own host."""
    connect, port = socket.create_connection, ports.reserve()
    monkeypatch.setattr(
        socket, "create_connection", lambda address, *wait: connect(("127.0.0.1", address[1]), *wait)
    )
    monkeypatch.setattr(
        "polytrain.distributed.network.addresses.listen", lambda _, port: ports.listen("127.0.0.1", port)
    )
    with ThreadPoolExecutor(2) as pool:
        places = [cluster.Cluster("slurm", rank, 2, rank, "node7", port - 1) for rank in range(2)]
        chiefs, others = pool.map(exchange_addresses, places)
    assert chiefs == others and [address.partition(":")[0] for address in chiefs] == ["node7", "node7"]
