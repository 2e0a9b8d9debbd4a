"""The tensor functions that portable models, losses and metrics are written in.

Each runs on the framework that its tensor belongs to. Names follow the Array API standard where it has one,
arithmetic follows PyTorch, and images are channels-last.
"""

from collections.abc import Sequence
from typing import Any

from polytrain import backends
from polytrain.errors import PolytrainError, require_choice

Tensor = Any
Axes = int | tuple[int, ...] | None

_adapters: list[Any] = []


def _register(adapter: Any) -> None:
    if adapter not in _adapters:
        _adapters.append(adapter)


def _of(x: Tensor) -> Any:
    # isinstance over a list is what torch.compile can trace through.
    for adapter in _adapters:
        if isinstance(x, adapter.TENSOR_TYPES):
            return adapter
    for backend in backends.imported():
        if isinstance(x, backend.tensor_functions().TENSOR_TYPES):
            return backend.tensor_functions()
    raise PolytrainError(
        f"polytrain.ops works on a framework's tensors, but it was given {type(x).__name__}. "
        "Make a constant with ops.asarray(value, like=tensor), or keep it in an nn.Buffer."
    )


def _either(a: Tensor, b: Tensor) -> Any:
    return _of(b if isinstance(a, (int, float)) else a)


def asarray(value: Any, *, like: Tensor, dtype: Any = None) -> Tensor:
    """A constant on the device of `like`, and of its type unless `dtype` is given."""
    return _of(like).asarray(value, like, like.dtype if dtype is None else dtype)


def astype(x: Tensor, dtype: Any) -> Tensor:
    """`dtype` is a name such as "int64", or another tensor's `dtype`. A device without float64 gives float32."""
    return _of(x).astype(x, dtype)


def zeros_like(x: Tensor) -> Tensor:
    return _of(x).zeros_like(x)


def ones_like(x: Tensor) -> Tensor:
    return _of(x).ones_like(x)


def stop_gradient(x: Tensor) -> Tensor:
    return _of(x).stop_gradient(x)


def abs(x: Tensor) -> Tensor:
    return _of(x).abs(x)


def exp(x: Tensor) -> Tensor:
    return _of(x).exp(x)


def log(x: Tensor) -> Tensor:
    return _of(x).log(x)


def log1p(x: Tensor) -> Tensor:
    return _of(x).log1p(x)


def sqrt(x: Tensor) -> Tensor:
    return _of(x).sqrt(x)


def square(x: Tensor) -> Tensor:
    return _of(x).square(x)


def tanh(x: Tensor) -> Tensor:
    return _of(x).tanh(x)


def sigmoid(x: Tensor) -> Tensor:
    return _of(x).sigmoid(x)


def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x)), without overflow."""
    return _of(x).softplus(x)


def relu(x: Tensor) -> Tensor:
    return _of(x).relu(x)


def gelu(x: Tensor) -> Tensor:
    return _of(x).gelu(x)


def silu(x: Tensor) -> Tensor:
    return _of(x).silu(x)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return _of(x).softmax(x, axis)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    return _of(x).log_softmax(x, axis)


def maximum(a: Tensor, b: Tensor) -> Tensor:
    """Either may be a number. At a tie each gets half of the gradient."""
    return _either(a, b).maximum(a, b)


def minimum(a: Tensor, b: Tensor) -> Tensor:
    return _either(a, b).minimum(a, b)


def clip(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    return x if min is None and max is None else _of(x).clip(x, min, max)


def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """One of `a` and `b` may be a number."""
    return _either(a, b).where(condition, a, b)


def sum(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Booleans and integers add up in int64."""
    return _of(x).sum(x, axis, keepdims)


def mean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _of(x).mean(x, axis, keepdims)


def max(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _of(x).max(x, axis, keepdims)


def min(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _of(x).min(x, axis, keepdims)


def any(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _of(x).any(x, axis, keepdims)


def argmax(x: Tensor, axis: int = -1) -> Tensor:
    """The first of the largest, in int64."""
    return _of(x).argmax(x, axis)


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` largest along the last axis, largest first, and their places in int64. Ties come in any order."""
    return _of(x).top_k(x, k)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return _of(a).matmul(a, b)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return _of(x).reshape(x, shape)


def permute_dims(x: Tensor, axes: Sequence[int]) -> Tensor:
    return _of(x).permute_dims(x, [axis % len(x.shape) for axis in axes])


def moveaxis(x: Tensor, source: int, destination: int) -> Tensor:
    rank = len(x.shape)
    if source % rank == destination % rank:
        return x
    axes = [axis for axis in range(rank) if axis != source % rank]
    axes.insert(destination % rank, source % rank)
    return permute_dims(x, axes)


def expand_dims(x: Tensor, axis: int) -> Tensor:
    return _of(x).expand_dims(x, axis)


def squeeze(x: Tensor, axis: int) -> Tensor:
    return _of(x).squeeze(x, axis)


def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    return _of(x).broadcast_to(x, shape)


def concat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return _of(tensors[0]).concat(list(tensors), axis)


def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return _of(tensors[0]).stack(list(tensors), axis)


def flip(x: Tensor, axis: int) -> Tensor:
    return _of(x).flip(x, [axis])


def pad(x: Tensor, widths: Sequence[tuple[int, int]], value: float = 0.0) -> Tensor:
    """`widths` gives the cells before and after, for each axis."""
    return _of(x).pad(x, widths, value)


def take(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """The axis is replaced by the axes of `indices`, which are not negative."""
    return _of(x).take(x, astype(indices, "int64"), axis % len(x.shape))


def take_along_axis(x: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
    """`indices` has the shape of `x` on all other axes."""
    picked = _of(x).take_along_last_axis(moveaxis(x, axis, -1), moveaxis(astype(indices, "int64"), axis, -1))
    return moveaxis(picked, -1, axis)


def one_hot(labels: Tensor, classes: int, dtype: Any) -> Tensor:
    """A new last axis. A label outside 0 to `classes` - 1 gives zeros."""
    labels = astype(labels, "int64")
    return astype(expand_dims(labels, -1) == asarray(list(range(classes)), like=labels), dtype)


def resize(x: Tensor, size: Sequence[int], mode: str = "linear") -> Tensor:
    """Resize the axes between the first and the last, with half-pixel centres.

    "linear" is torch's bilinear or trilinear with `align_corners=False`; "nearest" is its `nearest-exact`.
    """
    require_choice("resize mode", mode, ("linear", "nearest"))
    return x if tuple(size) == tuple(x.shape[1:-1]) else _of(x).resize(x, tuple(size), mode)


def cross_entropy(logits: Tensor, labels: Tensor, *, ignore_index: int | None = None) -> Tensor:
    """-log softmax(logits)[label] over the last axis, in the shape of `labels`; 0 where a label is ignored."""
    return _of(logits).cross_entropy(logits, astype(labels, "int64"), ignore_index)


def focal_loss(
    logits: Tensor, labels: Tensor, *, alpha: float = 0.25, gamma: float = 2.0, weights: Tensor | None = None
) -> Tensor:
    """The sigmoid focal loss (Lin et al., 2017) of the classes on the last axis, added up for each row of the first.

    A label is a class, -1 for none of them, or -2 to ignore the cell. `weights`, in the shape of `labels`, scale the
    loss of each label's own class. Only the logits are kept for the backward pass.
    """
    return _of(logits).focal_loss(logits, astype(labels, "int64"), alpha, gamma, weights)
