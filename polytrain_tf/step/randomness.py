"""Makes what a native model draws follow from the step's seed, and finds the draws that a graph would freeze."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from unittest.mock import patch

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.ops import gen_random_ops, random_ops, stateful_random_ops
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from polytrain.data.loading import generators, global_draws
from polytrain.utils.shared_scope import SharedScope

_raw = tf.raw_ops
# A stateful operation, by the name and the arguments with which `tf.random` calls it.
_STATELESS: dict[str, Callable[..., tf.Tensor]] = {
    "random_uniform": lambda seed, shape, dtype: _raw.StatelessRandomUniform(
        shape=shape, seed=seed, dtype=dtype
    ),
    "random_standard_normal": lambda seed, shape, dtype: _raw.StatelessRandomNormal(
        shape=shape, seed=seed, dtype=dtype
    ),
    "truncated_normal": lambda seed, shape, dtype: _raw.StatelessTruncatedNormal(
        shape=shape, seed=seed, dtype=dtype
    ),
    "random_uniform_int": lambda seed, shape, low, high: _raw.StatelessRandomUniformInt(
        shape=shape, seed=seed, minval=low, maxval=high
    ),
    "multinomial": lambda seed, logits, count, output_dtype: tf.random.stateless_categorical(
        logits, count, seed, output_dtype or tf.int64
    ),
    "random_shuffle": lambda seed, value: tf.random.experimental.stateless_shuffle(value, seed),
    "random_gamma": lambda seed, shape, alpha: tf.random.stateless_gamma(
        _extended(shape, alpha), seed, alpha, dtype=alpha.dtype
    ),
    "random_poisson_v2": lambda seed, shape, rate, dtype: tf.random.stateless_poisson(
        _extended(shape, rate), seed, rate, dtype
    ),
}
_PYTHON_OPERATIONS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
_make_context = function_context.make_function_context
_stream: ContextVar[tf.random.Generator | None] = ContextVar("stream", default=None)


def _extended(shape: tf.Tensor, parameter: tf.Tensor) -> tf.Tensor:
    return tf.concat([tf.cast(shape, tf.int32), tf.shape(parameter)], 0)


class Draws:
    """Stands in for the operations of `tf.random`, whose streams cannot be set, and for its global generator.

    The stream is in a variable, so that it goes on through loops and inner functions.
    """

    def __init__(self) -> None:
        self._streams: dict[str, tf.random.Generator] = {}
        self._patched = SharedScope()

    @contextmanager
    def seeded(self, seed: tf.Tensor | None) -> Iterator[None]:
        if seed is None:
            yield
            return
        stream = self._stream_on(seed.device)
        counter, key = tf.unstack(tf.cast(seed, tf.int64)[::-1])
        stream.state.assign([0, counter, key])
        token = _stream.set(stream)
        try:
            with self._patched.entered(
                patch.object(random_ops, "gen_random_ops", _Operations()),
                patch.object(stateful_random_ops, "global_generator"),
                patch.object(function_context, "make_function_context", _context_with_stream),
            ):
                stateful_random_ops.global_generator = stream
                yield
        finally:
            _stream.reset(token)

    def _stream_on(self, device: str) -> tf.random.Generator:
        """One for each local replica, which a distribution strategy must not mirror."""
        if device not in self._streams:
            with tf.init_scope(), tf.device(device):
                state = ResourceVariable(tf.zeros(3, tf.int64), trainable=False)
                stream = tf.random.Generator(state=state, alg="philox")
            stream._distribution_strategy = None
            self._streams[device] = stream
        return self._streams[device]


def _context_with_stream(*arguments: object) -> object:
    """A function of the model's own may have been traced before, with the usual operations."""
    found = _make_context(*arguments)
    return found._replace(context=(found.context, _stream.get()))


class _Operations:
    def __getattr__(self, name: str) -> Callable[..., tf.Tensor]:
        if name in _STATELESS and (stream := _stream.get()) is not None:
            return partial(_draw, stream, _STATELESS[name])
        return getattr(gen_random_ops, name)


def _draw(
    stream: tf.random.Generator, operation: Callable[..., tf.Tensor], *arguments: object, **options: object
) -> tf.Tensor:
    options = {key: value for key, value in options.items() if key not in ("seed", "seed2", "name")}
    return operation(stream.uniform_full_int([2], tf.int32), *arguments, **options)


class FrozenDraw(BaseException):
    """No Exception, so that it passes the handlers that try a trace in another way."""


@contextmanager
def refusing_python_draws() -> Iterator[None]:
    """Surrounds tracing. The generators are put back, for the eager call that follows."""
    if tf.executing_eagerly():
        yield
        return
    sources = {name: source for name, source in generators.in_use().items() if name in ("python", "numpy")}
    before, position = generators.states(sources), global_draws.position()
    yield
    if global_draws.position() != position:
        generators.set_states(sources, before)
        raise FrozenDraw


def calls_python(graph: tf.Graph) -> bool:
    """Whether it has a `tf.numpy_function` or the like."""
    graphs = (
        graph,
        *(function.graph for function in graph._functions.values() if getattr(function, "graph", None)),
    )
    return any(operation.type in _PYTHON_OPERATIONS for part in graphs for operation in part.get_operations())
