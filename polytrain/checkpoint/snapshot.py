"""A run at one step, in a form that no framework owns."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from polytrain.errors import PolytrainError, TrainingDiverged


@dataclass
class Snapshot:
    step: int
    state: dict[str, Any]
    """Plain JSON, in which `encode` has left references to `training`."""
    weights: dict[str, np.ndarray]
    """The model as it is evaluated."""
    training: dict[str, np.ndarray]
    """Every other array."""

    def require_finite(self) -> None:
        for name, array in self.weights.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise TrainingDiverged(
                    f"{name} is not finite at step {self.step}, so that step was not saved and the earlier "
                    "checkpoints were kept. Resume with a lower LR or with clip_norm."
                )


def encode(value: Any, path: str, arrays: dict[str, np.ndarray]) -> Any:
    """A copy of `value` as strict JSON. Its arrays are put in `arrays`, under their paths."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        while path in arrays:
            path += "'"
        arrays[path] = value
        return {"$array": path}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (list, tuple)):
        items = [encode(item, f"{path}/{index}", arrays) for index, item in enumerate(value)]
        return {"$tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, dict):
        pairs = [
            [encode(key, path, arrays), encode(item, f"{path}/{key}", arrays)] for key, item in value.items()
        ]
        is_plain = all(isinstance(key, str) and not key.startswith("$") for key in value)
        return dict(pairs) if is_plain else {"$dict": pairs}
    raise PolytrainError(
        f"{path} is of type {type(value).__name__}, which a checkpoint cannot hold. Use numbers, text, NumPy "
        "arrays, and lists, tuples and dicts of them."
    )


def decode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    match value:
        case {"$array": path}:
            return arrays[path]
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(decode(items, arrays))
        case {"$dict": pairs}:
            return dict(decode(pairs, arrays))
        case dict():
            return {key: decode(item, arrays) for key, item in value.items()}
        case list():
            return [decode(item, arrays) for item in value]
    return value
