"""torch's FSDP2."""

import socket
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch.nn import Module

from polytrain.data.loading.batch import Batch
from polytrain.errors import PolytrainError, require_choice, require_count
from polytrain.nn import twins
from polytrain.step.options import Device
from polytrain.step.program import CUDA_GRAPHS
from polytrain.step.strategies.capabilities import T
from polytrain.utils.sharding import ArrayShard
from polytrain.utils.weight_names import of_model
from polytrain_keras import is_a
from polytrain_torch import accelerators, arrays, updates
from polytrain_torch.copies import DeviceAverage
from polytrain_torch.native import spectral
from polytrain_torch.sharding import updating
from polytrain_torch.sharding.lockstep import Lockstep
from polytrain_torch.sharding.step import ShardedForward, ShardedStep
from polytrain_torch.sharding.weights import ShardedWeights, ShardingOptions
from polytrain_torch.step.forward import Forward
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
    _weights: ShardedWeights
    _lockstep: Lockstep | None = None

    def __init__(
        self,
        *,
        blocks: Sequence[type | str] | None = None,
        shard_over: int | str = "all",
        activation_checkpointing: bool = False,
        init: Callable[[Module], object] | None = None,
        process_group_backend: str | None = None,
        timeout: float = 1800,
    ) -> None:
        super().__init__(process_group_backend, timeout)
        if isinstance(shard_over, str):
            require_choice("value of shard_over", shard_over, ["all", "host"])
        else:
            require_count("shard_over", shard_over)
        blocks = [blocks] if isinstance(blocks, (str, type)) else blocks
        self._shard_over, self._options = shard_over, ShardingOptions(blocks, activation_checkpointing, init)

    def _join(self, device: Device) -> accelerators.CPU:
        chosen, program = super()._join(device), self.program
        obstacles = {
            "a Keras model": self._native and is_a(self._native.root, "Layer"),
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

    def _place(self) -> twins.Built:
        if self._lockstep is None:
            self._weights = ShardedWeights(self.program, self.device, self._options, self)
        else:
            self._weights.require_same_parameters()
        return self._weights.built

    def _new_forward(self) -> Forward:
        weights, built = self._weights, self.built
        if self._lockstep is None:
            self._lockstep = weights.finish(self._peers.host)
        update = updates.choose(
            self.program, twins.Built(built.modules, weights.for_update()), self._accelerator
        )
        update.use(updating.ShardedKernels(self.device, weights.shards, weights.model.shard_group))
        network = weights.network
        return ShardedForward(
            self.program, built, update, self._accelerator, self._placement, network, network, self, weights
        )

    def _new_step(self, forward: Forward) -> ShardedStep:
        step = ShardedStep(forward, self._randomness, self, self._peers)
        if self.program.auto_accumulate is not None:
            self._weights.model.before_each_collective(step.vote)
        return step

    def train_step(self, batch: Batch, rates: Sequence[float], phase: str | None) -> None:
        with self._weights.in_step():
            super().train_step(batch, rates, phase)

    def initialise(self) -> None:
        if self._lockstep is not None and self._weights.first_values.unset:
            self._before_access()
            self._weights.first_values.draw_unset(self._weights.model.units, self.program.seed, self.rank == 0)

    def unsharded_model(self) -> Module:
        return self._weights.unsharded()

    def _before_access(self) -> None:
        self._weights.reshard()
        super()._before_access()

    def shard_rows(self, name: str) -> range | None:
        return self._weights.layout.rows.get(name)

    def weight_shards(self, names: Sequence[str] | None = None) -> dict[str, np.ndarray | ArrayShard]:
        return self._weights.layout.as_shards(super().weights(names))

    def weights(self, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        names = list(of_model(self.built.tensors)) if names is None else names
        whole = super().weights([name for name in names if name not in self._weights.shards])
        gathered = self._weights.lockstep.whole_weight
        return {name: whole[name] if name in whole else arrays.to_host(gathered(name)) for name in names}

    def set_weights(self, values: Mapping[str, np.ndarray]) -> None:
        super().set_weights(self._weights.layout.local_rows(values))
        if unset := self._weights.first_values.unset:
            unset -= {path for name in values for path in (name, *self.program.entries[name].aliases)}

    def optimizer_state(self) -> dict[str, np.ndarray]:
        return self._weights.layout.as_shards(super().optimizer_state())

    def set_optimizer_state(self, values: Mapping[str, np.ndarray]) -> None:
        super().set_optimizer_state(self._weights.layout.local_rows(values))

    def new_average(self) -> DeviceAverage:
        if spectral.is_used(self.built.root):
            raise PolytrainError('An average under spectral norm needs whole weights. Use strategy="ddp".')
        return updating.ShardedAverage(self._update.tensors, self._weights.layout)

    def gather(self, value: T) -> list[T]:
        if self._lockstep is not None:
            self._lockstep.help_others()
        return super().gather(value)

    def broadcast(self, value: T) -> T:
        if self._lockstep is not None:
            self._lockstep.help_others()
        return super().broadcast(value)

    def describe(self) -> dict[str, object]:
        blocks = 0 if self._lockstep is None else len(self._weights.model.units) - 1
        return super().describe() | {"shards": self.shard_count, "blocks": blocks}
