"""RetinaNet beside torchvision's, and the detection recipe's own promises."""

import json
import sys
from types import ModuleType

import numpy as np
import pytest

from polytrain import PolytrainError, Trainer, nn, ops
from polytrain.data import Sample
from polytrain.errors import PolytrainWarning
from polytrain.families.assembly import Training
from polytrain.families.detection import anchors
from polytrain.families.detection.selection import suppress
from polytrain.families.loading import load_recipe
from tests.support.models import read_log
from tests.support.places import python
from tests.support.recipes import EAGER, flags, small_recipe
from tests.support.retinanet import torchvision_twin

BOXES = [[[5, 8, 40, 50], [60, 10, 90, 22], [1, 1, 4, 3], [58, 9, 91, 25]], [[20.5, 3, 70, 60]], []]


class Matches(nn.Module):
    def __init__(self, matcher):
        self.matcher = matcher

    def forward(self, boxes):
        return self.matcher(boxes)


def test_anchors_matches_losses_and_detections_equal_torchvisions(backend, torch, monkeypatch):
    pytest.importorskip("torchvision")
    model = {
        "stages": 4,
        "anchor_sizes": [16, 32, 48, 64, 96],
        "pyramid_width": 16,
        "head_depth": 4,
        "head_groups": 4,
    }
    settings = {"data": {"size": [64, 96], "classes": list("abc")}, "model": model, "loss": {"box_weight": 1}}
    recipe = load_recipe("detection", settings, {"eval": {"candidates": 50, "max_detections": 40}})
    rng, options = (
        np.random.default_rng(0),
        {"backend": backend, "precision": "fp64", "progress": False, "device": "cpu", "compile": False},
    )
    trainer = Trainer(recipe.network(), loss=recipe.loss(), **options)
    lively = {
        name: rng.normal(0, 0.05, weight.shape)
        for name, weight in trainer.weights().items()
        if ".12.weight" in name
    }
    trainer.load(lively | {"classify.12.bias": np.full(27, -3.0)}, strict=False)
    twin = torchvision_twin(recipe, trainer.weights()).eval()

    images = rng.integers(256, size=(3, 64, 96, 3), dtype=np.uint8)
    samples = [
        Sample(
            images[0],
            boxes=np.reshape(corners, (-1, 4)).astype(float),
            box_labels=np.arange(len(corners)) % 3,
            origin=(0, 64, 96),
        )
        for corners in BOXES
    ]
    targets = {
        key: np.stack([recipe.data.targets(sample)[key] for sample in samples]) for key in ("boxes", "labels")
    }
    truth = [
        {"boxes": torch.tensor(sample.boxes), "labels": torch.tensor(sample.box_labels)} for sample in samples
    ]
    seen = {}
    twin.anchor_generator.register_forward_hook(lambda _, __, found: seen.update(anchors=found))
    twin.head.register_forward_hook(lambda _, __, found: seen.update(outputs=found))
    with torch.no_grad():
        expected = twin(list(torch.tensor(images / 255).movedim(-1, 1)))
        their_losses = twin.compute_loss(truth, seen["outputs"], seen["anchors"])

    np.testing.assert_array_equal(recipe.loss().matcher.anchors, seen["anchors"][0])
    from torchvision.ops import box_iou

    for most_pairs in (2**21, 1):
        monkeypatch.setattr(anchors, "_MOST_PAIRS_AN_IMAGE", most_pairs)
        matches = Trainer(Matches(recipe.loss().matcher), **options).predict(targets["boxes"])
        for matched, image in zip(matches[:2], truth, strict=False):
            np.testing.assert_array_equal(
                matched, twin.proposal_matcher(box_iou(image["boxes"], seen["anchors"][0]))
            )
        assert (matches[2] == anchors.BACKGROUND).all() and (matches[0] == anchors.IGNORED).any()
    scores = trainer.evaluate((images, targets))
    assert scores["loss/classes"] == pytest.approx(their_losses["classification"].item(), rel=1e-6)
    assert scores["loss/boxes"] == pytest.approx(their_losses["bbox_regression"].item(), rel=1e-6)
    outputs = trainer.predict(images)
    for number, theirs in enumerate(expected):
        found = recipe.predictor.selection({key: rows[number] for key, rows in outputs.items()}, (64, 96))
        assert len(found[0]) > 10
        for matched, key in zip(found, ("boxes", "scores", "labels"), strict=True):
            np.testing.assert_allclose(matched, theirs[key], atol=1e-4)


def test_suppression_equals_torchvisions(torch):
    nms, rng = pytest.importorskip("torchvision.ops").batched_nms, np.random.default_rng(0)
    corners = rng.uniform(0, 40, (300, 2))
    parts = (
        np.hstack([corners, corners + rng.uniform(5, 30, (300, 2))]),
        rng.random(300),
        rng.integers(3, size=300),
    )
    np.testing.assert_array_equal(suppress(*parts, 0.4, 1000), nms(*map(torch.tensor, parts), 0.4))


