"""Finds a model's blocks: the modules whose weights are gathered together, just while they run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch.nn import Module, ModuleList, Sequential

from polytrain import nn
from polytrain.errors import PolytrainError, listing
from polytrain.nn.translated import Translated


def find(root: Module, wanted: Sequence[type | str] | None) -> dict[str, Module]:
    """By path, with each block after those inside it."""
    paths: dict[int, list[str]] = {}
    for name, parameter in root.named_parameters(remove_duplicate=False):
        paths.setdefault(id(parameter), []).append(name)

    def fault(path: str, module: Module) -> str | None:
        if type(module).forward is Module.forward:
            return "has no forward method"
        shared = (
            name
            for parameter in module.parameters()
            for name in paths[id(parameter)]
            if not name.startswith(f"{path}.")
        )
        return f"shares a weight with {name}" if (name := next(shared, None)) else None

    if wanted is None:
        found = {path: module for path, module in _listed(root, "", False) if fault(path, module) is None}
    else:
        found = {path: module for block in wanted for path, module in _named(root, block).items()}
        for path, module in found.items():
            if cause := fault(path, module):
                raise PolytrainError(f"{path} cannot be one of FSDP's blocks, as it {cause}. Leave it out.")
    return dict(sorted(found.items(), key=lambda item: -item[0].count(".")))


def _listed(module: Module, prefix: str, is_in_block: bool) -> Iterator[tuple[str, Module]]:
    """The items of lists of modules. Inside a block only a sequence counts, as a list there may hold experts."""
    kinds = Counter(map(type, module.children()))
    for name, child in module.named_children():
        is_block = (
            any(parameter.ndim > 1 for parameter in child.parameters())
            and type(child).forward is not Module.forward
        )
        if is_in_block:
            is_repeated = kinds[type(child)] > 1 and any(True for _ in child.children())
            is_block &= isinstance(module, (Sequential, nn.Sequential)) and is_repeated
        else:
            is_block &= isinstance(module, (ModuleList, Sequential, nn.ModuleList))
        if is_block:
            yield prefix + name, child
        # Its parts hold weights, and are never called.
        if not isinstance(child, Translated):
            yield from _listed(child, f"{prefix}{name}.", is_in_block or is_block)


def _named(root: Module, wanted: type | str) -> dict[str, Module]:
    def matches(path: str, module: Module) -> bool:
        if not isinstance(wanted, str):
            return isinstance(module, wanted)
        is_at = path.count(".") == wanted.count(".") and fnmatchcase(path, wanted)
        return is_at or wanted in (kind.__name__ for kind in type(module).__mro__)

    modules = {
        path: module for path, module in root.named_modules() if path and any(True for _ in module.parameters())
    }
    if not (found := {path: module for path, module in modules.items() if matches(path, module)}):
        raise PolytrainError(
            f"FSDP's blocks has {getattr(wanted, '__name__', wanted)!r}, which is no module with weights. Give a class, "
            f"such as {listing(dict.fromkeys(type(module).__name__ for module in modules.values()))}, or a path such as "
            '"layers.*".'
        )
    return found
