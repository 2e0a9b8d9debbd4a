"""A torch optimizer's state, by the names of its parameters.

A slot is `PARAMETER/SLOT`, and a group's setting `GROUP:KEY`. A suffix marks what is no plain tensor.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polytrain_torch import arrays

_NUMBER, _NESTED = ":number", ":nested"
_SHARED = "state of no parameter"
# These choose kernels for the device at hand.
_NOT_SAVED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def read(optimizer: Any, names: Sequence[str]) -> dict[str, Any]:
    saved: dict[str, Any] = {}
    whole = optimizer.state_dict()
    for index, slots in whole["state"].items():
        if not isinstance(index, int):
            saved.setdefault(_SHARED, {})[index] = arrays.nested_to_host(slots)
            continue
        for slot, value in slots.items():
            if isinstance(value, Tensor) and arrays.is_dense(value):
                saved[f"{names[index]}/{slot}"] = arrays.to_host(value)
            elif isinstance(value, (int, float)):
                saved[f"{names[index]}/{slot}{_NUMBER}"] = np.array(value)
            else:
                saved[f"{names[index]}/{slot}{_NESTED}"] = arrays.nested_to_host(value)
    # A scheduler changes these, and some optimizers keep their counters here.
    for number, group in enumerate(whole["param_groups"]):
        for key, value in group.items():
            if key not in _NOT_SAVED and _is_numbers(value):
                saved[f"{number}:{key}"] = np.array(value)
            elif isinstance(value, Tensor):
                saved[f"{number}:{key}{_NESTED}"] = arrays.nested_to_host(value)
    return saved


def attributes(optimizer: Any) -> dict[str, float]:
    """Its plain numbers. Some optimizers count their steps in one, which `state_dict` leaves out."""
    return {name: value for name, value in vars(optimizer).items() if type(value) in (int, float)}


def _is_numbers(value: Any) -> bool:
    return all(isinstance(own, (int, float)) for own in (value if isinstance(value, tuple) else [value]))


def write(optimizer: Any, names: Sequence[str], saved: Mapping[str, Any]) -> None:
    """What belongs to parameters or groups that the optimizer does not have is left out."""
    places, whole = {name: index for index, name in enumerate(names)}, optimizer.state_dict()
    whole["state"] = arrays.nested_from_host(saved.get(_SHARED, {}))
    for marked, value in saved.items():
        key = marked.removesuffix(_NUMBER).removesuffix(_NESTED)
        name, _, slot = key.rpartition("/")
        number, _, setting = key.partition(":")
        if name in places:
            whole["state"].setdefault(places[name], {})[slot] = _restored(marked, value)
        elif number.isdecimal() and int(number) < len(whole["param_groups"]):
            plain = marked == key and (tuple(value.tolist()) if value.ndim else value.item())
            group = whole["param_groups"][int(number)]
            now, group[setting] = group.get(setting), plain if marked == key else _restored(marked, value)
            if isinstance(now, Tensor) and isinstance(group[setting], Tensor):
                group[setting] = group[setting].to(now.device)
    optimizer.load_state_dict(whole)


def _restored(key: str, value: Any) -> Any:
    if key.endswith(_NUMBER):
        return value.tolist()
    # The optimizer takes the array's own memory where it can, so that a load needs no second copy.
    is_usable = isinstance(value, np.ndarray) and value.flags.writeable and value.flags.c_contiguous
    return torch.from_numpy(value) if is_usable else arrays.nested_from_host(value)