def test_focal_loss_hands_apex_what_its_kernel_requires(torch, monkeypatch):
    from polytrain_torch.kernels import focal

    oracle, calls = pytest.importorskip("torchvision.ops").sigmoid_focal_loss, []

    def kernel(logits, labels, normaliser, classes, alpha, gamma):
        assert (labels.dtype, labels.shape, normaliser.dtype, normaliser.numel()) == (
            torch.int64,
            logits.shape[:-1],
            torch.float32,
            1,
        )
        assert (
            logits.shape[-1] % 4 == 0
            and logits.data_ptr() % 16 == 0
            and logits.dtype == torch.float32
            and classes >= 4
        )
        calls.append(classes)
        flags = (labels[..., None] == torch.arange(classes)).float()
        return oracle(logits, flags, alpha, gamma)[labels != -2].sum() / normaliser[0]

    monkeypatch.setitem(sys.modules, "apex.contrib.focal_loss.focal_loss", module := ModuleType("focal_loss"))
    module.focal_loss = kernel
    labels = torch.tensor([[0, -1, -2, 2, -1], [-1] * 5])
    logits = [torch.randn(2, 5, classes, generator=torch.manual_seed(0)) for classes in (4, 3)]
    expected = [ops.focal_loss(scores, labels) for scores in logits]
    monkeypatch.setattr(focal, "_APEX_DEVICE", "cpu")
    monkeypatch.setattr(focal, "_apex_kernel", focal._apex_kernel.__wrapped__)
    torch.testing.assert_close([ops.focal_loss(scores, labels) for scores in logits], expected)
    assert calls == [4, 4]


def write_data(folder, change=lambda document: None):
    small_recipe("detection").data.write_synthetic(folder, 8)
    for path in folder.glob("*.json"):
        change(document := json.loads(path.read_text()))
        path.write_text(json.dumps(document))


def train(cli, backend, *settings, status=0):
    return cli(
        "train",
        "detection",
        "--data",
        "data",
        "--out",
        "run",
        "--backend",
        backend,
        *flags("detection"),
        EAGER,
        *settings,
        status=status,
    )


def test_batch_without_boxes_has_a_finite_loss_and_none_for_boxes(backend):
    training = Training(small_recipe("detection", data__synthetic=8))
    empty = [training.data.data[7]] * 2
    found = training.trainer(backend=backend, progress=False, compile=False).fit(empty, steps=1).metrics
    assert found["train/loss/boxes"] == 0 and 0 < found["train/loss"] < 1 and found["train/skipped_steps"] == 0


def test_boxes_of_zero_size_are_counted_and_too_many_boxes_are_refused(tmp_path):
    def change(document):
        document["annotations"] += [
            {"id": 90 + n, "image_id": 1, "category_id": 1, "bbox": [3, 3, 9 * (n > 1), 9]} for n in range(9)
        ]

    write_data(tmp_path, change)
    with (
        pytest.warns(PolytrainWarning, match="zero size are left out of training: 2"),
        pytest.raises(PolytrainError, match=r"train00000.jpg has \d+ boxes"),
    ):
        Training(small_recipe("detection", data__root=str(tmp_path), data__max_boxes=4))


def test_anchors_that_fit_few_boxes_are_warned_of():
    with pytest.warns(PolytrainWarning, match="fit no anchor well"):
        Training(small_recipe("detection", data__synthetic=8, model__anchor_sizes=[100, 200]))


@pytest.mark.sampled("tf")
def test_category_ids_with_gaps_are_kept_with_the_run_and_come_back_in_results(backend, cli, tmp_path):
    def change(document):
        for entry in document["categories"] + document["annotations"]:
            key = "category_id" if "bbox" in entry else "id"
            entry[key] = {1: 1, 2: 7, 3: 90}[entry[key]]

    write_data(tmp_path / "data", change)
    train(cli, backend, "steps=2", "eval.results=results.json", "eval.candidates=300")
    scored = json.loads(cli("score", "data/instances_val.json", "results.json", "--json").out)
    assert (
        scored["AR100"] == pytest.approx(read_log(tmp_path / "run")[-1]["val/mar"], abs=1e-9)
        and scored["AR100"] > 0
    )
    assert Trainer.from_run("run").weights()["classify.3.bias"].shape == (27,)
    (tmp_path / "data").rename("moved")
    cli("predict", "run", "moved/val", "--out", "out")
    ids = {entry["category_id"] for entry in json.loads((tmp_path / "out/detections.json").read_text())}
    assert ids <= {1, 7, 90} and ids - {1}


@pytest.mark.sampled("torch")
@pytest.mark.processes
def test_log_passes_mlperfs_checker(backend, cli, tmp_path):
    pytest.importorskip("mlperf_logging")
    write_data(tmp_path / "data")
    train(
        cli,
        backend,
        "epochs=2",
        "eval.every=1ep",
        "eval.background=true",
        "trackers.mlperf=open",
        "optimizer.name=adam",
    )
    [log] = (tmp_path / "run/mlperf").iterdir()
    assert log.read_text().count('"eval_accuracy"') == 2
    done = python("-m", "mlperf_logging.compliance_checker", "--ruleset", "5.1.0", log, cwd=tmp_path)
    assert "SUCCESS" in done.stdout + done.stderr


def test_synthetic_batch_can_stay_on_the_device(backend):
    training = Training(
        small_recipe("detection", data__synthetic=8, data__on_device=True, lr=0, schedule__warmup=0)
    )
    history = (
        training.trainer(backend=backend, progress=False)
        .fit(training.data, steps=3, batch_size=4, log_every=1)
        .history
    )
    assert len({line["train/loss"] for line in history}) == 1


@pytest.mark.filterwarnings("ignore:Boxes of zero size")
@pytest.mark.parametrize("split", ["train", "val"])
def test_coco_and_voc_forms_of_bccd_give_the_same_targets(shared_data, split):
    forms = [
        {"root": str(shared_data / "bccd")},
        {"root": str(shared_data / "bccd-coco"), "images": str(shared_data / "bccd/JPEGImages")},
    ]
    voc, coco = (load_recipe("detection", {"data": form}).data.split(split) for form in forms)
    assert voc.classes == coco.classes and voc.paths == coco.paths
    for index in range(len(voc)):
        np.testing.assert_equal(voc.boxes(index), coco.boxes(index))
