"""The TPU path: its set-up against a stand-in, and for real on the CPU what a TPU needs of a step."""

import numpy as np
import pytest

from polytrain import PolytrainError, nn
from polytrain.families.assembly import Training
from tests.distributed.scenarios import hard_trainer
from tests.support.models import assert_close, make, pixels, rows
from tests.support.processes import in_new_process
from tests.support.recipes import SMALL_RECIPES, small_recipe

tf = pytest.importorskip("tensorflow")


def _numbers(strategy):
    trainer = hard_trainer("tf", strategy, precision="fp32")
    result = trainer.fit(pixels(29), val=pixels(7, 1), epochs=2, batch_size=12, drop_last=strategy == "single")
    return trainer, trainer.weights() | result.metrics | {
        "outputs": trainer.predict(pixels(7)[0], batch_size=12)
    }


def _with_keras_optimizer(strategy):
    """Under `strategy`, or without one by Keras's own loop."""
    import keras

    x, y = rows(24)
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(3)])
    model.set_weights([np.random.default_rng(0).normal(size=weight.shape) for weight in model.weights])
    parts = {"optimizer": keras.optimizers.Adam(0.1), "loss": keras.losses.SparseCategoricalCrossentropy(True)}
    if strategy is None:
        model.compile(**parts)
        model.fit(x, y, epochs=2, batch_size=12, shuffle=False, verbose=0)
    else:
        make("tf", model, strategy=strategy, **parts).fit((x, y), epochs=2, batch_size=12, shuffle=False)
    return dict(zip(("kernel", "bias"), model.get_weights(), strict=True))


def _on_stand_in():
    from tests.distributed import tpu_stand_in

    tpu_stand_in.install()
    make("tf")
    assert tpu_stand_in.events == [], "no TPU is looked for unasked"
    trainer, numbers = _numbers("tpu:my-tpu")
    assert tpu_stand_in.events == ["resolve my-tpu", "connect", "initialize", "strategy"]
    assert all(isinstance(variable, tf.distribute.DistributedValues) for variable in trainer.native.variables)
    with pytest.raises(PolytrainError, match="multiple of 6"):
        trainer.fit(pixels(29), epochs=3, batch_size=10)
    assert_close(_with_keras_optimizer("tpu:my-tpu"), _with_keras_optimizer(None), 1e-4)
    tpu_stand_in.require_no_leak()
    return numbers


@pytest.mark.processes
def test_tpu_is_set_up_in_order_drops_the_short_batch_pads_evaluation_and_takes_a_keras_optimizer():
    assert_close(in_new_process(_on_stand_in), _numbers("single")[1], 1e-4)


@pytest.mark.parametrize("strategy", ["tpu", "tpu:"])
def test_tpu_must_be_named(strategy):
    with pytest.raises(PolytrainError, match="Name the TPU"):
        make("tf", nn.Linear(1, 1), strategy=strategy)


@pytest.mark.parametrize("name", SMALL_RECIPES)
@pytest.mark.slow
@pytest.mark.sampled("detection", "video")
def test_each_familys_step_has_static_shapes_and_compiles_under_xla(name):
    training = Training(small_recipe(name, data__synthetic=8, batch_size=4, backend="tf", model__dropout=0))
    results = []
    for compile in (None, True):
        trainer = training.trainer(compile=compile, progress=False, device="cpu")
        results.append(
            trainer.fit(training.data, val=training.validation["val"], steps=1, batch_size=4).metrics
        )
        if compile is None:
            [(plain, _)] = trainer.strategy._step.advance._graphs.values()
    [(compiled, _)] = (
        trainer.strategy._step.queue.call._graphs | trainer.strategy._step.advance._graphs
    ).values()
    assert compiled.function_def.attr["_XlaMustCompile"].b
    outputs = [output for operation in plain.graph.get_operations() for output in operation.outputs]
    # Batch norm's scratch space has no shape until a kernel is chosen.
    flowing = [
        out for out in outputs if out.consumers() and out.dtype.is_floating and "BatchNorm" not in out.op.type
    ]
    assert [out.name for out in flowing if not out.shape.is_fully_defined()] == []
    assert_close(*({key: found[key] for key in ("train/loss", "train/grad_norm")} for found in results), 1e-3)
