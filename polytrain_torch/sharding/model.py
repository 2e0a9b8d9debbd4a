"""A model after `fully_shard`, with what the strategy needs to know of its parts."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import Module, Parameter
from torch.utils._pytree import tree_leaves, tree_map_only

from polytrain.errors import PolytrainError
from polytrain.utils.tree import Tree
from polytrain_torch.sharding import misuse, placing

REDUCES_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")


class ShardedModel:
    """Shards the parameters of `root` that are on the meta device, and gives them memory."""

    def __init__(
        self,
        root: Module,
        blocks: Mapping[str, Module],
        mesh: DeviceMesh,
        half_type: str | None,
        device: torch.device,
    ) -> None:
        self.root, self.mesh = root, mesh
        self.units: dict[str, FSDPModule] = {**blocks, "": root}
        whole = {parameter for parameter in root.parameters() if not parameter.is_meta}
        # Under autocast alone, each block's half-precision copy would be kept for the backward pass.
        policy = MixedPrecisionPolicy(
            half_type and getattr(torch, half_type),
            torch.float32 if half_type else None,
            cast_forward_inputs=False,
        )
        # Blocks give no views. The root is not freed after its forward pass, so it may.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        for path, unit in self.units.items():
            if path:
                unit.register_forward_hook(_without_views)
            # FSDP puts its own hooks round these, and the user's come between them.
            unit.register_forward_pre_hook(partial(self._watch_gathered, path), prepend=True)
            unit.register_forward_hook(partial(self._require_in_place, path))
            fully_shard(unit, mesh=mesh, mp_policy=policy, ignored_params=whole)
            # Each replica's loss is its share of the whole already.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        placing.allocate(root, device)
        self._places: dict[str, dict[int, placing.Place]] = {}
        """For each unit, the first place of each parameter that it gathers, by the id of the sharded one."""
        taken: set[int] = set()
        for path, unit in self.units.items():
            firsts = [places[0] for places in placing.by_tensor(unit) if isinstance(places[0].tensor, DTensor)]
            self._places[path] = {id(first.tensor): first for first in firsts if id(first.tensor) not in taken}
            taken |= self._places[path].keys()
        self._gathered: dict[int, Tensor] = {}
        self._marks: dict[int, tuple[int, int]] = {}
        self._hooked: set[int] = set()
        self.reached: set[int] = set()
        """The ids of the sharded parameters that the last backward pass gave a gradient."""

    def finish(self) -> None:
        """Once it is known which parameters are trained. The shards' memory stays in place from here on."""
        self.root._get_fsdp_state()._lazy_init()

    @torch.compiler.disable
    def _watch_gathered(self, path: str, unit: Module, inputs: Tree) -> None:
        for key, place in self._places[path].items():
            if key not in self._gathered:
                self._gathered[key], self._marks[key] = place.tensor, _mark(place.tensor)
                misuse.count_changes(f"{path}.{place.path}".lstrip("."), place.tensor)
            if key not in self._hooked and place.tensor.requires_grad:
                self._hooked.add(key)
                place.tensor.register_post_accumulate_grad_hook(lambda _, key=key: self.reached.add(key))

    @torch.compiler.disable
    def _require_in_place(self, path: str, unit: Module, inputs: Tree, outputs: Tree) -> None:
        for key, place in self._places[path].items():
            # A backward pass inside the forward one puts the sharded parameter back.
            if id(place.holder.get(place.key)) not in (key, id(self._gathered[key])):
                raise misuse.changed_in_pass(self._gathered[key].__dict__["path"])

    def require_unchanged(self) -> None:
        """After a pass, or an error in one, which a change in place may have caused."""
        before, self._marks = self._marks, {key: _mark(whole) for key, whole in self._gathered.items()}
        for key, mark in before.items():
            if self._marks[key] != mark:
                raise misuse.changed_in_pass(self._gathered[key].__dict__["path"])

    def reduce_unused(self) -> None:
        """Replicas may then use different parameters of a block."""
        if REDUCES_UNUSED:
            self.root.set_reduce_scatter_unused_params(True)

    def before_each_collective(self, call: Callable[[], None]) -> None:
        from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

        if not hasattr(self.root, "reset_iter_state"):
            raise PolytrainError(
                f'FSDP in torch {torch.__version__} cannot undo a step, as accumulate="auto" needs. Upgrade torch, or '
                "give a number."
            )
        for unit in self.units.values():
            unit.set_custom_all_gather(_Announced(DefaultAllGather(), call))
            unit.set_custom_reduce_scatter(_Announced(DefaultReduceScatter(), call))

    def reset(self) -> None:
        """After a pass that was cut short."""
        getattr(self.root, "reset_iter_state", bool)()
        for unit in self.units.values():
            unit.reshard()
        for parameter in self._gathered.values():
            parameter.grad = None

    @property
    def shard_group(self) -> distributed.ProcessGroup:
        return self.mesh.get_group(self.mesh.ndim - 1)

    def gather(self, shard: Tensor, length: int) -> Tensor:
        count = self.shard_group.size()
        padded = shard.new_zeros((-(-length // count), *shard.shape[1:]))
        padded[: len(shard)] = shard.detach()
        whole = padded.new_empty((count, *padded.shape))
        distributed.all_gather(list(whole), padded, self.shard_group)
        return whole.flatten(0, 1)[:length]


def _mark(gathered: Tensor) -> tuple[int, int]:
    """FSDP frees and fills its storage without a change to either number."""
    return gathered._version, gathered.untyped_storage()._cdata


class _Announced:
    def __init__(self, collective: Any, announce: Callable[[], None]) -> None:
        self._collective, self._announce, self.allocate = collective, announce, collective.allocate

    def __call__(self, *arguments: Tree, **keywords: Tree) -> Tree:
        self._announce()
        return self._collective(*arguments, **keywords)


def _without_views(block: Module, inputs: Tree, outputs: Tree) -> Tree:
    """A view of a weight would lose its memory, and a change in place to any view would drop FSDP's backward hook."""

    def is_view(tensor: Tensor) -> bool:
        base = tensor if tensor._base is None else tensor._base
        return isinstance(base, Parameter) or (base is not tensor and tensor.requires_grad)

    if not any(isinstance(leaf, Tensor) and is_view(leaf) for leaf in tree_leaves(outputs)):
        return None
    return tree_map_only(Tensor, lambda tensor: tensor.clone() if is_view(tensor) else tensor, outputs)
