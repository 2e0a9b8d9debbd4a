"""A run whose steps are skipped, or whose rate is spent at once, does not finish."""

import numpy as np
import pytest

from polytrain import NativeOptimizer, PolytrainError, hooks, losses, nn, ops, optim, schedules
from polytrain.errors import TrainingDiverged
from polytrain.step.options import Precision
from tests.support.models import Noisy, Slope, make, read_summary, rows


def spoilt(count, *bad):
    x, y = rows(count)
    x[list(bad), 0] = np.nan
    return x, y


@pytest.mark.parametrize("form", ["arrays", "data set", "loader"])
def test_data_that_keeps_giving_skipped_steps_is_named(torch, tmp_path, form):
    data = spoilt(64, 5, 41)
    if form != "arrays":
        data = (
            Noisy(*data) if form == "data set" else torch.utils.data.DataLoader(Noisy(*data), 4, shuffle=True)
        )
    with pytest.raises(TrainingDiverged, match=r"10 of \d+ steps.*samples .* hold NaN or inf: 5, 41\."):
        make(None, out=tmp_path).fit(data, epochs=50, batch_size=None if form == "loader" else 4)
    assert read_summary(tmp_path)["status"] == "failed" and read_summary(tmp_path)["step"] < 100


def test_samples_are_named_as_a_recipe_describes_them():
    trainer = make(None)
    trainer.description.sample_names = lambda: [f"{index}.png" for index in range(8)]
    with pytest.raises(TrainingDiverged, match=r"hold NaN or inf: 5\.png\."):
        trainer.fit(spoilt(8, 5), epochs=2)


def test_skips_are_counted_across_a_resume_and_forgotten_once_the_data_is_mended(tmp_path):
    options = {"batch_size": 4, "resume": True}
    make(None, out=tmp_path).fit(spoilt(20, 3), epochs=9, **options)
    with pytest.raises(TrainingDiverged):
        (trainer := make(None, out=tmp_path)).fit(spoilt(20, 3), epochs=10, **options)
    assert trainer.fit(rows(20), epochs=11, batch_size=4).status == "finished"


@pytest.mark.parametrize("chosen", [[], [hooks.EarlyStopping(patience=1)]])
def test_short_run_that_skipped_its_steps_neither_finishes_nor_stops(chosen):
    with pytest.raises(TrainingDiverged, match=r"in (2 of 2|3 of 3) steps"):
        make(None, hooks=chosen).fit(spoilt(8, 1), val=rows(8), epochs=3)


def test_finite_sample_whose_loss_is_not_is_named():
    x = np.ones(40)
    x[17] = 0
    parts = {"loss": lambda y, t: ops.mean(ops.square(y - 1) / t), "metrics": {}}
    with pytest.raises(TrainingDiverged, match=r"most often in those steps are 17\."):
        make(None, Slope(), **parts).fit((x, x), epochs=20, batch_size=5)


def test_rare_bad_batch_and_the_search_for_a_loss_scale_fail_no_run():
    assert make(None).fit(spoilt(80, 7), epochs=12, batch_size=4).metrics["train/skipped_steps"] == 12
    searching = make(None, precision=Precision("fp16", initial_scale=2.0**36))
    assert searching.fit(rows(), steps=12).metrics["train/skipped_steps"] == 12


EPOCHS, STEPS = 10, 20
X = np.ones((STEPS, 1), np.float32)


def scheduled(torch, make_scheduler, data=(X, X), **timing):
    """The rate of each step."""
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    given = NativeOptimizer(optimizer, make_scheduler(torch.optim.lr_scheduler, optimizer), **timing)
    trainer = make("torch", model, loss=losses.MSE(), metrics={}, optimizer=given)
    size = 1 if isinstance(data, tuple) else None
    return [line["lr"] for line in trainer.fit(data, epochs=EPOCHS, batch_size=size, log_every=1).history]


def by_hand(torch, make_scheduler, every):
    optimizer, rates = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1), []
    scheduler = make_scheduler(torch.optim.lr_scheduler, optimizer)
    for step in range(1, EPOCHS * STEPS + 1):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if step % every == 0:
            scheduler.step()
    return rates


