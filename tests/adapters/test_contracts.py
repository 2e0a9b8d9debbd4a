"""What polytrain asks of devices and kernels that are absent here, against stand-ins for their few calls."""

import os
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest

from polytrain import Device, PolytrainError, ops
from polytrain.distributed import cluster
from tests.distributed.launchers import slurm, tf_config


@pytest.fixture
def accelerators(torch, monkeypatch):
    """With one GPU, one NPU and mps. As on the real ones, seeding a device leaves the CPU's generator alone."""
    from polytrain_torch import accelerators

    api = {"device_count": lambda: 1, "set_device": mock.Mock(), "manual_seed": mock.Mock()}
    for name, function in (api | {"Stream": mock.Mock()}).items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "manual_seed", api["manual_seed"])
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.14.0+cpu"))
    monkeypatch.setattr(torch, "npu", SimpleNamespace(**api), raising=False)
    monkeypatch.setattr(accelerators, "import_torch_npu", mock.Mock())
    devices = SimpleNamespace(device=lambda *name: name, backends=mock.Mock(mps=torch.backends.mps))
    monkeypatch.setattr(accelerators, "torch", _Overlaid(torch, devices))
    return accelerators


class _Overlaid:
    def __init__(self, module, overlay):
        self._module = module
        vars(self).update(vars(overlay))

    def __getattr__(self, name):
        return getattr(self._module, name)


@pytest.mark.parametrize("kind", ["cuda", "npu", "mps"])
def test_seeding_a_device_seeds_the_cpu_too(accelerators, torch, kind):
    with torch.random.fork_rng([]):
        accelerators.choose(Device(kind)).seed(7)
        assert torch.equal(torch.randperm(20), torch.randperm(20, generator=torch.Generator().manual_seed(7)))
    torch.cuda.manual_seed.assert_called_once_with(7)


def test_mps_needs_a_torch_whose_optimizers_can_skip_a_step(accelerators, torch, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.1"))
    with pytest.raises(PolytrainError, match=r"needs torch 2\.14"):
        accelerators.choose(Device("mps"))


def test_task_takes_the_one_gpu_that_slurm_shows_it(accelerators):
    with mock.patch.dict(os.environ, slurm(1, 9)):
        assert accelerators.choose(Device("cuda"), 1).device == ("cuda", 0)
        # The processes of one launcher all see the same GPU.
        os.environ[cluster.LAUNCHED] = "1"
        with pytest.raises(PolytrainError, match="no GPU 1"):
            accelerators.choose(Device("cuda"), 1)


@pytest.mark.parametrize(
    ("variables", "gpus", "device", "taken", "implementation"),
    [
        (slurm(1, 9), 2, "auto", "GPU 1", "NCCL"),
        (slurm(1, 9), 1, "auto", "GPU 0", "NCCL"),
        (slurm(1, 9), 4, "cuda:3", "GPU 3", "NCCL"),
        (slurm(1, 9), 2, "cpu", [], None),
        (tf_config(1, ["a:1", "b:1"]), 2, "auto", None, "NCCL"),
        (tf_config(1, ["a:1", "a:2"]), 2, "cuda:1", "GPU 1", "NCCL"),
        (tf_config(1, ["a:1", "a:2"]), 2, "auto", None, None),
    ],
)
def test_tensorflow_worker_takes_its_gpu_and_asks_for_nccl(variables, gpus, device, taken, implementation):
    """NCCL refuses two workers on one GPU, which the last case has. No engine is started."""
    tf = pytest.importorskip("tensorflow")
    from polytrain_tf.strategies import multi_worker

    with ExitStack() as stack:

        def patch(owner, name, **options):
            return stack.enter_context(mock.patch.object(owner, name, **options))

        stack.enter_context(mock.patch.dict(os.environ, variables))
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        patch(tf.config, "get_visible_devices", return_value=[f"GPU {number}" for number in range(gpus)])
        patch(multi_worker, "exchange_addresses", return_value=["127.0.0.1:1", "127.0.0.1:2"])
        shown, engine = (
            patch(tf.config, "set_visible_devices"),
            patch(tf.distribute, "MultiWorkerMirroredStrategy"),
        )
        multi_worker._start_engine(cluster.detect(), Device(device), None)
    assert (shown.call_args and shown.call_args.args[0]) == taken
    options = engine.call_args.args[1]
    assert (options and options.implementation.name) == implementation


def test_apex_focal_kernel_gets_contiguous_labels_and_is_left_out_when_deterministic(torch, monkeypatch):
    from polytrain_torch.kernels import focal

    def kernel(*tensors_and_options):
        assert all(tensor.is_contiguous() for tensor in tensors_and_options[:3]), "apex's CHECK_INPUT"
        return torch.tensor(-1.0)

    monkeypatch.setattr(focal, "_APEX_DEVICE", "cpu")
    monkeypatch.setattr(focal, "_apex_kernel", lambda: kernel)
    logits, labels = torch.zeros(2, 5, 4), torch.zeros(5, 2, dtype=torch.int64).T
    assert ops.focal_loss(logits, labels).tolist() == [-1, -1]
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert (ops.focal_loss(logits, labels) > 0).all()


def test_group_for_values_takes_ddps_timeout(torch, monkeypatch):
    from polytrain_torch.strategies import process_group

    engine = mock.Mock(**{"get_backend.return_value": "nccl", "get_world_size.return_value": 8})
    monkeypatch.setattr(process_group, "distributed", engine)
    process_group.ProcessGroup(cluster.Cluster(), backend="nccl", timeout=7200)
    assert engine.new_group.call_args.kwargs["timeout"].total_seconds() == 7200
