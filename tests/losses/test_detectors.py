"""torchvision's detectors as they are, against a loop by hand and pycocotools."""

import copy

import numpy as np
import pytest

from polytrain import PolytrainError, Trainer, metrics
from polytrain.utils.seeding import model_seed
from tests.support.models import DEVICE, assert_close

detection = pytest.importorskip("torchvision.models.detection")
torch = pytest.importorskip("torch")
from torch.utils._pytree import tree_map_only  # noqa: E402


def tiny(kind):
    torch.manual_seed(0)
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 8, 8), torch.nn.BatchNorm2d(32), torch.nn.ReLU())
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator([(12, 24)], [(1.0,)])
    if kind == "retinanet":
        return detection.RetinaNet(backbone, 4, min_size=48, anchor_generator=anchors, score_thresh=0.001)
    head = {"box_head": detection.faster_rcnn.TwoMLPHead(32 * 49, 16), "box_batch_size_per_image": 16}
    head["box_predictor"] = detection.faster_rcnn.FastRCNNPredictor(16, 4)
    return detection.FasterRCNN(backbone, min_size=48, rpn_anchor_generator=anchors, **head)


def drawn():
    """Images of several sizes, of which one has no object."""
    generator, samples = torch.Generator().manual_seed(0), []
    for number in range(5):
        corners = torch.rand(number, 2, generator=generator) * 20
        target = {"boxes": torch.cat([corners, corners + 20], 1), "labels": torch.arange(number) % 3 + 1}
        samples.append((torch.rand(3, 48, 48 + 4 * number, generator=generator), target | {"image_id": number}))
    return samples


def loader_of(samples):
    return torch.utils.data.DataLoader(samples, 2, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))


def by_hand(model, samples):
    """On the Trainer's device, whose generator draws the proposals."""
    model = copy.deepcopy(model).to(DEVICE).train()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for step, (images, targets) in enumerate(loader_of(samples)):
        torch.manual_seed(model_seed(0, step, 0, 0))
        optimizer.zero_grad()
        batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), (images, targets))
        sum(model(*batch).values()).backward()
        optimizer.step()
    return model.cpu().eval()


def by_pycocotools(found, samples):
    from pycocotools import coco, cocoeval

    def rows(image, detections):
        boxes = torch.cat(
            [detections["boxes"][:, :2], detections["boxes"][:, 2:] - detections["boxes"][:, :2]], 1
        ).tolist()
        scores = detections.get("scores", detections["labels"]).tolist()
        return [
            {
                "image_id": image,
                "bbox": box,
                "category_id": label,
                "score": score,
                "iscrowd": 0,
                "area": box[2] * box[3],
            }
            for box, label, score in zip(boxes, detections["labels"].tolist(), scores, strict=True)
        ]

    objects = [row for image, (_, target) in enumerate(samples) for row in rows(image, target)]
    truth = coco.COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(samples))],
        "categories": [{"id": label} for label in (1, 2, 3)],
        "annotations": [row | {"id": number} for number, row in enumerate(objects, 1)],
    }
    truth.createIndex()
    scorer = cocoeval.COCOeval(
        truth, truth.loadRes([row for pair in enumerate(found) for row in rows(*pair)]), "bbox"
    )
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    return scorer.stats


def check_against_hand(model, samples, as_loader):
    expected = by_hand(model, samples)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    trainer = Trainer(model, optimizer=optimizer, metrics={"": metrics.COCO()}, progress=False)
    source = loader_of(samples) if as_loader else samples
    result = trainer.fit(source, val=source, epochs=1, batch_size=2, shuffle=False)
    assert_close(
        trainer.weights(), {name: weight.numpy() for name, weight in expected.state_dict().items()}, 1e-5
    )
    with torch.no_grad():
        found = [
            detections
            for images, _ in loader_of(samples)
            for detections in copy.deepcopy(model).cpu().eval()(images)
        ]
    stats = by_pycocotools(found, samples)
    assert stats[1] > 0
    assert [result.metrics[f"val/{key}"] for key in ("map", "map50", "mar")] == pytest.approx(
        stats[[0, 1, 8]], abs=1e-6
    )
    predicted = trainer.predict(source if as_loader else [image for image, _ in samples], batch_size=2)
    assert len(predicted) == len(samples)
    for prediction, other in zip(predicted, found, strict=True):
        np.testing.assert_allclose(prediction["boxes"], other["boxes"], atol=1e-4)
    return result


@pytest.mark.parametrize(
    ("kind", "as_loader"), [("faster-rcnn", True), ("faster-rcnn", False), ("retinanet", True)]
)
def test_a_detector_trains_scores_and_predicts_as_by_hand(kind, as_loader):
    result = check_against_hand(tiny(kind), drawn(), as_loader)
    assert (
        "train/loss/loss_objectness" if kind == "faster-rcnn" else "train/loss/classification"
    ) in result.metrics


def test_without_metrics_a_detector_has_a_repeatable_loss_that_changes_nothing():
    model = tiny("faster-rcnn")
    trainer = Trainer(model, optimizer=torch.optim.SGD(model.parameters(), 0.01))
    before, generator = trainer.weights(), torch.get_rng_state()
    first, second = trainer.evaluate(drawn()), trainer.evaluate(drawn())
    assert first == second and first["loss"] > first["loss/loss_classifier"] > 0
    assert_close(trainer.weights(), before, 0)
    assert torch.equal(torch.get_rng_state(), generator)


def test_outputs_that_are_no_detections_are_refused():
    with pytest.raises(PolytrainError, match="lists with a dict of boxes"):
        Trainer(torch.nn.Identity(), metrics={"": metrics.COCO()}).evaluate((np.ones((2, 4)), np.ones((2, 4))))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_faster_rcnn_on_blood_cells_equals_the_loop_by_hand_and_the_example_learns(shared_data, capsys):
    from examples import faster_rcnn

    cells = faster_rcnn.Boxes(shared_data / "bccd", "train")
    torch.manual_seed(0)
    check_against_hand(faster_rcnn.small_detector(4), [cells[index] for index in range(12)], as_loader=True)
    faster_rcnn.main(shared_data / "bccd", epochs=1)
    assert float(capsys.readouterr().out.split()[-1]) > 0.2
