"""Modules, parameters and buffers, which describe a model and hold no framework's tensors."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from polytrain.errors import PolytrainError
from polytrain.nn.init import Constant, Initialiser


class Weight:
    """A named array of the model. In `forward`, the attribute is the framework's own tensor."""

    shape: tuple[int, ...]
    init: Initialiser
    trainable = False
    persistent = True

    def _hold(self, value: np.ndarray) -> None:
        self.shape, self.init = value.shape, Constant(value)


class Parameter(Weight):
    """A weight that is trained: `Parameter(np.ones(8))`, or `Parameter((8, 4), init=init.Normal(0.02))`."""

    def __init__(self, value: Any, init: Initialiser | None = None, *, trainable: bool = True) -> None:
        self.trainable = trainable
        if init is not None:
            self.shape, self.init = tuple(int(size) for size in np.atleast_1d(value)), init
        elif isinstance(value, tuple) and all(isinstance(size, int) for size in value):
            raise PolytrainError(
                f"nn.Parameter({value}) could be a shape or a value. Add init= for a shape, or pass an array."
            )
        else:
            self._hold(np.array(value, np.float64))


class Buffer(Weight):
    """An array that is not trained. One that is not `persistent` is a constant, and is not saved."""

    def __init__(self, value: Any, *, persistent: bool = True) -> None:
        self.persistent = persistent
        self._hold(np.array(value))


class Module:
    """Set layers, parameters and buffers in `__init__`, and write `forward` in operators and `polytrain.ops`.

    `forward` may read `self.training` and `self.phase`, and must not branch on a tensor's value.
    """

    training: bool
    phase: str | None

    # Left undefined at run time, so that a layer's twin finds the adapter's `forward` behind this class.
    if TYPE_CHECKING:
        forward: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise PolytrainError(
            f"This {type(self).__name__} only describes a layer, and cannot be called. To run a model, use "
            "Trainer(model).predict(x). Inside a model, make each layer in __init__ and set it on self."
        )


def walk(model: Module) -> Iterator[tuple[str, Module | Weight]]:
    """Each module and weight of a description with its attribute path. A shared one comes once."""
    seen: set[int] = set()

    def visit(name: str, part: Module | Weight) -> Iterator[tuple[str, Module | Weight]]:
        if id(part) in seen:
            return
        seen.add(id(part))
        yield name, part
        if isinstance(part, Module):
            for key, value in vars(part).items():
                if isinstance(value, (Module, Weight)):
                    yield from visit(f"{name}.{key}" if name else key, value)

    return visit("", model)


def named_weights(model: Module) -> dict[str, Weight]:
    return {name: part for name, part in walk(model) if isinstance(part, Weight)}
