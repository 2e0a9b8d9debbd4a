"""The tensor functions that portable models, losses and metrics are written in.

Each runs on the framework that its tensor belongs to. Names follow the Array API standard where it has one,
arithmetic follows PyTorch, and images are channels-last. A negative axis counts from the last one.
"""

from collections.abc import Sequence
from numbers import Integral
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
    """Makes a constant tensor on the device of another.

    Args:
        value: A number, a nested list or a NumPy array.
        like: The tensor whose framework and device the result has.
        dtype: The result's type. By default it is that of `like`.
    """
    return _of(like).asarray(value, like, like.dtype if dtype is None else dtype)


def astype(x: Tensor, dtype: Any) -> Tensor:
    """Converts `x` to another type. Do so before mixing types, as TensorFlow does not promote them.

    Args:
        x: The tensor.
        dtype: A name such as `"int64"`, or another tensor's `dtype`. A device that has no float64 gives float32
            in its place.
    """
    return _of(x).astype(x, dtype)


def zeros_like(x: Tensor) -> Tensor:
    """Returns zeros of the shape and type of `x`."""
    return _of(x).zeros_like(x)


def ones_like(x: Tensor) -> Tensor:
    """Returns ones of the shape and type of `x`."""
    return _of(x).ones_like(x)


def stop_gradient(x: Tensor) -> Tensor:
    """Returns the values of `x` as a constant, through which no gradient flows."""
    return _of(x).stop_gradient(x)


def abs(x: Tensor) -> Tensor:
    """Returns the absolute value of each element."""
    return _of(x).abs(x)


def sign(x: Tensor) -> Tensor:
    """Return -1 for each negative element, 1 for each positive one, and 0 for a zero."""
    return _of(x).sign(x)


def exp(x: Tensor) -> Tensor:
    """Returns e to the power of each element."""
    return _of(x).exp(x)


def expm1(x: Tensor) -> Tensor:
    """Return `exp(x) - 1`, which stays accurate where `x` is near zero."""
    return _of(x).expm1(x)


def log(x: Tensor) -> Tensor:
    """Returns the natural logarithm of each element."""
    return _of(x).log(x)


def log1p(x: Tensor) -> Tensor:
    """Returns `log(1 + x)`, which stays accurate where `x` is near zero."""
    return _of(x).log1p(x)


def sqrt(x: Tensor) -> Tensor:
    """Returns the square root of each element."""
    return _of(x).sqrt(x)


def square(x: Tensor) -> Tensor:
    """Returns the square of each element."""
    return _of(x).square(x)


def tanh(x: Tensor) -> Tensor:
    """Returns the hyperbolic tangent of each element."""
    return _of(x).tanh(x)


def sigmoid(x: Tensor) -> Tensor:
    """Returns `1 / (1 + exp(-x))` for each element."""
    return _of(x).sigmoid(x)


def softplus(x: Tensor) -> Tensor:
    """Returns `log(1 + exp(x))` for each element, without overflow."""
    return _of(x).softplus(x)


def relu(x: Tensor) -> Tensor:
    """Returns `max(x, 0)` for each element."""
    return _of(x).relu(x)


def gelu(x: Tensor) -> Tensor:
    """Returns `x × Φ(x)` for each element, where Φ is the standard normal distribution function."""
    return _of(x).gelu(x)


def silu(x: Tensor) -> Tensor:
    """Returns `x × sigmoid(x)` for each element."""
    return _of(x).silu(x)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """Returns `exp(x) / sum(exp(x))`, which are probabilities that add up to 1 along `axis`."""
    return _of(x).softmax(x, axis)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """Returns the logarithm of the softmax along `axis`, which stays finite where a probability is tiny."""
    return _of(x).log_softmax(x, axis)


def maximum(a: Tensor, b: Tensor) -> Tensor:
    """Returns the larger of `a` and `b` for each element.

    One of them may be a number. Where they are equal, each gets half of the gradient.
    """
    return _either(a, b).maximum(a, b)


