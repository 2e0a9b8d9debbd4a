"""Matrix products, norms, attention and recurrent layers, each kept whole."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import tensorflow as tf

from polytrain.nn import statistics
from polytrain.ops import Tensor
from polytrain_tf import kernels, ops, precision
from polytrain_tf.translation.creation import dropped
from polytrain_tf.translation.table import current, laid_out, operator
from polytrain_tf.translation.values import Value, as_shape, channels_last, size_of, sizes_of, typed

_reshaped = precision.keeping_half(tf.reshape)


def _dense(x: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = True) -> Tensor:
    """As one product of matrices. TensorFlow would make one for each row, and add up their gradients."""
    flat = x if len(x.shape) == 2 else _reshaped(x, as_shape([-1, size_of(x, -1)]))
    y = kernels.biased(precision.product(partial(tf.matmul, transpose_b=transposed), flat, weight), bias)
    return y if flat is x else _reshaped(y, as_shape([*sizes_of(x)[:-1], size_of(y, 1)]))


@laid_out("linear")
def _linear(x: Value, weight: Value, bias: Value | None) -> Value:
    order = (*(dim for dim in x.order if dim != x.rank - 1), x.rank - 1)
    return Value(_dense(x.laid_out(order), weight.plain, bias and bias.plain), order)


def _matrices(x: Value) -> tuple[Tensor, bool]:
    """A stack of matrices, and whether each is stored transposed."""
    swapped = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    return (x.laid_out(swapped), True) if x.order[-1] == x.rank - 2 else (x.plain, False)


@laid_out("matmul mm bmm")
def _product(a: Value, b: Value) -> Tensor:
    if b.rank == 1:
        return _product(a, Value(b.stored[:, None]))[..., 0]
    if a.rank == 1:
        return _product(Value(a.stored[None]), b)[..., 0, :]
    if b.rank == 2 and a.rank > 2:
        weight, transposed = _matrices(b)
        return _dense(a.plain, weight, None, transposed)
    (left, first), (right, second) = _matrices(a), _matrices(b)
    return precision.product(partial(tf.matmul, transpose_a=first, transpose_b=second), left, right)


@laid_out("addmm")
def _affine(added: Value, a: Value, b: Value, beta: float, alpha: float) -> Tensor:
    y = _product(a, b) if alpha == 1 else alpha * _product(a, b)
    return y + (added.plain if beta == 1 else beta * added.plain) if beta else y


def _scaled(y: Tensor, weight: Value | None, bias: Value | None) -> Tensor:
    y = y if weight is None else y * weight.plain
    return y if bias is None else y + bias.plain


@laid_out("native_layer_norm")
def _layer_norm(
    x: Value, sizes: Sequence[Any], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value]:
    first = x.rank - len(sizes)
    order = (*(dim for dim in x.order if dim < first), *range(first, x.rank))
    return (
        Value(
            _scaled(kernels.standardised(x.laid_out(order), list(range(first, x.rank)), eps), weight, bias),
            order,
        ),
    )


@laid_out("native_group_norm")
def _group_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    rows: Any,
    channels: int,
    cells: Any,
    groups: int,
    eps: float,
) -> tuple[Value]:
    image = x.laid_out(channels_last(x.rank))
    grouped = tf.reshape(image, as_shape([rows, cells, groups, channels // groups]))
    y = tf.reshape(kernels.standardised(grouped, [1, 3], eps), as_shape(sizes_of(image)))
    return (Value(_scaled(y, weight, bias), channels_last(x.rank)),)


def _normalised(
    x: Value, mean: Tensor, variance: Tensor, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    scale = _scaled(tf.math.rsqrt(variance + eps), weight, None)
    return Value(_scaled((x.laid_out(channels_last(x.rank)) - mean) * scale, None, bias), channels_last(x.rank))


@laid_out("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> tuple[Value]:
    return (_normalised(x, mean.plain, variance.plain, weight, bias, eps),)


def _batch_statistics(
    x: Value, weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Tensor, Tensor]:
    """The output, the batch's mean and its unbiased variance."""
    image, pool = x.laid_out(channels_last(x.rank)), current.pass_.pool
    if pool is not None and current.synchronised(current.node.module):
        mean, variance, unbiased = pool(image)
        return _normalised(x, mean, variance, weight, bias, eps), mean, unbiased
    statistics.require_several_values(image)
    if x.dtype == tf.float32 and x.rank > 2 and x.shape[1] is not None:
        y, mean, unbiased = kernels.batch_norm(image, weight and weight.plain, bias and bias.plain, eps)
        return Value(y, channels_last(x.rank)), mean, unbiased
    (mean, variance), count = statistics.moments(image), statistics.values_per_channel(image)
    return _normalised(x, mean, variance, weight, bias, eps), mean, variance * (count / (count - 1))


