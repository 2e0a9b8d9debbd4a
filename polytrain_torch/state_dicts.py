"""Reads files that `torch.save` wrote, without running any code in them."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import IO, Any

import numpy as np

from polytrain.errors import PolytrainError
from polytrain.native.weights import plain_values
from polytrain.utils.tree import Tree

METADATA = "_metadata"
"""The attribute in which a state dict has the versions of its modules, and their key among plain values."""
_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
# Where training scripts keep the model beside the optimizer.
_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")


def read(stream: IO[bytes], name: str) -> dict[str, Tree] | None:
    """The arrays, and the other values that a module's own loading may need."""
    if not stream.read(len(_ZIP)).startswith((_ZIP, _PICKLE)):
        return None
    if find_spec("torch") is None:
        raise PolytrainError(
            f"{name} is a torch file, which needs torch. Install it, or convert it to safetensors."
        )
    import torch

    stream.seek(0)
    advice = "Save the weights alone, with torch.save(model.state_dict(), path)."
    try:
        saved = torch.load(stream, map_location="cpu", weights_only=True)
    except Exception as error:
        raise PolytrainError(
            f"{name} is damaged, or holds objects that could run code when loaded ({type(error).__name__}). {advice}"
        ) from None
    if not isinstance(saved, Mapping):
        raise PolytrainError(f"{name} holds a {type(saved).__name__}, not named weights. {advice}")
    saved = next((saved[key] for key in _WRAPPERS if isinstance(saved.get(key), Mapping)), saved)
    return plain_values(
        {**saved, **notes_of(saved)},
        lambda value: _to_array(value) if isinstance(value, torch.Tensor) else value,
    )


def notes_of(state: Mapping[str, object]) -> dict[str, Tree]:
    return {METADATA: getattr(state, METADATA)} if hasattr(state, METADATA) else {}


def _to_array(tensor: Any) -> np.ndarray:
    """Types that NumPy lacks are widened, which changes no value."""
    import torch

    tensor = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    if tensor.dtype == torch.complex32:
        tensor = tensor.to(torch.complex64)
    elif tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
        tensor = tensor.float()
    return tensor.numpy(force=True)
