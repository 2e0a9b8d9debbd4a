"""Compares what a written export computes with what the model does."""

from collections.abc import Collection, Mapping

import numpy as np

# As shares of an output's largest value. A GPU may round float32 products to 10 bits.
_TOLERANCE, _HALF_TOLERANCE = 1e-2, 0.2


def with_noise(example: np.ndarray) -> np.ndarray:
    """A blank picture would hide most faults. Any other example may hold indices, and stays."""
    if example.any() or not (example.dtype == np.uint8 or example.dtype.kind == "f") or example.ndim < 4:
        return example
    noise = np.random.default_rng(0).random(example.shape, np.float32)
    return (noise * (256 if example.dtype == np.uint8 else 1)).astype(example.dtype)


def difference(
    found: Mapping[str, np.ndarray],
    expected: Mapping[str, np.ndarray],
    again: Mapping[str, np.ndarray],
    unstable: Collection[str],
    is_half: bool,
) -> str | None:
    """`again` is a second pass of the model, which shows the outputs that are random. Rounding may tip `unstable` ones."""
    for name, wanted in expected.items():
        if not isinstance(wanted, np.ndarray):
            continue
        if name not in found or found[name].shape != wanted.shape:
            return f"its {name} has the shape {getattr(found.get(name), 'shape', None)}, and the model's {wanted.shape}"
        if (
            name in unstable
            or wanted.dtype.kind != "f"
            or not np.array_equal(wanted, again[name], equal_nan=True)
        ):
            continue
        limit = (_HALF_TOLERANCE if is_half else _TOLERANCE) * max(
            np.abs(wanted[np.isfinite(wanted)]).max(initial=0), 1e-3
        )
        if not (is_close := np.isclose(found[name], wanted, 0, limit, equal_nan=True)).all():
            return f"its {name} differs from the model's by up to {np.abs(found[name] - wanted)[~is_close].max():.2g}"
    return None
