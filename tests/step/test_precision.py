"""Half precision and loss scaling."""

import numpy as np
import pytest

from polytrain import Device, PolytrainError, Precision, nn, ops, optim
from polytrain.errors import TrainingDiverged
from tests.support.models import (
    Reports,
    assert_close,
    assert_identical,
    convnet,
    images,
    make,
    read_summary,
    rows,
)
from tests.support.processes import in_new_process


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.sampled("torch-bf16", "tf-fp16")
@pytest.mark.slow
def test_digits_reaches_096(backend, precision, cli, tmp_path):
    cli(
        "train",
        "digits",
        f"precision={precision}",
        "eval.every=null",
        "checkpoint_every=null",
        "--backend",
        backend,
        "--out",
        "run",
    )
    assert read_summary(tmp_path / "run")["metrics"]["val/accuracy"] >= 0.96


class Products(nn.Module):
    """Each product gives 1 + small, and each weight's gradient is 1 + small, as far as its type can hold that."""

    def __init__(self):
        self.linear, self.conv = nn.Linear(1, 1, bias=False), nn.Conv2d(1, 1, 1, bias=False)
        self.matrix = nn.Parameter([[1.0]])
        self.linear.weight.init = self.conv.weight.init = nn.init.Constant(1.0)

    def forward(self, x):
        return ops.concat([self.linear(x), self.conv(x), ops.matmul(x, self.matrix)], -1)


@pytest.mark.parametrize(("precision", "kept_bits"), [("fp32", 23), ("fp16", 10), ("bf16", 7)])
def test_products_really_run_in_the_type_and_the_rest_in_float32(backend, precision, kept_bits):
    types = []

    def loss(outputs, targets):
        types.append(str(outputs.dtype))
        return ops.sum(outputs)

    trainer = make(
        backend,
        Products(),
        loss=loss,
        metrics={},
        optimizer=optim.SGD(2.0**-12),
        precision=Precision(precision, loss_scale=1),
    )
    x = np.full((1, 1, 1, 1), 1 + 2.0**-7 + 2.0**-10 + 2.0**-13)
    rounded = np.floor(x.item() * 2**kept_bits) / 2**kept_bits
    assert trainer.predict(x).ravel().tolist() == [rounded] * 3
    trainer.fit((x, x), steps=1)
    # An update this small would vanish in a half-precision weight.
    for weight in trainer.weights().values():
        assert weight.dtype == np.float32 and weight.item() == np.float32(1 - 2.0**-12 * rounded)
    assert all("float32" in name for name in types)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_every_kind_of_layer_trains_in_half_precision(backend, precision):
    def model():
        first = [
            nn.Conv2d(2, 4, 3, 2, 1),
            nn.BatchNorm2d(4),
            nn.PReLU(4),
            nn.ConvTranspose2d(4, 4, 2, 2),
            nn.GroupNorm(2, 4),
        ]
        return nn.Sequential(
            *first,
            nn.Conv2d(4, 4, 3, dilation=2, groups=2),
            nn.AvgPool2d(2),
            nn.LayerNorm(4),
            nn.Flatten(),
            nn.Linear(16, 3),
        )

    half, full = (
        make(backend, model(), precision=given) for given in (Precision(precision, initial_scale=64), "fp32")
    )
    for trainer in (half, full):
        trainer.fit(images(), steps=3)
    assert_close(half.weights(), full.weights(), 0.01)
    assert half.weights()["1.running_var"].dtype == np.float32


