"""The native bases of `polytrain.nn`'s twins: `tf.Module`s with real variables."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain import nn
from polytrain.nn import layers, statistics, twins
from polytrain.nn.module import Weight
from polytrain_tf import kernels, ops, precision, variables

Pool = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor, tf.Tensor]]


class Pass(threading.local):
    """What the strategy tells the layers of one model about the forward pass that it is tracing.

    Each replica is traced in a thread of its own.
    """

    seed: tf.Tensor | None = None
    draws = 0
    pool: Pool | None = None
    """Takes the statistics of synchronised batch norm over the replicas."""
    observe: Callable[[Any, tf.Tensor], tuple[tf.Tensor, tf.Tensor]] | None = None
    """Replaces batch norm's statistics, and keeps it from learning."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Pass, ()


class Twin(tf.Module):
    # A module may have an attribute called `name`, which tf.Module makes read-only.
    name = None
    _pass: Pass
    _on_accelerator: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __getattr__(self, attribute: str) -> Any:
        """A convolution's weight is stored in TensorFlow's axis order, and read by users' code in torch's."""
        kernel = vars(self).get(f"_{attribute}_kernel")
        if kernel is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {attribute!r}")
        return tf.transpose(kernel, variables.torch_axes(len(kernel.shape)))

    def _biased(self, y: tf.Tensor) -> tf.Tensor:
        return y if self.bias is None else tf.nn.bias_add(y, self.bias) if len(y.shape) > 1 else y + self.bias


def _require_last_axes(x: tf.Tensor, sizes: tuple[int, ...]) -> None:
    """Broadcasting would accept a size of 1."""
    if tuple(x.shape[-len(sizes) :]) != sizes:
        raise ValueError(f"expected the last axes to be {list(sizes)}")


class _Linear(Twin):
    def forward(self, x: tf.Tensor) -> tf.Tensor:
        if len(x.shape) == 1:
            return self._biased(precision.product(tf.linalg.matvec, self.weight, x))
        return self._biased(precision.product(partial(tf.matmul, transpose_b=True), x, self.weight))


class _Convolution(Twin):
    def forward(self, x: tf.Tensor) -> tf.Tensor:
        function = kernels.convolve_transposed if self.transposed else kernels.convolve
        convolve = partial(function, layer=self, on_accelerator=self._on_accelerator)
        return self._biased(precision.product(convolve, x, tf.convert_to_tensor(self._weight_kernel)))


class _BatchNorm(Twin):
    def forward(self, x: tf.Tensor) -> tf.Tensor:
        _require_last_axes(x, (self.num_features,))
        if self._pass.observe is not None and not self.frozen:
            return statistics.normalise(x, *self._pass.observe(self, x), self)
        if self.frozen or not self.training:
            # Not the fused op: the graph optimizer joins that to a following tanh, and then has no kernel for both.
            return statistics.normalise(x, self.running_mean, self.running_var, self)
        if self.sync and self._pass.pool is not None:
            mean, variance, unbiased = self._pass.pool(x)
            y = statistics.normalise(x, mean, variance, self)
        else:
            statistics.require_several_values(x)
            if x.dtype != tf.float64 and len(x.shape) > 2:
                y, mean, unbiased = self._fused(x)
            else:
                (mean, variance), size = statistics.moments(x), statistics.values_per_channel(x)
                y, unbiased = statistics.normalise(x, mean, variance, self), variance * (size / (size - 1))
        for running, value in ((self.running_mean, mean), (self.running_var, unbiased)):
            variables.assign_here(running, running + self.momentum * (value - running))
        variables.assign_here(self.num_batches_tracked, self.num_batches_tracked + 1)
        return y

    def _fused(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The output, the batch's mean and its unbiased variance."""
        image = x if len(x.shape) == 4 else tf.reshape(x, [-1, x.shape[-2], 1, x.shape[-1]])
        y, mean, variance = tf.raw_ops.FusedBatchNormV3(
            x=image,
            scale=tf.ones(self.num_features) if self.weight is None else self.weight,
            offset=tf.zeros(self.num_features) if self.bias is None else self.bias,
            mean=[],
            variance=[],
            epsilon=self.eps,
            is_training=True,
        )[:3]
        return y if image is x else ops.reshape(y, [-1, *x.shape[1:]]), mean, variance


def _standardised(x: tf.Tensor, axes: list[int], eps: float) -> tf.Tensor:
    centred = x - tf.reduce_mean(x, axes, keepdims=True)
    return centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), axes, keepdims=True) + eps)


