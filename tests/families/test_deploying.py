"""From a trained run to its test scores, its mistakes, its predictions and its end-to-end export."""

import csv
import json
import re
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix, jaccard_score

import polytrain
from polytrain.cli import main
from polytrain.export import checking
from polytrain.families.common.samples import tiles
from polytrain.families.detection.selection import in_tiles
from tests.support import layouts
from tests.support.layouts import put
from tests.support.recipes import EAGER, flags

pytestmark = pytest.mark.filterwarnings("ignore::polytrain.errors.PolytrainWarning")

WRITERS = {
    "classification": layouts.class_folders,
    "segmentation": layouts.labelme_polygons,
    "detection": layouts.yolo_boxes,
    "weak-segmentation": layouts.voc_masks,
    "volume": layouts.patient_folders,
}
IMAGE_RECIPES = list(WRITERS)[:4]
SIZES = (37, 53), (120, 90), (400, 701)


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")

    def train(recipe):
        if not (run := folder / recipe / "run").exists():
            WRITERS[recipe](data := folder / recipe / "set")
            keys = {"detection": ["eval.threshold=0.001"], "volume": ["augment.crop=[8,8,8]"]}.get(recipe, [])
            assert not main(
                [
                    "train",
                    recipe,
                    "--data",
                    str(data),
                    "--out",
                    str(run),
                    *flags(recipe),
                    EAGER,
                    "steps=4",
                    *keys,
                ]
            )
        return run

    return train


def photograph(path, size):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(layouts.pixels(path.stem)[:6, :9]).resize(size[::-1], Image.Resampling.BICUBIC).save(path)
    return path


def test_the_test_split_is_scored_by_class_as_scikit_learn_does(cli, run_of):
    run = run_of("segmentation")
    scores = json.loads(cli("eval", run, "--split", "test", "--json").out)
    found = polytrain.predict(run, run.parent / "set/test/*.png")
    truth, predicted = (
        np.ravel(list(map(layouts.mask, layouts.SPLITS["test"]))),
        np.ravel([prediction.mask for prediction in found]),
    )
    each = jaccard_score(truth, predicted, average=None)
    assert scores["test/miou"] == pytest.approx(each.mean(), abs=1e-3)
    row = re.search(r"^dog +(.*)$", cli("eval", run, "--split", "test").out, re.MULTILINE)[1]
    assert pytest.approx(each[2], abs=1e-3) in list(map(float, row.split()))


def test_data_without_a_test_split_is_refused(cli, run_of, tmp_path):
    layouts.class_folders(tmp_path / "set")
    (tmp_path / "set/test").rename("away")
    assert (
        "has no labelled test split"
        in cli("eval", run_of("classification"), "--data", "set", "--split", "test", status=2).err
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("aquarium", 63), ("letters", 72), ("bccd", 72)])
def test_real_test_splits_are_scored(cli, shared_data, name, count):
    cli(
        "train",
        "detection",
        "--data",
        shared_data / name,
        "--out",
        "run",
        *flags("detection"),
        EAGER,
        "steps=1",
        "eval.enabled=false",
        "eval.threshold=0",
    )
    scores = json.loads(cli("eval", "run", "--split", "test", "--json", "eval.results=found.json").out)
    assert 0 <= scores["test/map"] < 1
    assert len({detection["image_id"] for detection in json.loads(Path("found.json").read_text())}) == count


@pytest.mark.parametrize("recipe", WRITERS)
def test_a_report_has_the_scores_and_the_worst_samples(cli, run_of, recipe):
    scores = json.loads(cli("eval", run_of(recipe), "--split", "test", "--report", "report.html", "--json").out)
    page = Path("report.html").read_text()
    assert f"<th>test/loss<td>{scores['test/loss']:.4f}" in page
    assert "Confusion matrix" in page
    assert {"c0", "c1"} >= set(re.findall(r"<figcaption>[^<]*\b([abc]\d)\b", page)) != set()


