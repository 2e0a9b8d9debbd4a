"""`accumulate="auto"` ends with the weights of a run that had enough memory."""

import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from polytrain import PolytrainError, Trainer, losses, nn, ops, optim
from polytrain.distributed import cluster
from tests.distributed.engines import run_on
from tests.support.models import Batches, assert_close, assert_identical, convnet, images, make, rows
from tests.support.processes import in_fresh_interpreter

pytestmark = pytest.mark.filterwarnings("ignore:Memory ran out")


class Scarce(nn.Module):
    """Raises the framework's own error at more than `most` rows."""

    def __init__(self, most, in_backward=False):
        self.most, self.in_backward = most, in_backward

    def forward(self, x):
        most = self.most
        if "torch" in str(type(x)):
            import torch

            def fail(*_):
                raise torch.OutOfMemoryError("CUDA out of memory.")

            if len(x) > most and not self.in_backward:
                fail()
            elif len(x) > most and x.requires_grad:
                x.register_hook(fail)
            return x
        import tensorflow as tf

        def check(count):
            if count > most:
                raise MemoryError

        with tf.control_dependencies([tf.numpy_function(check, [tf.shape(x)[0]], [])]):
            return tf.identity(x)


def _mlp(most, **options):
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), Scarce(most, **options), nn.Linear(12, 3))


def _numbers(trainer, data=None, steps=7, **options):
    result = trainer.fit(
        data or rows(41), val=rows(23, 1), steps=steps, batch_size=None if data else 20, **options
    )
    scores = {key: result.metrics[key] for key in ("train/loss", "val/loss", "val/accuracy")}
    return trainer.weights() | scores | {"outputs": trainer.predict(rows(23, 1)[0])}


def _make(backend, most, strategy="single", in_backward=False, **options):
    options |= {"optimizer": optim.AdamW(0.05), "precision": "fp64", "clip_norm": 0.5, "strategy": strategy}
    return make(backend, _mlp(most, in_backward=in_backward), **options)


def _with_enough_memory(backend, data=None, steps=7, **options):
    return _numbers(_make(backend, 99, compile=False, **options), data, steps)


def test_run_that_fails_without_it_ends_as_with_enough_memory_and_keeps_its_choice(backend, tmp_path):
    expected = _with_enough_memory(backend)
    with pytest.raises(PolytrainError, match='accumulate=2 or "auto"'):
        _make(backend, 6, compile=False).fit(rows(41), steps=1, batch_size=20)
    with pytest.warns(match="at most 5 samples at a time.* batch norm .* dropout"):
        _make(backend, 6, accumulate="auto", out=tmp_path).fit(rows(41), steps=3, batch_size=20)
    resumed = _make(backend, 99, accumulate="auto", out=tmp_path)
    found = _numbers(resumed, resume=True)
    assert resumed.state.metrics["train/micro_batch_size"] == 5
    unbroken = _numbers(_make(backend, 6, accumulate="auto"))
    assert_close(unbroken, expected, 1e-12)
    assert_identical(*({name: numbers[name] for name in resumed.weights()} for numbers in (found, unbroken)))


def _centred(outputs, targets):
    return ops.mean(ops.cross_entropy(outputs - 0.5 * ops.mean(outputs, 0), targets))


def test_a_loss_that_couples_rows_still_sees_the_whole_batch(backend):
    found = _numbers(_make(backend, 10, loss=_centred, accumulate="auto"), steps=3)
    assert_close(found, _with_enough_memory(backend, steps=3, loss=_centred), 1e-12)


def test_a_failed_try_leaves_no_trace_in_the_loss_which_always_sees_all_rows(torch):
    seen = []

    def loss(model, batch):
        seen.append(len(batch[0]))
        return _centred(model(batch[0].reshape(20, 6)), batch[1])

    _make("torch", 6, loss=loss, accumulate="auto").fit(rows(40), val=rows(20), epochs=1, batch_size=20)
    assert set(seen) == {20}
    assert len(seen) == 3  # two steps and an evaluation


