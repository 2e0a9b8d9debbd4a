"""Initialises a model that was made on the `meta` device, a few weights at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from polytrain.errors import PolytrainError, listing
from polytrain_torch.sharding.placing import by_tensor


def draw(root: Module, paths: set[str], init: Callable[[Module], Any] | None, seed: int) -> dict[str, Tensor]:
    """Whole values for those of the tensors at `paths` that `init` sets. The model is left as it was.

    `init` sees all of the model, so a parent may set its children's weights. Only these tensors have memory meanwhile.
    """
    groups = by_tensor(root)
    before = [places[0].tensor for places in groups]
    blanks = [_blank(old, places[0].path in paths) for places, old in zip(groups, before, strict=True)]
    versions = [blank._version for blank in blanks]
    try:
        for places, blank in zip(groups, blanks, strict=True):
            for place in places:
                place.holder[place.key] = blank
        with torch.no_grad(), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            (init or _as_the_modules_say)(root)
        return {
            first.path: first.tensor.detach()
            for (first, *_), blank, version in zip(groups, blanks, versions, strict=True)
            if first.path in paths and _is_set(first.tensor, blank, version)
        }
    except (RuntimeError, NotImplementedError, TypeError) as error:
        raise PolytrainError(
            f"The model was made on the meta device, and initialising it failed: {error} Load its weights first, or "
            "give FSDP an init function that only writes to them."
        ) from error
    finally:
        for places, old in zip(groups, before, strict=True):
            for place in places:
                place.holder[place.key] = old


def require_repeated(root: Module, values: Mapping[str, Tensor], versions: Mapping[str, int]) -> None:
    """`versions` count the constructor's writes to each tensor, which torch does on the meta device too."""
    if any(hasattr(type(part), name) for part in root.modules() for name in ("_init_weights", "init_weights")):
        return
    if others := sorted(path for path, value in values.items() if versions[path] > value._version):
        raise PolytrainError(
            f"The model was made on the meta device, and its constructor initialises {listing(others)} in a way that "
            "cannot be repeated. Give FSDP an init function that does the same, or load the weights."
        )


def _blank(like: Tensor, has_memory: bool) -> Tensor:
    fill = torch.nan if like.is_floating_point() else 0
    blank = torch.full(like.shape, fill, dtype=like.dtype, device="cpu" if has_memory else "meta")
    return Parameter(blank, like.requires_grad) if isinstance(like, Parameter) else blank


def _is_set(now: Tensor, blank: Tensor, version: int) -> bool:
    if now.is_meta:
        return False
    if now.is_floating_point():
        return not now.isnan().any()
    return now is not blank or now._version != version or bool(now.any())


def _as_the_modules_say(root: Any) -> None:
    """By the conventions of torch, Transformers, timm and PEFT."""

    def visit(module: Any, transformer: Any) -> None:
        transformer = (
            module if hasattr(type(module), "_init_weights") and hasattr(module, "config") else transformer
        )
        for child in module.children():
            visit(child, transformer)
        for name in ("reset_parameters", "_reset_parameters", "init_non_persistent_buffers"):
            if hasattr(type(module), name):
                getattr(module, name)()
        if transformer is not None:
            transformer._init_weights(module)

    visit(root, None)
    if hasattr(type(root), "init_weights") and not hasattr(root, "config"):
        root.init_weights()
    for module in root.modules():
        for adapter in module.lora_A if hasattr(type(module), "reset_lora_parameters") else ():
            module.reset_lora_parameters(adapter, True)
