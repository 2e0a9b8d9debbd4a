"""Data of three parts, beside NumPy, torch and scikit-learn."""

import numpy as np
import pytest
from sklearn import metrics as oracle

from polytrain import PolytrainError, Trainer, data, losses, metrics, nn, ops, optim, pick
from tests.support.models import assert_close

rng = np.random.default_rng(0)
X, Y, W = rng.normal(size=(14, 3)), rng.integers(0, 3, 14), rng.integers(0, 4, 14).astype(float)
TARGETS = {"label": Y, "value": rng.normal(size=(14, 3)), "flags": rng.integers(0, 2, (14, 3)).astype(float)}


def squared(outputs, targets, sample_weight=None):
    each = ops.mean(ops.square(outputs - targets), -1)
    return ops.mean(each if sample_weight is None else each * sample_weight)


def trained(backend, given, lr=0.1, class_weight=None, **options):
    loss = losses.Sum(
        ce=pick(losses.CrossEntropy(label_smoothing=0.1), target="label"),
        dice=pick(losses.Dice(), target="label"),
        l1=pick(losses.L1(), target="value"),
        own=pick(squared, target="value"),
        bce=pick(losses.BinaryCrossEntropy(), target="flags"),
    )
    options = {"loss": loss, "precision": "fp64", "backend": backend, "progress": False} | options
    trainer = Trainer(nn.Linear(3, 3), optimizer=optim.SGD(lr), **options)
    trainer.fit(given, steps=2, batch_size=64, class_weight=class_weight)
    return trainer.weights()


def test_a_weight_counts_as_that_many_copies_of_the_row_however_the_batch_is_split(backend):
    copies = np.repeat(np.arange(14), W.astype(int))
    repeated = X[copies], {key: column[copies] for key, column in TARGETS.items()}
    # The divisor stays the number of rows.
    expected = trained(backend, repeated, lr=0.1 * len(copies) / 14)
    assert_close(trained(backend, (X, TARGETS, W), accumulate=3), expected, 1e-12)
    samples = [(X[at], {key: column[at] for key, column in TARGETS.items()}, W[at]) for at in range(14)]
    assert_close(trained(backend, samples), expected, 1e-12)


def test_class_weight_gives_each_row_the_weight_of_its_label(backend):
    options = {"loss": losses.CrossEntropy()}
    found = trained(backend, (X, Y), class_weight={0: 3.0, 2: 0.5}, **options)
    assert_close(found, trained(backend, (X, Y, np.array([3.0, 1.0, 0.5])[Y]), **options), 1e-12)


def test_torch_losses_are_weighed_row_by_row(torch):
    by_class = torch.tensor([1.0, 2.0, 0.5], dtype=torch.float64)
    loss = losses.Sum(
        ce=pick(torch.nn.CrossEntropyLoss(by_class), target="label"),
        huber=pick(torch.nn.HuberLoss(), target="value"),
        mse=pick(torch.nn.functional.mse_loss, target="value"),
    )
    trainer = Trainer(nn.Identity(), loss=loss, backend="torch", precision="fp64")
    found = trainer.evaluate((X, TARGETS, W), batch_size=4)
    x, y, w, value = map(torch.tensor, (X, Y, W, TARGETS["value"]))
    each = torch.nn.functional.cross_entropy(x, y, by_class, reduction="none")
    assert found["loss/ce"] == pytest.approx(float((each * w).sum() / by_class[y].sum()))
    each = torch.nn.functional.huber_loss(x, value, reduction="none")
    assert found["loss/huber"] == pytest.approx(float((each * w[:, None]).mean()))
    assert found["loss/mse"] == pytest.approx(float(((x - value) ** 2 * w[:, None]).mean()))


def test_metrics_are_weighted_means(backend):
    given = {
        "accuracy": pick(metrics.Accuracy(), target="label"),
        "all": pick(metrics.ConfusionMatrix(3), target="label"),
        "recall": pick(metrics.Recall(3), target="label"),
        "error": pick(metrics.Mean(lambda outputs, targets: ops.abs(outputs - targets)), target="value"),
        "ranking": pick(metrics.AveragePrecision(3), target="flags"),
    }
    weights, predicted = W / 40, X.argmax(1)
    trainer = Trainer(nn.Identity(), metrics=given, backend=backend, precision="fp64")
    found = trainer.evaluate((X, TARGETS, weights), batch_size=5)
    expected = {
        "accuracy": oracle.accuracy_score(Y, predicted, sample_weight=weights),
        "all/miou": oracle.jaccard_score(Y, predicted, average="macro", sample_weight=weights),
        "recall": oracle.recall_score(Y, predicted, average="macro", sample_weight=weights),
        "error": oracle.mean_absolute_error(TARGETS["value"], X, sample_weight=weights),
        "ranking/map": oracle.average_precision_score(TARGETS["flags"], X, sample_weight=weights),
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected)


def test_picked_parts_leave_the_third_out():
    trainer = Trainer(nn.Identity(), loss=losses.CrossEntropy())
    picked = data.Loader(list(zip(X, Y, W, strict=True)), inputs=0, targets=1)
    assert trainer.evaluate(picked) == trainer.evaluate((X, Y)) != trainer.evaluate((X, Y, W))


class Unweighted(losses.CrossEntropy):
    def sums(self, outputs, targets):
        return super().sums(outputs, targets)


@pytest.mark.parametrize(
    ("options", "weights", "message"),
    [
        ({"loss": Unweighted()}, W, "loss Unweighted does not take"),
        ({"loss": lambda outputs, targets: ops.mean(outputs)}, W, "loss <lambda> does not take"),
        ({"metrics": {"a": metrics.Mean(lambda outputs, _: ops.mean(outputs))}}, W, "gives a scalar"),
        ({"loss": losses.CrossEntropy()}, np.arange(14), "holds integers"),
        ({"loss": losses.CrossEntropy()}, -W, "not negative"),
        ({"loss": losses.CrossEntropy()}, np.ones((14, 3)), r"weights of shape \(14, 3\) do not fit"),
    ],
)
def test_weights_that_cannot_be_used_are_refused(options, weights, message):
    with pytest.raises(PolytrainError, match=message):
        Trainer(nn.Identity(), **options).evaluate((X, Y, weights))
