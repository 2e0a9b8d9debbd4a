"""Metrics that are computed in the background, while training goes on."""

import threading

import pytest

from polytrain import Hook, hooks, metrics
from polytrain.errors import RunFailed
from tests.support.models import assert_identical, make, read_log, read_summary, rows


class Slow(metrics.Accuracy, Hook):
    """Gives each of `scores` only once training has gone on for two more steps, or has ended."""

    background = True

    def __init__(self, scores):
        super().__init__()
        self.scores, self.went_on = list(scores), threading.Semaphore(0)

    def after_step(self, state, report):
        if state.step % 4 == 2 and state.step > 4:
            self.went_on.release()

    def before_eval(self, state):
        if state.should_stop:
            self.went_on.release()

    def compute(self, state):
        assert self.went_on.acquire(timeout=60)
        return 1 / self.scores.pop(0)


def fit_slowly(backend, scores, out, *others):
    slow = Slow(scores)
    trainer = make(backend, metrics={"late": slow}, out=out, hooks=[slow, *others])
    return trainer.fit(
        rows(), val=rows(8), steps=16, batch_size=8, eval_every=4, checkpoint_every=None, log_every=1
    )


def test_late_scores_are_logged_under_their_step_and_pick_that_steps_checkpoint(backend, tmp_path):
    result = fit_slowly(backend, [4, 1, 2, 8], tmp_path, hooks.Checkpoints(best="val/late", mode="max"))
    logged = {line["step"]: line["val/late"] for line in read_log(tmp_path) if "val/late" in line}
    assert logged == {4: 0.25, 8: 1, 12: 0.5, 16: 0.125} and result.metrics["val/late"] == 0.125
    assert read_summary(tmp_path)["best_step"] == 8
    best, at_eight = make(backend), make(backend)
    best.load(tmp_path, best=True)
    at_eight.fit(rows(), steps=8, batch_size=8)
    assert_identical(best.weights(), at_eight.weights())


def test_late_score_that_reaches_the_target_stops_the_run(tmp_path):
    result = fit_slowly(None, [1, 1, 1], tmp_path, hooks.StopAtTarget("val/late", 0.9, mode="max"))
    assert result.status == "stopped" and 6 <= result.step <= 8


def test_scorers_crash_fails_the_run_with_its_cause(tmp_path):
    with pytest.raises(RunFailed, match="scorer of step 8 failed in the background: division by zero"):
        fit_slowly(None, [1, 0], tmp_path)
    assert read_summary(tmp_path)["status"] == "failed"
