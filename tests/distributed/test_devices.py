"""Each process takes the device that its launcher gave it."""

import sys
from types import SimpleNamespace

import pytest

from polytrain.distributed import cluster
from tests.distributed.launchers import slurm

TORCHRUN = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"}


@pytest.fixture
def environment(monkeypatch):
    def set_to(variables):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_to


@pytest.mark.parametrize(
    ("variables", "count", "expected"),
    [
        ({}, 4, 0),
        (TORCHRUN, 4, 1),
        (TORCHRUN | {"TORCHELASTIC_RUN_ID": "a", "CUDA_VISIBLE_DEVICES": "3"}, 1, 1),
        (TORCHRUN | {"CUDA_VISIBLE_DEVICES": "3"}, 1, 0),
        (slurm(1, 1), 4, 1),
        (slurm(1, 1), 1, 0),
        ({"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}, 4, 1),
        ({"TF_CONFIG": "{"}, 4, 0),
    ],
)
def test_device_is_that_of_the_local_rank(variables, count, expected, environment):
    environment(variables)
    assert cluster.local_device(count) == expected
    assert cluster.allowed_devices(count) == list(range(count))


@pytest.mark.parametrize(
    ("kind", "variables", "given", "expected"),
    [
        ("GPU", {"CUDA_VISIBLE_DEVICES": "4,6"}, ["4"], [0]),
        ("GPU", {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, ["2", "3"], [2, 3]),
        ("GPU", {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"}, ["GPU-b"], [1]),
        ("GPU", {}, ["3"], [3]),
        ("GPU", {}, [], []),
        ("NPU", {"ASCEND_RT_VISIBLE_DEVICES": "5,6,7"}, ["7"], [2]),
    ],
)
def test_ray_worker_takes_only_what_ray_gave_it(kind, variables, given, expected, environment, monkeypatch):
    """`test_clusters.py` asks the real Ray."""
    environment(TORCHRUN | variables)
    context = SimpleNamespace(get_accelerator_ids=lambda: {kind: given})
    workers = SimpleNamespace(global_worker=SimpleNamespace(mode=1), WORKER_MODE=1)
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(get_runtime_context=lambda: context))
    monkeypatch.setitem(sys.modules, "ray._private.worker", workers)
    assert cluster.allowed_devices(4, kind) == expected
    assert cluster.local_device(4, kind) == next(iter(expected), None)
