"""What the models of Transformers and torchvision's detectors expect of their caller."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module

from polytrain.backends import CallStyle
from polytrain.utils.tree import Items, Tree

_DETECTORS = "torchvision.models.detection"


def call_style(module: Any) -> CallStyle | None:
    """Looks through the wrappers of `torch.compile` and PEFT."""
    if not isinstance(module, Module):
        return None
    module = getattr(module, "_orig_mod", module)
    inner: Any = module.get_base_model() if hasattr(type(module), "get_base_model") else module
    library = sys.modules.get("transformers.modeling_utils")
    if not issubclass(type(inner), getattr(library, "PreTrainedModel", ())):
        return CallStyle(getattr(module, "forward", module))
    # Nothing is generated, and beside a cache some models attend across the texts of a packed row.
    has_cache = "use_cache" in inspect.signature(inner.forward).parameters
    return CallStyle(module.forward, True, {"use_cache": False} if has_cache else {})


def is_transformer(module: object) -> bool:
    """Whether this is a model of Hugging Face's Transformers, with or without PEFT's adapters."""
    return (style := call_style(module)) is not None and style.is_transformer


def is_detector(module: Module) -> bool:
    return any(kind.__module__.startswith(_DETECTORS) for kind in type(module).__mro__)


def collate_for_detector(samples: list[Tree]) -> Tree:
    """The list of images and the list of their targets, or the first alone."""
    has_targets = isinstance(samples[0], (tuple, list))
    return tuple(map(Items, zip(*samples, strict=True))) if has_targets else Items(samples)


@contextmanager
def giving_losses(detector: Module) -> Iterator[None]:
    """In evaluation, with batch norm and dropout off, and with the same sampling of proposals each time."""
    # The transform would pick a random size for each image, and is the only part that must not be switched.
    parts = (part for part in detector.modules() if not type(part).__name__.endswith("Transform"))
    modes = [(part, part.training) for part in parts if is_detector(part)]
    device = next(detector.parameters()).device
    try:
        for part, _ in modes:
            part.training = True
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(0)
            yield
    finally:
        for part, mode in modes:
            part.training = mode
