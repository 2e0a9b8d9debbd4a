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
    """Computes `x @ weight.T + bias` over the last axis.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        bias: Whether a learned bias is added.
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = require_count("Linear's in_features", in_features)
        self.out_features = require_count("Linear's out_features", out_features)
        self._add_weights((out_features, in_features), out_features if bias else None)


class Convolution(Layer):
    """What the convolutions of any number of axes share."""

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
        """Each size is one number for all spatial axes, or a sequence with a number for each.

        Args:
            in_channels: The number of channels in the input.
            out_channels: The number of channels in the output.
            kernel_size: The size of the kernel.
            stride: The distance between the positions at which the kernel is applied.
            padding: The number of zeros that are added at each end of an axis. `"valid"` adds none. `"same"`
                keeps the input's size, and needs a stride of 1 and an odd kernel.
            dilation: The distance between the kernel's cells.
            groups: The number of groups of channels that are convolved separately. It must divide both numbers
                of channels.
            bias: Whether a learned bias is added.
        """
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
    """A convolution over images of the shape (batch, height, width, channels).

    Examples:
        >>> layer = nn.Conv2d(3, 8, kernel_size=3, stride=2, padding=1)
        >>> Trainer(layer).predict(np.ones((1, 32, 32, 3))).shape
        (1, 16, 16, 8)
    """

    dims = 2


class Conv3d(Convolution):
    """A convolution over volumes or clips of the shape (batch, depth, height, width, channels)."""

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
        """Each size is one number for all spatial axes, or a sequence with a number for each.

        A side of `n` cells becomes `(n - 1) × stride - 2 × padding + dilation × (kernel_size - 1) +
        output_padding + 1`.

        Args:
            in_channels: The number of channels in the input.
            out_channels: The number of channels in the output.
            kernel_size: The size of the kernel.
            stride: The factor by which the input is enlarged.
            padding: The number of cells that are taken off each end of an axis of the output.
            output_padding: The number of cells that are added to the far end of an axis of the output.
            groups: The number of groups of channels that are convolved separately. It must divide both numbers
                of channels.
            bias: Whether a learned bias is added.
            dilation: The distance between the kernel's cells.
        """
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        self.output_padding = self._per_axis("output_padding", output_padding, minimum=0)


class ConvTranspose2d(TransposedConvolution):
    """A transposed convolution, which enlarges images of the shape (batch, height, width, channels)."""

    dims = 2


class ConvTranspose3d(TransposedConvolution):
    """A transposed convolution, which enlarges volumes of the shape (batch, depth, height, width, channels)."""

    dims = 3


class _Norm(Layer):
    def _add_affine(self, shape: tuple[int, ...], affine: bool, trainable: bool = True) -> None:
        self.weight = Parameter(np.ones(shape), trainable=trainable) if affine else None  # type: ignore[assignment]
        self.bias = Parameter(np.zeros(shape), trainable=trainable) if affine else None


class BatchNorm(_Norm):
    """What the batch norms of any number of axes share."""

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
        """Each channel becomes `(x - mean) / sqrt(variance + eps) × weight + bias`.

        Training uses the mean and variance of the batch, and keeps running averages of them. Evaluation and
        prediction use those averages.

        Args:
            num_features: The number of channels.
            eps: A small number that keeps the division finite.
            momentum: The weight of each new batch in the running averages, as in torch. Keras's momentum is 1
                minus this.
            affine: Whether the layer has a learned `weight` and `bias`.
            frozen: Whether the layer always uses its running averages, and is not trained.
            sync: Whether a batch's statistics are taken over all replicas.
        """
        self.num_features = require_count("BatchNorm's num_features", num_features)
        self.eps = require_number("BatchNorm's eps", eps)
        self.momentum = require_number("BatchNorm's momentum", momentum)
        self.affine, self.frozen, self.sync = affine, frozen, sync
        self._add_affine((num_features,), affine, trainable=not frozen)
        self.running_mean = Buffer(np.zeros(num_features))
        self.running_var = Buffer(np.ones(num_features))
        self.num_batches_tracked = Buffer(np.int64(0))


class BatchNorm1d(BatchNorm):
    """Batch normalisation of inputs of the shape (batch, channels) or (batch, length, channels)."""

    dims = 1


class BatchNorm2d(BatchNorm):
    """Batch normalisation of images of the shape (batch, height, width, channels)."""

    dims = 2


class BatchNorm3d(BatchNorm):
    """Batch normalisation of volumes of the shape (batch, depth, height, width, channels)."""

    dims = 3


def sync_batch_norm(model: AnyModule) -> AnyModule:
    """Returns a copy of `model` in which every batch norm takes its statistics over all replicas.

    Args:
        model: A portable model, which is left as it is.
    """
    model = copy.deepcopy(model)
    for _, layer in walk(model):
        if isinstance(layer, BatchNorm):
            layer.sync = True
        elif getattr(layer, "has_batch_norm", False):
            vars(layer)["_syncs"] = True
    return model


class GroupNorm(_Norm):
    """Normalises each sample over its positions and over each group of its channels.

    It does not depend on the batch, so it suits small batches and works the same in training and evaluation.

    Args:
        num_groups: The number of groups, which must divide `num_channels`.
        num_channels: The size of the input's last axis.
        eps: A small number that is added to the variance.
        affine: Whether each channel has a learned scale and bias.
    """

    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        if num_channels % require_count("GroupNorm's num_groups", num_groups):
            raise PolytrainError(
                f"GroupNorm's num_groups ({num_groups}) must divide its {num_channels} channels."
            )
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self._add_affine((num_channels,), affine)


class LayerNorm(_Norm):
    """Normalises its input to a mean of 0 and a variance of 1 over its last axes.

    Args:
        normalized_shape: The size of the last axis, or the sizes of the last several.
        eps: A small number that is added to the variance.
        elementwise_affine: Whether each element of those axes has a learned scale and bias.
    """

    def __init__(self, normalized_shape: Size, eps: float = 1e-5, elementwise_affine: bool = True) -> None:
        self.normalized_shape = tuple(int(size) for size in np.atleast_1d(normalized_shape))
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self._add_affine(self.normalized_shape, elementwise_affine)


class Pool(Layer):
    def __init__(self, kernel_size: Size, stride: Size | None = None, padding: Size = 0) -> None:
        """Each size is one number for all spatial axes, or a sequence with a number for each.

        Args:
            kernel_size: The size of the window.
            stride: The distance between windows. By default it is `kernel_size`, so that they do not overlap.
            padding: The number of cells that are added at each end of an axis. It is at most half of
                `kernel_size`.
        """
        self.kernel_size = self._per_axis("kernel_size", kernel_size)
        self.stride = self._per_axis("stride", kernel_size if stride is None else stride)
        self.padding = self._per_axis("padding", padding, minimum=0)
        if any(2 * pad > size for pad, size in zip(self.padding, self.kernel_size, strict=True)):
            raise PolytrainError(
                f"{type(self).__name__}'s padding ({padding}) is over half of its kernel_size."
            )


class MaxPool2d(Pool):
    """Takes the largest value in each window of an image. Padding is never the largest."""

    dims = 2


class MaxPool3d(Pool):
    """Takes the largest value in each window of a volume. Padding is never the largest."""

    dims = 3


class AvgPool2d(Pool):
    """Takes the mean of each window of an image. Padding counts as zeros."""

    dims = 2


class AvgPool3d(Pool):
    """Takes the mean of each window of a volume. Padding counts as zeros."""

    dims = 3


class AdaptivePool(Layer):
    def __init__(self, output_size: Size) -> None:
        """The windows are chosen so that the output has a given size.

        Args:
            output_size: The output's size, as one number for all spatial axes or a number for each. With 1, the
                layer is a global average.
        """
        self.output_size = self._per_axis("output_size", output_size)


class AdaptiveAvgPool2d(AdaptivePool):
    """Averages an image of any size down to a fixed size."""

    dims = 2


class AdaptiveAvgPool3d(AdaptivePool):
    """Averages a volume of any size down to a fixed size."""

    dims = 3


class Dropout(Layer):
    """In training, sets elements to zero at random and divides the others by `1 - p`.

    Outside training it changes nothing. The masks follow from the Trainer's seed and the step, and differ
    between the backends.

    Args:
        p: The probability that an element is set to zero. It must be below 1.
    """

    def __init__(self, p: float = 0.5) -> None:
        self.p = require_number("Dropout's p", p, below=1)


class PReLU(Layer):
    """Computes `x` where it is positive, and a learned slope times `x` elsewhere.

    Args:
        num_parameters: 1 for a single slope, or the number of channels for a slope for each.
        init: The slopes' initial value.
    """

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.num_parameters = require_count("PReLU's num_parameters", num_parameters)
        self.weight = Parameter(np.full(num_parameters, init))


class Embedding(Layer):
    """Looks up a learned vector for each integer in its input, which gains a last axis.

    Args:
        num_embeddings: The number of vectors. Inputs run from 0 to one below this.
        embedding_dim: The size of each vector.
    """

    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        self.num_embeddings = require_count("Embedding's num_embeddings", num_embeddings)
        self.embedding_dim = require_count("Embedding's embedding_dim", embedding_dim)
        self.weight = Parameter((num_embeddings, embedding_dim), init.Normal())
