"""The metrics, against scikit-learn's."""

import tracemalloc

import numpy as np
import pytest
from sklearn import metrics as oracle

from polytrain import PolytrainError, losses, metrics, nn, ops
from polytrain.errors import PolytrainWarning
from tests.support.models import assert_close, make

RNG = np.random.default_rng(0)
SCORES, LABELS = RNG.normal(size=(21, 5, 4)), RNG.integers(4, size=(21, 5))
IGNORED = np.where(RNG.random(LABELS.shape) < 0.3, 255, LABELS).astype(np.uint8)


def score(backend, outputs, targets, loss=None, **chosen):
    trainer = make(backend, nn.Identity(), loss=loss, optimizer=None, metrics=chosen, precision="fp64")
    return trainer.evaluate((outputs, targets), batch_size=8)


def test_metrics_equal_scikit_learns(backend):
    kept = IGNORED != 255
    truth, predicted = IGNORED[kept], SCORES.argmax(-1)[kept]
    kinds = {"iou": metrics.IoU, "dice": metrics.Dice, "precision": metrics.Precision, "recall": metrics.Recall}
    chosen = {name: kind(4, ignore_index=255) for name, kind in kinds.items()}
    found = score(
        backend,
        SCORES,
        IGNORED,
        accuracy=metrics.Accuracy(ignore_index=255),
        top2=metrics.TopK(2, ignore_index=255),
        **chosen,
    )
    functions = [oracle.jaccard_score, oracle.f1_score, oracle.precision_score, oracle.recall_score]
    expected = {
        name: function(truth, predicted, average="macro")
        for name, function in zip(kinds, functions, strict=True)
    }
    expected |= {
        "accuracy": oracle.accuracy_score(truth, predicted),
        "top2": oracle.top_k_accuracy_score(truth, SCORES[kept], k=2),
    }
    assert_close(found, expected, 1e-12)
    whole = score(backend, SCORES, IGNORED, m=metrics.ConfusionMatrix(list("abcd"), ignore_index=255))
    np.testing.assert_allclose(
        [whole[f"m/iou/{name}"] for name in "abcd"], oracle.jaccard_score(truth, predicted, average=None)
    )
    assert (whole["m/miou"], whole["m/accuracy"]) == (found["iou"], found["accuracy"])


def test_constant_or_nan_scores_do_not_hit_every_top_k(backend):
    labels = np.arange(4)
    assert score(backend, np.zeros((4, 4)), labels, top2=metrics.TopK(2)) == {"top2": 0.5}
    assert score(backend, np.full((4, 4), np.nan), labels, top2=metrics.TopK(2)) == {"top2": 0.0}


def test_predictions_under_ignored_pixels_change_nothing(backend):
    changed = np.where((IGNORED == 255)[..., None], -7 * SCORES, SCORES)
    options = {"loss": losses.CrossEntropy(ignore_index=255), "m": metrics.ConfusionMatrix(4, ignore_index=255)}
    assert score(backend, changed, IGNORED, **options) == score(backend, SCORES, IGNORED, **options)


@pytest.mark.parametrize("metric", [metrics.IoU(4, ignore_index=255), metrics.Accuracy(ignore_index=255)])
def test_any_other_label_out_of_range_is_named(backend, metric):
    with pytest.raises(PolytrainError, match=r"label 9, but there are 4 classes \(0 to 3; 255 is ignored\)"):
        score(backend, SCORES, np.where(IGNORED == 1, 9, IGNORED), m=metric)


def test_absent_class_is_left_out_and_a_missed_one_counts_zero(backend):
    labels, matrix = np.array([0, 0, 1, 1]), metrics.ConfusionMatrix(3)
    perfect = score(backend, np.eye(3)[labels], labels, m=matrix)
    assert perfect["m/miou"] == 1 and np.isnan(perfect["m/iou/2"])
    missed = score(backend, np.eye(3)[[0, 0, 0, 0]], labels, m=matrix)
    assert (missed["m/iou/1"], missed["m/miou"]) == (0, 0.25)