def test_a_reports_matrix_is_scikit_learns_and_it_replaces_only_a_report(cli, run_of):
    run = run_of("segmentation")
    for _ in range(2):
        cli("eval", run, "--report", "report.html")
    predicted = np.ravel([prediction.mask for prediction in polytrain.predict(run, run.parent / "set/val")])
    wanted = confusion_matrix(np.ravel(list(map(layouts.mask, layouts.SPLITS["val"]))), predicted)
    cells = re.findall(r'<td style="[^"]*">([\d,]+)', Path("report.html").read_text())
    np.testing.assert_allclose([int(cell.replace(",", "")) for cell in cells], wanted.ravel(), atol=2)
    put(Path("mine.html"), "<p>mine")
    assert "no earlier report" in cli("eval", run, "--report", "mine.html", status=2).err


@pytest.mark.parametrize("recipe", IMAGE_RECIPES[:3])
def test_a_video_gives_a_video_and_results_by_frame(cli, run_of, recipe):
    with av.open("clip.mp4", "w") as video:
        stream = video.add_stream("mpeg4", 5, width=64, height=40)
        for name in "a0", "a1", "a2":
            video.mux(stream.encode(av.VideoFrame.from_ndarray(layouts.pixels(name), "rgb24")))
        video.mux(stream.encode())
    cli("predict", run_of(recipe), "clip.mp4", "--out", "found")
    (annotated,) = Path("found").glob("*.mp4")
    with av.open(annotated) as video:
        assert (len(list(video.decode(video=0))), video.streams.video[0].average_rate) == (3, 5)
    if recipe == "detection":
        frames = {detection["frame"] for detection in json.loads(Path("found/detections.json").read_text())}
    elif recipe == "classification":
        frames = {
            int(row["frame"])
            for row in csv.DictReader(Path("found/clip-frames.csv").read_text("utf-8-sig").splitlines())
        }
    else:
        frames = {int(path.stem[-6:]) for path in Path("found").glob("*.png")}
    assert (
        frames
        == {prediction.frame for prediction in polytrain.predict(run_of(recipe), "clip.mp4")}
        == {0, 1, 2}
    )


def test_predict_takes_globs_and_keys(cli, run_of):
    run = run_of("detection")
    every = np.concatenate(
        [prediction.scores for prediction in polytrain.predict(run, run.parent / "set/images/val")]
    )
    threshold = float(np.sort(every)[-5:-3].mean())
    cli("predict", run, run.parent / "set/**/b?.png", f"eval.threshold={threshold}", "--out", "found")
    assert len(json.loads(Path("found/detections.json").read_text())) == (every > threshold).sum() < len(every)
    assert (
        "eval.threshold"
        in cli("predict", run, run.parent / "set/images", "eval.treshold=0.3", "--out", "found", status=2).err
    )


def test_predict_joins_modalities_as_training_did(cli, run_of):
    run = run_of("volume")
    cli("predict", run, run.parent / "set/test", "--out", "found")
    assert sorted(path.name for path in Path("found").glob("*.nii.gz")) == ["c0.nii.gz", "c1.nii.gz"]
    given = [run.parent / f"set/test/c0/c0_{kind}.nii.gz" for kind in layouts.MODALITIES]
    forwards, backwards = (polytrain.predict(run, paths)[0].mask for paths in (given, given[::-1]))
    np.testing.assert_array_equal(forwards, backwards)
    assert "whose t1 is not among the files" in cli("predict", run, given[0], "--out", "found", status=2).err


@pytest.mark.parametrize("size", [(100, 100), (64, 64), (1, 5000), (129, 300)])
@pytest.mark.parametrize("margin", [0, 8])
def test_tiles_answer_for_each_pixel_once(size, margin):
    image, counts = np.arange(np.prod(size)).reshape(size), np.zeros(size)
    for tile in tiles(size, 64, margin):
        assert image[tile.outer].size <= 64**2
        np.testing.assert_array_equal(image[tile.outer][tile.within], image[tile.inner])
        counts[tile.inner] += 1
    assert (counts == 1).all()