FOR_EPOCHS = {
    "step": lambda s, o: s.StepLR(o, 3),
    "milestones": lambda s, o: s.MultiStepLR(o, [5, 8], 0.5),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.9),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, EPOCHS, eta_min=0.01),
    "restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 5),
    "polynomial": lambda s, o: s.PolynomialLR(o, EPOCHS),
    "one cycle": lambda s, o: s.OneCycleLR(o, 0.1, total_steps=EPOCHS),
    "negative": lambda s, o: s.LambdaLR(o, lambda epoch: 1 - epoch / EPOCHS),
    "table": lambda s, o: s.LambdaLR(o, np.linspace(1, 0.1, EPOCHS + 1).tolist().__getitem__),
    "warm-up": lambda s, o: s.SequentialLR(o, [s.LinearLR(o, total_iters=2), s.CosineAnnealingLR(o, 8)], [2]),
}
FOR_STEPS = {
    "step": lambda s, o: s.StepLR(o, 3 * STEPS),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.98),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, EPOCHS * STEPS),
    "restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, STEPS),
    "cyclic": lambda s, o: s.CyclicLR(o, 0.01, 0.1, 5),
    "warm-up": lambda s, o: s.LinearLR(o, total_iters=5),
    "inverse root": lambda s, o: s.LambdaLR(o, lambda step: (step + 1) ** -0.5),
    "chained": lambda s, o: s.SequentialLR(o, [s.LinearLR(o), s.CosineAnnealingLR(o, 195)], [5]),
}


@pytest.mark.parametrize("name", FOR_EPOCHS)
def test_scheduler_for_epochs_is_refused(torch, name):
    with pytest.raises(PolytrainError, match=r'written for epochs.*every="1ep"'):
        scheduled(torch, FOR_EPOCHS[name])


@pytest.mark.parametrize(("every", "steps"), [("1ep", STEPS), (1, 1)])
def test_scheduler_that_is_given_its_interval_keeps_it(torch, every, steps):
    assert scheduled(torch, FOR_EPOCHS["step"], every=every) == by_hand(torch, FOR_EPOCHS["step"], steps)


@pytest.mark.parametrize("name", FOR_STEPS)
def test_scheduler_for_steps_runs_as_in_a_plain_loop(torch, name):
    assert scheduled(torch, FOR_STEPS[name]) == by_hand(torch, FOR_STEPS[name], 1)


def test_function_with_a_state_is_not_run_ahead(torch):
    def counting(s, optimizer):
        factors = iter(np.linspace(1, 0.5, 300).tolist())
        return s.LambdaLR(optimizer, lambda step: next(factors))

    assert scheduled(torch, counting) == by_hand(torch, counting, 1)


def test_loader_without_a_length_is_judged_after_its_first_epoch(torch):
    class Batches:
        def __iter__(self):
            return iter([(X[:1], X[:1])] * STEPS)

    with pytest.raises(PolytrainError, match="run of 200 steps"):
        scheduled(torch, FOR_EPOCHS["step"], Batches())


@pytest.mark.parametrize(
    "schedule",
    [schedules.Cosine(0.1, EPOCHS), schedules.MultiStep(0.1, [5, 8]), lambda epoch: 0.1 * 0.5**epoch],
)
def test_schedule_of_polytrains_that_is_spent_within_the_count_of_epochs_is_refused(schedule):
    trainer = make(None, nn.Linear(1, 1), loss=losses.MSE(), metrics={}, optimizer=optim.SGD(schedule))
    with pytest.raises(PolytrainError, match=r'written for epochs.*"10ep"'):
        trainer.fit((X, X), epochs=EPOCHS, batch_size=1)


def test_keras_schedule_for_epochs_is_refused():
    pytest.importorskip("tensorflow")
    keras = pytest.importorskip("keras")

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, EPOCHS)), "mse")
    with pytest.raises(PolytrainError, match="CosineDecay seems to be written for epochs"):
        make(None, model, loss=None, optimizer=None, metrics=None).fit((X, X), epochs=EPOCHS, batch_size=1)