@pytest.mark.parametrize(("size", "ignored"), [(5, 255), (50, -1), (5000, 255), (5000, 1), (5000, -1)])
def test_confusion_counts_equal_scikit_learns_at_any_size(size, ignored):
    from sklearn.metrics import confusion_matrix

    rng, metric = np.random.default_rng(0), metrics.ConfusionMatrix(4, ignore_index=ignored)
    predicted, labels = rng.integers(4, size=size), rng.choice([0, 1, 2, 3, ignored], size)
    expected = confusion_matrix(labels[labels != ignored], predicted[labels != ignored], labels=range(4))
    np.testing.assert_array_equal(metric.update(metric.empty(), (predicted, labels)), expected)
    with pytest.raises(PolytrainError, match="the label 4"):
        metric.update(metric.empty(), (predicted, np.append(labels[1:], 4)))


@pytest.mark.parametrize("size", [20, 200], ids=["fewer labels than cells", "more"])
def test_mean_scores_equal_the_whole_matrixs(size):
    predicted, labels = np.random.default_rng(0).integers(6, size=(2, size))
    labels[::5] = 255

    def score(kind):
        metric = kind(7, ignore_index=255)
        return metric.compute(metric.update(metric.empty(), (predicted, labels)))

    kinds = {
        "miou": metrics.IoU,
        "dice": metrics.Dice,
        "precision": metrics.Precision,
        "recall": metrics.Recall,
    }
    whole = score(metrics.ConfusionMatrix)
    assert {name: score(kind) for name, kind in kinds.items()} == {name: whole[name] for name in kinds}


LOGITS, FLAGS = RNG.normal(size=(21, 4, 5)), RNG.integers(2, size=(21, 4, 5))


@pytest.mark.parametrize(
    ("scores", "labels", "axis"),
    [
        (LOGITS[:, 0, :1], FLAGS[:, 0, 0], -1),
        (LOGITS[:, 0, 0], FLAGS[:, 0, :1].astype(float), -1),
        (LOGITS[..., None], FLAGS.astype(bool), -1),
        (LOGITS[:, None], FLAGS[:, None], 1),
        (LOGITS, FLAGS, -1),
    ],
)
def test_one_logit_for_each_label_is_binary(backend, scores, labels, axis):
    chosen = {"accuracy": metrics.Accuracy(class_axis=axis), "iou": metrics.IoU(2, class_axis=axis)}
    truth, predicted = labels.ravel().astype(int), scores.ravel() > 0
    expected = {
        "accuracy": oracle.accuracy_score(truth, predicted),
        "iou": oracle.jaccard_score(truth, predicted, average="macro"),
    }
    assert_close(score(backend, scores, labels, **chosen), expected, 1e-12)


def test_probabilities_split_at_a_half_and_only_all_batches_tell_them_from_logits(backend):
    chances, labels = 1 / (1 + np.exp(-LOGITS[:, 0, :1])), FLAGS[:, 0, 0]
    with pytest.warns(PolytrainWarning, match="from_logits"):
        found = score(backend, chances, labels, a=metrics.Accuracy(), b=metrics.Accuracy(from_logits=True))
    assert found == {"a": oracle.accuracy_score(labels, chances > 0.5), "b": labels.mean()}
    chances[-1] = 3
    found = score(backend, chances, labels, a=metrics.Accuracy(), p=metrics.AveragePrecision(2))
    assert (found["a"], found["p/ap/1"]) == (labels.mean(), oracle.average_precision_score(labels, chances))