def minimum(a: Tensor, b: Tensor) -> Tensor:
    """Returns the smaller of `a` and `b` for each element.

    One of them may be a number. Where they are equal, each gets half of the gradient.
    """
    return _either(a, b).minimum(a, b)


def clip(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    """Limits each element to the range from `min` to `max`. A bound that is None does not apply."""
    return x if min is None and max is None else _of(x).clip(x, min, max)


def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Takes each element from `a` where `condition` is true, and else from `b`. One of the two may be a number."""
    return _either(a, b).where(condition, a, b)


def sum(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Adds up elements. Booleans and integers are added in int64.

    Args:
        x: The tensor.
        axis: The axis, or a tuple of axes, to reduce. By default all are reduced.
        keepdims: Whether the reduced axes stay, with a size of 1.
    """
    return _of(x).sum(x, axis, keepdims)


def mean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Returns the mean of the elements. `axis` and `keepdims` work as in `sum`."""
    return _of(x).mean(x, axis, keepdims)


def max(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Returns the largest of the elements. `axis` and `keepdims` work as in `sum`."""
    return _of(x).max(x, axis, keepdims)


def min(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Returns the smallest of the elements. `axis` and `keepdims` work as in `sum`."""
    return _of(x).min(x, axis, keepdims)


def vector_norm(x: Tensor) -> Tensor:
    """Return the Euclidean norm of all elements, as a scalar."""
    return _of(x).vector_norm(x)


def any(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Returns whether any of the elements is true. `axis` and `keepdims` work as in `sum`."""
    return _of(x).any(x, axis, keepdims)


def argmax(x: Tensor, axis: int = -1) -> Tensor:
    """Returns the index of the largest element along `axis`, in int64. Of equal elements, the first is taken."""
    return _of(x).argmax(x, axis)


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns the `k` largest values along the last axis, largest first, and their indices in int64.

    Equal values may come in any order.
    """
    return _of(x).top_k(x, k)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Returns the matrix product of `a` and `b` over their last two axes."""
    return _of(a).matmul(a, b)


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor = None, is_causal: bool = False
) -> Tensor:
    """Computes `softmax(query @ key.T / sqrt(features) + mask) @ value` over the last two axes, in one kernel where the
    framework has one.

    Args:
        query: The queries, of the shape (..., queries, features).
        key: The keys, of the shape (..., keys, features).
        value: A row of values for each key.
        mask: Numbers that are added to the scores, or flags that are True where a key is seen. A query that sees no key
            gives zeros.
        is_causal: Whether each query sees only the keys up to its own position.
    """
    return _of(query).attention(query, key, value, mask, is_causal)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns the elements of `x` in a new `shape`. One of its sizes may be -1, which stands for what is left."""
    return _of(x).reshape(x, shape)


def permute_dims(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Reorders the axes of `x`. `axes` lists the old axes in their new order."""
    return _of(x).permute_dims(x, [axis % len(x.shape) for axis in axes])


def moveaxis(x: Tensor, source: int, destination: int) -> Tensor:
    """Moves the axis `source` to the position `destination`, and keeps the others in their order."""
    rank = len(x.shape)
    if source % rank == destination % rank:
        return x
    axes = [axis for axis in range(rank) if axis != source % rank]
    axes.insert(destination % rank, source % rank)
    return permute_dims(x, axes)


def expand_dims(x: Tensor, axis: int) -> Tensor:
    """Inserts an axis of size 1 at the position `axis`."""
    return _of(x).expand_dims(x, axis)


def squeeze(x: Tensor, axis: int) -> Tensor:
    """Removes the `axis`, which must have a size of 1."""
    return _of(x).squeeze(x, axis)


def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Repeats `x` along its missing axes and those of size 1, until it has the given `shape`."""
    return _of(x).broadcast_to(x, shape)


def concat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Joins `tensors` along an `axis` that they already have."""
    return _of(tensors[0]).concat(list(tensors), axis)


def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Joins `tensors` of one shape along a new axis, at the position `axis`."""
    return _of(tensors[0]).stack(list(tensors), axis)


def flip(x: Tensor, axis: int) -> Tensor:
    """Reverses the order of the elements along `axis`."""
    return _of(x).flip(x, [axis])


def pad(x: Tensor, widths: Sequence[tuple[int, int]], value: float = 0.0) -> Tensor:
    """Surrounds a tensor with a constant.

    Args:
        x: The tensor.
        widths: For each axis, the number of cells to add before it and after it.
        value: What the new cells hold.
    """
    return _of(x).pad(x, widths, value)


def take(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """Picks slices of a tensor by their indices, as NumPy's `take` does.

    Args:
        x: The tensor.
        indices: A tensor of indices, none of which is negative.
        axis: The axis to pick along. In the result, the axes of `indices` stand in its place.
    """
    return _of(x).take(x, astype(indices, "int64"), axis % len(x.shape))


def take_along_axis(x: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
    """Picks elements along one axis, with separate indices for each position on the other axes.

    Args:
        x: The tensor.
        indices: A tensor of indices, which has the shape of `x` on all other axes.
        axis: The axis to pick along.
    """
    picked = _of(x).take_along_last_axis(moveaxis(x, axis, -1), moveaxis(astype(indices, "int64"), axis, -1))
    return moveaxis(picked, -1, axis)


def one_hot(labels: Tensor, classes: int, dtype: Any) -> Tensor:
    """Adds a last axis that holds a 1 at each label's index, and zeros elsewhere.

    Args:
        labels: Class indices. One that is outside 0 to `classes` - 1 gives only zeros.
        classes: The size of the new axis.
        dtype: The result's type.
    """
    labels = astype(labels, "int64")
    return astype(expand_dims(labels, -1) == asarray(list(range(classes)), like=labels), dtype)


def resize(x: Tensor, size: Sequence[int], mode: str = "linear") -> Tensor:
    """Resizes images or volumes, with half-pixel centres.

    Args:
        x: A channels-last batch.
        size: The new sizes of the axes between the first and the last.
        mode: `"linear"` is torch's bilinear or trilinear interpolation with `align_corners=False`, and
            `"nearest"` is its `nearest-exact`.
    """
    require_choice("resize mode", mode, ("linear", "nearest"))
    is_same = all(isinstance(side, Integral) for side in size) and tuple(size) == tuple(x.shape[1:-1])
    return x if is_same else _of(x).resize(x, tuple(size), mode)


def cross_entropy(logits: Tensor, labels: Tensor, *, ignore_index: int | None = None) -> Tensor:
    """Returns `-log softmax(logits)[label]` for each label, without reducing it.

    Args:
        logits: The scores, with the classes on the last axis.
        labels: Class indices, in the shape of `logits` without that axis.
        ignore_index: A label whose loss is 0.
    """
    return _of(logits).cross_entropy(logits, astype(labels, "int64"), ignore_index)


def focal_loss(
    logits: Tensor, labels: Tensor, *, alpha: float = 0.25, gamma: float = 2.0, weights: Tensor | None = None
) -> Tensor:
    """Returns the sigmoid focal loss (Lin et al., 2017), added up for each row of the batch.

    Each logit adds `-a × (1 - p) ** gamma × log(p)`, where `p` is the probability that it gives to the right
    answer. Only the logits are kept for the backward pass, which saves memory.

    Args:
        logits: The scores, with the rows on the first axis and the classes on the last.
        labels: For each cell its class, -1 for none of the classes, or -2 to ignore the cell.
        alpha: The weight `a` of a cell's own class. The other classes weigh `1 - alpha`.
        gamma: The exponent. A higher one gives less weight to what is already classified well.
        weights: Factors in the shape of `labels`, which scale the loss of each cell's own class.
    """
    return _of(logits).focal_loss(logits, astype(labels, "int64"), alpha, gamma, weights)
