"""The networks that a plan chooses, beside timm, torchvision and plain loops."""

import numpy as np
import pytest
from PIL import Image

import polytrain
from polytrain import Trainer
from polytrain.data import Sample
from polytrain.data.transforms import FitInside
from polytrain.families import convnext
from polytrain.families.assembly import Training
from polytrain.families.common.optimizers import make_optimizer
from polytrain.families.detection import aligned_loss
from polytrain.families.detection.anchor_free import _cells
from polytrain.families.detection.mosaic import Mosaic
from polytrain.families.loading import built_in, load_recipe
from tests.support.models import assert_identical
from tests.support.recipes import EAGER

SMALL = {
    "detection": ["data.size=[40,56]", "model.strides=[4,8]", "model.pyramid_width=8", "augment.mosaic=0.7"],
    "segmentation": ["augment.crop=32", "model.head_width=8", "model.input_scale=0.4"],
}
BACKBONE = ["pretrained=false", "model.backbone=convnext_atto", "model.stages=2", "batch_size=2"]


@pytest.mark.parametrize("name", ["convnext_atto", pytest.param("convnext_tiny", marks=pytest.mark.slow)])
def test_convnext_is_timms(torch, backend, name):
    torch.manual_seed(0)
    theirs = pytest.importorskip("timm").create_model(name, num_classes=0, ls_init_value=0.5).eval()
    images = torch.randn(2, 64, 72, 3)
    trainer = Trainer(convnext.ConvNeXt(name, pooled=True), backend=backend, compile=False)
    trainer.load({key: weight.numpy() for key, weight in theirs.state_dict().items()})
    expected = theirs(images.movedim(-1, 1)).detach().numpy()
    np.testing.assert_allclose(trainer.predict(images.numpy())[-1][:, 0, 0], expected, atol=1e-4)


def random_boxes(rng, *shape):
    corners = rng.uniform(0, 40, (*shape, 2))
    return np.concatenate([corners, corners + rng.uniform(2, 24, (*shape, 2))], -1)


@pytest.mark.parametrize("most_pairs", [2**20, 160])
def test_the_loss_is_that_of_a_loop_over_the_boxes(torch, monkeypatch, most_pairs):
    boxes_of = pytest.importorskip("torchvision.ops")
    monkeypatch.setattr(aligned_loss, "_MOST_PAIRS_AN_IMAGE", most_pairs)
    rng, cells = np.random.default_rng(0), torch.tensor(np.concatenate([_cells((8, 8), 8), _cells((4, 4), 16)]))
    reach = torch.tensor(rng.uniform(2, 14, (2, 80, 4)))
    corners = torch.cat([cells[:, :2] - reach[..., :2], cells[:, :2] + reach[..., 2:]], -1)
    logits, boxes = torch.tensor(rng.normal(size=(2, 80, 3))), torch.tensor(random_boxes(rng, 2, 7))
    labels = torch.tensor([[0, 1, 2, 0, 1, 2, -1], [-1] * 7])
    boxes[labels < 0] = 0

    wanted, fits, owners = torch.zeros_like(logits), torch.zeros(80).double(), torch.zeros(80, 4).double()
    for box, label in zip(boxes[0, :6], labels[0, :6], strict=True):
        iou = boxes_of.box_iou(box[None], corners[0])[0]
        is_inside = (
            (cells[:, :2] - (box[:2] + box[2:]) / 2).abs() <= (box[2:] - box[:2]).clamp(min=8) / 2
        ).all(1)
        alignment = logits[0, :, label].sigmoid().sqrt() * iou**6 * is_inside
        taken = [cell for cell in alignment.topk(10).indices.tolist() if alignment[cell] > 0]
        for cell in (cell for cell in taken if iou[cell] > fits[cell]):
            fits[cell], owners[cell], wanted[0, cell] = iou[cell], box, 0
            wanted[0, cell, label] = alignment[cell] / alignment.max() * iou[taken].max()
    quality = wanted.sum(-1)
    totals = quality.sum(1).clamp(min=4)
    entropy = torch.nn.functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    misfit = boxes_of.generalized_box_iou_loss(corners[0], owners)

    outputs = {"logits": logits, "corners": corners, "cells": cells.expand(2, -1, -1)}
    found = aligned_loss.AlignedLoss(1.0).sums(outputs, {"boxes": boxes, "labels": labels})
    assert (quality[0] > 0).sum() > 10
    assert found["classes"].item() == pytest.approx((entropy.sum((1, 2)) / totals).sum().item())
    assert found["boxes"].item() == pytest.approx((quality[0] @ misfit / totals[0]).item())


