"""What only a GPU can show. These need neither TensorFlow nor a network."""

import pytest

from examples import gan
from polytrain import Device, backends, hooks, optim
from polytrain.families.assembly import Training
from polytrain.families.backbones import ResNet
from tests.support.models import assert_close, changing_lr, convnet, images, make, rows
from tests.support.recipes import SMALL_RECIPES, small_recipe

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
    found, expected = fit(backend, device=EXACT, precision=precision), fit(backend, precision=precision)
    if precision == "bf16":
        # Rounding may tip one of the nine samples.
        assert found.pop("val/accuracy") == pytest.approx(expected.pop("val/accuracy"), abs=1.01 / 9)
    assert_close(found, expected, tolerance)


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


@pytest.mark.parametrize("name", SMALL_RECIPES)
def test_each_family_gives_the_cpus_numbers_eagerly_and_graphed(backend, name):
    def run(**options):
        training = Training(small_recipe(name, data__synthetic=8, batch_size=4, model__dropout=0, lr=1e-4))
        trainer = training.trainer(backend=backend, progress=False, **options)
        found = trainer.fit(
            training.data, val=training.validation, steps=6, batch_size=4, eval_every=None
        ).metrics
        return {key: found[key] for key in ("train/loss", "val/loss")}

    expected = run(device="cpu")
    for compile in (None, "cuda-graphs") if backend == "torch" else (None,):
        assert_close(run(device=EXACT, compile=compile), expected, 5e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_native_model_and_a_step_of_ones_own(backend, torch, precision):
    if backend != "torch":
        pytest.skip("these are torch's")
    torch.manual_seed(0)
    model, weighted = torch.nn.Linear(6, 3), torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 1.0]))
    trainer = make(
        None,
        model,
        loss=weighted,
        optimizer=torch.optim.Adam(model.parameters(), 0.1),
        device="cuda",
        precision=precision,
    )
    assert trainer.fit(rows(), val=rows(), steps=60).metrics["val/accuracy"] > 0.8 and model.weight.is_cuda
    trainers = [
        gan.make_trainer("torch", device=EXACT, precision=precision, compile=mode, progress=False)
        for mode in (None, "cuda-graphs")
    ]
    for own in trainers:
        own.fit(gan.NoiseAndDigits(), steps=8, batch_size=16)
    assert_close(trainers[1].weights(), trainers[0].weights(), 2e-3)
