"""Turns the Trainer's `strategy`, `backend` and `precision="auto"` into what they stand for."""

import math
from dataclasses import replace

from polytrain import backends
from polytrain.errors import PolytrainError, listing, require_choice
from polytrain.native.models import NativeModel, interface_of
from polytrain.nn.module import Module
from polytrain.step.options import Device, Precision
from polytrain.step.strategies.protocol import Strategy

_REQUIRED = [name for name in vars(Strategy) if not name.startswith("_")]
# In a smaller model, the casts cost more than the products gain.
_FEWEST_WEIGHTS_FOR_BF16 = 1_000_000


def choose_strategy(strategy: str | Strategy, backend: str | None, model: Module | NativeModel) -> Strategy:
    if not isinstance(strategy, str):
        _require_strategy(strategy)
        declared = getattr(strategy, "backend", backend)
        if backend not in (None, declared):
            raise PolytrainError(
                f"The strategy {type(strategy).__name__} belongs to the backend {declared!r}, not "
                f'{backend!r}. Use strategy="auto", or change the backend.'
            )
        backend = declared
    if isinstance(model, NativeModel):
        require_choice("backend", backend := backend or model.backend, backends.adapters())
        model.require_backend(backend)
    if isinstance(strategy, str):
        return backends.adapters()[backends.choose(backend)].strategy(strategy)
    return strategy


def _require_strategy(strategy: object) -> None:
    missing = [name for name in _REQUIRED if not hasattr(strategy, name)]
    if isinstance(strategy, type) or missing == _REQUIRED:
        raise PolytrainError(f'strategy is {strategy!r}. Give a name such as "auto", or a strategy object.')
    if missing:
        raise PolytrainError(
            f"The strategy {type(strategy).__name__} lacks {listing(missing, 8)}. Add what "
            "polytrain.protocols.Strategy describes."
        )


def choose_precision(
    auto: Precision, strategy: Strategy, device: Device, model: Module | NativeModel
) -> Precision:
    """bf16 where the device has it and the model gains from it, and else fp32."""
    adapter = backends.adapters().get(getattr(strategy, "backend", ""))
    entries = interface.entries().values() if (interface := interface_of(model)).is_built else ()
    size = sum(math.prod(entry.shape) for entry in entries if not entry.is_buffer)
    pays = size >= _FEWEST_WEIGHTS_FOR_BF16 and adapter is not None and adapter.bf16_pays(device, model)
    return replace(auto, name="bf16" if pays else "fp32")
