"""Transforms that prepare and augment images, and that keep masks and boxes aligned with them.

A transform is a function of a `Sample` and a NumPy generator, which returns a new sample. It draws from nothing
but that generator, so a run can be repeated. A `size` is (height, width), or one number for both. A box that is
left without an area is dropped. Padding is grey in an RGB image, and `ignore_index` in its mask.
"""

from polytrain.data.transforms.images import (
    CenterCrop,
    ColorJitter,
    Compose,
    FitInside,
    HorizontalFlip,
    PadTo,
    PadToMultiple,
    RandomCrop,
    RandomResizedCrop,
    RandomScale,
    Resize,
    ResizeShorterSide,
)

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "FitInside",
    "HorizontalFlip",
    "PadTo",
    "PadToMultiple",
    "RandomCrop",
    "RandomResizedCrop",
    "RandomScale",
    "Resize",
    "ResizeShorterSide",
]
