"""COCO's numbers beside pycocotools', and scoring in the background."""

import contextlib
import io
import json
import math
import threading

import numpy as np
import pytest

from polytrain import Hook, PolytrainError, Trainer, hooks, metrics, nn
from polytrain.data.annotations import AnnotatedImage, Objects, to_corners
from polytrain.data.coco import read_coco, read_results
from polytrain.errors import RunFailed
from polytrain.metrics.coco import NAMES
from tests.distributed.engines import run_on
from tests.support.models import assert_identical, make, read_log, read_summary, rows
from tests.support.places import SHARED_DATA

PAIRS = ["val2014_100", "voc100"]


def reference(folder):
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
    with contextlib.redirect_stdout(io.StringIO()):
        truth = coco.COCO(folder / "gt.json")
        scorer = cocoeval.COCOeval(truth, truth.loadRes(str(folder / "results.json")), "bbox")
        scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    return scorer.stats


@pytest.mark.parametrize("engine", ["hotcoco", "pycocotools"])
@pytest.mark.parametrize("pair", PAIRS)
def test_score_equals_pycocotools(shared_data, cli, pair, engine):
    folder = shared_data / "coco-eval" / pair
    expected = reference(folder)
    found = json.loads(
        cli("score", folder / "gt.json", folder / "results.json", "--json", "--engine", engine).out
    )
    assert list(found)[:3] == ["AP", "AP50", "AP75"]
    np.testing.assert_allclose(list(found.values()), expected, rtol=0, atol=1e-9)


def _through_a_trainer(backend, strategy, folder):
    scores = {}
    for pair in PAIRS:
        truth = read_coco(SHARED_DATA / "coco-eval" / pair / "gt.json")
        found = read_results(SHARED_DATA / "coco-eval" / pair / "results.json", truth)
        most = max(len(own.labels) for own in found)
        outputs = {
            "boxes": np.zeros((len(found), most, 4)),
            "scores": np.zeros((len(found), most)),
            "labels": np.full((len(found), most), -1),
        }
        for row, own in enumerate(found):
            for key, values in zip(outputs, own._replace(boxes=to_corners(own.boxes)), strict=True):
                outputs[key][row, : len(values)] = values
        options = {"backend": backend, "strategy": strategy, "precision": "fp64", "device": "cpu"}
        trainer = Trainer(nn.Identity(), metrics={"": metrics.COCO(truth.images, truth.classes)}, **options)
        values = trainer.evaluate((outputs, {"image": np.arange(len(found))}), batch_size=21)
        scores[pair] = [values[key] for key in NAMES]
    return scores


@pytest.mark.parametrize("engine", ["ddp", "mirrored"])
def test_three_replicas_give_pycocotools_numbers(shared_data, engine, tmp_path):
    for pair, found in run_on(engine, 3, _through_a_trainer, tmp_path)[-1].items():
        np.testing.assert_allclose(found, reference(shared_data / "coco-eval" / pair), rtol=0, atol=1e-9)


def score(objects, detections, **options):
    """Rows of (left, top, width, height, crowd) and of (left, top, width, height, score), in one image and class."""
    truth = [AnnotatedImage(1, "a", Objects.of([[*box, 0, crowd, box[2] * box[3]] for *box, crowd in objects]))]
    metric, found = metrics.COCO(truth, ["thing"], **options), np.reshape(detections, (-1, 5))
    batch = to_corners(found[:, :4])[None], found[None, :, 4], np.zeros((1, len(found)), int), [0]
    return metric.compute(metric.update(metric.empty(), batch))


@pytest.mark.parametrize("engine", ["hotcoco", "pycocotools"])
def test_no_detections_crowds_and_a_higher_limit(engine):
    pytest.importorskip(engine)
    assert score([[0, 0, 9, 9, 0]], [], engine=engine)["map"] == 0
    objects, inside = [[0, 0, 9, 9, 0], [50, 50, 40, 40, 1]], [[55 + n, 55, 9, 9, 0.9] for n in range(5)]
    for extra in (inside, []):
        found = score(objects, [[0, 0, 9, 9, 0.5], *extra], engine=engine)
        assert (found["map"], found["mar"]) == pytest.approx((1, 1)) and math.isnan(found["map_large"])
    many = [[20 * n, 0, 9, 9, 0] for n in range(150)]
    assert score(many, [[*box[:4], 0.5] for box in many], engine=engine, limit=300)["map"] == pytest.approx(1)


def test_bare_file_is_scored_and_an_unknown_category_is_named(cli, tmp_path):
    box = {"image_id": 5, "category_id": 7, "bbox": [0, 0, 50, 50]}
    (tmp_path / "gt.json").write_text(
        json.dumps({"images": [{"id": 5}], "categories": [{"id": 7}], "annotations": [box]})
    )
    (tmp_path / "found.json").write_text(json.dumps([box | {"score": 1}]))
    found = json.loads(cli("score", "gt.json", "found.json", "--json").out)
    assert (found["APm"], found["APs"]) == (pytest.approx(1), None)
    (tmp_path / "found.json").write_text(json.dumps([box | {"score": 1, "category_id": 0}]))
    assert "its category_id is 0" in cli("score", "gt.json", "found.json", status=2).err
    with pytest.raises(PolytrainError, match="not category ids"):
        metrics.COCO([], ["a"]).update([], (np.ones((1, 1, 4)), np.ones((1, 1)), np.array([[7]]), [0]))


class Slow(metrics.Accuracy, Hook):
    """Gives each of `scores` only once training has gone on for two more steps."""

    background = True

    def __init__(self, scores):
        super().__init__()
        self.scores, self.went_on = list(scores), threading.Semaphore(0)

    def after_step(self, state, report):
        if state.step % 4 == 2 and state.step > 4:
            self.went_on.release()

    def compute(self, state):
        if threading.current_thread() is not threading.main_thread():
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


def test_late_score_that_reaches_the_target_stops_the_run(backend, tmp_path):
    result = fit_slowly(backend, [1, 1, 1], tmp_path, hooks.StopAtTarget("val/late", 0.9, mode="max"))
    assert result.status == "stopped" and 6 <= result.step <= 8


def test_scorers_crash_fails_the_run_with_its_cause(backend, tmp_path):
    with pytest.raises(RunFailed, match="scorer of step 8 failed in the background: division by zero"):
        fit_slowly(backend, [1, 0], tmp_path)
    assert read_summary(tmp_path)["status"] == "failed"
