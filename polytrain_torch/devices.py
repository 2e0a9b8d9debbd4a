"""Chooses a device, and moves arrays to and from it."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polytrain.errors import PolytrainError


def choose(name: str, local_rank: int = 0) -> torch.device:
    """ "auto" is a GPU where there is one. A GPU without a number is the one of this process's local rank."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not (match := re.fullmatch(r"auto|cuda(?::(\d+))?", name)):
        raise PolytrainError(f'Unknown device {name!r}. Choose from "auto", "cpu", "cuda" and "cuda:N".')
    index = local_rank if match[1] is None else int(match[1])
    if index >= torch.cuda.device_count():
        raise PolytrainError(
            f"There is no GPU {index}: torch sees {torch.cuda.device_count()}. Start no more processes than there "
            'are GPUs, or set device="cpu".'
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    # torch takes neither read-only arrays nor negative strides, and a user's loader may give both.
    tensor = torch.from_numpy(array if array.flags.carray else array.copy())
    # A copy from pageable memory would wait for the previous step.
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def to_host(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, Tensor) else value


def copy_to_host(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.detach().to("cpu", copy=True).numpy() for name, tensor in tensors.items()}


def copy_into(tensors: Mapping[str, Tensor], arrays: Mapping[str, np.ndarray]) -> None:
    """In place, as the optimizer and the collectives hold these very tensors."""
    for name, array in arrays.items():
        tensors[name].detach().copy_(torch.tensor(np.asarray(array, order="C")))