@pytest.mark.parametrize(
    ("scores", "labels", "loss", "message"),
    [
        (SCORES.transpose(0, 2, 1), LABELS, None, "class_axis=1"),
        (SCORES.transpose(0, 2, 1), LABELS, losses.CrossEntropy(), "CrossEntropy class_axis=1"),
        (SCORES.transpose(0, 2, 1), LABELS, losses.Dice(), "Dice class_axis=1"),
        (SCORES, np.eye(4)[LABELS], None, "one-hot"),
        (LOGITS[:, 0, 0], 2 * FLAGS[:, 0, 0] - 1, None, "in place of -1"),
        (LOGITS[:, 0, 0], FLAGS[:, 0, 0] / 2, None, "whole numbers"),
        (SCORES, LABELS + 1, None, "from 0"),
        (LOGITS[:, 0, :1], FLAGS[:, 0, 0] * 0, losses.CrossEntropy(), "BinaryCrossEntropy"),
    ],
)
def test_advice_never_leads_to_a_wrong_score(backend, scores, labels, loss, message):
    with pytest.raises(PolytrainError, match=message) as raised:
        score(backend, scores, labels, loss, a=metrics.Accuracy())
    assert "ignore_index" not in str(raised.value)


def test_class_axis_is_asked_for_where_two_axes_fit(backend, recwarn):
    score(backend, SCORES[:, :4], LABELS[:, :4], a=metrics.Accuracy(class_axis=-1))
    assert not [warning for warning in recwarn if warning.category is PolytrainWarning]
    with pytest.raises(PolytrainError, match="class_axis=1"):
        score(backend, SCORES[:, :4], LABELS[:, :4], a=metrics.Accuracy())
    with pytest.raises(PolytrainError, match="CrossEntropy class_axis=1"):
        score(backend, SCORES[:, :4], LABELS[:, :4], losses.CrossEntropy())
    # Portable layers are channels-last, and so is a later batch if the first one was.
    make(backend, nn.Linear(4, 4), metrics={"a": metrics.Accuracy()}).evaluate((SCORES[:, :4], LABELS[:, :4]))
    batches = [(SCORES[:, :length], LABELS[:, :length]) for length in (3, 4)]
    make(backend, nn.Identity(), optimizer=None, metrics={"a": metrics.Accuracy()}).evaluate(iter(batches))


def test_single_scores_are_read_as_the_loss_reads_them(backend):
    logits, labels = 1 / (1 + np.exp(-LOGITS[:, 0, :1])), FLAGS[:, 0, :1]
    found = score(backend, logits, labels, losses.BinaryCrossEntropy(), a=metrics.Accuracy())
    assert found["a"] == labels.mean()
    with pytest.raises(PolytrainError, match="only one of two classes"):
        score(backend, logits, labels, a=metrics.Accuracy(ignore_index=0))


@pytest.mark.parametrize("has_flags", [False, True])
def test_auroc_needs_little_more_memory_than_its_scores(has_flags):
    scores = np.random.default_rng(0).normal(size=(4000, 100)).astype("float32")
    labels = np.arange(len(scores)) % 100
    labels = np.eye(100, dtype="float32")[labels] if has_flags else labels
    metric, state = metrics.AUROC(), []
    tracemalloc.start()
    for start in range(0, len(scores), 100):
        state = metric.update(state, (scores[start : start + 100], labels[start : start + 100]))
    found, peak = metric.compute(state), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    chances = np.exp(scores.astype(float))
    ranked = scores if has_flags else chances / chances.sum(1, keepdims=True)
    assert found == pytest.approx(oracle.roc_auc_score(labels, ranked, multi_class="ovr"), abs=1e-9)
    assert peak < 2 * scores.nbytes


def test_mean_refuses_a_function_that_broadcasts_rows(backend):
    outputs, targets = LOGITS[:, 0, :1], LOGITS[:, 1, 0]
    for function in (lambda o, t: ops.abs(o - t), lambda o, t: ops.mean(ops.abs(o - t))):
        with pytest.raises(PolytrainError, match="broadcast"):
            score(backend, outputs, targets, m=metrics.Mean(function))
    found = score(
        backend,
        outputs,
        targets,
        a=metrics.Mean(lambda o, t: ops.abs(o[:, 0] - t)),
        b=metrics.Mean(lambda o, t: o),
    )
    assert_close(found, {"a": abs(outputs[:, 0] - targets).mean(), "b": outputs.mean()}, 1e-12)
