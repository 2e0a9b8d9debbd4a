"""Hooks that watch a metric know which way is better."""

import warnings

import numpy as np
import pytest

from polytrain import Hook, hooks, losses, metrics, nn, ops, optim, pick
from polytrain.errors import PolytrainError, PolytrainWarning
from polytrain.metrics.direction import is_higher_better
from tests.support.models import make, read_summary, rows, saved_steps

X = np.random.default_rng(0).normal(size=(16, 3))
DATA = X, X @ [[1.0], [2.0], [3.0]]


def regression(backend, name, chosen, out=None, **options):
    metric = metrics.Mean(lambda outputs, targets: ops.abs(outputs - targets), **options)
    parts = {"loss": losses.MSE(), "optimizer": optim.SGD(0.05), "metrics": {name: metric}}
    return make(backend, nn.Linear(3, 1), hooks=chosen, out=out, **parts)


class ErrorRate(metrics.Accuracy):
    def compute(self, state):
        return 1 - super().compute(state)


@pytest.mark.parametrize(
    ("expected", "keys"),
    [
        (
            False,
            "mae RMSE val_mape ppl wer hd95 top1_error dice_loss logloss MeanAbsoluteError own/nll loss/dice wrong_error",
        ),
        (False, "negative_log_likelihood mae/accuracy pair/a"),
        (True, "map50 mIoU f1 top5 own/iou/error own/recall/loss loss_free picked pair/b/road"),
        (
            None,
            "soccer grapes neg_mae own wrong pair/c accuracy_drop one_minus_dice 1-iou error_reduction ssim_distance",
        ),
    ],
)
def test_direction_comes_from_the_metric_and_else_from_the_words_of_its_name(expected, keys):
    known = {
        "loss_free": metrics.Accuracy(),
        "picked": pick(metrics.IoU(3), output="out"),
        "wrong": ErrorRate(),
        "wrong_error": ErrorRate(),
        "own": metrics.Mean(max),
        "pair": metrics.Mean(max, higher_is_better={"a": False, "b": True}),
    }
    assert {key: is_higher_better(key, known) for key in keys.split()} == dict.fromkeys(keys.split(), expected)


@pytest.mark.parametrize(("name", "options"), [("mae", {}), ("gap", {"higher_is_better": False})])
def test_falling_error_is_progress_whatever_the_data_set_is_called(tmp_path, name, options):
    key = f"accuracy/{name}"
    chosen = [hooks.EarlyStopping(key, patience=1), hooks.StopAtTarget(key, 1e-9), hooks.Checkpoints(best=key)]
    with warnings.catch_warnings():
        warnings.simplefilter("error", PolytrainWarning)
        result = regression(None, name, chosen, tmp_path, **options).fit(DATA, val={"accuracy": DATA}, epochs=4)
    assert (result.step, chosen[-1].best_step) == (4, 4)


@pytest.mark.parametrize(
    "hook",
    [hooks.EarlyStopping("val/gap"), hooks.StopAtTarget("val/gap", 0), hooks.Checkpoints(best="val/gap")],
)
def test_metric_of_unknown_direction_is_refused_before_training(tmp_path, hook):
    with pytest.raises(PolytrainError, match=r'val/gap is better.*mode="max"'):
        regression(None, "gap", [hook], tmp_path).fit(DATA, val=DATA, epochs=9)
    assert read_summary(tmp_path)["step"] == 0


def test_resumed_run_that_ranked_the_wrong_way_is_ranked_again(tmp_path):
    def fit(mode, epochs):
        chosen = [
            hooks.EarlyStopping("val/mae", mode=mode),
            hooks.Checkpoints(best="val/mae", mode=mode, keep=1),
        ]
        return regression(None, "mae", chosen, tmp_path).fit(DATA, val=DATA, epochs=epochs, resume=True)

    assert (fit("max", 9).step, saved_steps(tmp_path)) == (4, [1, 4])
    with pytest.warns(PolytrainWarning, match="best of them is step 4"):
        assert (fit(None, 6).step, saved_steps(tmp_path)) == (6, [6])


def test_a_watched_training_loss_is_that_of_the_steps_just_taken(tmp_path):
    trainer = make(None, out=tmp_path, hooks=[keeper := hooks.Checkpoints(best="train/loss")])
    seen = []
    trainer.hooks.append(
        type("Noting", (Hook,), {"after_score": lambda *given: seen.append(given[3]["train/loss"])})()
    )
    result = trainer.fit(rows(), val=rows(), epochs=3)
    assert seen == [line["train/loss"] for line in result.history]
    assert keeper.best_step == min(result.history, key=lambda line: line["train/loss"])["step"]
