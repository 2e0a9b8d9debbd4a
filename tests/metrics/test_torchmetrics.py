"""The metrics of torchmetrics give what they give in a loop by hand, however the data is split."""

import warnings
from functools import reduce
from unittest import mock

import numpy as np
import pytest

from polytrain import PolytrainError, Trainer, hooks, losses, nn, optim, pick
from polytrain.distributed import pickles
from polytrain.distributed.messages import Incoming, Outgoing
from polytrain.errors import PolytrainWarning
from polytrain.evaluation.tally import flat_values
from polytrain.metrics.adoption import adopted
from polytrain.metrics.base import packed
from polytrain.metrics.direction import is_higher_better
from tests.distributed.engines import run_on
from tests.support.models import assert_close, make, rows

torch = pytest.importorskip("torch")
tm = pytest.importorskip("torchmetrics")

from torchmetrics import classification, detection, image, retrieval, segmentation, wrappers  # noqa: E402

RNG = np.random.default_rng(0)
CLASSES = RNG.normal(size=(23, 3)), RNG.integers(0, 3, 23)
# The first logit and the last two could be probabilities.
BINARY = np.r_[0.3, RNG.normal(size=20), 0.2, 0.4], np.r_[1, RNG.integers(0, 2, 20), 1, 1]
VALUES = RNG.normal(size=23), RNG.normal(size=23)
TABLES = RNG.normal(size=(23, 2)), RNG.normal(size=(23, 2))
PICTURES = RNG.random((23, 1, 12, 12)), RNG.random((23, 1, 12, 12))
MASKS = tuple(np.eye(3, dtype=int)[RNG.integers(0, 3, (23, 4, 4))].transpose(0, 3, 1, 2) for _ in "ab")


