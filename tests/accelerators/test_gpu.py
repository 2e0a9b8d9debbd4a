"""What only a GPU can show. These need neither TensorFlow, the recipes' packages nor a network."""

import pytest

from polytrain import Device, backends, hooks, optim
from polytrain.families.backbones import ResNet
from tests.support.models import assert_close, changing_lr, convnet, images, make

pytestmark = pytest.mark.gpu
EXACT = Device("cuda", tf32=False)


@pytest.fixture(autouse=True)
def _needs_a_gpu(backend):
    if not any(
        finding.what == "device cuda" and finding.works for finding in backends.adapters()[backend].diagnose()
    ):
        pytest.skip("needs a CUDA GPU")


def fit(backend, steps=10, model=None, **options):
    trainer = make(backend, model or convnet(), optimizer=optim.Adam(changing_lr()), **options)
    result = trainer.fit(images(), val=images(9), steps=steps, batch_size=16, resume="out" in options)
    return trainer.weights() | result.metrics


@pytest.mark.parametrize(("precision", "tolerance"), [("fp64", 1e-9), ("fp32", 1e-4), ("bf16", 0.05)])
def test_gpu_gives_the_cpus_numbers(backend, precision, tolerance):
    assert_close(fit(backend, device=EXACT, precision=precision), fit(backend, precision=precision), tolerance)


def test_compiled_run_gives_eagers_numbers(backend):
    assert_close(fit(backend, device=EXACT, compile=True), fit(backend, device=EXACT), 1e-3)


def test_resume_with_dropout_and_loss_scaling(backend, tmp_path):
    options = {"device": EXACT, "precision": "fp16", "model": convnet(0.3)}
    fit(backend, 6, out=tmp_path, **options)
    assert_close(fit(backend, out=tmp_path, **options), fit(backend, **options), 1e-3)


@pytest.mark.parametrize("options", [{}, {"precision": "fp16", "clip_norm": 1.0, "accumulate": 2}])
def test_step_never_waits_for_the_device(backend, torch, options):
    if backend != "torch":
        pytest.skip("only torch can report a wait")
    trainer = make(
        "torch", ResNet("resnet18", 3, width=8), device="cuda", hooks=[hooks.Throughput()], **options
    )
    data = images()[0].repeat(2, -1)[..., :3].repeat(8, 1).repeat(8, 2), images()[1]
    assert trainer.fit(data, steps=2, batch_size=8).metrics["peak_memory_mb"] > 0
    batch = next(trainer._open(data, "data", 8).batches(2, 0, 0))
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.strategy.train_step(batch, [0.1], None)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_one_replica_of_ddp_over_nccl(backend):
    if backend != "torch":
        pytest.skip("DDP is torch's")
    assert_close(fit("torch", device=EXACT, strategy="ddp"), fit("torch", device=EXACT), 1e-4)
