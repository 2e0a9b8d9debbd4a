import json
import time

import numpy as np
import pytest

from polytrain import Hook, PolytrainError, hooks, nn, optim
from polytrain.data import Loader
from polytrain.errors import TrainingDiverged
from tests.support.models import (
    DEVICE,
    At,
    Reports,
    assert_close,
    assert_identical,
    make,
    read_summary,
    rows,
    saved_steps,
)


def test_own_hook_sees_each_event_in_order_at_its_interval(backend):
    seen = []

    class Mine(Hook):
        every = 3

        def on_start(self, state):
            seen.append("start")

        def after_step(self, state, report):
            seen.append(report.step)
            state.log({"mine": state.step})

        def before_eval(self, state):
            seen.append("before")

        def after_eval(self, state, metrics):
            seen.append(sorted(metrics))

        def on_end(self, state):
            seen.append("end")

    result = make(backend, hooks=[Mine()]).fit(rows(), val=rows(), steps=7, batch_size=8)
    evaluation = ["before", ["val/accuracy", "val/loss"]]
    assert seen == ["start", 3, *evaluation, 6, *evaluation, "end"]
    assert [line["mine"] for line in result.history] == [3, 6]


def test_run_stops_at_the_first_evaluation_that_reaches_the_target():
    result = make(None, hooks=[hooks.StopAtTarget("val/loss", 0.8)]).fit(rows(), val=rows(), epochs=100)
    *earlier, last = [line["val/loss"] for line in result.history if "val/loss" in line]
    assert result.status == "stopped" and last <= 0.8 < min(earlier)


def test_early_stopping_counts_gains_below_min_delta_as_none():
    result = make(None, hooks=[hooks.EarlyStopping(patience=2, min_delta=10)]).fit(
        rows(), val=rows(), epochs=100
    )
    assert result.history[-1]["epoch"] == 3


def test_time_limit_stops_and_saves(tmp_path, monkeypatch):
    clock, now = time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock() + now[0])
    an_hour_passes = At(3, lambda state: now.insert(0, 3600))
    result = make(None, out=tmp_path, hooks=[an_hour_passes, hooks.TimeLimit("59min")]).fit(rows(), epochs=100)
    assert (result.status, saved_steps(tmp_path)[-1]) == ("stopped", 3)


def normalised():
    return nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))


def poisoned(bad_steps):
    x, y = rows(160)
    for step in bad_steps:
        x[8 * step] = np.inf
    return x, y


@pytest.mark.parametrize(
    ("optimizer", "accumulate"), [(optim.AdamW(0.01), 1), (optim.SGD(0.01, momentum=0.9, weight_decay=0.1), 2)]
)
def test_non_finite_step_changes_no_weight_buffer_or_optimizer_state(backend, optimizer, accumulate):
    trainer = make(
        backend,
        normalised(),
        optimizer=optimizer,
        accumulate=accumulate,
        clip_norm=1.0,
        hooks=[reports := Reports(), hooks.NaNGuard(None)],
    )

    def after(steps):
        trainer.fit(poisoned([0, 3]), steps=steps, batch_size=8, shuffle=False)
        return trainer.weights() | trainer.strategy.optimizer_state()

    assert_identical(after(0), after(1))
    assert_identical(after(3), after(4))
    assert all(np.isfinite(array).all() for array in after(6).values())
    assert [report.skipped for report in reports.seen] == [True, False, False, True, False, False]
    assert trainer.fit(poisoned([]), steps=7, batch_size=8).metrics["train/skipped_steps"] == 2


def test_non_finite_steps_in_a_row_fail_the_run_even_between_two_logs(backend):
    options = {"steps": 20, "batch_size": 8, "shuffle": False}
    assert np.isfinite(make(backend, normalised()).fit(poisoned(range(3, 9)), **options).metrics["train/loss"])
    with pytest.raises(TrainingDiverged, match="10 steps in a row"):
        make(backend, normalised()).fit(poisoned(range(3, 13)), **options)


def test_non_finite_weights_never_replace_a_finite_checkpoint(backend, tmp_path):
    spoil = At(3, lambda state: state.trainer.strategy.set_weights({"1.running_var": np.full(4, np.inf)}))
    trainer = make(backend, normalised(), out=tmp_path, hooks=[spoil, hooks.Checkpoints(keep=1)])
    with pytest.raises(TrainingDiverged, match=r"1\.running_var is not finite at step 4"):
        trainer.fit(rows(64), epochs=9)
    assert saved_steps(tmp_path) == [2]


def test_moving_average_is_scored_and_saved_and_leaves_training_alone(backend, tmp_path):
    plain, trajectory = make(backend, normalised(), precision="fp64"), []
    for steps in range(7):
        plain.fit(rows(64), steps=steps)
        trajectory.append(plain.weights())
    expected = trajectory[0]
    for weights in trajectory[1:]:
        expected = {
            name: 0.8 * expected[name] + 0.2 * array if array.ndim else array for name, array in weights.items()
        }

    trainer = make(
        backend, normalised(), precision="fp64", out=tmp_path, hooks=[hooks.MovingAverage(0.8, warmup=False)]
    )
    trainer.fit(rows(64), val=rows(64), steps=3)
    result = trainer.fit(rows(64), val=rows(64), steps=6)
    assert_close(trainer.weights(), expected, 1e-12)
    plain.load(tmp_path)
    assert plain.evaluate(rows(64))["loss"] == result.metrics["val/loss"]


