"""The families' networks against timm's and torchvision's."""

import math

import numpy as np
import pytest

from polytrain import Trainer
from polytrain.families.backbones import ResNet
from polytrain.families.segmentation import VOCDeepLabV3
from polytrain.nn.module import named_weights

timm = pytest.importorskip("timm")
torch = pytest.importorskip("torch")
IMAGES = np.random.default_rng(0).normal(size=(2, 64, 57, 3)).astype(np.float32)


def logits_of(net, images=IMAGES):
    with torch.no_grad():
        return net.eval()(torch.tensor(images).permute(0, 3, 1, 2))


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
@pytest.mark.sampled("torch-resnet50", "tf-resnet18")
def test_pretrained_resnet_gives_timms_logits(backend, name):
    try:
        theirs = timm.create_model(f"{name}.a1_in1k", pretrained=True)
    except OSError as error:
        pytest.skip(f"the Hugging Face hub is out of reach: {error}")
    trainer = Trainer(ResNet(name, 1000), backend=backend, device="cpu", compile=False)
    trainer.load(f"timm/{name}.a1_in1k")
    np.testing.assert_allclose(trainer.predict(IMAGES), logits_of(theirs), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("name", "output_stride"), [("resnet34", 8), ("resnext50_32x4d", 16)])
@pytest.mark.sampled("torch-*", "tf-resnet34-8")
def test_dilated_and_grouped_resnets_equal_timms(backend, name, output_stride):
    torch.manual_seed(0)
    theirs = timm.create_model(name, output_stride=output_stride, num_classes=7, zero_init_last=False)
    trainer = Trainer(
        ResNet(name, 7, output_stride=output_stride), backend=backend, device="cpu", compile=False
    )
    trainer.load(theirs.state_dict())
    expected = logits_of(theirs).numpy()
    np.testing.assert_allclose(trainer.predict(IMAGES), expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def test_full_size_deeplab_has_torchvisions_weights_shapes():
    from torchvision.models.segmentation import deeplabv3_resnet101

    with torch.device("meta"):
        theirs = deeplabv3_resnet101(weights_backbone=None, num_classes=21)
    ours = named_weights(VOCDeepLabV3({"data.classes": list(map(str, range(21)))}).network())
    shapes = [weight.shape for weight in ours.values() if weight.trainable]
    assert shapes == [tuple(parameter.shape) for parameter in theirs.parameters()]
    assert sum(map(math.prod, shapes)) == 58_630_997


def test_deeplab_head_equals_torchvisions(backend):
    from torchvision.models.segmentation.deeplabv3 import DeepLabHead

    from polytrain.families.segmentation import DeepLabV3

    torch.manual_seed(0)
    backbone = timm.create_model("resnet18", features_only=True, out_indices=(2,), zero_init_last=False)
    head = DeepLabHead(128, 5, (1, 2, 3))
    trainer = Trainer(DeepLabV3(ResNet(stages=2), 5, rates=(1, 2, 3)), backend=backend, device="cpu")
    tensors = [*backbone.state_dict().values(), *head.state_dict().values()]
    trainer.load(dict(zip(trainer.weights(), tensors, strict=True)))
    images = np.random.default_rng(0).integers(256, size=(2, 40, 33, 3), dtype=np.uint8)
    normalised = ((images / 255 - timm.data.IMAGENET_DEFAULT_MEAN) / timm.data.IMAGENET_DEFAULT_STD).astype(
        np.float32
    )
    coarse = head.eval()(logits_of(backbone, normalised)[0]).detach()
    expected = torch.nn.functional.interpolate(coarse, (40, 33), mode="bilinear").permute(0, 2, 3, 1)
    np.testing.assert_allclose(trainer.predict(images), expected, atol=1e-5)
