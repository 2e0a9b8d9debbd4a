"""UNTIL loop: trainer.py calls `choose_precision`."""

from types import SimpleNamespace
from typing import Any

from polytrain.step.strategies.choosing import choose_precision


def resolved(precision: Any, backend: str, device: Any, model: Any) -> Any:
    return choose_precision(precision, SimpleNamespace(backend=backend), device, model)
