"""Updates each process's shards as plain tensors, with the same optimizers that serve whole weights."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from polytrain import optim
from polytrain.errors import PolytrainError
from polytrain.native.optimizers import NativeOptimizer
from polytrain.optim.base import has_rule_of
from polytrain.step.update import Gradients
from polytrain.utils.sharding import ArrayShard, take_rows
from polytrain.utils.weight_names import plain_name
from polytrain_torch.copies import DeviceAverage
from polytrain_torch.updates import optimizer_state
from polytrain_torch.updates.kernels import TorchKernels

_ELEMENTWISE = (
    "SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "ASGD", "Rprop",
)  # fmt: skip


def require_elementwise(given: optim.Optimizer | NativeOptimizer | None) -> None:
    """A rule that looks at a whole weight, or at all of them, would give another result from a shard."""
    optimizer = given.optimizer if isinstance(given, NativeOptimizer) else given
    if optimizer is None or getattr(optimizer, "elementwise", False):
        return
    if isinstance(optimizer, optim.Optimizer):
        is_known, has_hooks = has_rule_of(optimizer, optim.SGD, optim.Adam, optim.RMSprop, optim.Lion), False
    else:
        owner = next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind))
        is_known = any(owner is getattr(torch.optim, name) for name in _ELEMENTWISE)
        has_hooks = any(getattr(optimizer, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post"))
    if not is_known or has_hooks:
        raise PolytrainError(
            f"{'A step hook of ' * has_hooks}{type(optimizer).__name__} may need whole weights, "
            "and under FSDP it would see only some rows of each. "
            'Use SGD, Adam, AdamW or RMSprop, or strategy="ddp". If it updates each number by itself, give it the '
            "attribute elementwise = True."
        )


class ShardedKernels(TorchKernels):
    def __init__(self, device: torch.device, sharded: Collection[str], group: distributed.ProcessGroup) -> None:
        super().__init__(device)
        self._sharded, self._group = sharded, group

    def norm(self, gradients: Gradients) -> Tensor:
        squares = dict(zip(gradients, torch._foreach_norm(list(gradients.values())), strict=True))
        zero = next(iter(squares.values())).new_zeros(())
        split, whole = (
            torch.stack([zero, *(norm for name, norm in squares.items() if (name in self._sharded) == kind)])
            .square()
            .sum()
            for kind in (True, False)
        )
        distributed.all_reduce(split, group=self._group)
        return (split + whole).sqrt()


class ShardLayout:
    """Turns this process's rows of arrays into `ArrayShard`s, and back."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], rows: Mapping[str, range]) -> None:
        self.shapes, self.rows = shapes, rows

    def _weight_of(self, key: str) -> str | None:
        return next((name for name in (plain_name(key), key.rpartition("/")[0]) if name in self.rows), None)

    def as_shards(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """`arrays` are weights, or slots that are named after them."""
        if optimizer_state.WHOLE in arrays:
            raise PolytrainError(
                'The optimizer saves its state in a layout of its own, which cannot be sharded. Use strategy="ddp".'
            )
        shards = dict(arrays)
        for key, array in arrays.items():
            if (name := self._weight_of(key)) and isinstance(array, np.ndarray) and array.ndim:
                if array.shape != (len(self.rows[name]), *self.shapes[name][1:]):
                    raise PolytrainError(
                        f"The optimizer's {key} lacks its weight's shape, so it cannot be sharded. Use another one."
                    )
                shards[key] = ArrayShard(array, self.rows[name].start, self.shapes[name])
        return shards

    def local_rows(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """From whole arrays or shards."""
        local = dict(arrays)
        for key, array in arrays.items():
            if (name := self._weight_of(key)) and getattr(array, "shape", None) == self.shapes[name]:
                local[key] = take_rows(array, self.rows[name])
        return local


class ShardedAverage(DeviceAverage):
    def __init__(self, tensors: Mapping[str, Tensor], layout: ShardLayout) -> None:
        super().__init__(torch.nn.Module(), tensors)
        self._layout = layout

    def read(self) -> dict[str, np.ndarray]:
        return self._layout.as_shards(super().read())

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        super().write(self._layout.local_rows(values))


def point_at(optimizer: torch.optim.Optimizer, stand_ins: Mapping[int, tuple[Tensor, range | None]]) -> None:
    """Give a torch optimizer other parameters, each with the rows that it has of the one that it replaces."""
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            if id(old) not in stand_ins:
                continue
            new, rows = stand_ins[id(old)]
            group["params"][index] = new
            for slot, value in optimizer.state.pop(old, {}).items():
                if isinstance(value, Tensor) and value.is_meta:
                    raise PolytrainError(
                        f"{type(optimizer).__name__} has made its {slot} on the meta device. Use another optimizer, or "
                        "make the model on the CPU."
                    )
                is_split = rows is not None and isinstance(value, Tensor) and value.shape == old.shape
                optimizer.state[new][slot] = (
                    value[rows.start : rows.stop].clone() if rows is not None and is_split else value
                )