def test_loaded_weights_replace_the_moving_average_too(backend):
    trainer = make(backend, optimizer=optim.SGD(0.0), hooks=[hooks.MovingAverage(0.99)])
    trainer.fit(rows(), steps=3)
    trainer.load(fives := {name: np.full_like(array, 5) for name, array in trainer.weights().items()})
    trainer.fit(rows(), steps=4)
    assert_identical(trainer.weights(), fives)


def test_closing_evaluation_uses_up_no_patience(tmp_path):
    def fit(steps):
        stop = hooks.EarlyStopping(patience=3, min_delta=10)
        return make(None, out=tmp_path, hooks=[stop]).fit(
            rows(), val=rows(), steps=steps, batch_size=8, resume=True
        )

    assert [fit(7).step, fit(99).step] == [7, 20]
    with pytest.raises(PolytrainError, match="Pass val"):
        make(None, hooks=[hooks.EarlyStopping()]).fit(rows(), steps=1)


def test_precise_batch_norm_gives_the_datas_true_statistics(backend):
    x, y = rows(45)
    x = x * 3 + np.arange(45)[:, None]
    model = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(6), nn.Linear(6, 3))
    trainer = make(backend, model, precision="fp64", hooks=[hooks.PreciseBatchNorm((x, y), batch_size=8)])
    trainer.fit((x, y), val=(x, y), steps=2)
    weights = trainer.weights()
    np.testing.assert_allclose(
        [weights["1.running_mean"], weights["1.running_var"]], [x.mean(0), x.var(0, ddof=1)]
    )
    assert weights["1.num_batches_tracked"] == 2


def test_throughput_tells_data_from_steps_and_leaves_out_the_warm_up(backend, monkeypatch):
    now = [0.0]

    def spend(seconds):
        now[0] += seconds

    class Slow(list):
        def __getitem__(self, index):
            spend(0.25)
            return super().__getitem__(index)

    class Steps(Hook):
        def after_step(self, state, report):
            spend(1000 if state.step <= 2 else 3)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    data = Loader(Slow(zip(*rows(), strict=True)), workers=0)
    found = (
        make(backend, hooks=[Steps(), hooks.Throughput(warmup=2)])
        .fit(data, val=data, steps=10, batch_size=4)
        .metrics
    )
    assert [found[key] for key in ("time/data", "time/steps", "time/eval", "samples_per_second")] == [
        8,
        24,
        10,
        1,
    ]
    # On a CPU it is the whole process's.
    assert found["peak_memory_mb"] > (50 if DEVICE == "cpu" else 0)


def test_profiler_writes_the_frameworks_trace_of_the_chosen_steps(backend, tmp_path):
    make(backend, out=tmp_path, hooks=[hooks.Profiler(start=2, steps=3)]).fit(rows(), steps=8)
    [trace] = [path for path in (tmp_path / "profile").rglob("*") if path.suffix in (".json", ".pb")]
    if backend == "torch":
        assert [event["name"] for event in json.loads(trace.read_text())["traceEvents"]].count(
            "aten::tanh"
        ) == 3
    else:
        assert b"Tanh" in trace.read_bytes()
    with pytest.raises(PolytrainError, match="nowhere to write"):
        make(backend, hooks=[hooks.Profiler()]).fit(rows(), steps=1)


class Counting(Hook):
    steps = 0

    def after_step(self, state, report):
        self.steps += 1
        state.log({"counted": self.steps})

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, saved):
        self.steps = saved["steps"]


def test_hooks_start_afresh_in_a_second_trainer_and_go_on_in_the_first(backend, tmp_path):
    def new_hooks():
        stop = hooks.EarlyStopping(patience=2, min_delta=9)
        return [Counting(), hooks.MovingAverage(0.9), stop, hooks.Checkpoints(best="val/loss")]

    def folds(name, first_hooks, second_hooks):
        first = make(backend, out=tmp_path / name / "first", hooks=first_hooks)
        second = make(backend, normalised(), out=tmp_path / name / "second", hooks=second_hooks)
        results = [first.fit(rows(), val=rows(), epochs=2), second.fit(rows(), val=rows(), epochs=9)]
        first.load(tmp_path / name / "first", best=True)
        results.append(first.fit(rows(), val=rows(), epochs=9))
        best = [read_summary(tmp_path / name / fold)["best_step"] for fold in ("first", "second")]
        weights = first.weights() | {f"second.{key}": array for key, array in second.weights().items()}
        return [result.history for result in results], best, weights

    *found, weights = folds("shared", shared := new_hooks(), shared)
    *expected, expected_weights = folds("apart", new_hooks(), new_hooks())
    assert found == expected
    assert_identical(weights, expected_weights)


def test_hook_chooses_where_a_run_goes_and_waits_for_its_checkpoints(tmp_path):
    seen = {}

    class Uploader(Hook):
        runs_after_save = True

        def before_fit(self, state, options):
            state.trainer.out, options.checkpoint_every = str(tmp_path), 2
            options.hooks.append(hooks.Checkpoints(keep=None))

        def after_sync(self, state):
            seen[state.step] = state.wait_for_save() and saved_steps(state.out)

    trainer = make(None, hooks=[Uploader()])
    trainer.fit(rows(), steps=7, log_every=1)
    assert {step: saved for step, saved in seen.items() if saved} == {2: [2], 4: [2, 4], 6: [2, 4, 6]}
    assert len(trainer.hooks) == 1
