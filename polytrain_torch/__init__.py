"""polytrain's PyTorch adapter. It follows `polytrain.protocols.Backend`, and imports torch only when used."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

    from polytrain.protocols import Strategy

FRAMEWORK = "torch"


def tensor_functions() -> Any:
    return import_module("polytrain_torch.ops")


def strategy(name: str) -> Strategy:
    from polytrain_torch.strategies import by_name

    return by_name(name)


def read_weights(content: bytes, name: str) -> dict[str, np.ndarray] | None:
    from polytrain_torch.state_dicts import read

    return read(content, name)
