"""Reads files that `torch.save` wrote, without running any code in them."""

import io
from collections.abc import Mapping
from importlib.util import find_spec

import numpy as np

from polytrain.errors import PolytrainError

_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
# Where training scripts keep the model beside the optimizer.
_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")


def read(content: bytes, name: str) -> dict[str, np.ndarray] | None:
    if not content.startswith((_ZIP, _PICKLE)):
        return None
    if find_spec("torch") is None:
        raise PolytrainError(
            f"{name} is a torch file, which needs torch. Install it, or convert it to safetensors."
        )
    import torch

    advice = "Save the weights alone, with torch.save(model.state_dict(), path)."
    try:
        saved = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:
        raise PolytrainError(
            f"{name} is damaged, or holds objects that could run code when loaded ({type(error).__name__}). {advice}"
        ) from None
    if not isinstance(saved, Mapping):
        raise PolytrainError(f"{name} holds a {type(saved).__name__}, not named weights. {advice}")
    saved = next((saved[key] for key in _WRAPPERS if isinstance(saved.get(key), Mapping)), saved)
    return {
        str(key): (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()
        for key, tensor in saved.items()
        if isinstance(tensor, torch.Tensor)
    }
