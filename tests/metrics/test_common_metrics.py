"""F1, AUROC, the errors of regression and perplexity, against scikit-learn and SciPy."""

from functools import partial, reduce

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from sklearn import metrics as sk

from polytrain import PolytrainError, Trainer, metrics, nn

RNG = np.random.default_rng(0)
LOGITS, LABELS = RNG.normal(size=(22, 4)), RNG.integers(0, 4, 22)
TIED, FLAGS = RNG.integers(-3, 4, (22, 4)).astype(float), RNG.integers(0, 2, (22, 4))
VALUES = 1e9 + RNG.normal(size=(22, 4))
TOKENS = RNG.normal(size=(22, 3, 5)), np.where(RNG.random((22, 3)) < 0.4, -100, RNG.integers(0, 5, (22, 3)))
WEIGHTS = RNG.random(22) * (np.arange(22) > 6)


def _labelled(oracle):
    def score(labels, logits, sample_weight):
        counted = labels != -100
        weights = (
            None if sample_weight is None else np.broadcast_to(sample_weight[:, None], labels.shape)[counted]
        )
        return oracle(labels[counted], logits[counted], sample_weight=weights)

    return score


def _predicted(oracle, **options):
    return lambda labels, logits, **weights: oracle(labels, logits.argmax(-1), **options, **weights)


def _against_the_rest(labels, logits, **weights):
    return sk.roc_auc_score(labels, softmax(logits, -1), multi_class="ovr", **weights)


def _perplexity(labels, logits, sample_weight):
    return np.exp(-np.average(log_softmax(logits, -1)[np.arange(len(labels)), labels], weights=sample_weight))


CASES = {
    **{
        f"{average} f1": (metrics.F1(4, average=average), LOGITS, LABELS, _predicted(sk.f1_score, average=average))
        for average in ("macro", "micro", "weighted")
    },
    "binary f1": (metrics.F1(2, average="binary"), LOGITS[:, :2], FLAGS[:, 0], _predicted(sk.f1_score)),
    "auroc with ties": (metrics.AUROC(), TIED[:, :1], FLAGS[:, 0], sk.roc_auc_score),
    "auroc of flags": (metrics.AUROC(), TIED, FLAGS, sk.roc_auc_score),
    "auroc of logits": (metrics.AUROC(), LOGITS, LABELS, _against_the_rest),
    "auroc of probabilities": (
        metrics.AUROC(), softmax(LOGITS, -1), LABELS, partial(sk.roc_auc_score, multi_class="ovr"),
    ),
    "auroc of confident logits": (
        metrics.AUROC(), 500 * LOGITS[:, :2], FLAGS[:, 0], lambda y, z, **w: sk.roc_auc_score(y, z @ [-1, 1], **w),
    ),
    "mae": (metrics.MAE(), LOGITS[:, :1], TIED[:, 0], sk.mean_absolute_error),
    "rmse": (metrics.RMSE(), LOGITS, TIED, lambda *pair, **w: sk.mean_squared_error(*pair, **w) ** 0.5),
    "r2 far from zero": (metrics.R2(), VALUES + LOGITS / 2, VALUES, sk.r2_score),
    "perplexity": (metrics.Perplexity(), *TOKENS, _labelled(_perplexity)),
    "accuracy of tokens": (metrics.Accuracy(ignore_index=-100), *TOKENS, _labelled(_predicted(sk.accuracy_score))),
    "f1 of tokens": (
        metrics.F1(5, ignore_index=-100), *TOKENS, _labelled(_predicted(sk.f1_score, average="macro")),
    ),
    "auroc of tokens": (metrics.AUROC(ignore_index=-100), *TOKENS, _labelled(_against_the_rest)),
}  # fmt: skip


class Merged:
    """Keeps each batch's state apart, as if each had a replica of its own, and adds a replica without rows."""

    def __init__(self, metric):
        self.metric, self.reduce = metric, metric.reduce

    def empty(self):
        return [self.metric.empty()]

    def update(self, state, reduced):
        return [*state, self.metric.update(self.metric.empty(), reduced)]

    def merge(self, a, b):
        return a + b

    def compute(self, state):
        return self.metric.compute(reduce(self.metric.merge, state[::-1]))


