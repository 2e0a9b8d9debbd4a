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
    is_kernel = False

    def _hold(self, value: np.ndarray) -> None:
        self.shape, self.init = value.shape, Constant(value)


class Parameter(Weight):
    """A weight that the optimizer trains. Inside `forward`, the attribute that holds it is the framework's own
    tensor.

    Args:
        value: The initial values as an array, or the shape if `init` is given.
        init: An initialiser, such as one from `nn.init`, which draws the initial values.
        trainable: Whether the optimizer may change it.

    Examples:
        >>> nn.Parameter(np.ones(8)).shape
        (8,)
        >>> nn.Parameter((8, 4), init=nn.init.Normal(0.02)).shape
        (8, 4)
    """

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
    """An array that belongs to the model and is not trained. `forward` may read it, and must not assign to it.

    Args:
        value: The array.
        persistent: Whether it is saved with the weights. One that is not saved is a constant of the model.
    """

    def __init__(self, value: Any, *, persistent: bool = True) -> None:
        self.persistent = persistent
        self._hold(np.array(value))


class Module:
    """The base class of portable models.

    Set layers, parameters and buffers on `self` in `__init__`. A weight's name is its attribute path. Write
    `forward` with operators, slices, `.shape` and `polytrain.ops`. It may branch on shapes, `self.training` and
    `self.phase`, but never on a tensor's value, as a backend may trace it only once.

    A module only describes a network, and cannot be called by itself. A Trainer builds it and runs it.

    Examples:
        >>> class Residual(nn.Module):
        ...     def __init__(self, width):
        ...         self.linear = nn.Linear(width, width)
        ...
        ...     def forward(self, x):
        ...         return x + ops.relu(self.linear(x))
        >>> trainer = Trainer(Residual(4))
        >>> trainer.predict(np.ones((2, 4))).shape
        (2, 4)
        >>> sorted(trainer.weights())
        ['linear.bias', 'linear.weight']
    """

    training: bool
    """Inside `forward`, whether this is a training step and not evaluation or prediction."""
    phase: str | None
    """Inside `forward`, the name of the current phase, if the Trainer was given `phases`."""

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


def weight_paths(
    part: Module | Weight, name: str = "", above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Weight]]:
    """As `named_weights`, but a shared weight comes under each of its paths."""
    if isinstance(part, Weight):
        yield name, part
    elif id(part) not in above:
        for key, value in vars(part).items():
            if isinstance(value, (Module, Weight)):
                yield from weight_paths(value, f"{name}.{key}" if name else key, (*above, id(part)))
