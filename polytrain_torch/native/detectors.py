"""torchvision's detectors, which give their losses in training and their detections in evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from polytrain.utils.tree import Items

_PACKAGE = "torchvision.models.detection"


def is_detector(module: torch.nn.Module) -> bool:
    return any(kind.__module__.startswith(_PACKAGE) for kind in type(module).__mro__)


def collate(samples: list[Any]) -> Any:
    """The list of images and the list of their targets, or the first alone."""
    return (
        tuple(map(Items, zip(*samples, strict=True)))
        if isinstance(samples[0], (tuple, list))
        else Items(samples)
    )


@contextmanager
def giving_losses(model: torch.nn.Module) -> Iterator[None]:
    """In evaluation, with batch norm and dropout off, and with the same sampling of proposals each time."""
    # The transform would pick a random size for each image, and is the only part that must not be switched.
    parts = [
        own for own in model.modules() if is_detector(own) and not type(own).__name__.endswith("Transform")
    ]
    modes = [own.training for own in parts]
    device = next(model.parameters()).device
    try:
        for own in parts:
            own.training = True
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(0)
            yield
    finally:
        for own, mode in zip(parts, modes, strict=True):
            own.training = mode
