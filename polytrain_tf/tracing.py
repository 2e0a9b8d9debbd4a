"""Traces a function once for each form of its arguments."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain import tree
from polytrain.errors import PolytrainError
from polytrain.tree import Tree

# Graphs are large, and evaluation may meet images of ever new sizes.
_MOST_GRAPHS = 64


class Traced:
    """Calls `function(static, arrays)` as a graph. `static` holds the Python values that the graph depends on.

    A concrete function over flat tensors skips `tf.function`'s inspection of its arguments, which costs as much as a
    small step. AutoGraph is off: portable code has no branch on a value, and errors keep their own tracebacks.
    """

    def __init__(self, function: Callable[[Any, Tree], Tree], eager: bool = False, xla: bool = False) -> None:
        self._function, self._eager, self._xla = function, eager, xla
        self._graphs: OrderedDict[Hashable, tuple[Any, Tree]] = OrderedDict()

    def __call__(self, static: Hashable, arrays: Tree) -> Tree:
        tensors = [tf.constant(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in tree.leaves(arrays)]
        if self._eager:
            return self._function(static, tree.with_leaves(arrays, tensors))
        key = static, tree.signature(arrays)
        if key not in self._graphs:
            self._graphs[key] = self._trace(static, arrays, tensors)
            if len(self._graphs) > _MOST_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        graph, form = self._graphs[key]
        results = iter(graph._call_flat(tensors, graph.captured_inputs))
        return tree.map_leaves(lambda leaf: next(results) if leaf is _TENSOR else leaf, form)

    def _trace(self, static: Hashable, arrays: Tree, tensors: list[tf.Tensor]) -> tuple[Any, Tree]:
        arguments, forms = tree.map_leaves(lambda _: _TENSOR, arrays), []

        def flat(*inputs: tf.Tensor) -> list[tf.Tensor]:
            results = self._function(static, tree.with_leaves(arguments, inputs))
            forms.append(tree.map_leaves(lambda leaf: _TENSOR if tf.is_tensor(leaf) else leaf, results))
            return [tf.convert_to_tensor(leaf) for leaf in tree.leaves(results) if tf.is_tensor(leaf)]

        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
        graph = tf.function(flat, autograph=False, jit_compile=self._xla or None).get_concrete_function(*specs)
        _refuse_products_with_flags(graph.graph)
        return graph, forms[-1]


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


_TENSOR = object()