class _GroupNorm(Twin):
    def forward(self, x: tf.Tensor) -> tf.Tensor:
        cells = int(np.prod(x.shape[1:-1]))
        grouped = ops.reshape(x, [x.shape[0], cells, self.num_groups, self.num_channels // self.num_groups])
        y = ops.reshape(_standardised(grouped, [1, 3], self.eps), x.shape)
        return y if self.weight is None else y * self.weight + self.bias


class _LayerNorm(Twin):
    def forward(self, x: tf.Tensor) -> tf.Tensor:
        _require_last_axes(x, self.normalized_shape)
        y = _standardised(x, list(range(-len(self.normalized_shape), 0)), self.eps)
        return y if self.weight is None else y * self.weight + self.bias


class _MaxPool(Twin):
    def forward(self, x: tf.Tensor) -> tf.Tensor:
        return kernels.max_pool(x, self)


class _AveragePool(Twin):
    def forward(self, x: tf.Tensor) -> tf.Tensor:
        return kernels.average_pool(x, self)


class _AdaptivePool(Twin):
    def forward(self, x: tf.Tensor) -> tf.Tensor:
        return kernels.adaptive_average_pool(x, self.output_size)


class _Dropout(Twin):
    def forward(self, x: tf.Tensor) -> tf.Tensor:
        if not self.training or not self.p:
            return x
        self._pass.draws += 1
        if self._pass.seed is None:
            noise = tf.random.uniform(tf.shape(x))
        else:
            noise = tf.random.stateless_uniform(tf.shape(x), tf.add(self._pass.seed, [0, self._pass.draws]))
        return x * (tf.cast(noise >= self.p, x.dtype) / (1 - self.p))


class _PReLU(Twin):
    def forward(self, x: tf.Tensor) -> tf.Tensor:
        if self.num_parameters > 1:
            _require_last_axes(x, (self.num_parameters,))
        return tf.where(x > 0, x, x * self.weight)


class _Embedding(Twin):
    def forward(self, x: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.convert_to_tensor(self.weight), tf.cast(x, tf.int64))


_BASES: dict[type, type] = {
    nn.Module: Twin,
    nn.Linear: _Linear,
    layers.Convolution: _Convolution,
    layers.BatchNorm: _BatchNorm,
    nn.GroupNorm: _GroupNorm,
    nn.LayerNorm: _LayerNorm,
    nn.MaxPool2d: _MaxPool,
    nn.MaxPool3d: _MaxPool,
    nn.AvgPool2d: _AveragePool,
    nn.AvgPool3d: _AveragePool,
    layers.AdaptivePool: _AdaptivePool,
    nn.Dropout: _Dropout,
    nn.PReLU: _PReLU,
    nn.Embedding: _Embedding,
}


class Factory:
    def __init__(self, on_accelerator: bool) -> None:
        self.current_pass, self._on_accelerator = Pass(), on_accelerator

    def module(self, description: nn.Module) -> Any:
        kind: type = type(description)
        twin: Any = object.__new__(twins.twin_class(kind, twins.native_base(kind, _BASES)))
        tf.Module.__init__(twin, name="twin")
        vars(twin).update(_pass=self.current_pass, _on_accelerator=self._on_accelerator)
        return twin

    def tensor(self, name: str, weight: Weight, value: np.ndarray, is_kernel: bool) -> tf.Variable:
        value = value.transpose(variables.kernel_axes(value.ndim)) if is_kernel else value
        return variables.create(value, name, trainable=weight.trainable, kernel=is_kernel)

    def attach(self, twin: Any, attribute: str, weight: Weight, tensor: tf.Variable) -> None:
        setattr(twin, f"_{attribute}_kernel" if variables.is_kernel(tensor) else attribute, tensor)
