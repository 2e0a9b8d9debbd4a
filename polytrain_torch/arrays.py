"""Tensors to and from NumPy."""

import copy
import warnings
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from polytrain.utils import tree
from polytrain.utils.tree import Tree

_SPARSE = "torch.sparse"
_MOST_JOINED_BYTES = 2**26


def widened(value: Tree) -> Tree:
    """Half precision as float32, and anything else as it is."""
    return (
        value.float() if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16) else value
    )


def widened_outputs(outputs: Tree) -> Tree:
    """This also looks into a plain object of the model's own class."""

    def widen(leaf: Tree) -> Tree:
        if isinstance(leaf, (Tensor, torch.nn.Module)) or callable(leaf) or not hasattr(leaf, "__dict__"):
            return widened(leaf)
        widened_copy = copy.copy(leaf)
        vars(widened_copy).update(tree.map_leaves(widened, vars(leaf)))
        return widened_copy

    return tree.map_leaves(widen, outputs)


def times(x: Tensor, factor: float) -> Tensor:
    """torch would wrap and cast the number anew in each pass, which shows in a small step."""
    return x * (_scalar(factor, x.dtype) if x.is_cpu and x.dtype is torch.float32 else factor)


@lru_cache(64)
def _scalar(value: float, dtype: torch.dtype) -> Tensor:
    return torch.tensor(value, dtype=dtype, device="cpu")


def tensors_in(values: Tree) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def is_one_run(tensor: Tensor) -> bool:
    """Whether its memory has no gaps and no overlaps, whatever its order of axes."""
    return is_dense(tensor) and (tensor.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense(tensor))


def flat_view(tensor: Tensor) -> Tensor:
    """The memory of a tensor that is one run, in one row."""
    return tensor.as_strided((tensor.numel(),), (1,))


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(type(tensor), "to_local")


def for_numpy(tensor: Tensor) -> Tensor:
    """In a type that NumPy has, and that holds each of its values."""
    if tensor.is_floating_point() and tensor.element_size() < 4:
        return tensor.float()
    return tensor.to(torch.complex64) if tensor.dtype == torch.complex32 else tensor


def to_host(value: Tree) -> Tree:
    """A copy, as a captured step writes its next results to the same memory."""
    return (
        for_numpy(value.detach()).to("cpu", copy=True).numpy(force=True) if isinstance(value, Tensor) else value
    )


def all_to_host(values: Tree) -> Tree:
    """As `to_host` for each leaf, with one wait for the device, where that has one for each."""
    leaves = tree.leaves(values)
    small = {
        place: for_numpy(leaf.detach()).contiguous()
        for place, leaf in enumerate(leaves)
        if isinstance(leaf, Tensor)
        and not leaf.is_cpu
        and is_dense(leaf)
        and 0 < leaf.nbytes <= _MOST_JOINED_BYTES
    }
    if small:
        raw = [flat_view(tensor).view(torch.uint8) for tensor in small.values()]
        for (place, tensor), part in zip(
            small.items(), torch.cat(raw).cpu().split(list(map(len, raw))), strict=True
        ):
            leaves[place] = part.clone().view(tensor.dtype).view(tensor.shape).numpy()
    return tree.with_leaves(values, map(to_host, leaves))


def kept(value: Tree) -> Tree:
    """A copy to read later. It stays on its device, unless it is so large that the room there is worth a wait."""
    stays = (
        isinstance(value, Tensor)
        and not value.is_cpu
        and is_dense(value)
        and value.nbytes <= _MOST_JOINED_BYTES
    )
    return value.detach().clone() if stays else to_host(value)


def copy_to_host(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: to_host(tensor) for name, tensor in tensors.items()}


def view_of(array: np.ndarray) -> Tensor:
    """To be read alone. It shares the array's memory where torch can."""
    # torch warns of an array that is read-only.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(np.asarray(array, order="C"))


def fill(tensor: Tensor, values: Tensor) -> None:
    """As `copy_`, which refuses a tensor that was expanded."""
    if 0 in tensor.stride() and tensor.shape == values.shape:
        first = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
        tensor, values = tensor[first], values[first]
    tensor.copy_(values)


def resize_buffers(tensors: Mapping[str, Tensor], arrays: Mapping[str, np.ndarray]) -> None:
    """A buffer may have grown since its array was copied."""
    for name, array in arrays.items():
        if type(tensors[name]) is Tensor and tensors[name].shape != array.shape:
            tensors[name].data = tensors[name].new_empty(array.shape)


def copy_into(tensors: Mapping[str, Tensor], arrays: Mapping[str, np.ndarray]) -> None:
    """In place, as the optimizer, the collectives and captured graphs hold these very tensors."""
    for name, array in arrays.items():
        fill(tensors[name].detach(), view_of(array))


def nested_to_host(value: Tree) -> Tree:
    """Lists and dicts of tensors and plain values, as a checkpoint can hold them."""

    def convert(leaf: Tree) -> Tree:
        if not isinstance(leaf, Tensor) or is_dense(leaf):
            return to_host(leaf)
        sparse = leaf.detach().to_sparse_coo().coalesce()
        return {_SPARSE: [to_host(sparse.indices()), to_host(sparse.values()), list(sparse.shape)]}

    return tree.map_leaves(convert, value)


def nested_from_host(value: Tree) -> Tree:
    if isinstance(value, dict):
        converted = {key: nested_from_host(item) for key, item in value.items()}
        return (
            torch.sparse_coo_tensor(*converted[_SPARSE], check_invariants=True).coalesce()
            if _SPARSE in converted
            else converted
        )
    if isinstance(value, (list, tuple)):
        return type(value)(map(nested_from_host, value))
    return view_of(value).clone() if isinstance(value, np.ndarray) else value
