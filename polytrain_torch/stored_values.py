"""Whatever a `state_dict` holds, in the form that a checkpoint can hold, and back with its types and devices."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from polytrain.utils.tree import Tree
from polytrain_torch import arrays

_KIND = "torch.kind"
_CONTAINERS = {kind.__name__: kind for kind in (set, frozenset, bytes, torch.Size)}
_MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict, "defaultdict": defaultdict}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, int, float)}


def encode(value: object, parameters: Mapping[str, Tensor], device: torch.device) -> object:
    """A copy. One of `parameters` stands as its name, and so does its `id`, by which some optimizers key their state."""
    names = {id(parameter): name for name, parameter in parameters.items()}

    def stored(value: Tree) -> Tree:
        if id(value) in names:
            return {_KIND: ["parameter", names[id(value)]]}
        match value:
            case int() if value in names:
                return {_KIND: ["id", names[value]]}
            case Tensor():
                # In a run on a CPU, only a counter or a generator's bytes are taken to belong on the host.
                is_on_host = value.is_cpu and (
                    device.type != "cpu" or not value.ndim or value.dtype == torch.uint8
                )
                return {_KIND: ["tensor", arrays.nested_to_host(value), _name(value.dtype), is_on_host]}
            case np.ndarray():
                return {_KIND: ["array", value.copy()]}
            case torch.dtype():
                return {_KIND: ["dtype", _name(value)]}
            case torch.device():
                return {_KIND: ["device", value.type == "cpu" != device.type]}
            case Mapping():
                factory = getattr(getattr(value, "default_factory", None), "__name__", None)
                pairs = [[stored(key), stored(part)] for key, part in value.items()]
                return {_KIND: ["mapping", type(value).__name__, factory, pairs]}
            case deque():
                return {_KIND: ["deque", list(map(stored, value)), value.maxlen]}
            case _ if type(value) in _CONTAINERS.values():
                return {_KIND: ["container", type(value).__name__, list(map(stored, value))]}
            case list() | tuple():
                return (list if isinstance(value, list) else tuple)(map(stored, value))
        return value

    return stored(value)


def decode(value: object, parameters: Mapping[str, Tensor], device: torch.device) -> Tree:
    """What was on an accelerator goes to `device`."""

    def restored(value: Tree) -> Tree:
        if isinstance(value, (list, tuple)):
            return type(value)(map(restored, value))
        match value.get(_KIND) if isinstance(value, dict) else None:
            case ["parameter", name]:
                return parameters.get(name)
            case ["id", name]:
                return id(parameters.get(name))
            case ["tensor", stored, dtype, is_on_host]:
                return arrays.nested_from_host(stored).to("cpu" if is_on_host else device, _dtype(dtype))
            case ["array", array]:
                return array.copy()
            case ["dtype", dtype]:
                return _dtype(dtype)
            case ["device", is_host]:
                return torch.device("cpu") if is_host else device
            case ["mapping", kind, factory, pairs]:
                arguments = [_FACTORIES.get(factory)] if kind == "defaultdict" else []
                return _MAPPINGS.get(kind, dict)(*arguments, restored(pairs))
            case ["deque", items, longest]:
                return deque(restored(items), longest)
            case ["container", kind, items]:
                return _CONTAINERS[kind](restored(items))
        return arrays.nested_from_host(value)

    return restored(value)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str) -> torch.dtype:
    return {_name(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}[name]
