"""Traces a function for the first few shapes of its arguments, and then for all at once."""

import re
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain.errors import PolytrainError, warn
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_tf.step import randomness, shapes
from polytrain_tf.step.shapes import EXACT_TRACES, MOST_TRACES, Shapes

# Graphs are large, and evaluation may meet images of ever new sizes.
_MOST_GRAPHS, _MOST_SHAPES = 64, 4096
_NOT_IN_XLA = re.compile(r"No registered '(\w+)' OpKernel for '?XLA.*?\{\{node ([^}]+)")

_TENSOR = object()

Function = Callable[[Any, Tree], Tree]
"""Takes the Python values that a graph depends on, and its tensors."""
_Concrete = tuple[tf.types.experimental.ConcreteFunction, Tree]
"""With the form of its results."""


class Traced:
    """Calls `function(static, arrays)` as a graph. `static` holds the Python values that the graph depends on.

    A concrete function over flat tensors skips `tf.function`'s inspection of its arguments, which costs as much as a
    small step. AutoGraph is off: portable code has no branch on a value, and errors keep their own tracebacks.
    With `may_run_eagerly`, a function that does have such a branch is run without a graph.

    With `relaxes`, sizes that keep changing are left open. A function that cannot be traced so gets a graph for each
    of its first shapes, and runs eagerly on all others.
    """

    def __init__(
        self,
        function: Function,
        *,
        eager: bool = False,
        xla: bool = False,
        device: str | None = None,
        may_run_eagerly: bool = False,
        relaxes: bool = False,
    ) -> None:
        self._function, self.is_eager, self._xla = function, eager, xla
        self._device, self._may_run_eagerly = device, may_run_eagerly
        self._relaxes, self._calls_python = relaxes, False
        self._graphs: dict[Hashable, _Concrete | None] = {}
        """By the arguments' exact shapes, the graph that serves them, or None to run eagerly."""
        self._traces: OrderedDict[Hashable, _Concrete] = OrderedDict()
        self._history: dict[str, list[Shapes]] = {}
        """For each form of the arguments, the shapes that have a graph, of which the first that fits is used."""
        self._failures: dict[tuple[str, bool], str] = {}

    @property
    def runs_python(self) -> bool:
        """Whether the next call may run the user's Python, other than to trace it."""
        return self.is_eager or self._calls_python or not self._traces

    def forget(self) -> None:
        """The function has changed."""
        self._graphs.clear()
        self._traces.clear()

    def history(self) -> dict[str, list[Shapes]]:
        """Graphs for open sizes may round otherwise than exact ones, so an exact resume needs this."""
        return {form: list(known) for form, known in self._history.items()}

    def set_history(self, saved: dict[str, list[Shapes]]) -> None:
        self._history = {form: list(known) for form, known in saved.items()}
        self._graphs.clear()

    def is_early(self, static: Hashable, arrays: Tree) -> bool:
        """Whether these are among the first shapes, which get graphs of their own."""
        _, known, given = self._look_up(static, arrays)
        return given in known[:EXACT_TRACES]

    def _look_up(self, static: Hashable, arrays: Tree) -> tuple[str, list[Shapes], Shapes]:
        types = tree.map_leaves(lambda leaf: f"{leaf.dtype.name}/{len(leaf.shape)}", arrays)
        known, given = self._history.setdefault(form := repr((static, types)), []), _shapes_of(arrays)
        if given not in known and len(known) < EXACT_TRACES:
            known.append(given)
        return form, known, given

    def _graph_for(self, static: Hashable, arrays: Tree) -> _Concrete | None:
        if not self._relaxes:
            return self._kept(static, arrays, repr(tree.signature(arrays)), _shapes_of(arrays))
        form, known, given = self._look_up(static, arrays)
        fitting = [other for other in known if shapes.fits(given, other)]
        for wanted in (*fitting, shapes.relaxed(given, known, True), shapes.relaxed(given, known, False)):
            rows_too = not shapes.is_exact([shape[:1] for shape in wanted])
            if shapes.is_exact(wanted):
                if wanted in known:
                    return self._kept(static, arrays, form, wanted)
            elif (form, rows_too) not in self._failures:
                try:
                    graph = self._kept(static, arrays, form, wanted)
                except Exception as error:  # a fault that is not the sizes' comes again in the exact trace
                    self._failures[form, rows_too] = " ".join(str(error).split())[:200]
                    continue
                known += [wanted] * (wanted not in known)
                return graph
        if len(known) < MOST_TRACES:
            known.append(given)
            return self._kept(static, arrays, form, given)
        cause = next(iter(self._failures.values()), "its shapes differ in too many ways")
        warn(
            f"The batches have more than {MOST_TRACES} shapes, and the model or the loss cannot be traced for unknown "
            f"sizes ({cause}). New shapes run eagerly, and more slowly. Pad to fewer shapes, or read sizes with tf.shape."
        )
        return None

    def _kept(self, static: Hashable, arrays: Tree, form: str, wanted: Shapes) -> _Concrete:
        if (key := (static, form, repr(wanted))) not in self._traces:
            with nullcontext() if shapes.is_exact(wanted) else shapes.refusing_unknown_sizes():
                traced = self._trace(static, arrays, wanted)
            self._traces[key] = traced
            if len(self._traces) > _MOST_GRAPHS:
                self._traces.popitem(last=False)
                self._graphs.clear()
        self._traces.move_to_end(key)
        return self._traces[key]

    def __call__(self, static: Hashable, arrays: Tree) -> Tree:
        tensors = [tf.constant(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in tree.leaves(arrays)]
        if self.is_eager:
            return self._on_device(static, tree.with_leaves(arrays, tensors))
        key = static, tree.signature(arrays)
        if key not in self._graphs:
            if len(self._graphs) > _MOST_SHAPES:
                self._graphs.clear()
            try:
                self._graphs[key] = self._graph_for(static, arrays)
            except randomness.FrozenDraw:
                self._give_up_for_draws()
                return self(static, arrays)
            except tf.errors.OperatorNotAllowedInGraphError:
                if not self._may_run_eagerly:
                    raise
                warn(
                    "The model or the loss branches on a tensor's value in Python, which a graph cannot hold, so it "
                    "runs eagerly and more slowly. Use tf.cond for speed, or set compile=False to silence this."
                )
                self.is_eager = True
                return self(static, arrays)
        if (found := self._graphs[key]) is None:
            return self._on_device(static, tree.with_leaves(arrays, tensors))
        graph, form = found
        with _compiling_for(self._device) if self._xla else nullcontext():
            results = iter(graph._call_flat(tensors, graph.captured_inputs))
        return tree.map_leaves(lambda leaf: next(results) if leaf is _TENSOR else leaf, form)

    def _give_up_for_draws(self) -> None:
        cause = "The model or the loss draws from Python's or NumPy's generator, and a graph would repeat the first draw"
        if not self._relaxes:
            raise PolytrainError(f"{cause}. Draw with tf.random, or leave compile out.") from None
        warn(
            f"{cause}, so it runs eagerly and more slowly. Use tf.random for speed, or set compile=False to silence this."
        )
        self.is_eager = True

    def _on_device(self, static: Hashable, arrays: Tree) -> Tree:
        with nullcontext() if self._device is None else tf.device(self._device):
            return self._function(static, arrays)

    def _trace(self, static: Hashable, arrays: Tree, wanted: Shapes) -> _Concrete:
        arguments, forms = tree.map_leaves(lambda _: _TENSOR, arrays), []

        def flat(*inputs: tf.Tensor) -> list[tf.Tensor]:
            with randomness.refusing_python_draws():
                results = self._on_device(static, tree.with_leaves(arguments, inputs))
            forms.append(tree.map_leaves(lambda leaf: _TENSOR if tf.is_tensor(leaf) else leaf, results))
            return [tf.convert_to_tensor(leaf) for leaf in tree.leaves(results) if tf.is_tensor(leaf)]

        specs = [
            tf.TensorSpec(shape, leaf.dtype) for shape, leaf in zip(wanted, tree.leaves(arrays), strict=True)
        ]
        graph = tf.function(flat, autograph=False, jit_compile=self._xla or None).get_concrete_function(*specs)
        _refuse_products_with_flags(graph.graph)
        self._calls_python |= randomness.calls_python(graph.graph)
        return graph, forms[-1]


@contextmanager
def _compiling_for(device: str | None) -> Iterator[None]:
    """XLA compiles for the device that the call is made on."""
    try:
        with tf.device(device):
            yield
    except tf.errors.InvalidArgumentError as error:
        if not (lacking := _NOT_IN_XLA.search(error.message)):
            raise
        raise PolytrainError(
            f"XLA cannot compile TensorFlow's operation {lacking[1]}, in {lacking[2]}. Leave compile out."
        ) from error


def _shapes_of(arrays: Tree) -> Shapes:
    return [list(leaf.shape) for leaf in tree.leaves(arrays)]


def _refuse_products_with_flags(graph: tf.Graph) -> None:
    """TensorFlow computes `number * flag` in int32 and returns a flag, without a word."""
    for product in graph.get_operations():
        if product.type == "Mul" and [
            reader.outputs[0].dtype for reader in product.outputs[0].consumers() if reader.type == "Cast"
        ] == [tf.bool]:
            sources = [
                factor.op.inputs[0].dtype if factor.op.type == "Cast" else factor.dtype
                for factor in product.inputs
            ]
            if sources.count(tf.bool) == 1:
                raise PolytrainError(
                    "A number is multiplied by a comparison's result, which on TensorFlow gives a flag and not a "
                    "number. Write ops.where(condition, x, 0.0), or cast with ops.astype."
                )
