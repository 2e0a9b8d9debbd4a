"""Adding replicas changes how long a run takes and nothing else."""

from functools import cache, partial
from unittest import mock

import numpy as np
import pytest

from polytrain import Hook, losses
from tests.distributed.engines import BACKENDS, run_on
from tests.distributed.scenarios import all_scenarios, hard_fit, hard_trainer
from tests.support.models import (
    Batches,
    assert_close,
    assert_identical,
    convnet,
    images,
    make,
    pixel_net,
    pixels,
    read_log,
    rows,
)


@pytest.fixture(scope="module")
def on_one_device(tmp_path_factory):
    return cache(lambda backend: all_scenarios(backend, "single", tmp_path_factory.mktemp("alone")))


@pytest.mark.parametrize(
    ("engine", "replicas"),
    [("horovod", 2), ("ddp", 2), *(pytest.param(engine, 3, marks=pytest.mark.slow) for engine in BACKENDS)],
)
@pytest.mark.sampled("*-2", "ddp-3", "multi-worker-3")
def test_weights_logs_and_metrics_equal_one_devices(engine, replicas, on_one_device, tmp_path):
    results = run_on(engine, replicas, all_scenarios, tmp_path)
    expected = on_one_device(BACKENDS[engine])
    for numbers in results:
        assert_close(numbers, expected, 1e-9)
    assert [line["step"] for line in read_log(tmp_path / "run")] == [3, 6]


def _resumed(backend, strategy, folder, steps):
    trainer = hard_trainer(backend, strategy, out=folder / "run")
    hard_fit(trainer, steps, resume=True, checkpoint_every=None)
    return trainer.weights()


@pytest.mark.slow
def test_run_of_two_torch_replicas_goes_on_with_three_of_tensorflow(both_backends, tmp_path):
    run_on("ddp", 2, partial(_resumed, steps=41), tmp_path)
    expected = _resumed("torch", "single", tmp_path / "alone", 100)
    for weights in run_on("mirrored", 3, partial(_resumed, steps=100), tmp_path):
        assert_close(weights, expected, 1e-9)


def _collectives_of_a_step(backend, trainer, data):
    """Counted where the engine is called: on torch as it runs, and on TensorFlow in the graphs that a step calls."""
    trainer.fit(data, steps=1, batch_size=16)
    batch, counted = next(trainer._run.open_data(data, "data", 16).batches(1, 0, 0)), []
    if backend == "tf":
        from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

        call = ConcreteFunction._call_flat

        def counting(graph, *arguments):
            counted.extend(op for op in graph.graph.get_operations() if op.type.startswith("Collective"))
            return call(graph, *arguments)

        with mock.patch.object(ConcreteFunction, "_call_flat", counting):
            trainer.strategy.train_step(batch, [0.1], None)
        return len(counted)
    import torch

    if type(trainer.strategy).__name__ == "Horovod":
        from horovod.torch import mpi_ops

        with mock.patch.object(mpi_ops, "_allreduce_async", wraps=mpi_ops._allreduce_async) as calls:
            trainer.strategy.train_step(batch, [0.1], None)
        return calls.call_count
    with torch.profiler.profile() as profile:
        trainer.strategy.train_step(batch, [0.1], None)
    return sum(event.name.startswith("c10d::") for event in profile.events())


class _Statistics(Hook):
    def before_eval(self, state):
        self.local = state.trainer.weights()["1.running_mean"]


def _details(backend, strategy, folder):
    found = {}
    for accumulate in (1, 4):
        options = {"strategy": strategy, "accumulate": accumulate, "metrics": {}}
        weighted = make(backend, pixel_net(), loss=losses.CrossEntropy(ignore_index=255), **options)
        found[f"collectives {accumulate}"] = _collectives_of_a_step(backend, weighted, pixels(32))
    found["collectives by rows"] = _collectives_of_a_step(backend, make(backend, **options), rows())

    def fit(out, steps):
        trainer = make(backend, convnet(0.3), strategy=strategy, out=out, hooks=[statistics := _Statistics()])
        result = trainer.fit(
            images(), val=images(5), steps=steps, batch_size=12, resume=bool(out), eval_every=None
        )
        return trainer.weights(), statistics.local, result.metrics["val/loss"]

    fit(folder / "run", 3)
    found["resumed"], found["unbroken"] = fit(folder / "run", 7), fit(None, 7)

    # Each process brings a loader of its own, and they differ in length and in the size of a batch.
    trainer = make(backend, strategy=strategy, precision="fp64")
    x, y = rows(12)
    parts = [[slice(0, 4), slice(6, 12)], [slice(4, 6)]][trainer.strategy.rank]
    trainer.fit(Batches([(x[part], y[part]) for part in parts]), epochs=2)
    found["own loaders"] = trainer.weights()
    return found


@pytest.mark.parametrize("engine", ["ddp", "horovod", "multi-worker"])
@pytest.mark.processes
def test_collectives_unsynchronised_statistics_exact_resume_and_uneven_loaders(engine, tmp_path):
    chief, other = run_on(engine, 2, _details, tmp_path)
    # One for the loss's weights unless they count rows, and one for the gradients, which Horovod takes one by one.
    expected = {"ddp": [2, 2, 1], "multi-worker": [2, 2, 1], "horovod": [4, 4, 4]}[engine]
    assert [chief[f"collectives {kind}"] for kind in (1, 4, "by rows")] == expected

    weights, chiefs_statistics, loss = chief["unbroken"]
    assert not np.allclose(chiefs_statistics, other["unbroken"][1])
    np.testing.assert_array_equal(weights["1.running_mean"], chiefs_statistics)
    assert_identical(other["unbroken"][0], weights)
    assert_identical(chief["resumed"][0], weights)
    alone = make(BACKENDS[engine], convnet())
    alone.load(tmp_path / "run")
    assert alone.evaluate(images(5))["loss"] == pytest.approx(loss, abs=1e-6)

    alone = make(BACKENDS[engine], precision="fp64")
    alone.fit(rows(12), epochs=2, batch_size=6, shuffle=False)
    assert_close(other["own loaders"], alone.weights(), 1e-12)