def _evaluate(backend, metric, *data):
    both = {"whole": metric, "merged": Merged(metric)}
    trainer = Trainer(nn.Identity(), metrics=both, backend=backend, precision="fp64", compile=False)
    return list(trainer.evaluate(data, batch_size=7).values())


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("case", CASES)
def test_metric_equals_its_oracle_however_the_data_is_split(backend, case, weights):
    metric, outputs, targets, oracle = CASES[case]
    found = _evaluate(backend, metric, outputs, targets, *([] if weights is None else [weights]))
    # The values near 1e9 have 7 digits after the point.
    tolerance = 1e-6 if "far" in case else 1e-12
    assert found == pytest.approx([oracle(targets, outputs, sample_weight=weights)] * 2, rel=tolerance)


def test_compiled_evaluation_gives_the_same(backend):
    chosen = {"p": metrics.Perplexity(), "a": metrics.AUROC(ignore_index=-100)}
    assert Trainer(nn.Identity(), metrics=chosen, backend=backend).evaluate(TOKENS) == pytest.approx(
        {
            "p": _labelled(_perplexity)(*TOKENS[::-1], None),
            "a": _labelled(_against_the_rest)(*TOKENS[::-1], None),
        }
    )
    found = Trainer(nn.Identity(), metrics={"r2": metrics.R2(), "mae": metrics.MAE()}, backend=backend)
    assert found.evaluate((LOGITS, TIED)) == pytest.approx(
        {"r2": sk.r2_score(TIED, LOGITS), "mae": sk.mean_absolute_error(TIED, LOGITS)}
    )


@pytest.mark.parametrize(
    ("metric", "outputs", "targets", "expected"),
    [
        (metrics.R2(), np.full(22, 0.1), np.full(22, 0.1), 1),
        (metrics.R2(), np.full(22, 0.2), np.full(22, 0.1), 0),
        (metrics.R2(), np.full(22, np.nan), np.full(22, 0.1), np.nan),
        (metrics.AUROC(), LOGITS[:, 0], np.ones(22, int), np.nan),
        (metrics.AUROC(), np.full(22, np.nan), FLAGS[:, 0], np.nan),
        (metrics.Perplexity(), 1e4 * LOGITS, LABELS, np.inf),
        (metrics.Perplexity(), LOGITS, np.full(22, -100), np.nan),
    ],
)
def test_degenerate_data(backend, metric, outputs, targets, expected):
    np.testing.assert_equal(_evaluate(backend, metric, outputs, targets), [expected] * 2)


@pytest.mark.parametrize(
    ("metric", "outputs", "targets", "message"),
    [
        (metrics.MAE(), LOGITS, LOGITS[:, 0], "Reshape the targets to match"),
        (metrics.Perplexity(), LOGITS, LABELS + 1, "label 4"),
        (metrics.AUROC(), *TOKENS, "ignore_index=-100"),
        (metrics.AUROC(), LOGITS[:, 0], LABELS, "2 classes"),
        (metrics.AUROC(), TOKENS[0], (TOKENS[0] > 0) * 1, "where the classes are"),
    ],
)
def test_data_that_does_not_fit_is_refused(backend, metric, outputs, targets, message):
    with pytest.raises(PolytrainError, match=message):
        _evaluate(backend, metric, outputs, targets)


def test_average_precision_ignores_a_label_by_request(backend):
    flags = np.where(RNG.random(FLAGS.shape) < 0.2, -100, FLAGS)
    chosen = {"": metrics.AveragePrecision(4, ignore_index=-100)}
    found = Trainer(nn.Identity(), metrics=chosen, backend=backend).evaluate((LOGITS, flags))
    counted = flags[:, 2] != -100
    assert found["ap/2"] == pytest.approx(sk.average_precision_score(flags[counted, 2], LOGITS[counted, 2]))


def test_regression_refuses_rows_on_another_axis(torch):
    with pytest.raises(PolytrainError, match="rows on the first axis"):
        metrics.R2().reduce(torch.ones(5, 1), torch.ones(1, 5))
