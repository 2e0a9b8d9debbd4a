import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance

from polytrain.data import Sample, transforms

GEOMETRIC = [
    transforms.Resize((45, 100)),
    transforms.ResizeShorterSide(30),
    transforms.RandomScale(0.6, 2.0),
    transforms.CenterCrop((30, 90)),
    transforms.RandomCrop(40),
    transforms.RandomCrop((70, 30), foreground=1.0, background=0),
    transforms.RandomResizedCrop(48, (0.5, 1.0)),
    transforms.PadToMultiple(32),
    transforms.HorizontalFlip(),
]


def rectangle():
    mask = np.zeros((60, 80), np.uint8)
    mask[10:40, 8:36] = 1
    image = np.repeat(mask[..., None] * 255, 3, -1)
    return Sample(image, mask=mask, boxes=np.array([[8.0, 10, 36, 40]]), box_labels=np.array([7]))


@pytest.mark.parametrize("transform", GEOMETRIC, ids=repr)
@given(seed=st.integers(0, 10**6))
def test_image_mask_and_box_stay_together(transform, seed):
    original = rectangle()
    sample = transform(original, np.random.default_rng(seed))
    assert sample.image.shape[:2] == sample.mask.shape and set(np.unique(sample.mask)) <= {0, 1, 255}
    assert (sample.image[sample.mask == 1] > 60).all() and (sample.image[sample.mask == 0] < 195).all()
    cells = np.argwhere(sample.mask == 1)
    assert len(sample.boxes) == len(sample.box_labels) == bool(len(cells))
    if len(cells):
        np.testing.assert_allclose(sample.boxes[0], [*cells.min(0)[::-1], *cells.max(0)[::-1] + 1], atol=0.51)
    np.testing.assert_array_equal(original.boxes, rectangle().boxes)


def test_foreground_crops_always_hold_a_tiny_object_and_plain_ones_rarely():
    mask = np.zeros((60, 80), np.uint8)
    mask[59, 3] = 2
    sample, rng = Sample(np.zeros((60, 80, 3), np.uint8), mask=mask), np.random.default_rng(0)
    found = [
        sum(transforms.RandomCrop(16, share, 0)(sample, rng).mask.any() for _ in range(50)) for share in (1, 0)
    ]
    assert found[0] == 50 and found[1] < 5


def test_colour_jitter_equals_pillows():
    image = np.random.default_rng(0).integers(80, 160, (20, 20, 3), np.uint8)
    expected = Image.fromarray(image)
    factors = np.random.default_rng(1).uniform(0.7, 1.3, 3)
    for kind, factor in zip(
        (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color), factors, strict=True
    ):
        expected = kind(expected).enhance(factor)
    found = transforms.ColorJitter(0.3, 0.3, 0.3)(Sample(image), np.random.default_rng(1)).image
    assert np.abs(found.astype(int) - np.asarray(expected)).max() <= 3 < np.abs(found.astype(int) - image).max()
