"""What `precision="auto"` stands for on this machine."""

import math
from dataclasses import replace
from typing import Any

from polytrain import backends
from polytrain.native.models import entries_of
from polytrain.step.options import Device, Precision

# In a smaller model, the casts cost more than the products gain.
_FEWEST_WEIGHTS = 1_000_000


def resolved(precision: Precision, backend: str, device: Device, model: Any) -> Precision:
    adapter: Any = backends.adapters().get(backend)
    entries = entries_of(model).values() if getattr(model, "is_built", True) else ()
    is_large = sum(math.prod(own.shape) for own in entries if not own.is_buffer) >= _FEWEST_WEIGHTS
    pays = is_large and hasattr(adapter, "bf16_pays") and adapter.bf16_pays(device, model)
    return replace(precision, name="bf16" if pays else "fp32")
