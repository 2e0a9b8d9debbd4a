"""The native bases of `polytrain.nn`'s twins: `tf.Module`s with real variables."""

from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from polytrain import nn
from polytrain.nn import layers, sizes, statistics, twins
from polytrain.nn.fusion import finished
from polytrain.nn.module import Weight
from polytrain.nn.translated import Translated
from polytrain.nn.verifying import Comparison
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_tf import devices, kernels, precision, variables
from polytrain_tf.step.forward_pass import ForwardPass


class Twin(tf.Module):
    # A module may have an attribute called `name`, which tf.Module makes read-only.
    name = None
    _pass: ForwardPass
    _placed_on: str
    _dtype: np.dtype

    @property
    def _is_plain(self) -> bool:
        return "forward" not in vars(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __getattr__(self, attribute: str) -> Any:
        """A convolution's weight is stored in TensorFlow's axis order, and read by users' code in torch's."""
        kernel = vars(self).get(f"_{attribute}_kernel")
        if kernel is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {attribute!r}")
        return tf.transpose(kernel, variables.torch_axes(len(kernel.shape)))


def _require_last_axes(x: tf.Tensor, sizes: tuple[int, ...]) -> None:
    """Broadcasting would accept a size of 1."""
    if tuple(x.shape[-len(sizes) :]) != sizes:
        raise ValueError(f"expected the last axes to be {list(sizes)}")


class _Product(Twin):
    """A convolution or a linear layer, with what `polytrain.nn.fusion` needs of it."""

    def forward(self, x: tf.Tensor) -> tf.Tensor:
        return self._fused(x, None, self.bias, None, None)

    def _can_fuse(self, x: tf.Tensor) -> bool:
        """In float16, a folded weight may vanish."""
        return x.dtype.is_floating and precision.half_type() != "float16"

    def _fused(
        self,
        x: tf.Tensor,
        factor: tf.Tensor | None,
        bias: tf.Tensor | None,
        residual: tf.Tensor | None,
        activation: str | None,
    ) -> tf.Tensor:
        """TensorFlow's graph optimizer joins the bias, the residual and ReLU to the product."""
        return finished(kernels.biased(self._multiply(x, factor), bias), residual, activation)


class _Linear(_Product):
    def _multiply(self, x: tf.Tensor, factor: tf.Tensor | None) -> tf.Tensor:
        weight = self.weight if factor is None else self.weight * factor[:, None]
        if len(x.shape) == 1:
            return precision.product(tf.linalg.matvec, weight, x)
        return precision.product(partial(tf.matmul, transpose_b=True), x, weight)


class _Convolution(_Product):
    def _multiply(self, x: tf.Tensor, factor: tf.Tensor | None) -> tf.Tensor:
        function = kernels.convolve_transposed if self.transposed else kernels.convolve
        convolve = partial(function, layer=self, on_accelerator=devices.is_accelerator(self._placed_on))
        kernel = tf.convert_to_tensor(self._weight_kernel)
        return precision.product(convolve, x, kernel if factor is None else kernel * factor)


class _BatchNorm(Twin):
    @property
    def _is_fixed(self) -> bool:
        return self.frozen or not (self.training or self._pass.observe is not None)

    def forward(self, x: tf.Tensor) -> tf.Tensor:
        _require_last_axes(x, (self.num_features,))
        if self._pass.observe is not None and not self.frozen:
            return statistics.normalise(x, *self._pass.observe(self, x), self)
        if self._is_fixed:
            # Not the fused op: the graph optimizer joins that to a following tanh, and then has no kernel for both.
            return statistics.normalise(x, self.running_mean, self.running_var, self)
        if self.sync and self._pass.pool is not None:
            mean, variance, unbiased = self._pass.pool(x)
            y = statistics.normalise(x, mean, variance, self)
        else:
            statistics.require_several_values(x)
            if x.dtype != tf.float64 and len(x.shape) > 2:
                y, mean, unbiased = kernels.batch_norm(x, self.weight, self.bias, self.eps)
            else:
                (mean, variance), size = statistics.moments(x), statistics.values_per_channel(x)
                y, unbiased = statistics.normalise(x, mean, variance, self), variance * (size / (size - 1))
        for running, value in ((self.running_mean, mean), (self.running_var, unbiased)):
            variables.assign_here(running, running + self.momentum * (value - running))
        variables.assign_here(self.num_batches_tracked, self.num_batches_tracked + 1)
        return y


class _GroupNorm(Twin):
    def forward(self, x: tf.Tensor) -> tf.Tensor:
        rows, cells = sizes.rows(x), sizes.count(x, range(1, len(x.shape) - 1))
        grouped = tf.reshape(x, [rows, cells, self.num_groups, self.num_channels // self.num_groups])
        y = kernels.shaped_as(kernels.standardised(grouped, [1, 3], self.eps), x)
        return y if self.weight is None else y * self.weight + self.bias


class _LayerNorm(Twin):
    def forward(self, x: tf.Tensor) -> tf.Tensor:
        _require_last_axes(x, self.normalized_shape)
        y = kernels.standardised(x, list(range(-len(self.normalized_shape), 0)), self.eps)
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
        return precision.keeping_half(
            lambda values: values * (tf.cast(noise >= self.p, values.dtype) / (1 - self.p))
        )(x)


class _PReLU(Twin):
    def forward(self, x: tf.Tensor) -> tf.Tensor:
        if self.num_parameters > 1:
            _require_last_axes(x, (self.num_parameters,))
        return tf.where(x > 0, x, x * self.weight)


class _Embedding(Twin):
    def forward(self, x: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.convert_to_tensor(self.weight), tf.cast(x, tf.int64))


class _Translated(Twin):
    _verified = False

    def forward(self, *arguments: Tree, **keywords: Tree) -> Tree:
        from polytrain_tf.translation import interpreter, observer

        original, function = self._original, self._original.function(self._dtype)
        # Batch norm cannot train on one row.
        if tf.executing_eagerly() and not self._verified and tree.count_rows((arguments, keywords)) > 1:
            arrays = tree.map_leaves(
                lambda leaf: leaf.numpy() if tf.is_tensor(leaf) else leaf, (arguments, keywords)
            )
            for training, inputs in ((False, None), (True, len(tree.leaves(arrays)))):
                capturer = original.capturer(self._dtype, training)
                comparison = Comparison(
                    capturer, observer.Observer(self._placed_on), "forward", function, arrays, inputs
                )
                comparison.verify("A torch module")
            self._verified = True
        weights = dict(self._held(lambda twin, key: vars(twin).get(f"_{key}_kernel", vars(twin).get(key))))
        capturer = original.capturer(self._dtype, self.training)
        run = interpreter.GraphRunner(
            capturer, weights, self._pass, devices.is_accelerator(self._placed_on), self._synchronised()
        )
        return run("forward", function, arguments, keywords)


_BASES: dict[type, type] = {
    nn.Module: Twin,
    Translated: _Translated,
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
    def __init__(self, device: str, dtype: np.dtype) -> None:
        self.current_pass, self._device, self._dtype = ForwardPass(), device, dtype

    def module(self, description: nn.Module) -> Twin:
        kind: type = type(description)
        twin: Any = object.__new__(twins.twin_class(kind, twins.native_base(kind, _BASES)))
        tf.Module.__init__(twin, name="twin")
        vars(twin).update(_pass=self.current_pass, _placed_on=self._device, _dtype=self._dtype)
        return twin

    def tensor(self, name: str, weight: Weight, value: np.ndarray, is_kernel: bool) -> tf.Variable:
        value = value.transpose(variables.kernel_axes(value.ndim)) if is_kernel else value
        return variables.create(value, name, trainable=weight.trainable, kernel=is_kernel)

    def attach(self, twin: Twin, attribute: str, weight: Weight, tensor: tf.Variable) -> None:
        setattr(twin, f"_{attribute}_kernel" if variables.is_kernel(tensor) else attribute, tensor)
