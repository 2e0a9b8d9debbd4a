"""TensorFlow's part in splitting the model's calls, as `polytrain.step.whole_batch.replica.Replica` describes."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from polytrain.errors import PolytrainError
from polytrain.losses.model_loss import ModelLoss
from polytrain.nn.twins import Built
from polytrain.step.program import Program
from polytrain.step.rollback import weights_of
from polytrain.step.whole_batch.intercepting import Interception
from polytrain.step.whole_batch.pieces import DIFFERENTIATES
from polytrain.step.whole_batch.replica import AnyLayer, Form, PartCall, Replay
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_keras import with_mask_of
from polytrain_keras.replica import ReplicaWithMasks, layer_calls
from polytrain_tf import precision, variables
from polytrain_tf.native.modules import ModuleModel
from polytrain_tf.step.forward_pass import ForwardPass
from polytrain_tf.translation.model import TranslatedModel


class ReplicaCallbacks(NamedTuple):
    """What the step does for its replica."""

    summed: Callable[[tf.Tensor], tf.Tensor]
    pool_moments: Callable[[bool], None]
    """Tells synchronised batch norm whether the rows that come next count."""
    parameters: list[tf.Variable]


def interception(program: Program, built: Built) -> Interception:
    if isinstance(built, TranslatedModel):
        # With its loss, the model is one graph.
        return Interception({} if isinstance(program.loss, ModelLoss) else {"": built}, "forward")
    if calls := layer_calls(built):
        return Interception(calls.layers(program.parts), "__call__")
    if isinstance(built, ModuleModel):
        found = built.root._flatten(predicate=lambda part: isinstance(part, tf.Module), with_path=True)
        parts = {".".join(map(str, path)): part for path, part in found}
        return Interception({"": built.root} | parts, "__call__")
    return Interception(built.modules, "__call__")


def noted_pass(program: Program, built: Built) -> Callable[[], None]:
    """Gives what brings back a replica's results in the model's attributes, which all of one process write to."""
    is_opaque = program.objective.is_opaque or program.whole_batch.is_opaque
    rollback, calls = program.rollback(built.root) if is_opaque else None, layer_calls(built)
    last_pass = calls.model.last_pass if calls else None

    def bring_back() -> None:
        if rollback is not None:
            rollback.restore()
        if calls and last_pass:
            calls.model.last_pass = last_pass

    return bring_back


class TensorFlowReplica(ReplicaWithMasks):
    """For one trace of a step. Without `links`, it has no tape and no other replicas, as in a trial."""

    keeps_first = False

    def __init__(
        self,
        program: Program,
        built: Built,
        current_pass: ForwardPass,
        index: int,
        links: ReplicaCallbacks | None,
    ) -> None:
        self._program, self._built, self._pass, self._links = program, built, current_pass, links
        self.index, self._keras = index, layer_calls(built)
        self.takes_pieces = self._keras is None
        self.tape: tf.GradientTape | None = None
        self._graph = tf.compat.v1.get_default_graph()
        names = built.changing_buffers() if isinstance(built, TranslatedModel) else built.running_statistics()
        self._statistics = [built.tensors[name] for name in names]
        self._calls: dict[object, _Parts] = {}

    def mode_of(self, module: AnyLayer) -> object:
        return self._built.phase, self._keras and self._keras.mode()

    def ignored(self, module: AnyLayer) -> set[int]:
        return weights_of(module) | set(map(id, self._statistics))

    def summed(self, x: tf.Tensor) -> tf.Tensor:
        # Not every collective takes int32 on every device.
        total = self._in_turn(x if x.dtype.is_floating else tf.cast(x, tf.int64))

        def backward(gradient: tf.Tensor) -> tf.Tensor:
            if self.tape is not None and self.tape._recording:
                raise PolytrainError(DIFFERENTIATES)
            return gradient

        guarded = tf.custom_gradient(lambda value: (tf.identity(value), backward))(total)
        return tf.ensure_shape(tf.cast(guarded, x.dtype), x.shape)

    def _in_turn(self, x: tf.Tensor) -> tf.Tensor:
        """The sum. The other replicas of this process run while it waits for that."""
        assert self._links is not None
        if len(tf.distribute.get_strategy().extended.worker_devices) == 1:
            return self._links.summed(x)
        bring_back, total = noted_pass(self._program, self._built), self._links.summed(x)
        bring_back()
        return total

    def exchange(
        self, forms: list[list[Form]], sizes: Sequence[Sequence[int]], rows: int | None
    ) -> list[list[list[Form]]]:
        replicas = range(len(sizes[0]))
        if not tf.executing_eagerly():
            return [[[_scaled(form, rows, row[at]) for form in forms[0]] for row in sizes] for at in replicas]
        text = np.frombuffer(json.dumps(forms).encode(), np.uint8)
        lengths = self.summed(tf.constant([len(text) * (at == self.index) for at in replicas])).numpy()
        texts = np.zeros((len(lengths), lengths.max()), np.int64)
        texts[self.index, : len(text)] = text
        texts = self.summed(tf.constant(texts)).numpy().astype(np.uint8)
        return [json.loads(row[:length].tobytes()) for row, length in zip(texts, lengths, strict=True)]

    def can_split(self) -> bool:
        return tf.compat.v1.get_default_graph() is self._graph

    def can_try(self) -> bool:
        return self._links is None and tf.executing_eagerly()

    def is_fatal(self, error: Exception) -> bool:
        return isinstance(error, (tf.errors.ResourceExhaustedError, MemoryError))

    def replay(self, module: AnyLayer) -> Callable[..., AbstractContextManager[Callable[[], bool]]]:
        current, half_type = self._pass, self._program.precision.half_type
        seed, draws, on_keras = current.seed, current.draws, self._keras and self._keras.replay(module)
        model: Any = self._built

        @contextmanager
        def replayed(training: bool | None = None) -> Iterator[Callable[[], bool]]:
            now, current.seed, current.draws = (current.seed, current.draws, current.pool), seed, draws
            try:
                if on_keras:
                    with model.mixed(half_type), model.choosing_kernels(), on_keras(training) as more:
                        yield more
                else:
                    with precision.autocast(half_type), self._statistics_kept():
                        yield bool
            finally:
                current.seed, current.draws, current.pool = now

        return replayed

    @contextmanager
    def _statistics_kept(self) -> Iterator[None]:
        before = list(map(tf.identity, self._statistics))
        yield
        for variable, value in zip(self._statistics, before, strict=True):
            variables.assign_here(variable, value)

    @contextmanager
    def trying(self, module: AnyLayer, training: bool | None, gradients: bool) -> Iterator[Callable[[], bool]]:
        built, mode = self._built, self._built.training
        try:
            built.set_mode(mode if training is None else training, built.phase)
            with self.replay(module)(training) as has_changed_more:
                yield has_changed_more
        finally:
            built.set_mode(mode, built.phase)

    def run(
        self,
        module: AnyLayer,
        call: PartCall,
        leaves: list[Tree],
        key: object,
        valid: bool,
        replay: Replay | None,
    ) -> Tree:
        parts = self._calls.setdefault(key, _Parts())
        is_again = replay is not None and self.tape is not None
        with self.tape.stop_recording() if is_again and self.tape else nullcontext():
            outputs = self._part(call, _after(parts.earlier, leaves), valid)
        parts.earlier = list(filter(_has_gradient, tree.leaves(outputs)))
        if not (replay and is_again and self._links and parts.earlier):
            return outputs
        inputs, parameters = list(filter(_has_gradient, leaves)), self._links.parameters
        constants = [tf.stop_gradient(result) for result in parts.earlier]
        parts.count += 1

        def backward(*gradients: tf.Tensor) -> list[tf.Tensor | None]:
            dense = list(map(tf.convert_to_tensor, gradients))
            given = _after([*dense, *parts.earlier], leaves)
            with tf.GradientTape(watch_accessed_variables=False) as tape, replay():
                tape.watch(sources := [*filter(_has_gradient, given), *parameters])
                again = list(filter(_has_gradient, tree.leaves(self._part(call, given, valid))))
            found = tree.map_leaves(tf.convert_to_tensor, list(tape.gradient(again, sources, dense)))
            of_parameters = parts.add(found[len(inputs) :])
            parts.earlier = tree.leaves([found[: len(inputs)], parts.sums])
            return [*found[: len(inputs)], *of_parameters]

        @tf.custom_gradient
        def linked(*sources: tf.Tensor) -> tuple[list[tf.Tensor], object]:
            return list(map(tf.identity, constants)), backward

        links = iter(linked(*map(tf.convert_to_tensor, (*inputs, *parameters))))
        return tree.map_leaves(lambda x: with_mask_of(x, next(links)) if _has_gradient(x) else x, outputs)

    def _part(self, call: PartCall, leaves: list[Tree], valid: bool) -> Tree:
        pool = self._pass.pool
        if self._links is not None:
            self._links.pool_moments(valid)
        try:
            return call(leaves)
        finally:
            self._pass.pool = pool


class _Parts:
    """Those of one call. It adds up their gradients as they come, where a tape would keep them all until the end."""

    def __init__(self) -> None:
        self.count = self._added = 0
        self.earlier: list[tf.Tensor] = []
        """What the last one gave. Unordered, a graph would run them all at once, and need the memory of all."""
        self.sums: list[tf.Tensor | None] = []

    def add(self, gradients: list[tf.Tensor | None]) -> list[tf.Tensor | None]:
        """Returns the sums with the last part, and else nothing."""
        before = self.sums if self._added else [None] * len(gradients)
        self.sums = [
            b if a is None else a if b is None else a + b for a, b in zip(before, gradients, strict=True)
        ]
        self._added = (self._added + 1) % self.count
        return [None] * len(gradients) if self._added else self.sums


def _after(earlier: list[tf.Tensor], leaves: list[Tree]) -> list[Tree]:
    """Copies of the tensors, which a graph makes only once `earlier` are computed."""
    with tf.control_dependencies([tf.group(earlier)] if earlier and not tf.executing_eagerly() else []):
        return [with_mask_of(leaf, tf.identity(leaf)) if tf.is_tensor(leaf) else leaf for leaf in leaves]


def _has_gradient(leaf: Tree) -> bool:
    return tf.is_tensor(leaf) and leaf.dtype.is_floating


def _scaled(form: Form, rows: int | None, other_rows: int) -> Form:
    """A graph cannot ask the other replicas, so a result's length must be in proportion to its call's rows."""
    if form is None or rows is None:
        return form and (other_rows, *form[1:])
    if form[0] % rows:
        raise PolytrainError(
            f"A call of the model on {rows} rows gives {form[0]}, which a graph cannot join over replicas. Set "
            "compile=False."
        )
    return (form[0] // rows * other_rows, *form[1:])
