"""Captured steps against eager ones: on a real or simulated GPU."""

import gc
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from polytrain import PolytrainError, Precision, Trainer, hooks, losses, metrics, nn, ops, optim
from tests.distributed.engines import run_on
from tests.distributed.scenarios import phases_with_unused_parameters_and_a_function_as_loss
from tests.support.models import (
    Noisy,
    assert_close,
    changing_lr,
    convnet,
    images,
    make,
    pixel_net,
    pixels,
    rows,
)
from tests.support.transformers import tokens, transformer


def fit(device, compile, steps=30, out=None, **options):
    """Epochs of six full batches and an odd one, with an overflow in one of them."""
    x, y = images(100)
    x[50] = np.inf
    options = {"optimizer": optim.AdamW(changing_lr()), "accumulate": 2, "clip_norm": 1.0} | options
    loss = losses.CrossEntropy(class_weights=[1, 2, 3])
    trainer = make(
        "torch",
        convnet(0.2),
        loss=loss,
        device=device,
        compile=compile,
        out=out,
        hooks=[hooks.MovingAverage(0.5)],
        **options,
    )
    result = trainer.fit(
        Noisy(x, y), val=images(85, 1), steps=steps, batch_size=16, log_every=4, resume=bool(out)
    )
    return trainer.weights() | {"predictions": trainer.predict(images(45)[0], batch_size=8)} | result.metrics


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimizer": optim.SGD(changing_lr(), momentum=0.9), "accumulate": 1},
        {"precision": Precision("fp16", growth_interval=5)},
        {"precision": "bf16"},
        {"optimizer": optim.Muon(changing_lr())},
    ],
    ids=["adamw", "sgd", "fp16", "bf16", "muon"],
)
def test_graphed_run_gives_eagers_numbers(graph_device, options):
    device, replays = graph_device
    eager = fit(device, None, **options)
    assert not replays and eager["train/skipped_steps"] >= 4
    assert_close(fit(device, "cuda-graphs", **options), eager, 2e-2 if "precision" in options else 1e-4)
    # One graph each for training, evaluation and prediction. Training replays all but 3 warm-ups and 4 odd batches.
    assert len(set(replays)) == 3 and replays.count(replays[0]) == 23


def test_float64_keeps_its_rates_digits(graph_device):
    eager, graphed = (fit(graph_device[0], compile, 8, precision="fp64") for compile in (None, "cuda-graphs"))
    assert_close(graphed, eager, 1e-11)


def test_resume_comes_before_capture(graph_device, tmp_path):
    device, replays = graph_device
    fit(device, "cuda-graphs", steps=13, out=tmp_path)
    replays.clear()
    assert_close(fit(device, "cuda-graphs", out=tmp_path), fit(device, None), 1e-4)
    assert replays


def test_graph_makes_room_for_a_short_batch_where_both_do_not_fit(simulator, torch):
    def run(compile):
        simulator.clear_counts()
        trainer = make("torch", pixel_net(), loss=losses.MSE(), metrics={}, device="cuda", compile=compile)
        trainer.fit((x, x[..., :1].repeat(3, -1)), epochs=2, batch_size=16)
        return trainer.weights(), simulator.launches["replay"], torch.cuda.memory_reserved()

    x = np.random.default_rng(0).normal(size=(110, 32, 32, 2))
    gc.collect()
    start = torch.cuda.memory_reserved()
    _, replays, taken = run("cuda-graphs")
    # With room, only the first epoch has steps before a capture.
    assert replays == 3 + 6
    gc.collect()
    with simulator.memory_limit(start + (taken - start) * 3 // 2):
        found, _, _ = run("cuda-graphs")
    assert_close(found, run(None)[0], 1e-4)
    assert gc.isenabled()


def test_each_phase_is_captured_anew(graph_device):
    device, replays = graph_device
    options = {"device": device, "precision": "fp32", "rows_of_data": 21}
    graphed = phases_with_unused_parameters_and_a_function_as_loss(
        "torch", "single", None, compile="cuda-graphs", **options
    )
    assert_close(
        graphed, phases_with_unused_parameters_and_a_function_as_loss("torch", "single", None, **options), 1e-5
    )
    assert len(set(replays)) >= 3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if ops.sum(x) > 0 else -x, "aten._local_scalar_dense reads a value to the host"),
        (lambda x: x + ops.sum(x[x > 0]), "aten.index with a mask"),
        (lambda x: x[:, [2, 0, 1]], "(copy between|copies its indices|from host data)"),
    ],
)
def test_model_that_cannot_be_captured_names_the_operation(graph_device, function, message):
    class Odd(nn.Linear):
        def forward(self, x):
            return function(super().forward(x))

    with pytest.raises(PolytrainError, match=rf"{message}.* at .*\.py:\d+"):
        make("torch", Odd(6, 3), device=graph_device[0], compile="cuda-graphs").fit(
            rows(), steps=5, batch_size=8
        )
    # The failure has not spoilt the process.
    make("torch", device=graph_device[0], compile="cuda-graphs").fit(rows(), steps=5, batch_size=8)
    assert graph_device[1]


