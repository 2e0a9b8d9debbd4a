"""Layers whose `forward` each adapter supplies. Names, defaults and weights' shapes are PyTorch's."""

import copy
import math
from collections.abc import Sequence
from typing import ClassVar, TypeVar

import numpy as np

from polytrain.errors import PolytrainError, require_count, require_number
from polytrain.nn import init
from polytrain.nn.module import Buffer, Module, Parameter, walk

Size = int | Sequence[int]
AnyModule = TypeVar("AnyModule", bound=Module)


class Layer(Module):
    """A leaf that the adapter builds from native parts."""

    dims: ClassVar[int]

    def _per_axis(self, name: str, size: Size, minimum: int = 1) -> tuple[int, ...]:
        sizes = tuple(size) if isinstance(size, (tuple, list)) else (size,) * self.dims
        name = f"{type(self).__name__}'s {name}"
        if len(sizes) != self.dims:
            raise PolytrainError(f"{name} is {size!r}. Give one number, or {self.dims} of them.")
        return tuple(require_count(name, each, minimum) for each in sizes)

    def _add_weights(self, shape: tuple[int, ...], bias_size: int | None) -> None:
        default = init.Uniform(1 / math.sqrt(math.prod(shape[1:])))
        self.weight = Parameter(shape, default)
        self.bias = None if bias_size is None else Parameter((bias_size,), default)


class Linear(Layer):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = require_count("Linear's in_features", in_features)
        self.out_features = require_count("Linear's out_features", out_features)
        self._add_weights((out_features, in_features), out_features if bias else None)


class Convolution(Layer):
    transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        name = type(self).__name__
        self.in_channels = require_count(f"{name}'s in_channels", in_channels)
        self.out_channels = require_count(f"{name}'s out_channels", out_channels)
        self.groups = require_count(f"{name}'s groups", groups)
        if in_channels % groups or out_channels % groups:
            raise PolytrainError(
                f"{name}'s groups ({groups}) must divide both its channel counts ({in_channels}, {out_channels})."
            )
        self.kernel_size = self._per_axis("kernel_size", kernel_size)
        self.stride = self._per_axis("stride", stride)
        self.dilation = self._per_axis("dilation", dilation)
        self.padding = self._padding(padding)
        self.output_padding = (0,) * self.dims
        first, second = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        self._add_weights((first, second // groups, *self.kernel_size), out_channels if bias else None)

    def _padding(self, padding: Size | str) -> tuple[int, ...]:
        if not isinstance(padding, str):
            return self._per_axis("padding", padding, minimum=0)
        if padding == "valid":
            return (0,) * self.dims
        spans = [gap * (size - 1) for gap, size in zip(self.dilation, self.kernel_size, strict=True)]
        if padding != "same" or max(self.stride) > 1 or any(span % 2 for span in spans):
            raise PolytrainError(
                f'{type(self).__name__} cannot take padding={padding!r}. Give numbers, or "same" with stride 1 '
                "and an odd kernel."
            )
        return tuple(span // 2 for span in spans)


class Conv2d(Convolution):
    dims = 2


class Conv3d(Convolution):
    dims = 3


class TransposedConvolution(Convolution):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        self.output_padding = self._per_axis("output_padding", output_padding, minimum=0)


class ConvTranspose2d(TransposedConvolution):
    dims = 2


class ConvTranspose3d(TransposedConvolution):
    dims = 3


class _Norm(Layer):
    def _add_affine(self, shape: tuple[int, ...], affine: bool, trainable: bool = True) -> None:
        self.weight = Parameter(np.ones(shape), trainable=trainable) if affine else None  # type: ignore[assignment]
        self.bias = Parameter(np.zeros(shape), trainable=trainable) if affine else None


class BatchNorm(_Norm):
    """A `frozen` layer always uses its running statistics, and is not trained.

    With `sync`, the statistics of a batch are taken over all replicas.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        *,
        frozen: bool = False,
        sync: bool = False,
    ) -> None:
        self.num_features = require_count("BatchNorm's num_features", num_features)
        self.eps = require_number("BatchNorm's eps", eps)
        self.momentum = require_number("BatchNorm's momentum", momentum)
        self.affine, self.frozen, self.sync = affine, frozen, sync
        self._add_affine((num_features,), affine, trainable=not frozen)
        self.running_mean = Buffer(np.zeros(num_features))
        self.running_var = Buffer(np.ones(num_features))
        self.num_batches_tracked = Buffer(np.int64(0))


class BatchNorm1d(BatchNorm):
    dims = 1


class BatchNorm2d(BatchNorm):
    dims = 2


class BatchNorm3d(BatchNorm):
    dims = 3


def sync_batch_norm(model: AnyModule) -> AnyModule:
    """A copy of `model` in which every batch norm takes its statistics over all replicas."""
    model = copy.deepcopy(model)
    for _, layer in walk(model):
        if isinstance(layer, BatchNorm):
            layer.sync = True
    return model


class GroupNorm(_Norm):
    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        if num_channels % require_count("GroupNorm's num_groups", num_groups):
            raise PolytrainError(
                f"GroupNorm's num_groups ({num_groups}) must divide its {num_channels} channels."
            )
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self._add_affine((num_channels,), affine)


class LayerNorm(_Norm):
    """Normalises over the last axes, which have the shape `normalized_shape`."""

    def __init__(self, normalized_shape: Size, eps: float = 1e-5, elementwise_affine: bool = True) -> None:
        self.normalized_shape = tuple(int(size) for size in np.atleast_1d(normalized_shape))
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self._add_affine(self.normalized_shape, elementwise_affine)


class Pool(Layer):
    def __init__(self, kernel_size: Size, stride: Size | None = None, padding: Size = 0) -> None:
        self.kernel_size = self._per_axis("kernel_size", kernel_size)
        self.stride = self._per_axis("stride", kernel_size if stride is None else stride)
        self.padding = self._per_axis("padding", padding, minimum=0)
        if any(2 * pad > size for pad, size in zip(self.padding, self.kernel_size, strict=True)):
            raise PolytrainError(
                f"{type(self).__name__}'s padding ({padding}) is over half of its kernel_size."
            )


class MaxPool2d(Pool):
    dims = 2


class MaxPool3d(Pool):
    dims = 3


class AvgPool2d(Pool):
    dims = 2


class AvgPool3d(Pool):
    dims = 3


class AdaptivePool(Layer):
    def __init__(self, output_size: Size) -> None:
        self.output_size = self._per_axis("output_size", output_size)


class AdaptiveAvgPool2d(AdaptivePool):
    dims = 2


class AdaptiveAvgPool3d(AdaptivePool):
    dims = 3


class Dropout(Layer):
    def __init__(self, p: float = 0.5) -> None:
        self.p = require_number("Dropout's p", p, below=1)


class PReLU(Layer):
    """One slope, or one for each channel."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.num_parameters = require_count("PReLU's num_parameters", num_parameters)
        self.weight = Parameter(np.full(num_parameters, init))


class Embedding(Layer):
    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        self.num_embeddings = require_count("Embedding's num_embeddings", num_embeddings)
        self.embedding_dim = require_count("Embedding's embedding_dim", embedding_dim)
        self.weight = Parameter((num_embeddings, embedding_dim), init.Normal())
