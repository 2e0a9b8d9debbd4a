"""Tells a module's live tensors from what else its `state_dict` gives, which an override or a hook may change."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from polytrain.utils.weight_names import plain_name
from polytrain_torch import arrays

EXTRA_STATE = "_extra_state"


class StateDict(NamedTuple):
    live: dict[str, Tensor]
    """The module's own dense tensors, under the names that it saves them by."""
    computed: dict[str, Any]
    """The other values, but for extra state and sparse buffers."""
    left_out: dict[str, Tensor]
    """The parameters and persistent buffers that it does not give as they are, by their paths."""
    sparse: list[str]
    metadata: dict[str, Any]


def read(root: Module) -> StateDict:
    given = root.state_dict(**if_taken(root.state_dict, keep_vars=True))
    registered = _registered(root)
    state = {plain_name(name): value for name, value in given.items()}
    live = {name: value for name, value in state.items() if registered.get(name, False) is value}
    if others := {name: value for name, value in state.items() if name not in live and _is_dense(value)}:
        attributes = [value for module in root.modules() for value in vars(module).values() if _is_dense(value)]
        known = {_memory(tensor): tensor for tensor in (*attributes, *registered.values())}
        for name, value in others.items():
            if _memory(value) in known:
                live[name] = known[_memory(value)]
            elif name in registered and not value.numel() and value.shape == registered[name].shape:
                live[name] = registered[name]
    listed = set(map(id, live.values()))
    return StateDict(
        {name: live[name] for name in state if name in live},
        {
            name: value
            for name, value in state.items()
            if name not in live
            and not name.endswith(EXTRA_STATE)
            and (_is_dense(value) or not isinstance(value, Tensor))
        },
        {name: tensor for name, tensor in registered.items() if id(tensor) not in listed},
        [name for name, value in state.items() if isinstance(value, Tensor) and not _is_dense(value)],
        {plain_name(f"{path}.")[:-1]: facts for path, facts in getattr(given, "_metadata", {}).items()},
    )


def if_taken(method: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """An override need not have the options of torch's method."""
    accepted = inspect.signature(method).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in accepted.values())
    return {name: value for name, value in options.items() if takes_any or name in accepted}


def _registered(root: Module) -> dict[str, Tensor]:
    return {
        plain_name(f"{path}.{key}".lstrip(".")): tensor
        for path, module in root.named_modules(remove_duplicate=False)
        for key, tensor in (*module._parameters.items(), *module._buffers.items())
        if _is_dense(tensor) and key not in module._non_persistent_buffers_set
    }


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and arrays.is_dense(value)


def _memory(tensor: Tensor) -> Hashable:
    """Equal for a tensor and its `detach()`."""
    local = tensor._local_tensor if arrays.is_sharded(tensor) else tensor
    if not local.numel() or local.is_meta:
        return id(tensor)
    return local.data_ptr(), local.shape, local.stride(), local.dtype