def test_assignment_of_a_number_is_captured(graph_device, torch):
    class Masking(torch.nn.Linear):
        def forward(self, x):
            x = x.clone()
            x[:, 0] = 0
            return super().forward(x)

    def weights(compile):
        torch.manual_seed(0)
        trainer = make("torch", Masking(6, 3), device=graph_device[0], compile=compile)
        trainer.fit(rows(), steps=6, batch_size=8)
        return trainer.weights()

    assert_close(weights("cuda-graphs"), weights(None), 1e-5)
    assert len(graph_device[1]) == 3


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_transformers_are_captured_though_their_eager_steps_read_the_mask(graph_device, kind):
    pytest.importorskip("transformers")
    data = tokens(kind, 48)
    # The batches before the capture need no mask, and later ones do.
    data["attention_mask"][:32] = 1

    def weights(compile):
        options = {"optimizer": optim.SGD(0.1), "device": graph_device[0], "progress": False}
        trainer = Trainer(transformer(kind), compile=compile, **options)
        trainer.fit(data, steps=6, batch_size=8, shuffle=False)
        return trainer.weights()

    assert_close(weights("cuda-graphs"), weights(None), 1e-4)
    assert len(graph_device[1]) == 3


@pytest.mark.parametrize("name", ["AdamW", "LBFGS"])
def test_torch_optimizer_updates_outside_the_graph(graph_device, torch, name):
    def weights(compile):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 3))
        optimizer = getattr(torch.optim, name)(
            model.parameters(), 0.05, **{"max_iter": 2} if name == "LBFGS" else {"eps": 1e-3}
        )
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        trainer = make(
            "torch", model, optimizer=(optimizer, scheduler), device=graph_device[0], compile=compile
        )
        trainer.fit(rows(44), epochs=2, batch_size=8)
        return trainer.weights()

    assert_close(weights("cuda-graphs"), weights(None), 1e-4)
    assert len(graph_device[1]) >= 7


def _masked_run(backend, strategy, folder):
    import torch

    results, replay = [], torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = counted = mock.create_autospec(replay, side_effect=replay)
    x, masks = pixels(61)
    x[3] = np.nan
    for compile in (None, "cuda-graphs"):
        options = {
            "loss": losses.CrossEntropy(ignore_index=255),
            "metrics": {"iou": metrics.IoU(3, ignore_index=255)},
        }
        trainer = make(
            backend,
            pixel_net(norm=True),
            strategy=strategy,
            accumulate=2,
            clip_norm=0.1,
            compile=compile,
            device="cuda",
            **options,
        )
        result = trainer.fit((x, masks), val=pixels(30), epochs=3, batch_size=10)
        results.append(trainer.weights() | result.metrics)
    return results, counted.call_count


def test_two_replicas_reduce_outside_their_graphs(gpu, torch, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    for (eager, graphed), replays in run_on("ddp", 2, _masked_run, tmp_path):
        assert_close(graphed, eager, 1e-4)
        assert replays > 10 and eager["train/skipped_steps"] == 3


@pytest.mark.parametrize("is_native", [False, True])
def test_horovods_step_is_replayed(graph_device, torch, monkeypatch, is_native):
    """The guard follows a weight's hooks, so one of the strategy's would lead it to state that each step changes."""
    alone = SimpleNamespace(
        init=bool, rank=int, local_rank=int, size=lambda: 1, Sum=None, allreduce_=lambda tensor, op: tensor
    )
    alone.allgather = alone.broadcast_ = lambda tensor, *_, name: tensor
    monkeypatch.setitem(sys.modules, "horovod", SimpleNamespace(torch=alone))
    monkeypatch.setitem(sys.modules, "horovod.torch", alone)
    device, replays = graph_device
    model = torch.nn.Linear(6, 3) if is_native else nn.Linear(6, 3)
    trainer = make("torch", model, strategy="horovod", device=device, compile="cuda-graphs")
    trainer.fit(rows(48), steps=6, batch_size=8)
    assert len(replays) == 3
