"""RetinaNet beside torchvision's, and COCO scoring beside pycocotools."""

import contextlib
import io
from pathlib import Path

import numpy as np
import pytest

from benchmarks import workloads
from benchmarks.timing import fit_rounds, interleave, megabytes, timed
from polytrain import metrics
from polytrain.data.formats.annotations import AnnotatedImage, Objects, to_corners
from polytrain.families.loading import load_recipe
from tests.support.processes import in_new_process
from tests.support.retinanet import torchvision_twin


def their_targets(targets):
    import torch

    rows = zip(torch.as_tensor(targets["boxes"]), torch.as_tensor(targets["labels"]), strict=True)
    return [{"boxes": boxes[labels >= 0], "labels": labels[labels >= 0]} for boxes, labels in rows]


@pytest.mark.parametrize("width", [256, 64])
def test_step(record, width):
    """On ResNet-18, with heads as wide as torchvision's own and with narrow ones."""
    torch = pytest.importorskip("torch")
    model = {
        "stages": 4,
        "trainable_stages": 5,
        "anchor_sizes": [16, 32, 64, 128, 256],
        "pyramid_width": width,
        "head_depth": 4,
    }
    training, batches = workloads.family(
        "detection", 3, model=model, effort=None, clip_norm=None, data={"size": [256, 320]}
    )
    trainer = training.trainer(backend="torch", device="cpu", progress=False)
    twin = torchvision_twin(training.recipe, trainer.weights()).float()
    optimizer = torch.optim.AdamW(twin.parameters(), 1e-4)

    def epoch():
        for images, targets in batches:
            optimizer.zero_grad()
            sum(
                twin(list(torch.from_numpy(images).movedim(-1, 1) / 255), their_targets(targets)).values()
            ).backward()
            optimizer.step()

    record(
        f"RetinaNet step, {width} wide, torch",
        "torchvision",
        interleave(fit_rounds(trainer, batches, None, 3), timed(epoch, 3), 9),
        1 / 1.2,
    )


def _peak_of_loss(is_ours):
    """Over the memory that the network's outputs take, in a process of its own."""
    import torch

    recipe = load_recipe("openimages-retinanet", {"data": {"classes": list(map(str, range(264)))}})
    loss, twin, corners = recipe.loss(), torchvision_twin(recipe), 600 * torch.rand(2, 40, 2)
    logits, offsets = (torch.randn(2, 120_087, size, requires_grad=True) for size in (264, 4))
    targets = {"boxes": torch.cat([corners, corners + 150], -1), "labels": torch.randint(264, (2, 40))}
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    if is_ours:
        terms = loss.sums({"logits": logits, "offsets": offsets}, targets)
    else:
        outputs = {"cls_logits": logits, "bbox_regression": offsets}
        terms = twin.compute_loss(their_targets(targets), outputs, [torch.tensor(loss.matcher.anchors)] * 2)
    sum(terms.values()).backward()
    return megabytes("VmHWM") - before


def test_memory_of_matching_and_loss(record):
    pytest.importorskip("torchvision")
    peaks = interleave(
        lambda: in_new_process(_peak_of_loss, True), lambda: in_new_process(_peak_of_loss, False), 2
    )
    record("Matching and loss, 2 full-size images", "torchvision", peaks, 0.5, unit="MB")


def coco_work(images, classes=80):
    """Seven objects and a hundred detections an image, of which a third lie near an object."""
    rng = np.random.default_rng(0)
    boxes, found = (rng.uniform([0, 0, 8, 8], [400, 300, 200, 160], (images, count, 4)) for count in (7, 100))
    labels, found_labels = (rng.integers(classes, size=(images, count)) for count in (7, 100))
    found[:, :35], found_labels[:, :35] = (
        np.tile(boxes, (5, 1)) * rng.uniform(0.9, 1.1, (images, 35, 4)),
        np.tile(labels, 5),
    )
    truth = [
        AnnotatedImage(number, "", Objects(corners, labels[number], np.zeros(7, bool), corners[:, 2:].prod(1)))
        for number, corners in enumerate(boxes)
    ]
    return truth, found, rng.random((images, 100)), found_labels


def scoring(truth, found, scores, labels):
    metric = metrics.COCO(truth, list(map(str, range(80))))
    batch = to_corners(found.reshape(-1, 4)).reshape(found.shape), scores, labels, np.arange(len(truth))
    return lambda: metric.compute(metric.update(metric.empty(), batch))["map"]


def test_scoring(record):
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
    truth, found, scores, labels = work = coco_work(5000)
    rows = [
        (image.id, *row)
        for image in truth
        for row in zip(*(part.tolist() for part in image.objects), strict=True)
    ]
    keys = "image_id", "bbox", "category_id", "iscrowd", "area"
    dataset = {
        "images": [{"id": image.id} for image in truth],
        "categories": [{"id": label} for label in range(80)],
    }
    dataset["annotations"] = [
        dict(zip(keys, row, strict=True), id=number) for number, row in enumerate(rows, 1)
    ]
    table = np.column_stack([np.arange(5000).repeat(100), found.reshape(-1, 4), scores.ravel(), labels.ravel()])
    ours, results = scoring(*work), []

    def peer():
        with contextlib.redirect_stdout(io.StringIO()):
            (known := coco.COCO()).dataset = dataset
            known.createIndex()
            scorer = cocoeval.COCOeval(known, known.loadRes(table), "bbox")
            scorer.evaluate(), scorer.accumulate(), scorer.summarize()
        results.append(scorer.stats[0])

    assert 0 < ours() < 1
    record(
        "COCO scoring, 500,000 detections",
        "pycocotools",
        interleave(timed(ours), timed(peer), 2, warm_up=False),
        1 / 50,
    )
    assert ours() == pytest.approx(results[0], abs=1e-9)
