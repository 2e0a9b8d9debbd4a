"""What only a GPU can show, a real or a simulated one. These need no network, and torch's cases need no TensorFlow."""

import gc

import numpy as np
import pytest

from polytrain import Device, PolytrainError, hooks, losses, nn, optim
from polytrain.families.assembly import Training
from polytrain.families.backbones import ResNet
from tests.support import simulated_cuda
from tests.support.models import assert_close, changing_lr, convnet, images, make, rows
from tests.support.processes import launch_forked
from tests.support.recipes import SMALL_RECIPES, small_recipe

pytestmark = pytest.mark.gpu
EXACT = Device("cuda", tf32=False, tune=False)
_PACKAGES = {"digits": [], "detection": ["cv2", "hotcoco"], "volume": ["scipy"]}


@pytest.fixture(autouse=True)
def _needs_a_gpu(request):
    """Each case asks its own framework alone. Listing TensorFlow's devices does not start it."""
    if "backend" not in request.fixturenames or request.getfixturevalue("backend") == "torch":
        request.getfixturevalue("gpu")
    elif not pytest.importorskip("tensorflow").config.list_physical_devices("GPU"):
        pytest.skip("needs a CUDA GPU")


def assert_alike(found, expected, *, real, simulated):
    """cuDNN's algorithms round otherwise than the CPU's, and some do not repeat their results."""
    is_simulated = simulated_cuda.is_installed()
    tolerance, found, expected = simulated if is_simulated else real, dict(found), dict(expected)
    if "val/accuracy" in found and tolerance > 1e-4:
        # Rounding may tip one of the nine samples.
        assert found.pop("val/accuracy") == pytest.approx(expected.pop("val/accuracy"), abs=1.01 / 9)
    assert_close(found, expected, tolerance)


def fit(backend, device, steps=10, model=None, **options):
    trainer = make(backend, model or convnet(), device=device, optimizer=optim.Adam(changing_lr()), **options)
    result = trainer.fit(images(), val=images(9), steps=steps, batch_size=16, resume="out" in options)
    return trainer.weights() | result.metrics


@pytest.mark.parametrize(
    ("precision", "tf32", "real", "simulated"),
    [
        ("fp64", False, 1e-8, 1e-12),
        ("fp32", False, 2e-3, 1e-5),
        ("fp32", True, 0.03, 1e-5),
        ("bf16", False, 0.08, 0.05),
    ],
)
def test_gpu_gives_the_cpus_numbers(backend, precision, tf32, real, simulated):
    found = fit(backend, Device("cuda", tf32=tf32, tune=False), precision=precision)
    assert_alike(found, fit(backend, "cpu", precision=precision), real=real, simulated=simulated)


def test_compiled_run_gives_eagers_numbers(backend):
    assert_alike(fit(backend, EXACT, compile=True), fit(backend, EXACT), real=5e-3, simulated=1e-5)


def test_resume_with_dropout_and_loss_scaling(backend, tmp_path):
    options = {"precision": "fp16", "model": convnet(0.3)}
    fit(backend, EXACT, 6, out=tmp_path, **options)
    resumed = fit(backend, EXACT, out=tmp_path, **options)
    assert_alike(resumed, fit(backend, EXACT, **options), real=5e-3, simulated=0)


@pytest.mark.parametrize("options", [{}, {"precision": "fp16", "clip_norm": 1.0, "accumulate": 2}])
def test_step_never_waits_for_the_device(gpu, torch, options):
    trainer = make("torch", ResNet("resnet18", 3, width=8), device=gpu, hooks=[hooks.Throughput()], **options)
    data = images()[0].repeat(2, -1)[..., :3].repeat(4, 1).repeat(4, 2), images()[1]
    assert trainer.fit(data, steps=2, batch_size=8).metrics["peak_memory_mb"] > 0
    batch = next(trainer._run.open_data(data, "data", 8).batches(2, 0, 0))
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.strategy.train_step(batch, [0.1], None)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _replicated():
    from torch import distributed

    model = convnet(sync=True)
    numbers = fit("torch", EXACT, model=model, strategy="ddp", precision="fp64")
    return numbers, distributed.get_backend()


@pytest.mark.parametrize("replicas", [1, 2])
def test_ddp_over_nccl_gives_the_cpus_numbers(gpu, torch, replicas):
    if torch.cuda.device_count() < replicas:
        pytest.skip(f"needs {replicas} GPUs")
    found, collectives = launch_forked(_replicated, nproc=replicas)
    assert collectives == "nccl"
    assert_alike(found, fit("torch", "cpu", precision="fp64"), real=1e-8, simulated=1e-10)


@pytest.mark.filterwarnings("ignore:Memory ran out")
def test_auto_accumulate_finishes_under_a_limit(gpu, torch):
    # One layer's outputs take 512 MiB on a real GPU, whose allocator takes its memory in large pieces.
    size = 256 if simulated_cuda.is_installed() else 8192
    x = np.random.default_rng(0).normal(size=(size, 2))

    def run(accumulate):
        model = nn.Sequential(nn.Linear(2, size), nn.Tanh(), nn.Linear(size, 2))
        options = {"loss": losses.MSE(), "optimizer": optim.SGD(1e-4), "metrics": {}, "precision": "fp64"}
        trainer = make("torch", model, device=gpu, accumulate=accumulate, **options)
        result = trainer.fit((x, x), val=(x, x), steps=2, batch_size=size)
        return trainer.weights(), result.metrics.get("train/micro_batch_size")

    expected, _ = run(1)
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 1.4 * 8 * size**2
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(PolytrainError, match='accumulate=2 or "auto"'):
            run(1)
        gc.collect()
        found, micro_batch_size = run("auto")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert micro_batch_size < size
    assert_close(found, expected, 1e-9)


@pytest.mark.parametrize("name", SMALL_RECIPES)
def test_each_family_gives_the_cpus_numbers_eagerly_and_graphed(backend, name):
    for package in _PACKAGES.get(name, ["cv2"]):
        pytest.importorskip(package)

    def run(**options):
        training = Training(small_recipe(name, data__synthetic=8, batch_size=4, model__dropout=0, lr=1e-4))
        trainer = training.trainer(backend=backend, progress=False, **options)
        found = trainer.fit(
            training.data, val=training.validation, steps=6, batch_size=4, eval_every=None
        ).metrics
        return {key: found[key] for key in ("train/loss", "val/loss")}

    expected = run(device="cpu")
    for compile in (None, "cuda-graphs") if backend == "torch" else (None,):
        assert_alike(run(device=EXACT, compile=compile), expected, real=2e-2, simulated=1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_native_model_with_class_weights_learns(gpu, torch, precision):
    torch.manual_seed(0)
    model, weighted = torch.nn.Linear(6, 3), torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 1.0]))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    trainer = make(None, model, loss=weighted, optimizer=optimizer, device=gpu, precision=precision)
    assert trainer.fit(rows(), val=rows(), steps=60).metrics["val/accuracy"] > 0.8 and model.weight.is_cuda


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_step_of_ones_own_gives_the_same_numbers_graphed(gpu, precision):
    pytest.importorskip("sklearn")
    from examples import gan

    def weights(compile):
        trainer = gan.make_trainer("torch", device=EXACT, precision=precision, compile=compile, progress=False)
        trainer.fit(gan.NoiseAndDigits(), steps=8, batch_size=16)
        return trainer.weights()

    assert_alike(weights("cuda-graphs"), weights(None), real=1e-2, simulated=1e-6)
