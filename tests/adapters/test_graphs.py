"""Captured steps against eager ones: under the stand-in everywhere, and on a GPU where there is one."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from polytrain import PolytrainError, Precision, hooks, losses, metrics, nn, ops, optim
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


def test_resume_comes_before_capture(graph_device, tmp_path):
    device, replays = graph_device
    fit(device, "cuda-graphs", steps=13, out=tmp_path)
    replays.clear()
    assert_close(fit(device, "cuda-graphs", out=tmp_path), fit(device, None), 1e-4)
    assert replays


def test_graph_makes_room_for_a_short_batch_where_both_do_not_fit(torch, monkeypatch):
    from polytrain_torch.accelerators import CPU
    from tests.adapters.stand_ins import graphs

    def weights(compile):
        trainer = make("torch", convnet(0.2), compile=compile)
        trainer.fit(images(110), epochs=2, batch_size=16)
        return trainer.weights()

    pools = []
    monkeypatch.setattr(CPU, "graphs", graphs)
    monkeypatch.setattr(graphs, "replays", SimpleNamespace(append=lambda graph: pools.append(graph.pool_bytes)))
    weights("cuda-graphs")
    # With room, only the first epoch has warm-up steps.
    assert len(pools) == 3 + 6
    monkeypatch.setattr(graphs, "_graphs", weakref.WeakSet())
    monkeypatch.setattr(graphs, "capacity", pools[0] * 5 // 4)
    assert_close(weights("cuda-graphs"), weights(None), 1e-4)
    assert len(pools) == 9 + 3 + 3 and gc.isenabled()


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
    ],
)
def test_model_that_cannot_be_captured_names_the_operation(graph_device, function, message):
    class Odd(nn.Linear):
        def forward(self, x):
            return function(super().forward(x))

    with pytest.raises(PolytrainError, match=message):
        make("torch", Odd(6, 3), device=graph_device[0], compile="cuda-graphs").fit(
            rows(), steps=5, batch_size=8
        )


def _masked_run(backend, strategy, folder):
    from polytrain_torch.accelerators import CPU
    from tests.adapters.stand_ins import graphs

    CPU.graphs, results = graphs, []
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
            **options,
        )
        result = trainer.fit((x, masks), val=pixels(30), epochs=3, batch_size=10)
        results.append(trainer.weights() | result.metrics)
    return results, len(graphs.replays)


def test_two_replicas_reduce_outside_their_graphs(tmp_path):
    for (eager, graphed), replays in run_on("ddp", 2, _masked_run, tmp_path):
        assert_close(graphed, eager, 1e-6)
        assert replays > 10 and eager["train/skipped_steps"] == 3
