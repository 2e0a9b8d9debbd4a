"""COCO's numbers beside pycocotools'."""

import contextlib
import io
import json
import math

import numpy as np
import pytest

from polytrain import PolytrainError, Trainer, metrics, nn
from polytrain.data.formats.annotations import AnnotatedImage, Objects, to_corners
from polytrain.data.formats.coco import read_coco, read_results
from polytrain.metrics.coco import NAMES
from tests.distributed.engines import run_on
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
        most = max(len(detections.labels) for detections in found)
        outputs = {
            "boxes": np.zeros((len(found), most, 4)),
            "scores": np.zeros((len(found), most)),
            "labels": np.full((len(found), most), -1),
        }
        for row, image in enumerate(found):
            for key, values in zip(outputs, image._replace(boxes=to_corners(image.boxes)), strict=True):
                outputs[key][row, : len(values)] = values
        options = {"backend": backend, "strategy": strategy, "precision": "fp64", "device": "cpu"}
        trainer = Trainer(nn.Identity(), metrics={"": metrics.COCO(truth.images, truth.classes)}, **options)
        values = trainer.evaluate((outputs, {"image": np.arange(len(found))}), batch_size=21)
        scores[pair] = [values[key] for key in NAMES]
    return scores


@pytest.mark.parametrize("engine", ["ddp", "mirrored"])
@pytest.mark.processes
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
