"""Runs a captured graph with TensorFlow's operators, eagerly or into a graph of its own."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain.errors import PolytrainError
from polytrain.nn.graph import (
    Capturer,
    Graph,
    Node,
    Observed,
    Ref,
    Untranslatable,
    cotangent,
    is_tensor,
    specs_of,
)
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_tf import devices, precision, variables
from polytrain_tf.step.forward_pass import ForwardPass
from polytrain_tf.translation import arithmetic, creation, indexing, layers, reductions, reshaping, spatial  # noqa: F401
from polytrain_tf.translation.table import OPERATORS, current, laid_out
from polytrain_tf.translation.values import Value, plain


@laid_out("python.getitem")
def _item(results: Sequence[Any], at: int) -> Any:
    if at >= len(results) or results[at] is None:
        raise ValueError("only its main result is translated")
    return results[at]() if callable(results[at]) else results[at]


class GraphRunner:
    """Calls torch's functions of one model on TensorFlow's tensors. `weights` are its variables, by name."""

    def __init__(
        self,
        capturer: Capturer,
        weights: Mapping[str, Any],
        pass_: ForwardPass,
        on_accelerator: bool,
        synchronised: Collection[str] = (),
    ) -> None:
        self._capturer, self._weights = capturer, weights
        self._context = pass_, on_accelerator, False, synchronised.__contains__

    def __call__(self, key: Any, function: Callable[..., Tree], *arguments: Tree) -> Tree:
        graph = self._capturer.graph(key, function, specs_of(arguments), OPERATORS)
        current.pass_, current.on_accelerator, current.is_checking, current.synchronised = self._context
        values = _run(graph, self._weights, list(filter(is_tensor, tree.leaves(arguments))))
        for name, new in graph.changes.items():
            variable = self._weights[name]
            variables.assign_here(variable, tf.stop_gradient(values[new.name].laid_out(_order(variable))))
        return plain(_resolved(graph.outputs, values))


def _order(weight: Any) -> Sequence[int]:
    is_kernel = isinstance(weight, tf.Variable) and variables.is_kernel(weight)
    return variables.kernel_axes(len(weight.shape)) if is_kernel else range(len(weight.shape))


def _run(graph: Graph, weights: Mapping[str, Any], inputs: Sequence[tf.Tensor]) -> dict[str, Any]:
    """The value of each of the graph's names."""
    for number, axis, size in graph.limits:
        message = f"The model takes at most {size} along axis {axis}."
        tf.debugging.assert_less_equal(tf.shape(inputs[number])[axis], size, message)
    values: dict[str, Any] = {
        key: Value(tf.convert_to_tensor(weights[name]), _order(weights[name]))
        for key, name in graph.weights.items()
    }
    values |= {
        key: Value(tf.convert_to_tensor(tensor)) for key, tensor in zip(graph.inputs, inputs, strict=True)
    }
    # What follows from constants and whole numbers alone, such as a rotary table, stays in full precision.
    learned = {key for key, value in values.items() if value.dtype.is_floating}
    for key, array in graph.constants.items():
        values[key] = Value(
            tf.constant(array.astype(precision.available(array.dtype).as_numpy_dtype, copy=False))
        )
    constrained = {graph.changes[name].name: weights[name] for name in graph.constrained}
    for node in graph.nodes:
        if any(type(leaf) is Ref and leaf.name in learned for leaf in tree.leaves(node.arguments)):
            learned.add(node.name)
        with nullcontext() if node.name in learned else precision.autocast(None):
            values[node.name] = _call(node, values)
        if (weight := constrained.get(node.name)) is not None:
            new, old = values[node.name].laid_out(_order(weight)), tf.convert_to_tensor(weight)
            values[node.name] = Value(tf.stop_gradient(new) + (old - tf.stop_gradient(old)), _order(weight))
    return values


def _resolved(part: Tree, values: Mapping[str, Any]) -> Tree:
    return tree.map_leaves(lambda leaf: values[leaf.name] if type(leaf) is Ref else leaf, part)


def _call(node: Node, values: Mapping[str, Any]) -> Any:
    current.node = node
    try:
        result = OPERATORS[node.operator](*_resolved(node.arguments, values))
        if node.result is None:
            return result
        value = result if isinstance(result, Value) else Value(result)
        if value.dtype != current.dtype:
            value = value.like(tf.cast(value.stored, current.dtype))
        if not value.stored.shape.is_fully_defined():
            value.stored.set_shape([node.result.shape[dim] for dim in value.order])
        return value
    except (PolytrainError, tf.errors.ResourceExhaustedError):
        raise
    except Exception as error:
        place = f"the module {node.module!r}" if node.module else "the model or its loss"
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise Untranslatable(
            f"TensorFlow cannot run the operator {node.operator} of {place} ({node.line}): {cause}. Check the inputs, "
            'or train with backend="torch".'
        ) from error


def observe(
    graph: Graph,
    weights: Mapping[str, np.ndarray],
    inputs: Sequence[np.ndarray],
    differentiated: Collection[str],
    traces: bool,
    device: str = devices.CPU,
    on_accelerator: bool = False,
) -> Observed:
    current.pass_, current.on_accelerator, current.is_checking = ForwardPass(), on_accelerator, True
    used = {*graph.weights.values(), *differentiated} & weights.keys()
    with tf.device(device), precision.autocast(None), devices.without_tf32():
        tensors = {name: tf.constant(weights[name]) for name in used}
        tensors |= {str(number): tf.constant(array) for number, array in enumerate(inputs)}
        sources = {name: tensors[name] for name in differentiated}
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(list(sources.values()))
            values = _run(graph, tensors, [tensors[str(number)] for number in range(len(inputs))])
            outputs = [
                leaf.plain for leaf in tree.leaves(_resolved(graph.outputs, values)) if isinstance(leaf, Value)
            ]
            scalars = [
                tf.reduce_sum(output * cotangent(output.shape).astype(output.dtype.as_numpy_dtype))
                for output in outputs
                if output.dtype.is_floating
            ]
        gradients = tape.gradient(scalars, sources, unconnected_gradients="zero") if sources else {}
        traced = [node for node in graph.nodes if traces and node.result is not None]
        return Observed(
            [np.asarray(output) for output in outputs],
            {name: np.asarray(values[new.name].plain) for name, new in graph.changes.items()},
            {name: np.asarray(tf.convert_to_tensor(gradient)) for name, gradient in gradients.items()},
            [(node.module, np.asarray(values[node.name].plain)) for node in traced],
        )
