"""torch's FSDP2."""

import copy
import socket
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import Module, Parameter

from polytrain.data.loading.batch import Batch, Shard
from polytrain.errors import PolytrainError, listing, require_choice, require_count, warn
from polytrain.losses.base import Weights
from polytrain.nn import twins
from polytrain.step.options import Device
from polytrain.step.program import CUDA_GRAPHS
from polytrain.utils import seeding
from polytrain.utils.sharding import rows_of
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import LOSS_PREFIX, of_model
from polytrain_keras.models import KerasModel
from polytrain_torch import accelerators, arrays, updates
from polytrain_torch.copies import Average
from polytrain_torch.native import spectral
from polytrain_torch.sharding import blocks as block_search
from polytrain_torch.sharding import first_values, misuse, placing, recomputing, updating
from polytrain_torch.sharding.lockstep import Lockstep
from polytrain_torch.sharding.model import REDUCES_UNUSED, ShardedModel
from polytrain_torch.step.whole_batch import Links
from polytrain_torch.strategies.replicated import InProcessGroup


class FSDP(InProcessGroup):
    """Shards the weights, their gradients and the optimizer's state over the processes, with torch's FSDP2.

    Each block's weights are gathered just while it runs. A torch model is sharded in place, and may be made on the
    `meta` device, so that no process ever holds all of it.

    Args:
        blocks: The modules that are gathered one at a time, as classes, their names, or paths such as "layers.*". By
            default they are the items of the model's lists of modules. All other weights are gathered together.
        shard_over: "all" processes, those of one "host", or a number of them. The other groups hold copies.
        activation_checkpointing: Whether a block keeps only its inputs, and runs again in the backward pass.
        init: For a model on the `meta` device, a function of the model that initialises its weights in place. It is
            called once for each block, and what it does to loaded weights has no effect.
        process_group_backend: The library for collectives. By default it is NCCL on a GPU, and gloo on a CPU.
        timeout: The seconds that a collective may wait for the other processes.
    """

    is_sharded = True

    def __init__(
        self,
        *,
        blocks: Sequence[type | str] | None = None,
        shard_over: int | str = "all",
        activation_checkpointing: bool = False,
        init: Callable[[Any], Any] | None = None,
        process_group_backend: str | None = None,
        timeout: float = 1800,
    ) -> None:
        super().__init__(process_group_backend, timeout)
        if isinstance(shard_over, str):
            require_choice("value of shard_over", shard_over, ["all", "host"])
        else:
            require_count("shard_over", shard_over)
        self._wanted_blocks = [blocks] if isinstance(blocks, (str, type)) else blocks
        self._shard_over, self._recomputes, self._init = shard_over, activation_checkpointing, init
        self._lockstep: Lockstep | None = None
        self._unset: set[str] = set()
        self._identities: dict[str, int] = {}
        self._former: dict[str, Tensor] = {}
        self._watched, self._has_run = misuse.Watched({}), False

    # Building.

    def _join(self, device: Device) -> accelerators.CPU:
        chosen, program = super()._join(device), self.program
        obstacles = {
            "a Keras model": isinstance(program.model, KerasModel),
            "a step of your own": program.step is not None,
            f'compile="{CUDA_GRAPHS}"': program.compile == CUDA_GRAPHS,
            "apex": program.precision.engine is not None,
            f"the device {chosen.device.type}": chosen.device.type not in ("cpu", "cuda"),
        }
        if found := [what for what, is_there in obstacles.items() if is_there]:
            raise PolytrainError(f'FSDP does not work with {found[0]}. Use strategy="ddp".')
        updating.require_elementwise(program.optimizer)
        self.shard_count = self._count_shards()
        return chosen

    def _count_shards(self) -> int:
        if self._shard_over == "host":
            hosts = self.gather(socket.gethostname())
            count = hosts.count(hosts[0])
            if hosts != [host for host in dict.fromkeys(hosts) for _ in range(count)]:
                raise PolytrainError(
                    'shard_over="host" needs as many processes on each host, with consecutive ranks. Start them so, or '
                    "give a number."
                )
            return count
        count = self.processes if self._shard_over == "all" else int(self._shard_over)
        if self.processes % count:
            raise PolytrainError(
                f"shard_over is {count}. Give a number that divides the {self.processes} processes."
            )
        return count

    def _rows(self, length: int) -> range:
        return rows_of(length, self.rank % self.shard_count, self.shard_count)

    def _is_sharded(self, shape: tuple[int, ...]) -> bool:
        """Vectors stay whole under half precision, as norm layers need theirs in float32."""
        return len(shape) > (self.program.precision.half_type is not None) and 0 not in shape

    def _place(self) -> twins.Built:
        if self._lockstep is not None:
            if self._native.identities() != self._identities:
                raise PolytrainError(
                    "Parameters were replaced after FSDP had sharded the model. Make a new model."
                )
            return self._built
        if self._native is None:
            factory = placing.Factory(self.device, self._is_sharded, self._rows)
            self._built = self._twins(factory)
            self._shard()
            for place in placing.places(self._built.root):
                if place.path in self._built.tensors:
                    self._built.tensors[place.path] = place.tensor
            for name in list(factory.kept):
                placing.local(self._built.tensors[name]).detach().copy_(
                    torch.from_numpy(factory.kept.pop(name))
                )
            return self._built
        self._built = native = self._native
        native.place(self.program, None)
        placing.require_shardable(native.root)
        self._former = placing.take_out(native.root, self.device, self._is_sharded)
        self._skeleton = None
        with suppress(Exception):  # only an export needs it
            self._skeleton = copy.deepcopy(native.root)
        self._shard()
        self._model_parts.reduce_unused()
        self._take_chiefs_values()
        native.require_buffers_in_place()
        self._identities = native.identities()
        return native

    def _shard(self) -> None:
        program, root = self.program, self._built.root
        blocks = block_search.find(root, self._wanted_blocks)
        if program.compile is True:
            for unit in blocks.values() or [root]:
                unit.forward = torch.compile(unit.forward)
        if self._recomputes:
            recomputing.recompute(root, list(blocks.values()) or [root])
        self._call = super()._with_own_loss(self._built.network)
        # A loss that is a function of the model may call any part of it.
        outermost = (
            self._call
            if getattr(program.loss, "has_function", False) and self._call is not self._built.network
            else root
        )
        copies = self.processes // self.shard_count
        shape = (self.shard_count,) if copies == 1 else (copies, self.shard_count)
        mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
        self._model_parts = ShardedModel(outermost, blocks, mesh, program.precision.half_type, self.device)
        if program.auto_accumulate is not None:
            self._model_parts.before_each_collective(self._vote)

    def _take_chiefs_values(self) -> None:
        """One tensor at a time. Each process has drawn its own, or has none."""
        tensors = {places[0].path: places[0].tensor for places in placing.by_tensor(self._built.root)}
        empty = self.broadcast([path for path, old in self._former.items() if old.is_meta])
        saved = set(self._built.root.state_dict())
        for path, tensor in tensors.items():
            if path not in empty and path in saved and arrays.is_dense(tensor):
                whole = self.broadcast(None if self.rank else arrays.to_host(self._former[path]))
                placing.set_rows(tensor, arrays.view_of(whole), self._rows)
        for name, tensor in self._built.tensors.items():
            if name.startswith(LOSS_PREFIX):
                tensor.data = arrays.view_of(self.broadcast(arrays.to_host(tensor))).to(self.device, copy=True)
        self._unset = set(empty) & saved
        self._writes = self.broadcast({path: old._version for path, old in self._former.items()})
        # No file holds these, and each process may have made them or not.
        if unsaved := {path for path, old in self._former.items() if old.is_meta} - saved:
            self._initialise(unsaved, 0, "Make that buffer on the CPU")

    def _initialise(self, paths: set[str], seed: int, way_out: str) -> None:
        root = self._built.root
        values = first_values.draw(root, paths, self._init, seed)
        if missing := sorted(paths - values.keys()):
            raise PolytrainError(
                f"The model was made on the meta device, and nothing gives values to {listing(missing)}. {way_out}, or "
                "give FSDP an init function that sets it."
            )
        if self._init is None:
            first_values.require_repeated(root, values, self._writes)
        for place in placing.places(root):
            if place.path in values:
                placing.set_rows(place.tensor, values[place.path], self._rows)

    def initialise(self) -> None:
        if not self._unset:
            return
        if self._init is None and self.rank == 0:
            warn(
                f"{listing(sorted(self._unset))} were made on the meta device and not loaded, so they start from "
                "their modules' random values. Load them, or give FSDP an init function, to choose others."
            )
        self._settle()
        # The deepest block comes first, and the root, whose path is empty, takes the rest.
        for number, block in enumerate(self._model_parts.units):
            if paths := {path for path in self._unset if path.startswith(f"{block}.") or not block}:
                self._initialise(paths, seeding.model_seed(self.program.seed, 0, number + 1, 0), "Load it")
                self._unset -= paths

    def _new_update(self) -> updates.Update:
        built = self._built
        if self._lockstep is None:
            self._make_shards()
        for name, shard in self._shards.items():
            shard.requires_grad_(built.tensors[name].requires_grad)
        if hasattr(optimizer := getattr(self.program.optimizer, "optimizer", None), "param_groups"):
            self._point_at_shards(optimizer)
        misuse.retire(self._former)
        self._former = {}
        tensors: Any = ChainMap(self._shards, built.tensors)
        update = updates.choose(self.program, twins.Built(built.modules, tensors), self._accelerator)
        update.use(updating.ShardedKernels(self.device, self._shards, self._model_parts.shard_group))
        return update

    def _make_shards(self) -> None:
        """Plain parameters in the memory of this process's rows, which spare each update the dispatch of DTensors."""
        parts = self._model_parts
        parts.finish()
        sharded = {name: own for name, own in self._built.tensors.items() if placing.local(own) is not own}
        self._watched = misuse.Watched(sharded)
        plain = {id(own): Parameter(placing.local(own).detach(), False) for own in sharded.values()}
        self._shards: dict[str, Tensor] = {name: plain[id(own)] for name, own in sharded.items()}
        self._layout = updating.Layout(
            {name: tuple(own.shape) for name, own in sharded.items()},
            {name: self._rows(len(own)) for name, own in sharded.items()},
        )
        gathers = {name: partial(parts.gather, self._shards[name], len(own)) for name, own in sharded.items()}
        self._lockstep = Lockstep(self._group.host, parts.units, gathers)

    def _point_at_shards(self, optimizer: Any) -> None:
        """It holds the parameters from before sharding, or sharded ones that a hook has added."""
        stand_ins: dict[int, tuple[Tensor, range | None]] = {}
        for name, tensor in self._built.tensors.items():
            new = self._shards.get(name, tensor), self._layout.rows.get(name)
            stand_ins |= {
                id(own): new
                for own in (tensor, self._former.get(name))
                if own is not None and own is not new[0]
            }
            self._native.stand_ins[id(new[0])] = id(tensor)
        updating.point_at(optimizer, stand_ins)

    def _with_own_loss(self, network: Any) -> Any:
        return self._call

    def _compiled(self, model: Any) -> Any:
        return model

    def unsharded_model(self) -> Module:
        if self._skeleton is None:
            raise PolytrainError(
                "The model cannot be copied. Load the run into an unsharded one, and export that."
            )
        model = copy.deepcopy(self._skeleton)
        now = {place.path: place.tensor for place in placing.places(self._built.root)}
        for places in placing.by_tensor(model):
            if isinstance(old := places[0].tensor, Parameter):
                new: Tensor = Parameter(torch.zeros_like(old, device="cpu"), old.requires_grad)
            else:
                new = now[places[0].path].to("cpu", copy=True)
            for place in places:
                setattr(place.module, place.key, new)
        return model

    # Steps.

    def _may_branch(self) -> bool:
        return False

    def train_step(self, batch: Batch, rates: Sequence[float], phase: str | None) -> None:
        assert self._lockstep is not None
        self._lockstep.help_others()
        self._model_parts.root.reshard()
        self._watched.require_untouched()
        self._lockstep.is_in_step = True
        try:
            super().train_step(batch, rates, phase)
        except BaseException:
            self._model_parts.reset()
            self._model_parts.require_unchanged()
            raise
        finally:
            self._lockstep.is_in_step = False

    def _run(self, model: Any, inputs: Tree) -> Tree:
        assert self._lockstep is not None
        is_training = self._lockstep.is_in_step
        is_first = is_training and not self._has_run and self.program.compile is not True
        self._has_run |= is_training
        try:
            with (
                self._same_order(None) if is_training and self._calls is None else nullcontext(),
                misuse.FirstPass() if is_first else nullcontext(),
            ):
                outputs = super()._run(model, inputs)
            if not is_training:
                self._model_parts.require_unchanged()
            return outputs
        except Exception as error:
            self._model_parts.reset()
            if "DTensor" in str(error):
                raise PolytrainError(misuse.OUTSIDE_ITS_BLOCK) from error
            raise
        finally:
            if not is_training:
                self._model_parts.root.reshard()

    def _same_order(self, call: Any) -> AbstractContextManager[None]:
        assert self._lockstep is not None
        return self._lockstep.same_order((self._trained_phase, call), self._vote)

    @contextmanager
    def _part_scope(self, key: Any, valid: bool) -> Iterator[None]:
        """Between the parts, all replicas run on the same batch."""
        is_checked = key is not None and self._calls is not None
        with super()._part_scope(key, valid), self._same_order(key) if is_checked else nullcontext():
            yield

    def _links(self) -> Links:
        return super()._links()._replace(is_sharded=True)

    def _accumulate(
        self, shards: list[Shard], totals: Weights, backward: Callable[[Tensor, bool], None] | None = None
    ) -> dict[str, Tensor]:
        for name in self._shards:
            self._built.tensors[name].grad = None
        self._used_shards: set[int] = set()
        return super()._accumulate(shards, totals, backward)

    def _backward(self, loss: Tensor, is_last: bool) -> None:
        if placing.local(loss) is not loss:
            raise PolytrainError(misuse.OUTSIDE_ITS_BLOCK)
        self._model_parts.reached.clear()
        super()._backward(loss, is_last)
        if self._valid:
            self._used_shards |= self._model_parts.reached

    def _finish_sums(self) -> None:
        """FSDP has summed the sharded gradients, after each micro-batch, so that no whole one is ever kept."""
        self._model_parts.require_unchanged()
        trained, tensors = self._update.parameters, self._built.tensors
        sharded = {name: tensors[name] for name in trained if name in self._shards}
        for name, own in sharded.items():
            trained[name].grad = None if own.grad is None else placing.local(own.grad)
        used = {id(trained[name]) for name, own in sharded.items() if id(own) in self._used_shards}
        if any(id(own) in self._used_shards and own.grad is None for own in sharded.values()):
            raise PolytrainError(
                "FSDP did not see the model's outputs, so it summed no gradient. Return tensors, or tuples, dicts or "
                "dataclasses of them, and do not change them in place."
            )
        if self._native and sharded:
            if not REDUCES_UNUSED:
                self._require_same_used([name for name, own in sharded.items() if own.grad is not None])
            self._drop_unused([trained[name] for name in sharded], used)
        if whole := [own for name, own in trained.items() if name not in sharded]:
            self._sum_gradients(whole)

    def _require_same_used(self, names: list[str]) -> None:
        """An older FSDP sums whichever gradients each replica has."""
        if any(own != names for own in self.gather(names)):
            raise PolytrainError(
                f"The replicas used different weights in this step, which FSDP in torch {torch.__version__} cannot sum. "
                'Upgrade torch, or use strategy="ddp".'
            )

    # State.

    def _settle(self) -> None:
        self._model_parts.root.reshard()
        self._watched.require_untouched()
        super()._settle()

    def shard_rows(self, name: str) -> range | None:
        return self._layout.rows.get(name)

    def weight_shards(self, names: Sequence[str] | None = None) -> dict[str, Any]:
        return self._layout.as_shards(super().weights(names))

    def weights(self, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        assert self._lockstep is not None
        names = list(of_model(self._built.tensors)) if names is None else names
        whole = super().weights([name for name in names if name not in self._shards])
        return {
            name: whole[name] if name in whole else arrays.to_host(self._lockstep.whole_weight(name))
            for name in names
        }

    def set_weights(self, values: Mapping[str, np.ndarray]) -> None:
        super().set_weights(self._layout.own_rows(values))
        if self._unset:
            self._unset -= {own for name in values for own in (name, *self.program.entries[name].aliases)}

    def optimizer_state(self) -> dict[str, np.ndarray]:
        return self._layout.as_shards(super().optimizer_state())

    def set_optimizer_state(self, values: Mapping[str, np.ndarray]) -> None:
        super().set_optimizer_state(self._layout.own_rows(values))

    def new_average(self) -> Average:
        if spectral.is_used(self._built.root):
            raise PolytrainError('An average under spectral norm needs whole weights. Use strategy="ddp".')
        return updating.ShardedAverage(self._update.tensors, self._layout)

    def gather(self, value: Any) -> list[Any]:
        if self._lockstep is not None:
            self._lockstep.help_others()
        return super().gather(value)

    def broadcast(self, value: Any) -> Any:
        if self._lockstep is not None:
            self._lockstep.help_others()
        return super().broadcast(value)

    def describe(self) -> dict[str, Any]:
        parts = getattr(self, "_model_parts", None)
        return super().describe() | {"shards": self.shard_count, "blocks": len(parts.units) - 1 if parts else 0}
