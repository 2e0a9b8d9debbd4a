"""Tensors to and from NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def widened(value: Any) -> Any:
    """Half precision as float32, and anything else as it is."""
    return (
        value.float() if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16) else value
    )


def to_host(value: Any) -> Any:
    """A copy, as a captured step writes its next results to the same memory."""
    return widened(value.detach()).to("cpu", copy=True).numpy() if isinstance(value, Tensor) else value


def copy_to_host(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: to_host(tensor) for name, tensor in tensors.items()}


def copy_into(tensors: Mapping[str, Tensor], arrays: Mapping[str, np.ndarray]) -> None:
    """In place, as the optimizer, the collectives and captured graphs hold these very tensors."""
    for name, array in arrays.items():
        tensors[name].detach().copy_(torch.tensor(np.asarray(array, order="C")))
