"""Training on one device, and the calls that the other strategies spread over replicas."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain import seeding, tree
from polytrain.data.batch import Batch, Held, Shard
from polytrain.errors import PolytrainError
from polytrain.hardware import Device
from polytrain.native import keras
from polytrain.native.models import NativeModel
from polytrain.nn import statistics, twins
from polytrain.program import CUDA_GRAPHS, Program
from polytrain.protocols import Moments, Scored, StepValues
from polytrain.tree import Tree
from polytrain_tf import devices, layers, variables
from polytrain_tf.joining import Joined, JoinedSteps
from polytrain_tf.step import AllReduce, ReplicaStep, Unread
from polytrain_tf.tracing import Traced
from polytrain_tf.updates import KerasUpdate

# Up to these numbers of weights and of input values, a call costs as much as a step, so steps share one.
_SMALL_MODEL, _SMALL_BATCH = 2**17, 2**13


class SingleDevice:
    backend = "tf"
    rank, processes, local_replicas, static_shapes = 0, 1, 1, False
    _all_reduce: AllReduce | None = None

    def setup(self, program: Program) -> None:
        if hasattr(self, "program"):
            raise PolytrainError(f"This {type(self).__name__} already serves a Trainer. Make one for each.")
        self.program = program
        if program.compile == CUDA_GRAPHS or program.precision.engine is not None:
            option = program.precision.engine or program.compile
            raise PolytrainError(f"{option} belongs to torch. Use that backend, or compile=True for XLA.")
        devices.configure(program.device)
        self.devices = self._join(program.device)
        if program.is_built:
            self._build()

    def build_for(self, inputs: Tree) -> None:
        assert isinstance(self.program.model, NativeModel)
        self.program.model.build(inputs)
        self._build()

    def _build(self) -> None:
        program, factory = self.program, layers.Factory(on_accelerator="CPU" not in self.devices[0])
        model: Any = program.model
        with self._scope():
            if isinstance(program.model, NativeModel):
                model.place(program, self._all_reduce is not None)
                self._built: twins.Built = model
            else:
                self._built = twins.build(model, factory, program.seed, program.dtype)
            self._step = ReplicaStep(program, self._built, factory.current_pass, self._all_reduce)
        for update in self._step.updates.values():
            if isinstance(update, KerasUpdate):
                update.build()
        self._pass, self._is_random = factory.current_pass, self._built.is_random()
        self._begin, self._advance = self._traced(self._trace_begin), self._traced(self._trace_advance)
        self._evaluate, self._observe = self._traced(self._trace_evaluate), self._traced(self._trace_observe)
        self._unread: list[list[Unread] | Joined] = []
        self._joined = JoinedSteps(self._trace_advance, self._traced, program.dtype, self._unread)
        self._held = Held(self._on_devices)
        self._always_joins = program.compile is True or self.static_shapes
        is_small = sum(math.prod(entry.shape) for entry in program.entries.values()) <= _SMALL_MODEL
        # A hook could look at a native model without the strategy's knowing.
        is_plain = program.compile is None and self._all_reduce is None and not isinstance(model, NativeModel)
        self._may_join = program.accumulate == 1 and (self._always_joins or (is_small and is_plain))

    @property
    def built(self) -> twins.Built:
        return self._built

    @property
    def native(self) -> Any:
        self._joined.flush()
        self._built.set_mode(False, self._built.phase)
        return self._built.root

    def train_step(self, batch: Batch, rates: Sequence[float], phase: str | None) -> None:
        """One call of one graph. With accumulation, one for the totals and one for each micro-batch."""
        joins = self._may_join and (self._always_joins or _is_small(batch))
        if not joins:
            self._joined.flush()
        if batch.repeats and not joins:
            batch = batch._replace(shards=self._held(batch))
        carries: list[Any] = [None] * self.local_replicas
        rows = batch.rows if batch.rows_are_exact else None
        if len(batch.shards) > 1:
            by_replica = list(zip(*batch.shards, strict=True))
            live = tuple(tuple(shard.live for shard in shards) for shards in by_replica)
            carries = self._begin((rows, live), [[shard.targets for shard in shards] for shards in by_replica])
        for number, shards in enumerate(batch.shards):
            last_rates = np.array(rates, self.program.dtype) if number == len(batch.shards) - 1 else None
            arrays = [
                (
                    carries[replica],
                    shard.inputs,
                    shard.targets,
                    self._seed(batch.step, number, replica),
                    last_rates,
                )
                for replica, shard in enumerate(shards)
            ]
            static = phase, rows, tuple([shard.live for shard in shards])
            if joins:
                self._joined.add(static, arrays)
                return
            carries = self._advance(static, arrays)
        self._unread.append(carries)

    def _on_devices(self, batch: Batch) -> list[list[Shard]]:
        def moved(shard: Shard, device: str) -> Shard:
            with tf.device(device):
                return Shard(*tree.map_leaves(tf.identity, shard[:2]))._replace(live=shard.live)

        return [list(map(moved, shards, self.devices)) for shards in batch.shards]

    def _seed(self, step: int, micro_batch: int, local_replica: int) -> np.ndarray | None:
        if not self._is_random:
            return None
        seed = seeding.model_seed(
            self.program.seed, step, micro_batch, self.rank * self.local_replicas + local_replica
        )
        # XLA takes int32 seeds. The second half leaves room to count the draws of a pass.
        return np.array([seed >> 32, seed & (2**30 - 1)], np.int32)

    def _trace_begin(
        self, static: tuple[int | None, Sequence[Sequence[bool]]], targets: Sequence[Tree]
    ) -> list[Tree]:
        rows, live = static
        return self._on_replicas(partial(self._step.begin, rows=rows), targets, live)

    def _trace_advance(
        self, static: tuple[str | None, int | None, Sequence[bool]], arrays: Sequence[Tree]
    ) -> list[Tree]:
        phase, rows, live = static
        self._built.set_mode(True, phase)

        def advance(own: Tree, is_live: bool) -> Tree:
            carry, inputs, targets, seed, rates = own
            carry = carry or self._step.begin([targets], [is_live], rows)
            if self.program.step is not None:
                return self._step.take_turns(carry, (inputs, targets), is_live, seed, rates)
            carry = self._step.accumulate(carry, inputs, targets, is_live, seed)
            return carry if rates is None else self._step.finish(carry, rates)

        results = self._on_replicas(advance, arrays, live)
        for update in self._step.updates.values():
            update.after_replicas()
        return results

    def native_rates(self, optimizer: str) -> list[float]:
        self._joined.flush()
        update = self._step.updates[optimizer]
        assert isinstance(update, KerasUpdate)
        return update.keras.last_rates()

    def read_steps(self) -> list[StepValues]:
        self._joined.flush()
        steps = [
            step for call in self._unread for step in (call.read() if isinstance(call, Joined) else [call])
        ]
        self._unread.clear()
        values = []
        for replicas in steps:
            terms, norm, scale = replicas[0]
            totals = {term: sum([float(own[0][term]) for own in replicas]) for term in terms}
            values.append(StepValues(totals, float(norm), None if scale is None else float(scale)))
        return values

    def eval_step(self, shards: Sequence[Shard], phase: str | None) -> list[Scored]:
        self._joined.flush()
        return _to_host(self._evaluate((phase, True), [shard[:2] for shard in shards]))

    def predict_step(self, inputs: Sequence[Tree], phase: str | None) -> list[Tree]:
        self._joined.flush()
        return _to_host(self._evaluate((phase, False), [(each, None) for each in inputs]))

    def score(self, outputs: Tree, targets: Tree) -> Scored:
        # Eagerly, as each input may have a shape of its own.
        return _to_host(self.program.score(*tree.map_leaves(tf.constant, (outputs, targets))))

    def _trace_evaluate(self, static: tuple[str | None, bool], pairs: Sequence[Tree]) -> list[Tree]:
        phase, scoring = static
        self._built.set_mode(False, phase)
        outputs = self._forward_each([inputs for inputs, _ in pairs])
        return [
            self.program.score(own, pair[1]) if scoring else own
            for own, pair in zip(outputs, pairs, strict=True)
        ]

    def probe(self, inputs: Tree, phase: str | None) -> Tree:
        self._joined.flush()
        self._built.set_mode(False, phase)
        with twins.blaming_layers(self._built, inputs), tf.device(self.devices[0]):
            return _to_host(self._step.forward(tree.map_leaves(tf.constant, inputs)))

    def batch_moments(self, inputs: Tree, phase: str | None) -> list[tuple[str, Moments]]:
        self._joined.flush()
        if isinstance(self._built, keras.KerasModel):
            raise PolytrainError(keras.NO_PRECISE_NORM)
        return _to_host(self._observe(phase, inputs))

    def _trace_observe(self, phase: str | None, inputs: Tree) -> list[tuple[str, Moments]]:
        names = {id(layer): name for name, layer in self._built.batch_norms().items()}
        seen: list[tuple[str, Moments]] = []

        def observe(layer: Any, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            mean, variance = statistics.moments(x)
            seen.append((names[id(layer)], Moments(statistics.values_per_channel(x), mean, variance)))
            return mean, variance

        self._built.set_mode(False, phase)
        self._pass.observe = observe
        try:
            with tf.device(self.devices[0]):
                self._step.forward(inputs)
        finally:
            self._pass.observe = None
        return seen

    def weights(self, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        self._joined.flush()
        tensors = self._built.tensors
        return variables.read(tensors if names is None else {name: tensors[name] for name in names})

    def set_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._joined.flush()
        variables.write(self._built.tensors, arrays)

    def optimizer_state(self) -> dict[str, np.ndarray]:
        self._joined.flush()
        return self._step.optimizer_state()

    def set_optimizer_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._joined.flush()
        self._step.set_optimizer_state(arrays)

    def new_average(self) -> variables.Average:
        self._joined.flush()
        return variables.Average(self._built.tensors, self.devices[0], self.program.dtype, self._joined.flush)

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def broadcast(self, value: Any) -> Any:
        return value

    @contextmanager
    def profile(self, folder: Path) -> Iterator[None]:
        self._joined.flush()
        with tf.profiler.experimental.Profile(str(folder)):
            yield
            self._joined.flush()

    def peak_memory(self) -> int | None:
        return (
            tf.config.experimental.get_memory_info(self.devices[0])["peak"]
            if "GPU" in self.devices[0]
            else None
        )

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, tf.errors.ResourceExhaustedError)

    def describe(self) -> dict[str, Any]:
        return {
            "backend": self.backend,
            "tensorflow": tf.__version__,
            "strategy": type(self).__name__,
            "devices": self.devices * self.processes,
        }

    # What a strategy with several replicas replaces.

    def _join(self, device: Device) -> list[str]:
        """The devices of this process's replicas."""
        return [devices.choose(device)]

    def _scope(self) -> AbstractContextManager[Any]:
        return tf.device(self.devices[0])

    def _traced(self, function: Callable[[Any, Tree], Tree]) -> Traced:
        return Traced(function, eager=self.program.compile is False, xla=bool(self.program.compile))

    def _on_replicas(
        self, function: Callable[[Tree, Any], Tree], arrays: Sequence[Tree], static: Sequence[Any]
    ) -> list[Tree]:
        """`function(arrays[r], static[r])` on each local replica `r`."""
        with self._scope():
            return [function(arrays[0], static[0])]

    def _forward_each(self, inputs: Sequence[Tree]) -> list[Tree]:
        """The model's outputs, for up to one batch on each local replica."""
        return self._on_replicas(lambda own, _: self._step.forward(own), inputs, [None] * len(inputs))


def _is_small(batch: Batch) -> bool:
    """Images are left out, as their convolutions take long enough whatever their size."""
    leaves = tree.leaves(batch.shards[0][0].inputs)
    return all(leaf.ndim <= 2 for leaf in leaves) and sum(leaf.size for leaf in leaves) <= _SMALL_BATCH


def _to_host(results: Tree) -> Tree:
    return tree.map_leaves(lambda leaf: np.asarray(leaf.numpy()) if tf.is_tensor(leaf) else leaf, results)