def test_batches_of_a_loader_are_cut_too(backend):
    batches = Batches([rows(9), rows(3, 1), rows(14, 2)])
    assert_close(
        _numbers(_make(backend, 4, accumulate="auto", compile=False), batches),
        _with_enough_memory(backend, batches),
        1e-12,
    )


def test_failed_try_leaves_no_trace_in_batch_norm(backend):
    def weights(most, accumulate):
        options = {"accumulate": accumulate, "precision": "fp64", "compile": None if most == 8 else False}
        trainer = make(backend, nn.Sequential(convnet(), Scarce(most)), **options)
        trainer.fit(images(16), steps=2, batch_size=16)
        return trainer.weights()

    assert_close(weights(8, "auto"), weights(99, 2), 1e-12)


def test_one_sample_that_does_not_fit_is_an_error(backend):
    with pytest.raises(PolytrainError, match="even for one sample at a time"):
        _make(backend, 0, accumulate="auto", in_backward=True).fit(rows(), steps=1, batch_size=4)


def test_batch_with_time_on_its_first_axis_is_refused(torch):
    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(6, 6)

        def forward(self, x):
            if len(x) > 4 and self.training:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return self.lstm(x)[0]

    x = rows(24)[0].reshape(8, 3, 6)
    trainer = make("torch", Recurrent(), loss=torch.nn.MSELoss(), metrics={}, accumulate="auto")
    with pytest.raises(PolytrainError, match="as when the first axis is time"):
        trainer.fit(Batches([(x, x)]), steps=1)


def _one_replica_is_short(backend, strategy, folder, **options):
    most = 3 if cluster.detect().rank == cluster.detect().size - 1 else 99
    names = [strategy, "fsdp"] if backend == "torch" and "horovod" not in str(cluster.detect()) else [strategy]
    return [
        _numbers(_make(backend, most, name, in_backward, accumulate="auto", **options))
        for name in names
        for in_backward in (False, True)[: 1 + (backend == "torch")]
    ]


@pytest.mark.parametrize(
    "engine",
    [
        "ddp",
        "horovod",
        *(pytest.param(engine, marks=pytest.mark.slow) for engine in ("mirrored", "multi-worker")),
    ],
)
@pytest.mark.parametrize("options", [{}, pytest.param({"loss": _centred}, marks=pytest.mark.slow)])
@pytest.mark.processes
def test_all_replicas_try_again_when_one_runs_out(engine, options, tmp_path):
    results = run_on(engine, 2, partial(_one_replica_is_short, **options), tmp_path)
    expected = _with_enough_memory("torch" if engine in ("ddp", "horovod") else "tf", **options)
    for numbers in (outcome for by_rank in results for outcome in by_rank):
        assert_close(numbers, expected, 1e-9)


@contextmanager
def _limited(more_bytes):
    import resource

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + more_bytes, resource.RLIM_INFINITY))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)


def _under_a_real_limit(backend):
    x = np.random.default_rng(0).normal(size=(4096, 2))

    def started(accumulate):
        model = nn.Sequential(nn.Linear(2, 8192), nn.Tanh(), nn.Linear(8192, 2))
        options = {"optimizer": optim.SGD(1e-4), "precision": "fp64", "device": "cpu", "progress": False}
        trainer = Trainer(model, loss=losses.MSE(), backend=backend, accumulate=accumulate, **options)
        trainer.fit((x[:8], x[:8]), steps=1)
        return trainer

    def finished(trainer):
        result = trainer.fit((x, x), val=(x, x), steps=2, batch_size=len(x))
        return trainer.weights() | {"val/loss": result.metrics["val/loss"]}

    plain, auto = started(1), started("auto")
    # One layer's outputs take 256 MiB.
    with _limited(480 * 2**20):
        with pytest.raises(PolytrainError, match="ran out of memory"):
            finished(plain)
        found = finished(auto)
    return found, finished(started(1))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
# TensorFlow aborts if the limit happens to strike one of its small allocations.
@pytest.mark.sampled("torch")
def test_under_a_real_limit_on_memory(backend, monkeypatch):
    # oneDNN's pool and each thread's arena keep their address space, and would leave none for NumPy.
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    assert_close(*in_fresh_interpreter(_under_a_real_limit, backend), 1e-12)
