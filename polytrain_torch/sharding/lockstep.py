"""Keeps the processes' gathers in one order, as a block's weights can be gathered only by all of them together.

Outside a training step, a process asks for what it needs, and the others help whenever they wait. So they may
evaluate unequal shares, and one alone may predict or read weights. Inside a step all must run the same blocks.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, distributed
from torch.distributed.fsdp import FSDPModule

from polytrain.distributed import progress
from polytrain.errors import PolytrainError
from polytrain.utils.tree import Tree

_NOTHING, _MODEL_BITS = 0, 32
# A hook may run another Trainer. All processes make theirs in the same order.
_made: list[weakref.ref["Lockstep"]] = []


class Lockstep:
    """`units` are the sharded modules by path, and `gathers` what gathers each sharded weight."""

    def __init__(
        self,
        host: distributed.ProcessGroup,
        units: Mapping[str, FSDPModule],
        gathers: Mapping[str, Callable[[], Tensor]],
    ) -> None:
        self._host, self._base = host, len(_made) << _MODEL_BITS
        _made.append(weakref.ref(self))
        # The highest request is served first. With the deepest highest, no process is inside a unit that is served.
        paths = sorted(units, key=lambda path: -path.count(".") - bool(path))[::-1]
        self._names = ["its end", *(path or "the model" for path in paths)]
        self._services: list[Callable[[], object]] = [
            bool,
            *(partial(_help_gather, units[path]) for path in paths),
        ]
        self._weights = {name: code for code, name in enumerate(gathers, len(self._services))}
        self._services += gathers.values()
        self._orders: dict[Hashable, list[int]] = {}
        self._order: list[int] | None = None
        self.is_in_step = False
        for code, path in enumerate(paths, 1):
            units[path].register_forward_pre_hook(partial(self._before_forward, code), prepend=True)

    def _highest(self, *values: int) -> list[int]:
        progress.mark()
        distributed.all_reduce(
            votes := torch.tensor(values, device="cpu"), distributed.ReduceOp.MAX, self._host
        )
        return votes.tolist()

    def _wait_for(self, request: int) -> None:
        while (granted := self._highest(request)[0]) != request:
            owner = _made[granted >> _MODEL_BITS]()
            if owner is None:
                raise PolytrainError(
                    "Another process uses a sharded model that this one has dropped. Keep it on all."
                )
            with torch.no_grad():
                owner._services[granted - owner._base]()

    def help_others(self) -> None:
        """Returns once no process needs anything."""
        self._wait_for(_NOTHING)

    def whole_weight(self, name: str) -> Tensor:
        self._wait_for(self._base + self._weights[name])
        return self._services[self._weights[name]]()

    @torch.compiler.disable
    def _before_forward(self, code: int, unit: FSDPModule, inputs: Tree) -> None:
        if not self.is_in_step:
            self._wait_for(self._base + code)
            unit.reshard()  # so that its forward does gather
        elif self._order is not None:  # else a backward pass is computing activations again
            self._require(code)

    @contextmanager
    def same_order(self, kind: Hashable, before_exchange: Callable[[], None]) -> Iterator[None]:
        """Surrounds a forward pass in training. The first of each kind is compared, and later ones must repeat it."""
        self._order, self._known, self._before_exchange = [], self._orders.get(kind), before_exchange
        try:
            yield
            self._require(_NOTHING)
            self._orders[kind] = self._order
        finally:
            self._order = None

    def _require(self, code: int) -> None:
        assert self._order is not None
        if self._known is None:
            self._before_exchange()
            highest, lowest = self._highest(code, -code)
            other, who = highest if highest != code else -lowest, "another replica went"
        else:
            other, who = self._known[len(self._order)], "earlier steps went"
        if other != code:
            raise PolytrainError(
                f"The model went on to {self._names[code]}, where {who} on to {self._names[other]}. Under FSDP, every "
                "training step must run the same blocks. Turn off layer drop, or name blocks that always run, with "
                "FSDP(blocks=[...])."
            )
        self._order.append(code)


def _help_gather(unit: FSDPModule) -> None:
    unit.reshard()
    unit.unshard()
    unit.reshard()