def _overflowing(backend, steps, **options):
    """The third batch has a finite loss and a gradient that float16 cannot hold."""
    x, y = images(96)
    boost = np.where(np.arange(96) // 8 == 2, 1e6, 1.0)

    def loss(outputs, targets):
        return ops.mean(ops.cross_entropy(outputs, targets[0]) * targets[1])

    precision, reports = Precision("fp16", initial_scale=256, growth_interval=4), Reports()
    trainer = make(
        backend,
        convnet(),
        loss=loss,
        metrics={},
        optimizer=optim.Adam(lambda step: 1e-3 * (step + 1)),
        precision=precision,
        hooks=[reports],
        **options,
    )
    result = trainer.fit((x, (y, boost)), steps=steps, batch_size=8, shuffle=False, resume="out" in options)
    return trainer.weights() | trainer.strategy.optimizer_state(), reports.seen, result


def test_overflow_skips_its_step_halves_the_scale_and_lets_the_schedule_go_on(backend):
    _, reports, result = _overflowing(backend, 9)
    assert [report.skipped for report in reports] == [step == 2 for step in range(9)]
    assert [report.loss_scale for report in reports] == [256] * 3 + [128] * 4 + [256] * 2
    assert (result.metrics["train/skipped_steps"], result.metrics["train/loss_scale"]) == (1, 256)
    assert result.metrics["lr"] == pytest.approx(9e-3)
    before, after = _overflowing(backend, 2)[0], _overflowing(backend, 3)[0]
    assert_identical(after, before | {"loss_scale": np.float32(128), "good_steps": np.float32(0)})


def test_scale_is_saved_and_goes_on_under_either_backend(both_backends, tmp_path):
    _overflowing("torch", 5, out=tmp_path)
    assert [report.loss_scale for report in _overflowing("tf", 8, out=tmp_path)[1]] == [128, 128, 256]
    assert [report.loss_scale for report in _overflowing("torch", 12, out=tmp_path)[1]] == [256, 256, 256, 512]


def test_clipped_update_and_norm_do_not_depend_on_the_scale_or_on_accumulation(backend):
    results = []
    for scale, accumulate in ((1, 1), (65536, 1), (65536, 4)):
        trainer = make(
            backend, precision=Precision("fp32", loss_scale=scale), clip_norm=0.05, accumulate=accumulate
        )
        norm = trainer.fit(rows(), steps=3, batch_size=16).metrics["train/grad_norm"]
        results.append(trainer.weights() | {"norm": norm})
    assert results[0]["norm"] > 0.05
    assert_identical(results[1], results[0])
    assert_close(results[2], results[0], 1e-6)


def test_search_for_the_scale_does_not_trip_the_guard_and_a_true_nan_does(backend):
    result = make(backend, precision=Precision("fp16", initial_scale=2.0**36)).fit(rows(), steps=30)
    assert 10 < result.metrics["train/skipped_steps"] < 25
    with pytest.raises(TrainingDiverged):
        make(backend, precision="fp16").fit((np.full((4, 6), np.nan), np.zeros(4, int)), steps=30)


def test_running_out_of_memory_suggests_an_accumulate(backend):
    class Greedy(nn.Linear):
        def forward(self, x):
            if self.training and backend == "tf":
                import tensorflow as tf

                # TensorFlow's allocator would wait ten seconds for memory to come free.
                x = x + tf.ensure_shape(
                    tf.numpy_function(lambda: np.empty(2**48, np.float32), [], tf.float32), []
                )
            elif self.training:
                x = x + ops.max(ops.pad(x, [(0, 2**46), (0, 0)]), 0)
            return super().forward(x)

    with pytest.raises(PolytrainError, match=r"out of memory at step 0\. Set accumulate=4"):
        make(backend, Greedy(6, 3), accumulate=2).fit(rows(), steps=1)


def _is_deterministic(backend):
    make(backend, convnet(0.1), device=Device("cpu", deterministic=True)).fit(images(), steps=2)
    if backend == "torch":
        import torch

        return torch.are_deterministic_algorithms_enabled()
    from tensorflow.python.framework.config import is_op_determinism_enabled

    return is_op_determinism_enabled()


@pytest.mark.slow
def test_deterministic_mode_is_the_frameworks_own(backend):
    assert in_new_process(_is_deterministic, backend)


@pytest.mark.parametrize(
    "options",
    [
        {"device": "mps"},
        {"device": "npu:0"},
        {"device": "gpu"},
        {"compile": "cuda-graphs"},
        {"precision": "fp16:apex-O2"},
    ],
)
def test_asking_for_what_is_missing_is_an_error(backend, options):
    with pytest.raises(PolytrainError, match=r"mps|npu|Unknown device|cuda-graphs|apex"):
        make(backend, **options)


def test_doctor_says_what_works_and_how_to_get_the_rest(backend, cli):
    lines = cli("doctor").out.partition(f"backend {backend}\n")[2].partition("\n\n")[0].splitlines()
    assert lines[0].split()[0] == "yes" and any(line.split()[:2] == ["yes", "strategy"] for line in lines)
    missing = [line for line in lines if line.split()[0] == "no"]
    assert missing and all(line.endswith(".") for line in missing)
