"""Calls a module's `state_dict` and `load_state_dict`, whose overrides and hooks may do more than list and copy."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import _IncompatibleKeys

from polytrain.errors import PolytrainError
from polytrain.native.weights import LoadReport
from polytrain.utils.weight_names import plain_name
from polytrain_torch import arrays

EXTRA_STATE = "_extra_state"
_METHODS = ("load_state_dict", "_load_from_state_dict", "state_dict", "_save_to_state_dict", "set_extra_state")
_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks", "_state_dict_hooks")
# What these do to loading changes no weight.
_NEUTRAL = ("torch.nn.modules.", "torch.distributed.", "torch._dynamo.", "torch.jit.")
_WATCH = -1
"""A key among a module's hooks, as torch's own count up from 0."""


class StateDict(NamedTuple):
    live: dict[str, Tensor]
    """The module's own dense tensors, under the names that it saves them by."""
    computed: dict[str, object]
    """The other values, but for extra state and sparse buffers."""
    left_out: dict[str, Tensor]
    """The parameters and persistent buffers that it does not give as they are, by their paths."""
    sparse: list[str]
    metadata: dict[str, object]


def read(root: Module) -> StateDict:
    given = root.state_dict(**_if_taken(root.state_dict, keep_vars=True))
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


def _if_taken(method: Callable[..., object], **options: bool) -> dict[str, bool]:
    """An override need not have the options of torch's method."""
    accepted = inspect.signature(method).parameters
    takes_any = any(option.kind is option.VAR_KEYWORD for option in accepted.values())
    return {name: value for name, value in options.items() if takes_any or name in accepted}


def _registered(root: Module) -> dict[str, Tensor]:
    return {
        plain_name(f"{path}.{key}".lstrip(".")): tensor
        for path, module in root.named_modules(remove_duplicate=False)
        for key, tensor in (*module._parameters.items(), *module._buffers.items())
        if _is_dense(tensor) and key not in module._non_persistent_buffers_set
    }


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and arrays.is_dense(value)


def _memory(tensor: Tensor) -> Hashable:
    """Equal for a tensor and its `detach()`."""
    local = tensor._local_tensor if arrays.is_sharded(tensor) else tensor
    if not local.numel() or local.is_meta:
        return id(tensor)
    return local.data_ptr(), local.shape, local.stride(), local.dtype


def is_customised(root: Module) -> bool:
    """Whether loading does more than copy each tensor into that of the same name."""
    for module in root.modules():
        methods = [vars(module).get(name) or getattr(type(module), name) for name in _METHODS]
        hooks = [getattr(hook, "hook", hook) for name in _HOOKS for hook in getattr(module, name).values()]
        if not all(str(getattr(code, "__module__", "")).startswith(_NEUTRAL) for code in (*methods, *hooks)):
            return True
    return False


def has_empty_buffer(root: Module, names: Collection[str]) -> bool:
    """Whether one of `names` is that of a buffer which is yet to be filled."""
    return any(
        _is_empty(buffer) and plain_name(f"{path}.{key}".lstrip(".")) in names
        for path, module in root.named_modules()
        for key, buffer in module._buffers.items()
    )


def _is_empty(buffer: Tensor | None) -> bool:
    return buffer is None or not buffer.numel()


def load(
    root: Module, state: Mapping[str, object], metadata: Mapping[str, object], grown: Collection[str]
) -> LoadReport:
    """The buffers in `grown`, and empty ones, take the shape that they have in `state`."""
    root, report = getattr(root, "_orig_mod", root), LoadReport([], [], [], {})
    is_checked = False
    wrappers = [f"{path}." for path, module in root.named_modules() if "_orig_mod" in module._modules]

    def unplain(name: str) -> str:
        for prefix in wrappers:
            name = f"{prefix}_orig_mod.{name[len(prefix) :]}" if name.startswith(prefix) else name
        return name

    def note_rest(module: Module, keys: _IncompatibleKeys) -> None:
        nonlocal is_checked
        is_checked = True
        report.missing.extend(map(plain_name, keys.missing_keys))
        report.unexpected.extend(map(plain_name, keys.unexpected_keys))

    given: Any = OrderedDict((unplain(name), value) for name, value in state.items())
    given._metadata = {unplain(f"{path}.")[:-1]: facts for path, facts in metadata.items()}
    before = [(module, dict(module._parameters.items())) for module in root.modules()]
    # Last among the hooks, so that they see the names and shapes that torch will.
    for module, _ in before:
        module._load_state_dict_pre_hooks[_WATCH] = partial(_fit, module, report, grown)
    root._load_state_dict_post_hooks[_WATCH] = note_rest
    try:
        root.load_state_dict(given, **_if_taken(root.load_state_dict, strict=False))
    except Exception as error:
        raise PolytrainError(
            f"{type(root).__name__}.load_state_dict failed, so no weight was changed ({type(error).__name__}: "
            f"{' '.join(str(error).split())[:300]}). Give weights that this model saved."
        ) from error
    finally:
        del root._load_state_dict_post_hooks[_WATCH]
        for module, _ in before:
            del module._load_state_dict_pre_hooks[_WATCH]
    for module, parameters in before:
        _keep_parameters(module, parameters)
    # An override that does not call torch's method answers for the weights itself.
    if not is_checked:
        report.loaded[:] = state
    return report


def _fit(
    module: Module, report: LoadReport, grown: Collection[str], state: dict[str, Any], prefix: str, *_: object
) -> None:
    """Notes what fits. torch would raise for a weight of another shape, even without `strict`."""
    held: dict[str, Tensor | None] = dict([*module._parameters.items(), *module._buffers.items()])
    for key in (name.removeprefix(prefix) for name in list(state) if name.startswith(prefix)):
        name, value, now = plain_name(prefix + key), state[prefix + key], held.get(key)
        if "." in key or not isinstance(value, Tensor) or key in module._non_persistent_buffers_set:
            continue
        is_new = name in grown and not hasattr(module, key)
        may_grow = is_new or (key in module._buffers and (name in grown or _is_empty(now)))
        if may_grow and (now is None or now.shape != value.shape):
            module._buffers[key] = now = torch.empty_like(value) if now is None else now.new_empty(value.shape)
        if now is not None and now.shape != value.shape and (now.ndim, value.shape) != (0, (1,)):
            report.mismatched[name], state[prefix + key] = (tuple(value.shape), tuple(now.shape)), now
        elif now is not None:
            report.loaded.append(name)


def _keep_parameters(module: Module, before: Mapping[str, Tensor | None]) -> None:
    """A hook may have put new ones in their place, while the optimizer and other layers hold the former."""
    for key, former in before.items():
        now = module._parameters[key] if key in module._parameters else None  # noqa: SIM401  (TorchScript has no get)
        if now is not former and isinstance(now, Parameter) and isinstance(former, Parameter):
            former.data, former.grad = now.data.to(former), None
            module._parameters[key] = former