laid_out("_native_batch_norm_legit.no_stats")(
    lambda x, weight, bias, training, momentum, eps: _batch_statistics(x, weight, bias, eps)[:1]
)


@laid_out("_native_batch_norm_legit_functional")
def _batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    training: bool,
    momentum: Any,
    eps: float,
) -> tuple[Any, ...]:
    if not training:
        return _normalised(x, mean.plain, variance.plain, weight, bias, eps), None, None, mean, variance
    y, *found = _batch_statistics(x, weight, bias, eps)
    share = typed(momentum, mean.dtype)
    moved = [old.plain + share * (new - old.plain) for old, new in zip((mean, variance), found, strict=True)]
    return y, None, None, *map(tf.stop_gradient, moved)


@operator("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: Any,
    shares: bool,
) -> Tensor:
    if shares and query.shape[-3] != key.shape[-3]:
        key, value = (tf.repeat(heads, query.shape[-3] // heads.shape[-3], -3) for heads in (key, value))
    drop = (lambda weights: dropped(weights, dropout)[0]) if dropout else None
    return ops.attention(query, key, value, mask, is_causal, scale, drop)


State = tuple[Tensor, ...]


def _lstm(given: Tensor, recurrent: Tensor, state: State) -> State:
    admit, keep, candidate, emit = tf.split(given + recurrent, 4, -1)
    memory = tf.sigmoid(keep) * state[1] + tf.sigmoid(admit) * tf.tanh(candidate)
    return tf.sigmoid(emit) * tf.tanh(memory), memory


def _gru(given: Tensor, recurrent: Tensor, state: State) -> State:
    new, old = tf.split(given, 3, -1), tf.split(recurrent, 3, -1)
    candidate = tf.tanh(new[2] + tf.sigmoid(new[0] + old[0]) * old[2])
    return (candidate + tf.sigmoid(new[1] + old[1]) * (state[0] - candidate),)


_CELLS: dict[str, Callable[[Tensor, Tensor, State], State]] = {
    "lstm": _lstm,
    "gru": _gru,
    "tanh": lambda given, recurrent, state: (tf.tanh(given + recurrent),),
    "relu": lambda given, recurrent, state: (tf.nn.relu(given + recurrent),),
}


def _one_direction(
    kind: str, x: Tensor, first: State, weights: Iterator[Tensor], has_biases: bool, reverse: bool
) -> tuple[Tensor, State]:
    from_input, from_state = next(weights), next(weights)
    biases = (next(weights), next(weights)) if has_biases else (None, None)
    projection = next(weights) if first[0].shape[-1] != first[-1].shape[-1] else None

    def step(state: State, given: Tensor) -> State:
        output, *rest = _CELLS[kind](given, _dense(state[0], from_state, biases[1]), state)
        return output if projection is None else _dense(output, projection), *rest

    given = _dense(x, from_input, biases[0])
    if precision.is_for_litert():
        # Its loops need a fixed number of rows, so the steps are written out.
        order = -1 if reverse else 1
        steps = list(accumulate(tf.unstack(given)[::order], step, initial=first))[1:]
        return tf.stack([state[0] for state in steps[::order]]), steps[-1]
    states = tf.scan(step, given, first, reverse=reverse)
    return states[0], tuple(sequence[0 if reverse else -1] for sequence in states)


@laid_out("polytrain.recurrent")
def _recurrent(
    kind: str,
    x: Value,
    states: Sequence[Value],
    weights: Sequence[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    bidirectional: bool,
    batch_first: bool,
) -> list[Any]:
    order = (1, 0, 2) if batch_first else (0, 1, 2)
    sequence, remaining = x.laid_out(order), (weight.plain for weight in weights)
    ends: list[State] = []
    for layer in range(layers):
        sequence, outputs = dropped(sequence, dropout)[0] if layer and dropout else sequence, []
        for reverse in (False, True)[: 1 + bidirectional]:
            first = tuple(state.plain[len(ends)] for state in states)
            output, end = _one_direction(kind, sequence, first, remaining, has_biases, reverse)
            outputs.append(output)
            ends.append(end)
        sequence = tf.concat(outputs, -1)
    return [Value(sequence, order), *(tf.stack(finals) for finals in zip(*ends, strict=True))]
