"""What a `torch.nn.Module` keeps beside its dense tensors: sparse buffers, and what `get_extra_state` gives."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import Module

from polytrain.native.weights import ExtraState
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import plain_name
from polytrain_torch import arrays
from polytrain_torch.native.state_dict import EXTRA_STATE

# In a run on an accelerator, each tensor of a module's extra state stands under one of these keys.
_ON_HOST, _ON_DEVICE = "torch.host", "torch.device"


def read(root: Module, prefix: str, device: torch.device, dense: bool = False) -> dict[str, Tree]:
    """With `dense`, the other buffers too."""
    found = {}
    for name, module in _modules(root, prefix):
        if type(module).get_extra_state is not Module.get_extra_state:
            state = module.get_extra_state()
            found[name] = state if device.type == "cpu" else tree.map_leaves(_marked, state)
        for key, buffer in module._buffers.items():
            is_saved = buffer is not None and key not in module._non_persistent_buffers_set
            if is_saved and (dense or not arrays.is_dense(buffer)):
                found[name + key] = buffer
    return arrays.nested_to_host(found)


def as_state_dict(root: Module, saved: ExtraState, device: torch.device) -> dict[str, Tree]:
    """What `get_extra_state` gave, under the keys that `load_state_dict` looks for."""
    return {
        name.lstrip(".") + EXTRA_STATE: _restored(module, saved[name], device)
        for name, module in _modules(root, "")
        if name in saved and type(module).set_extra_state is not Module.set_extra_state
    }


def _restored(module: Module, saved: Tree, device: torch.device) -> Tree:
    return _placed(
        arrays.nested_from_host(saved), None if device.type == "cpu" else _state_so_far(module), device
    )


def write(root: Module, prefix: str, saved: ExtraState, device: torch.device) -> None:
    for name, module in _modules(root, prefix):
        if name in saved:
            module.set_extra_state(_restored(module, saved[name], device))
    write_buffers(root, prefix, saved, device)


def write_buffers(root: Module, prefix: str, saved: ExtraState, device: torch.device) -> None:
    for name, module in _modules(root, prefix):
        for key, like in list(module._buffers.items()):
            if name + key in saved:
                value = arrays.nested_from_host(saved[name + key])
                if like is not None:
                    value = (value if arrays.is_dense(like) else value.to_sparse(layout=like.layout)).to(like)
                module._buffers[key] = value.to(device)


def _marked(leaf: Tree) -> Tree:
    return {_ON_HOST if leaf.is_cpu else _ON_DEVICE: leaf} if isinstance(leaf, Tensor) else leaf


def _state_so_far(module: Module) -> Tree:
    # A module that has not run may have none to give.
    with suppress(AttributeError, TypeError):
        return module.get_extra_state()


def _placed(value: Tree, now: Tree, device: torch.device) -> Tree:
    """Each tensor where it was. One from a run on a CPU goes to the device, unless it is on the host `now`."""
    if isinstance(value, Tensor):
        return value if isinstance(now, Tensor) and now.is_cpu else value.to(device)
    if isinstance(value, dict):
        if _ON_HOST in value or _ON_DEVICE in value:
            return value[_ON_HOST] if _ON_HOST in value else value[_ON_DEVICE].to(device)
        known = now if isinstance(now, Mapping) else {}
        return {key: _placed(part, known.get(key), device) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        known = dict(enumerate(now)) if isinstance(now, (list, tuple)) else {}
        return type(value)(_placed(part, known.get(place), device) for place, part in enumerate(value))
    return value


def _modules(root: Module, prefix: str) -> Iterator[tuple[str, Module]]:
    return ((plain_name(f"{path}."), module) for path, module in root.named_modules(prefix=prefix))
