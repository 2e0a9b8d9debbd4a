"""Each family's step is fit to be compiled. XLA's turn is in tests/distributed/test_tpu.py."""

from functools import partial

import pytest

from polytrain import Hook, Precision, nn, optim
from polytrain.families.assembly import Training
from polytrain.families.loading import load_recipe
from tests.support.models import assert_close, changing_lr, convnet, images, make, rows
from tests.support.recipes import SMALL_RECIPES


def training_of(name, **settings):
    return Training(
        load_recipe(name, SMALL_RECIPES[name], {"data": {"synthetic": 16}, "batch_size": 4, **settings})
    )


@pytest.mark.parametrize("name", SMALL_RECIPES)
@pytest.mark.sampled("digits", "detection", "video")
@pytest.mark.slow
def test_model_and_loss_compile_as_whole_graphs(torch, name, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, fullgraph=True, backend="aot_eager"))
    training = training_of(name, backend="torch", device="cpu")
    results = [
        training.trainer(compile=compile, progress=False).fit(training.data, steps=2, batch_size=4)
        for compile in (None, True)
    ]
    assert_close(results[1].metrics, results[0].metrics, 1e-3)


@pytest.mark.slow
def test_compiled_run_gives_eagers_weights(backend):
    trainers = [make(backend, compile=compile, optimizer=optim.Adam(changing_lr())) for compile in (None, True)]
    for trainer in trainers:
        trainer.fit(rows(), steps=40, batch_size=8)
    assert_close(trainers[1].weights(), trainers[0].weights(), 1e-5)


@pytest.mark.slow
def test_xla_takes_accumulation_dropout_and_loss_scaling():
    pytest.importorskip("tensorflow")
    options = {"accumulate": 2, "precision": Precision("fp16", initial_scale=256), "clip_norm": 1.0}
    trainer = make("tf", convnet(0.1), compile=True, **options)
    first, *_, last = trainer.fit(images(32), steps=30, log_every=5).history
    assert last["train/loss"] < first["train/loss"] and last["train/skipped_steps"] == 0


def test_tensorflow_joins_steps_up_to_where_a_hook_is_due():
    pytest.importorskip("tensorflow")

    class Look(Hook):
        every, waits = 7, False

        def after_step(self, state, report):
            self.seen[state.step] = state.trainer.weights()["1.running_mean"]

    from polytrain_tf.step.tracing import Traced

    class Counted(Traced):
        def __call__(self, static, arrays):
            calls.append(int(arrays[1]))
            return super().__call__(static, arrays)

    results, calls = [], []
    for compile in (None, True):
        trainer = make(
            "tf",
            nn.Sequential(nn.Flatten(), nn.BatchNorm1d(128), nn.Linear(128, 3)),
            compile=compile,
            precision="fp64",
            optimizer=optim.Adam(changing_lr()),
            hooks=[look := Look()],
        )
        joined, look.seen = trainer.strategy._step.queue, {}
        joined.call.__class__ = Counted
        history = trainer.fit(images(44), steps=20, batch_size=4, log_every=10).history
        results.append(
            trainer.weights()
            | look.seen
            | {f"{key} {line['step']}": value for line in history for key, value in line.items()}
        )
    assert calls == [1, 6, 3, 4, 6]
    assert_close(results[1], results[0], 1e-10)
