"""Takes the states out of a torchmetrics metric as plain data, and joins those of several processes."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_mean, dim_zero_sum

from polytrain.errors import PolytrainError
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_torch.arrays import to_host

AnyMetric: TypeAlias = Metric | MetricCollection
Packed = dict[str, dict[str, Tree]]
"""By the path of each metric that was updated, its states and the other attributes that have changed."""

_BOOKKEEPING = {
    "_computed",
    "_defaults",
    "_persistent",
    "_reductions",
    "_update_signature",
    "_modules",
    "_buffers",
}


def to_tensors(value: Tree, device: torch.device | str) -> Tree:
    """Copies, as a metric may change its input, which other metrics share."""

    def convert(leaf: Tree) -> Tree:
        is_numbers = isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind in "biufc"
        return torch.from_numpy(np.array(leaf)).to(device) if is_numbers else leaf

    return tree.map_leaves(convert, value)


def _metrics(root: AnyMetric) -> dict[str, Tree]:
    return {path: part for path, part in root.named_modules() if isinstance(part, Metric)}


def leaves(root: AnyMetric) -> list[Tree]:
    """The metrics that hold no others."""
    return [part for part in _metrics(root).values() if len(_metrics(part)) == 1]


def is_built_in(metric: AnyMetric) -> bool:
    """Whether torchmetrics itself does the counting."""
    return type(metric).update.__module__.startswith("torchmetrics.")


def isolate(root: AnyMetric) -> None:
    """Empty a copy of the user's metric, and keep it from other processes."""
    for part in root.modules():
        if isinstance(part, MetricCollection):
            # Which members share their states is guessed from the first batch, and so would depend on the split.
            part._enable_compute_groups, part._groups_checked, part._groups = False, False, {}
        elif isinstance(part, Metric):
            part.distributed_available_fn = lambda: False
            for name, default in part._defaults.items():
                setattr(part, name, default.clone() if isinstance(default, Tensor) else [])
    root.reset()


def require_mergeable(root: AnyMetric) -> None:
    for part in _metrics(root).values():
        for name, reduction in part._reductions.items():
            is_inexact = reduction in (None, dim_zero_mean) and isinstance(part._defaults[name], Tensor)
            if is_inexact and not is_built_in(part):
                raise PolytrainError(
                    f"The state {name!r} of {type(part).__name__} cannot be joined exactly over processes, as its "
                    f"dist_reduce_fx is {'mean' if reduction else None!r}. Keep a total and a count, each with "
                    'dist_reduce_fx="sum", or keep a list, or give a function that joins the stacked states.'
                )


def pack(root: AnyMetric, fresh: AnyMetric) -> Packed:
    packed, untouched = {}, _metrics(fresh)
    for path, part in _metrics(root).items():
        values = {name: getattr(part, name) for name in part._defaults}
        changed = _changes(part, untouched[path]) if path in untouched else {}
        if not is_built_in(part) and (names := [name for name in changed if name != "_update_count"]):
            raise PolytrainError(
                f"{type(part).__name__} changes its attribute {names[0]!r} in update, and other processes would not see "
                "that. Declare the attribute with add_state."
            )
        if part.update_called:
            packed[path] = tree.map_leaves(to_host, values | changed)
    return packed


def _changes(metric: AnyMetric, fresh: AnyMetric) -> dict[str, Tree]:
    before = vars(fresh) | fresh._buffers
    return {
        name: value
        for name, value in (vars(metric) | metric._buffers).items()
        if name not in metric._defaults
        and name not in _BOOKKEEPING
        and (name not in before or _plain_leaves(value) != _plain_leaves(before[name]))
    }


def _plain_leaves(value: Tree) -> list[Tree]:
    """What of `value` is data, in a form that compares."""
    found = [to_host(leaf) for leaf in tree.leaves(list(value) if isinstance(value, set) else value)]
    return [
        np.asarray(leaf).tobytes()
        for leaf in found
        if isinstance(leaf, (np.ndarray, np.generic, int, float, str))
    ]


def unpack(root: AnyMetric, shares: Sequence[Packed], device: torch.device | str) -> None:
    """Fill an empty metric as if it had seen the batches of all `shares`."""
    for path, part in _metrics(root).items():
        if found := [to_tensors(share[path], device) for share in shares if path in share]:
            for name, value in found[0].items():
                is_joined = name in part._defaults and len(found) > 1
                setattr(
                    part, name, _joined(part, name, [share[name] for share in found]) if is_joined else value
                )


def _joined(metric: AnyMetric, name: str, values: list[Tree]) -> Tree:
    reduction = metric._reductions[name]
    if all(isinstance(value, list) for value in values):
        return [part for value in values for part in value]
    if reduction is dim_zero_cat:
        return dim_zero_cat(values)
    stacked, start = torch.stack(values), metric._defaults[name]
    if reduction is dim_zero_sum and isinstance(start, Tensor) and start.any():
        return reduction(stacked) - (len(values) - 1) * start
    return stacked if reduction is None else reduction(stacked)