def test_a_mosaics_boxes_hold_all_of_its_objects():
    rng, samples = np.random.default_rng(0), []
    for label in range(3):
        image, (left, top) = np.zeros((60, 80, 3), np.uint8), rng.integers(10, 30, 2)
        image[top : top + 20, left : left + 30, label] = 255
        samples.append(
            Sample(image, boxes=np.array([[left, top, left + 30, top + 20.0]]), box_labels=np.array([label]))
        )
    mosaic = Mosaic(samples, (48, 64), FitInside((48, 64), scale=(0.6, 1.4)), 1.0, 1.0, 0.0, max_boxes=3)
    for number in range(30):
        found = mosaic(samples[number % 3], rng)
        assert found.image.shape == (48, 64, 3) and len(found.boxes) == 3
        is_boxed = np.zeros(found.image.shape, bool)
        for (left, top, right, bottom), label in zip(
            found.boxes.round().astype(int), found.box_labels, strict=True
        ):
            assert (found.image[top + 1 : bottom - 1, left + 1 : right - 1, label] > 200).all()
            is_boxed[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1, label] = True
        assert not (found.image > 200)[~is_boxed].any()


@pytest.mark.parametrize("name", SMALL)
def test_the_backends_agree(both_backends, cli, name):
    assert (
        "agree to 1e-09"
        in cli("parity", name, *BACKBONE, *SMALL[name], "data.synthetic=4", "steps=2", EAGER).out
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
@pytest.mark.sampled("torch-*", "tf-detection")
def test_resumes_exactly_and_exports_what_it_predicts(backend, cli, name, tmp_path):
    built_in(name)().data.write_synthetic(tmp_path / "data", 8)
    common = [name, "--data", "data", "--backend", backend, *BACKBONE, *SMALL[name], "precision=bf16"]
    common += ["eval.threshold=0.001"] * (name == "detection")
    cli("train", *common, "steps=4", "--out", "whole")
    cli("train", *common, "steps=3", "eval.enabled=false", "--out", "parts")
    cli("train", name, "steps=4", "--out", "parts", "--resume")
    assert_identical(Trainer.from_run("parts").weights(), Trainer.from_run("whole").weights())

    # Each export checks itself against the run.
    format = {"torch": "onnx", "tf": "savedmodel"}[backend]
    cli("export", "whole", "--format", format, "--out", f"whole.{format}", "--end-to-end")
    if backend == "tf":
        cli("export", "whole", "--format", "tflite", "--out", "whole.tflite")
    Image.new("RGB", (91, 57)).save("odd.png")
    (found,) = polytrain.predict("whole", "odd.png")
    assert found.mask.shape == (57, 91) if name == "segmentation" else found.boxes.max() <= 91


def test_each_earlier_stage_learns_more_slowly():
    keys = {"effort": None, "batch_size": 2, "data": {"synthetic": 4}, "model": {"backbone": "convnext_atto"}}
    recipe = load_recipe("classification", keys, {"optimizer": {"backbone_lr_scale": 0.5, "layer_decay": 0.1}})
    network = Training(recipe).network
    groups = make_optimizer(recipe.config.optimizer, network, recipe.schedule(10)).resolve(
        list(polytrain.nn.module.named_weights(network))
    )
    scales = {name: group.lr_scale(0) for group in groups for name in group.parameters}
    names = [
        "head.bias",
        "backbone.head.norm.bias",
        *(f"backbone.stages.{at}.blocks.0.gamma" for at in (3, 2, 1, 0)),
    ]
    assert [scales[name] for name in [*names, "backbone.stem.0.bias"]] == pytest.approx(
        [1, 0.5, 0.5, 0.05, 5e-3, 5e-4, 5e-4]
    )
