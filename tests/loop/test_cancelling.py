"""A signal cuts a long evaluation short, and the resumed run makes up for it."""

import signal
import threading

import pytest

from polytrain import Hook, hooks, metrics, nn
from polytrain.data import Loader
from tests.support.models import assert_identical, make, read_log, read_summary, rows, saved_steps


@pytest.fixture(autouse=True)
def every_evaluation_is_long(monkeypatch):
    monkeypatch.setattr("polytrain.distributed.cancellation._VOTE_SECONDS", 0)


class Signalling(Hook):
    """Data that raises a signal at its first read in the evaluation of `step`, and counts the reads after that."""

    def __init__(self, step=None):
        self.step, self.data, self.late_reads = step, rows(24, 1), None
        self._state = None

    def on_start(self, state):
        self._state = state

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if self.late_reads is not None:
            self.late_reads += 1
        elif self._state is not None and self._state.step == self.step:
            self.late_reads = 0
            signal.raise_signal(signal.SIGTERM)
        return self.data[0][index], self.data[1][index]


class Halving(Hook):
    """Swaps other weights in for each evaluation, and knows nothing of signals."""

    def before_eval(self, state):
        self.trained = state.trainer.weights()
        state.trainer.strategy.set_weights({"2.weight": self.trained["2.weight"] / 2})

    def after_eval(self, state, metrics):
        state.trainer.strategy.set_weights(self.trained)


def fit(backend, out, data, chosen, steps=9, **options):
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    chosen = [data, *chosen, hooks.Checkpoints(best="val/loss")]
    trainer = make(backend, model, out=out, hooks=chosen, **options)
    validation = Loader(data, workers=0, batch_size=4)
    trainer.fit(rows(16), val=validation, steps=steps, batch_size=4, resume=True)
    summary = read_summary(out)
    return trainer.weights(), read_log(out), (summary["status"], summary["best_step"], saved_steps(out)[-1])


@pytest.mark.parametrize(
    ("step", "chosen"),
    [
        (
            4,
            lambda data: [
                hooks.MovingAverage(0.5),
                hooks.PreciseBatchNorm(Loader(data, workers=0), batch_size=4),
            ],
        ),
        (8, lambda data: [Halving(), hooks.EarlyStopping(patience=1, min_delta=9)]),
        (9, lambda data: [hooks.MovingAverage(0.5)]),
    ],
    ids=["in precise batch norm", "before an early stop", "at the end"],
)
def test_signal_saves_without_finishing_the_evaluation_and_the_resume_is_exact(backend, tmp_path, step, chosen):
    with pytest.raises(SystemExit) as stop:
        fit(backend, tmp_path / "run", data := Signalling(step), chosen(data))
    assert (stop.value.code, saved_steps(tmp_path / "run")[-1]) == (128 + signal.SIGTERM, step)
    assert data.late_reads < 4 and read_summary(tmp_path / "run")["status"] == "interrupted"
    weights, *records = fit(backend, tmp_path / "run", data := Signalling(), chosen(data))
    expected, *unbroken = fit(backend, tmp_path / "unbroken", data := Signalling(), chosen(data))
    assert records == unbroken
    assert_identical(weights, expected)


@pytest.mark.parametrize("evaluating", [False, True])
def test_run_is_saved_though_the_signal_has_ended_the_loader_too(tmp_path, evaluating):
    class Dying:
        def __iter__(self):
            yield from [rows(4)] * 3
            signal.raise_signal(signal.SIGTERM)
            raise RuntimeError("a worker exited unexpectedly")

    data, validation = (rows(8), Dying()) if evaluating else (Dying(), None)
    with pytest.raises(SystemExit):
        make(None, out=tmp_path).fit(data, val=validation, steps=9, batch_size=4)
    assert (read_summary(tmp_path)["status"], saved_steps(tmp_path)) == (
        "interrupted",
        [2 if evaluating else 3],
    )


def test_signal_at_the_very_end_leaves_a_finished_run_and_still_ends_the_program(tmp_path):
    class Late(Hook):
        def on_end(self, state):
            self.state = state
            signal.raise_signal(signal.SIGTERM)

        def close(self):
            self.status = self.state.status

    with pytest.raises(SystemExit):
        make(None, out=tmp_path, hooks=[late := Late()]).fit(rows(4), steps=1)
    assert read_summary(tmp_path)["status"] == late.status == "finished"


class Stuck(metrics.Mean):
    """Its score number `stuck` raises a signal, and comes only once it is released."""

    background = True

    def __init__(self, stuck=None):
        super().__init__(lambda outputs, targets: outputs)
        self.stuck, self.scores, self.released, self.was_waited_for = stuck, 0, threading.Event(), False

    def compute(self, state):
        self.scores += 1
        if self.scores == self.stuck:
            signal.raise_signal(signal.SIGTERM)
            self.was_waited_for = not self.released.wait(60)
        return super().compute(state)


@pytest.mark.parametrize("stuck", [1, 3], ids=["meanwhile", "at the end"])
def test_signal_does_not_wait_for_background_scores_and_the_resume_gets_them(backend, tmp_path, stuck):
    def scores(name, metric):
        log = fit(backend, tmp_path / name, Signalling(), [], metrics={"late": metric})[1]
        return sorted((line["step"], key, line[key]) for line in log for key in line if key.startswith("val/"))

    with pytest.raises(SystemExit):
        scores("run", metric := Stuck(stuck))
    metric.released.set()
    assert not metric.was_waited_for
    assert scores("run", Stuck()) == scores("unbroken", Stuck())
