"""Shards a Trainer's model, and gives its optimizer this process's rows of each weight."""

import copy
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import Module, Parameter

from polytrain.errors import PolytrainError
from polytrain.losses.model_loss import ModelLoss
from polytrain.native.models import NativeModel
from polytrain.nn.twins import Built
from polytrain.step.program import Program
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.utils.sharding import rows_of
from polytrain.utils.weight_names import LOSS_PREFIX
from polytrain_torch import arrays
from polytrain_torch.sharding import blocks, misuse, placing, recomputing, updating
from polytrain_torch.sharding.first_values import FirstValues, Init
from polytrain_torch.sharding.lockstep import Lockstep
from polytrain_torch.sharding.model import ShardedModel
from polytrain_torch.step import calling


class ShardingOptions(NamedTuple):
    blocks: Sequence[type | str] | None
    recomputes: bool
    init: Init | None


class ShardedWeights:
    """Call `finish` once it is known which parameters are trained, and `for_update` for each optimizer that is made."""

    def __init__(
        self, program: Program, device: torch.device, options: ShardingOptions, strategy: FullStrategy
    ) -> None:
        self._program, self._device, self._options, self._strategy = program, device, options, strategy
        self._native: Any = program.model if isinstance(program.model, NativeModel) else None
        self._former: dict[str, Tensor] = {}
        """A native model's tensors from before sharding, until its optimizer has let go of them."""
        self._skeleton: Module | None = None
        self._shard_native() if self._native else self._shard_portable()

    def _rows(self, length: int) -> range:
        return rows_of(length, self._strategy.rank % self._strategy.shard_count, self._strategy.shard_count)

    def _is_sharded(self, shape: tuple[int, ...]) -> bool:
        """Vectors stay whole under half precision, as norm layers need theirs in float32."""
        return len(shape) > (self._program.precision.half_type is not None) and 0 not in shape

    def _shard_portable(self) -> None:
        factory = placing.ShardFactory(self._device, self._is_sharded, self._rows)
        self._shard(built := calling.build(self._program, factory))
        for place in placing.places(built.root):
            if place.path in built.tensors:
                built.tensors[place.path] = place.tensor
        for name in list(factory.kept):
            placing.local(built.tensors[name]).detach().copy_(torch.from_numpy(factory.kept.pop(name)))

    def _shard_native(self) -> None:
        native = self._native
        native.place(self._program, None)
        placing.require_shardable(native.root)
        self._former = placing.take_out(native.root, self._device, self._is_sharded)
        with suppress(Exception):  # only an export needs it
            self._skeleton = copy.deepcopy(native.root)
        self._shard(native)
        self.model.reduce_unused()
        self.first_values.take_from_chief(self._former, self._strategy)
        for name, tensor in native.tensors.items():
            if name.startswith(LOSS_PREFIX):
                chiefs = self._strategy.broadcast(arrays.to_host(tensor))
                tensor.data = arrays.view_of(chiefs).to(self._device, copy=True)
        native.require_buffers_in_place()
        self._identities = native.identities()

    def _shard(self, built: Built) -> None:
        program, self.built, root = self._program, built, built.root
        found = blocks.find(root, self._options.blocks)
        if program.compile is True:
            for unit in found.values() or [root]:
                unit.forward = torch.compile(unit.forward)
        if self._options.recomputes:
            recomputing.recompute(root, list(found.values()) or [root])
        self.network = calling.with_model_loss(built.network, built, program, self._device)
        # A loss that is a function of the model may call any part of it.
        outermost = self.network if isinstance(program.loss, ModelLoss) and program.loss.has_function else root
        count = self._strategy.shard_count
        shape = (count,) if (copies := self._strategy.processes // count) == 1 else (copies, count)
        mesh = init_device_mesh(self._device.type, shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
        self.model = ShardedModel(outermost, found, mesh, program.precision.half_type, self._device)
        self.first_values = FirstValues(root, self._options.init, self._rows)

    def finish(self, host: torch.distributed.ProcessGroup) -> Lockstep:
        """Makes plain parameters in the memory of this process's rows, which spare each update DTensor's dispatch."""
        self.model.finish()
        sharded = {name: weight for name, weight in self.built.tensors.items() if arrays.is_sharded(weight)}
        self._watched = misuse.Watched(sharded)
        plain = {id(weight): Parameter(placing.local(weight).detach(), False) for weight in sharded.values()}
        self.shards: dict[str, Tensor] = {name: plain[id(weight)] for name, weight in sharded.items()}
        shapes = {name: tuple(weight.shape) for name, weight in sharded.items()}
        self.layout = updating.ShardLayout(
            shapes, {name: self._rows(shape[0]) for name, shape in shapes.items()}
        )
        gathers = {
            name: partial(self.model.gather, self.shards[name], shape[0]) for name, shape in shapes.items()
        }
        self.lockstep = Lockstep(host, self.model.units, gathers)
        return self.lockstep

    def for_update(self) -> Any:
        """The tensors by name, with this process's shards in place of the sharded ones."""
        for name, shard in self.shards.items():
            shard.requires_grad_(self.built.tensors[name].requires_grad)
        if hasattr(optimizer := getattr(self._program.optimizer, "optimizer", None), "param_groups"):
            self._point_at_shards(optimizer)
        misuse.retire(self._former)
        self._former = {}
        return ChainMap(self.shards, self.built.tensors)

    def _point_at_shards(self, optimizer: torch.optim.Optimizer) -> None:
        """It holds the parameters from before sharding, or sharded ones that a hook has added."""
        stand_ins: dict[int, tuple[Tensor, range | None]] = {}
        for name, tensor in self.built.tensors.items():
            new, rows = self.shards.get(name, tensor), self.layout.rows.get(name)
            for old in (tensor, self._former.get(name, new)):
                if old is not new:
                    stand_ins[id(old)] = new, rows
            self._native.stand_ins[id(new)] = id(tensor)
        updating.point_at(optimizer, stand_ins)

    def require_same_parameters(self) -> None:
        if self._native.identities() != self._identities:
            raise PolytrainError("Parameters were replaced after FSDP had sharded the model. Make a new model.")

    def reshard(self) -> None:
        self.model.root.reshard()
        self._watched.require_untouched()

    @contextmanager
    def in_step(self) -> Iterator[None]:
        self.lockstep.help_others()
        self.reshard()
        self.lockstep.is_in_step = True
        try:
            yield
        except BaseException:
            self.model.reset()
            self.model.require_unchanged()
            raise
        finally:
            self.lockstep.is_in_step = False

    def unsharded(self) -> Module:
        """A plain copy of a native model, whose weights are still to be set."""
        if self._skeleton is None:
            raise PolytrainError(
                "The model cannot be copied. Load the run into an unsharded one, and export that."
            )
        model = copy.deepcopy(self._skeleton)
        now = {place.path: place.tensor for place in placing.places(self.built.root)}
        for places in placing.by_tensor(model):
            if isinstance(old := places[0].tensor, Parameter):
                new: Tensor = Parameter(torch.zeros_like(old, device="cpu"), old.requires_grad)
            else:
                new = now[places[0].path].to("cpu", copy=True)
            for place in places:
                setattr(place.module, place.key, new)
        return model
