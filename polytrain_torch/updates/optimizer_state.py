"""A torch optimizer's state.

In torch's own layout it is stored by the names of the parameters, so that these may be sharded, added or left out. A
slot is `PARAMETER/SLOT`, and a group's setting `GROUP:KEY`. A suffix marks what is no plain tensor. A `state_dict` of
any other layout is stored whole.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from polytrain.errors import PolytrainError, listing
from polytrain.utils.tree import Tree
from polytrain_torch import arrays, stored_values

NamedParameters = list[tuple[str, Tensor]]
"""An optimizer's parameters with their names, in its order."""

WHOLE = "whole state"
_NUMBER, _NESTED = ":number", ":nested"
_SHARED, _OTHER_KEYS = "state of no parameter", "other keys"
# These choose kernels for the device at hand.
_NOT_SAVED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def read(optimizer: Optimizer, held: NamedParameters, device: torch.device) -> dict[str, Tree]:
    saved: dict[str, Tree] = {}
    whole, names, parameters = optimizer.state_dict(), [name for name, _ in held], dict(held)

    def encoded(value: object) -> object:
        return stored_values.encode(value, parameters, device)

    if not _has_torch_layout(whole, len(names)):
        return {WHOLE: {"parameters": names, "state": encoded(whole)}}
    if others := _other_keys(whole):
        saved[_OTHER_KEYS] = encoded(others)
    for index, slots in whole["state"].items():
        if not isinstance(index, int):
            saved.setdefault(_SHARED, {})[index] = encoded(slots)
            continue
        for slot, value in slots.items():
            if isinstance(value, Tensor) and arrays.is_dense(value):
                saved[f"{names[index]}/{slot}"] = arrays.to_host(value)
            elif isinstance(value, (int, float)):
                saved[f"{names[index]}/{slot}{_NUMBER}"] = np.array(value)
            else:
                saved[f"{names[index]}/{slot}{_NESTED}"] = encoded(value)
    # A scheduler changes these, and some optimizers keep their counters and histories here.
    for number, group in enumerate(whole["param_groups"]):
        for key, value in ((key, value) for key, value in group.items() if key not in _NOT_SAVED):
            if _is_numbers(value, tuple):
                saved[f"{number}:{key}"] = np.array(value)
            elif _is_numbers(value, list) or arrays.tensors_in(value):
                saved[f"{number}:{key}{_NESTED}"] = encoded(value)
    return saved


def _other_keys(whole: Mapping[str, Tree]) -> dict[str, Tree]:
    return {key: value for key, value in whole.items() if key not in ("state", "param_groups")}


def _has_torch_layout(whole: object, count: int) -> bool:
    if not isinstance(whole, Mapping) or not whole.keys() >= {"state", "param_groups"}:
        return False
    if not all(isinstance(value, (int, float, str)) for value in _other_keys(whole).values()):
        return False
    places = [place for group in whole["param_groups"] for place in group.get("params", ())]
    return (
        all(isinstance(place, int) for place in places)
        and places == list(range(count))
        and isinstance(whole["state"], Mapping)
        and all(
            isinstance(key, str) or (isinstance(key, int) and key < count and isinstance(slots, Mapping))
            for key, slots in whole["state"].items()
        )
    )


def attributes(optimizer: Optimizer) -> dict[str, float]:
    """Its plain numbers. Some optimizers count their steps in one, which `state_dict` leaves out."""
    return {name: value for name, value in vars(optimizer).items() if type(value) in (int, float)}


def _is_numbers(value: object, container: type[list[object] | tuple[object, ...]]) -> bool:
    return all(
        isinstance(number, (int, float)) for number in (value if isinstance(value, container) else [value])
    )


def write(optimizer: Optimizer, held: NamedParameters, saved: Mapping[str, Tree], device: torch.device) -> None:
    """In torch's layout, what belongs to parameters or groups that the optimizer does not have is left out."""
    names, parameters = [name for name, _ in held], dict(held)

    def restored(value: Tree, key: str = _NESTED) -> Tree:
        if key.endswith(_NUMBER):
            return value.tolist()
        # The optimizer takes the array's own memory where it can, so that a load needs no second copy.
        is_usable = isinstance(value, np.ndarray) and value.flags.writeable and value.flags.c_contiguous
        return torch.from_numpy(value) if is_usable else stored_values.decode(value, parameters, device)

    if WHOLE in saved:
        if (then := saved[WHOLE]["parameters"]) != names:
            raise PolytrainError(
                f"{type(optimizer).__name__} saves its state in a layout of its own, which fits only the parameters "
                f"that it had, in their order: {listing(then)}. Give it those, or start anew with trainer.load."
            )
        optimizer.load_state_dict(restored(saved[WHOLE]["state"]))
        return
    places, whole = {name: index for index, name in enumerate(names)}, optimizer.state_dict()
    whole.update(restored(saved.get(_OTHER_KEYS, {})))
    whole["state"] = {key: restored(value) for key, value in saved.get(_SHARED, {}).items()}
    for marked, value in saved.items():
        key = marked.removesuffix(_NUMBER).removesuffix(_NESTED)
        name, _, slot = key.rpartition("/")
        number, _, setting = key.partition(":")
        if name in places:
            whole["state"].setdefault(places[name], {})[slot] = restored(value, marked)
        elif number.isdecimal() and int(number) < len(whole["param_groups"]):
            plain = marked == key and (tuple(value.tolist()) if value.ndim else value.item())
            group = whole["param_groups"][int(number)]
            now, group[setting] = group.get(setting), plain if marked == key else restored(value, marked)
            if isinstance(now, Tensor) and isinstance(group[setting], Tensor):
                group[setting] = group[setting].to(now.device)
    optimizer.load_state_dict(whole)
