"""The table of operators, and what one of them may ask about the call that it serves."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from polytrain.nn.graph import CHECK_QUANTILE, Node
from polytrain_tf import precision
from polytrain_tf.step.forward_pass import ForwardPass
from polytrain_tf.translation.values import Value, as_shape, plain, typed

Rule = TypeVar("Rule", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}
"""By ATen's name, with or without an overload. What is listed here is not decomposed."""


class _Current(threading.local):
    node: Node
    pass_: ForwardPass
    on_accelerator: bool
    is_checking: bool
    synchronised: Callable[[str], bool]

    @property
    def dtype(self) -> tf.DType:
        """Of the result."""
        assert self.node.result is not None
        return precision.available(self.node.result.dtype)


current = _Current()


def laid_out(names: str) -> Callable[[Rule], Rule]:
    """Lists a function that takes and gives `Value`s."""

    def listed(function: Rule) -> Rule:
        OPERATORS.update(dict.fromkeys(names.split(), function))
        return function

    return listed


def operator(names: str) -> Callable[[Rule], Rule]:
    """Lists a function that takes and gives tensors in torch's order of axes."""

    def listed(function: Rule) -> Rule:
        laid_out(names)(lambda *arguments: function(*plain(arguments)))
        return function

    return listed


def pointwise(
    names: str, operands: int = 1, dtype: Callable[..., tf.DType] | None = None
) -> Callable[[Rule], Rule]:
    """Lists a function whose first `operands` arguments come in one layout and one type, by default the result's."""

    def listed(function: Rule) -> Rule:
        def call(*arguments: Any) -> Value:
            given = arguments[:operands]
            wanted = current.dtype if dtype is None else dtype(*given)
            tensors, order = aligned(given)
            tensors = [None if tensor is None else typed(tensor, wanted) for tensor in tensors]
            return Value(function(*tensors, *arguments[operands:]), order)

        laid_out(names)(call)
        return function

    return listed


def aligned(operands: Any) -> tuple[list[Any], tuple[int, ...]]:
    """The tensors in the layout of the largest, and that layout."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    rank = max(value.rank for value in values)
    order = max(values, key=lambda value: value.elements).with_rank(rank).order

    def fitted(value: Value) -> tf.Tensor:
        is_plain = not value.rank or order == tuple(range(rank))
        return value.plain if is_plain else value.with_rank(rank).laid_out(order)

    tensors = [fitted(operand) if isinstance(operand, Value) else operand for operand in operands]
    if rank > 5 and len(values) > 1:
        # TensorFlow's binary kernels broadcast over five axes at most.
        shape = tf.constant([], tf.int32)
        for tensor in filter(tf.is_tensor, tensors):
            shape = tf.broadcast_dynamic_shape(shape, tf.shape(tensor))
        tensors = [tf.broadcast_to(tensor, shape) if tf.is_tensor(tensor) else tensor for tensor in tensors]
    return tensors, order


def uniform(sizes: Any, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """Numbers from 0 up to 1, which follow from the step's seed."""
    shape, state = as_shape(sizes), current.pass_
    if current.is_checking:
        return tf.fill(shape, typed(CHECK_QUANTILE, dtype))
    if state.seed is None:
        return tf.random.uniform(shape, dtype=dtype)
    state.draws += 1
    return tf.random.stateless_uniform(shape, tf.add(state.seed, [0, state.draws]), dtype=dtype)