class Median(tm.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("misses", [])
        self.add_state("seen", torch.tensor(1), dist_reduce_fx="sum")

    def update(self, preds, target):
        self.misses.append((preds - target).abs())
        self.seen += len(preds)

    def compute(self):
        return {"median": torch.cat(self.misses).median(), "seen": self.seen}


def _collection():
    members = [classification.MulticlassF1Score(3), classification.MulticlassRecall(3)]
    return tm.MetricCollection([*members, classification.MulticlassAUROC(3)], prefix="x_")


CASES = {
    "collection": (_collection, CLASSES),
    "by class": (lambda: classification.MulticlassPrecision(3, average=None), CLASSES),
    "named classes": (
        lambda: wrappers.ClasswiseWrapper(classification.MulticlassRecall(3, average=None)),
        CLASSES,
    ),
    "arithmetic": (lambda: 1 - classification.MulticlassAccuracy(3), CLASSES),
    "logits": (classification.BinaryAccuracy, BINARY),
    "ranked logits": (classification.BinaryAUROC, BINARY),
    "probabilities": (classification.BinaryF1Score, (1 / (1 + np.exp(-BINARY[0])), BINARY[1])),
    "stacked states": (tm.PearsonCorrCoef, VALUES),
    "lists": (tm.SpearmanCorrCoef, VALUES),
    "own class": (Median, VALUES),
    "outputs": (lambda: wrappers.MultioutputWrapper(tm.R2Score(), 2), TABLES),
    "extremes": (lambda: image.PeakSignalNoiseRatio(1.0), PICTURES),
    "ssim": (image.StructuralSimilarityIndexMeasure, PICTURES),
    "classes found in update": (lambda: segmentation.MeanIoU(per_class=True), MASKS),
}


def _flat(value, name="m"):
    if isinstance(value, dict):
        return {key: number for part in value for key, number in _flat(value[part], f"{name}/{part}").items()}
    return _flat(dict(enumerate(value)), name) if value.ndim else {name: value.item()}


def _over_processes(metric, shares):
    """Each share is a process's batches. The states cross as they do between processes."""
    wrapper, states = adopted(metric), []
    for batches in shares:
        with mock.patch.object(pickles, "seal", side_effect=AssertionError("a state did not cross as data")):
            sent = Outgoing(packed(wrapper, reduce(wrapper.update, batches, wrapper.empty())))
        states.append(Incoming(sent.body).value())
    return flat_values("m", wrapper.compute(reduce(wrapper.merge, states)))


@pytest.mark.filterwarnings("ignore:Metric `Spearman")
@pytest.mark.parametrize("case", CASES)
def test_uneven_shares_give_the_score_of_all_the_data(case):
    new, data = CASES[case]
    (whole := new()).update(*map(torch.tensor, data))
    first, second, third, last = (
        tuple(column[start:end] for column in data) for start, end in ((0, 1), (1, 9), (9, 21), (21, 23))
    )
    for shares in ([[first, second], [], [third], [last]], [[first, second, third, last]]):
        assert_close(_over_processes(new(), shares), _flat(whole.compute()), 1e-5)


def test_detections_are_scored_by_class():
    pytest.importorskip("pycocotools")
    corners = RNG.random((6, 4, 2)) * 50
    boxes = np.concatenate([corners, corners + 30], -1)
    truth = [{"boxes": corners, "labels": np.array([1, 4, 4, 7])} for corners in boxes]
    found = [
        image | {"boxes": image["boxes"] + RNG.normal(0, 3, (4, 4)), "scores": RNG.random(4)} for image in truth
    ]
    whole = detection.MeanAveragePrecision(class_metrics=True)
    whole.update(
        *([{key: torch.tensor(one[key]) for key in one} for one in images] for images in (found, truth))
    )
    expected = whole.compute()
    scores = _over_processes(whole, [[(found[:1], truth[:1])], [(found[1:], truth[1:])]])
    assert 0 < scores["m/map"] == expected["map"] < 1
    assert [scores[f"m/map_per_class/{label}"] for label in (1, 4, 7)] == expected["map_per_class"].tolist()


def test_further_arguments_come_from_a_dict_of_targets_and_an_aggregator_gets_no_targets():
    queries = np.arange(23) % 3
    expected = retrieval.RetrievalMRR()(*map(torch.tensor, (*BINARY, queries))).item()
    batch = BINARY[0], {"target": BINARY[1], "indexes": queries}
    assert _over_processes(retrieval.RetrievalMRR(), [[batch]]) == {"m": expected}
    with pytest.raises(PolytrainError, match="needs target, indexes"):
        _over_processes(retrieval.RetrievalMRR(), [[BINARY]])
    assert _over_processes(tm.MeanMetric(), [[VALUES]])["m"] == pytest.approx(VALUES[0].mean(), abs=1e-6)


def test_matrices_and_curves_are_figures_and_the_rest_is_left_out():
    members = {
        "matrix": classification.MulticlassConfusionMatrix(3),
        "curve": classification.MulticlassPrecisionRecallCurve(3),
        "roc": classification.MulticlassROC(3),
    }
    with pytest.warns(PolytrainWarning, match="MulticlassROC gives a curve"):
        scores = _over_processes(tm.MetricCollection(members), [[CLASSES]])
    missed = np.sum((CLASSES[1] == 0) & (CLASSES[0].argmax(1) == 2))
    assert scores["m/matrix/0/2"] == scores["m/matrix/confusion"].counts[0, 2] == missed
    assert scores["m/curve"].precision.shape == (3, 101)
    assert scores["m/curve"].precision[1, -1] == pytest.approx(np.mean(CLASSES[1] == 1))


def test_direction_is_the_metrics_own():
    mixed = tm.MetricCollection({"loss": tm.R2Score(), "accuracy": tm.MeanSquaredError()})
    wrapped = wrappers.ClasswiseWrapper(classification.MulticlassHammingDistance(3, average=None), prefix="acc")
    metrics = {"": adopted(mixed), "w": pick(wrapped, output=0), "flipped": adopted(1 - tm.R2Score())}
    found = [is_higher_better(key, metrics) for key in ("loss", "accuracy", "w/acc0", "flipped")]
    assert found == [True, False, False, None]


def _evaluated(backend, strategy, folder):
    given = {
        "": _collection(),
        "rho": pick(tm.PearsonCorrCoef(), output=lambda scores: scores[:, 0], target=lambda y: y / 2),
    }
    trainer = make(backend, metrics=given, strategy=strategy, precision="fp64")
    result = trainer.fit(rows(16), val=rows(21, 1), steps=2, batch_size=8)
    assert not any(member.update_called for member in given[""].values())
    return result.metrics, trainer.predict(rows(21, 1)[0])


def _assert_as_by_hand(found, outputs):
    scores, labels = torch.tensor(outputs), torch.tensor(rows(21, 1)[1])
    expected = _flat(
        _collection()(scores, labels) | {"rho": tm.PearsonCorrCoef()(scores[:, 0], labels / 2)}, "val"
    )
    assert_close({key: found[key] for key in expected}, expected, 1e-6)


def test_fit_logs_them_on_either_backend(backend, tmp_path):
    _assert_as_by_hand(*_evaluated(backend, "single", tmp_path))


@pytest.mark.slow
def test_replicas_count_each_sample_once(tmp_path):
    for result in run_on("ddp", 2, _evaluated, tmp_path):
        _assert_as_by_hand(*result)


def test_collection_or_list_needs_no_names_and_hooks_watch_it():
    data = TABLES[0], TABLES[0] * 2
    for given in (tm.MetricCollection([tm.MeanSquaredError()]), [tm.MeanSquaredError()], tm.MeanSquaredError()):
        stop = hooks.StopAtTarget("val/MeanSquaredError", 0.01)
        trainer = make("torch", nn.Linear(2, 2), loss=losses.MSE(), metrics=given, hooks=[stop])
        with warnings.catch_warnings(action="error", category=PolytrainWarning):
            result = trainer.fit(data, val=data, epochs=100)
        assert 1 < result.step < 100
        assert result.metrics["val/MeanSquaredError"] == pytest.approx(result.metrics["val/loss"], rel=1e-5)


def test_picked_metric_still_serves_as_a_loss():
    loss = pick(tm.MeanSquaredError(), target="y")
    trainer = Trainer(torch.nn.Linear(2, 2), loss=loss, optimizer=optim.SGD(0.3), progress=False)
    assert trainer.fit((TABLES[0], {"y": TABLES[0]}), epochs=50, log_every=1).metrics["train/loss"] < 1e-4


class Undeclared(Median):
    count = 0

    def update(self, preds, target):
        self.count += 1


class Averaged(Median):
    def __init__(self):
        super().__init__()
        self.add_state("mean", torch.tensor(0.0), dist_reduce_fx="mean")


@pytest.mark.parametrize(
    ("new", "batch", "message"),
    [
        (Undeclared, VALUES, "attribute 'count'.*add_state"),
        (Averaged, VALUES, "state 'mean'.*total and a count"),
        (lambda: wrappers.MinMaxMetric(tm.R2Score()), VALUES, "Give the metric that it wraps"),
        (classification.BinaryAccuracy, (np.zeros((4, 1)), np.zeros(4, int)), r"float64\[4, 1\].*pick"),
    ],
)
def test_what_cannot_be_exact_is_refused(new, batch, message):
    with pytest.raises(PolytrainError, match=message):
        _over_processes(new(), [[batch]])