def test_each_object_is_found_once_in_tiles():
    from scipy import ndimage

    def detect(part):
        found = ndimage.find_objects(ndimage.label(part[..., 0])[0])
        boxes = np.array([[x.start, y.start, x.stop, y.stop] for y, x in found], float).reshape(-1, 4)
        return boxes, np.prod(boxes[:, 2:] - boxes[:, :2], 1), np.zeros(len(boxes), int)

    image = np.zeros((300, 500, 3), np.uint8)
    for top in range(3, 280, 23):
        for left in range(5, 480, 31):
            image[top : top + 14, left : left + 18] = 255
    found = in_tiles(image, 128, lambda parts: list(map(detect, parts)), 0.6)[0]
    assert sorted(found.tolist()) == sorted(detect(image)[0].tolist())


def test_a_large_image_is_segmented_in_tiles(run_of, tmp_path):
    path = photograph(tmp_path / "large.jpg", (500, 700))
    whole, tiled = (
        polytrain.predict(run_of("segmentation"), path, keys={"eval.tile": side})[0] for side in (None, 256)
    )
    assert (whole.mask == tiled.mask).mean() > 0.9


def with_onnxruntime(model, path):
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    values = session.run(None, {"image": np.asarray(Image.open(path).convert("RGB"))})
    return {output.name: value for output, value in zip(session.get_outputs(), values, strict=True)}


def with_tensorflow(model, path):
    import tensorflow as tf

    return {
        name: tensor.numpy()
        for name, tensor in tf.saved_model.load(model)(np.asarray(Image.open(path))).items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("recipe", IMAGE_RECIPES)
@pytest.mark.parametrize(("format", "run_model"), [("onnx", with_onnxruntime), ("savedmodel", with_tensorflow)])
@pytest.mark.sampled("onnx-*-classification", "onnx-*-detection", "savedmodel-with_tensorflow-segmentation")
def test_an_end_to_end_export_gives_the_results_of_predict(
    cli, run_of, both_backends, recipe, format, run_model, tmp_path
):
    cli("export", run_of(recipe), "--format", format, "--out", "model", "--end-to-end")
    paths = [photograph(tmp_path / f"photos/p{at}.jpg", size) for at, size in enumerate(SIZES)]
    for path, wanted in zip(paths, polytrain.predict(run_of(recipe), paths), strict=True):
        found = run_model("model", path)
        if recipe == "classification":
            np.testing.assert_allclose(found["probabilities"], wanted.probabilities, atol=0.01)
            assert found["label"] == wanted.labels[0]
        elif recipe == "detection":
            gaps = np.abs(wanted.boxes[:10, None] - found["boxes"]).max(-1) + 999 * (
                wanted.labels[:10, None] != found["labels"]
            )
            assert np.median(gaps.min(1)) < 1
            np.testing.assert_allclose(found["scores"][:10], wanted.scores[:10], atol=0.01)
        else:
            assert (found["mask"] == wanted.mask).mean() > 0.99


def test_an_export_that_differs_from_the_run_is_not_written(cli, run_of, torch, monkeypatch):
    import polytrain_torch

    opened = polytrain_torch.BACKEND.open_export
    monkeypatch.setattr(
        polytrain_torch.BACKEND,
        "open_export",
        lambda *where: lambda given: {"output": opened(*where)(given)["output"] + 1},
    )
    output = cli("export", run_of("classification"), "--format", "onnx", "--out", "export/m.onnx", status=2)
    assert "differs from the model's" in output.err
    assert not list(Path().glob("export/*"))


def test_a_blank_example_is_not_what_an_export_is_checked_on():
    assert checking.with_noise(np.zeros((1, 8, 8, 3), np.uint8)).std() > 50


def test_the_recorded_facts_are_enough_to_prepare_an_image(cli, run_of):
    from safetensors import safe_open

    from polytrain.families.loading import open_run

    cli("export", run_of("segmentation"), "--format", "safetensors", "--out", "m.safetensors")
    facts = json.loads(safe_open("m.safetensors", "np").metadata()["polytrain"])["preprocessing"]
    (step,), image = facts["steps"], layouts.pixels("a0")[:37, :53]
    padded = np.full(
        (*(side + -side % step["multiple"] for side in image.shape[:2]), 3), facts["fill"], np.uint8
    )
    padded[:37, :53] = image
    np.testing.assert_array_equal(
        padded, open_run(str(run_of("segmentation")))[0].predictor.prepare_image(image)
    )
