"""NumPy's arrays from whatever holds numbers."""

from typing import Any

import numpy as np


def as_numpy(value: Any) -> np.ndarray:
    """A tensor may be on a device, part of a graph of gradients, or of a narrow type that NumPy lacks."""
    if not hasattr(value, "detach"):
        return np.asarray([as_numpy(row) for row in value] if _holds_tensors(value) else value)
    is_narrow = value.is_floating_point() and value.element_size() < 4
    return (value.detach().float() if is_narrow else value).numpy(force=True)


def _holds_tensors(value: Any) -> bool:
    if not isinstance(value, (list, tuple)) or not value:
        return False
    return hasattr(value[0], "detach") or _holds_tensors(value[0])
