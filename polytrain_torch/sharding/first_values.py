"""Initialises a model that was made on the `meta` device, a few weights at a time."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from polytrain.errors import PolytrainError, listing, warn
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.utils import seeding
from polytrain_torch import arrays
from polytrain_torch.sharding import placing

Init = Callable[[Module], object]


class FirstValues:
    """`rows` gives this process's rows of a sharded weight of some length."""

    def __init__(self, root: Module, init: Init | None, rows: Callable[[int], range]) -> None:
        self._root, self._init, self._rows = root, init, rows
        self.unset: set[str] = set()
        """The paths of the tensors that have no values yet."""

    def take_from_chief(self, former: Mapping[str, Tensor], strategy: FullStrategy) -> None:
        """`former` are the tensors from before sharding, which each process has drawn for itself, or left empty."""
        on_meta = [path for path, old in former.items() if old.is_meta]
        empty, saved = strategy.broadcast(on_meta), set(self._root.state_dict())
        for first, *_ in placing.by_tensor(self._root):
            if first.path not in empty and first.path in saved and arrays.is_dense(first.tensor):
                whole = strategy.broadcast(None if strategy.rank else arrays.to_host(former[first.path]))
                placing.set_rows(first.tensor, arrays.view_of(whole), self._rows)
        self.unset = set(empty) & saved
        # torch counts the constructor's writes to a tensor on the meta device too.
        self._writes = strategy.broadcast({path: old._version for path, old in former.items()})
        # No file holds these, and each process may have made them or not.
        if unsaved := set(on_meta) - saved:
            self._set(unsaved, 0, "Make that buffer on the CPU")

    def draw_unset(self, blocks: Iterable[str], seed: int, is_chief: bool) -> None:
        if self._init is None and is_chief:
            warn(
                f"{listing(sorted(self.unset))} were made on the meta device and not loaded, so they start from "
                "their modules' random values. Load them, or give FSDP an init function, to choose others."
            )
        # The deepest block comes first, and the root, whose path is empty, takes the rest.
        for number, block in enumerate(blocks):
            if paths := {path for path in self.unset if path.startswith(f"{block}.") or not block}:
                self._set(paths, seeding.model_seed(seed, 0, number + 1, 0), "Load it")
                self.unset -= paths

    def _set(self, paths: set[str], seed: int, way_out: str) -> None:
        values = _draw(self._root, paths, self._init, seed)
        if missing := sorted(paths - values.keys()):
            raise PolytrainError(
                f"The model was made on the meta device, and nothing gives values to {listing(missing)}. {way_out}, or "
                "give FSDP an init function that sets it."
            )
        if self._init is None:
            _require_repeated(self._root, values, self._writes)
        for place in placing.places(self._root):
            if place.path in values:
                placing.set_rows(place.tensor, values[place.path], self._rows)


def _draw(root: Module, paths: set[str], init: Init | None, seed: int) -> dict[str, Tensor]:
    """Whole values for those of the tensors at `paths` that `init` sets. The model is left as it was.

    `init` sees all of the model, so a parent may set its children's weights. Only these tensors have memory meanwhile.
    """
    groups = placing.by_tensor(root)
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


def _require_repeated(root: Module, values: Mapping[str, Tensor], versions: Mapping[str, int]) -> None:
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


def _as_the_modules_say(root: Module) -> None:
    """By the conventions of torch, Transformers, timm and PEFT."""

    def visit(module: Module, transformer: Module | None) -> None:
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
