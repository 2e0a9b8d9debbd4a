"""A framework's computation as plain data, which another framework can run, and what the two adapters provide."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from polytrain.errors import PolytrainError
from polytrain.utils import tree
from polytrain.utils.tree import Tree

CHECK_QUANTILE = 0.25
"""While the two frameworks are compared, every random draw gives this quantile of its distribution."""


class Untranslatable(PolytrainError):
    """The model does something that a graph cannot hold, or that the other framework lacks."""


# These two are the leaves of trees, and a tuple or a dataclass would be taken for a branch.
class Ref:
    """Stands for the value of an input, a weight, a constant or an earlier node."""

    def __init__(self, name: str) -> None:
        self.name = name


class Spec:
    """A tensor's type and shape. A size of None may be any."""

    def __init__(self, dtype: str, shape: tuple[int | None, ...]) -> None:
        self.dtype, self.shape = dtype, shape


class Node(NamedTuple):
    """One call of an operator, which is named as in torch's ATen."""

    name: str
    operator: str
    arguments: tuple[Any, ...]
    """All of them, in the order of the operator's schema, less those that choose a device or a layout."""
    result: Spec | None
    """None for a size, and for several results."""
    module: str
    """The path of the module that makes the call."""
    line: str


class Graph(NamedTuple):
    inputs: list[str]
    """One for each tensor among the arguments."""
    weights: dict[str, str]
    """The name in the model of each weight that is read."""
    constants: dict[str, np.ndarray]
    nodes: list[Node]
    outputs: Tree
    """What the function returns, with a `Ref` for each tensor."""
    changes: dict[str, Ref]
    """By its name in the model, the new value of each weight that the pass changes."""
    constrained: Collection[str] = ()
    """The parameters among those. A gradient passes through such a change as if it were none."""
    limits: Sequence[tuple[int, int, int]] = ()
    """Each is an input's number, an axis, and the largest size for which the graph holds."""


class Observed(NamedTuple):
    """What one pass gave, in NumPy."""

    outputs: list[np.ndarray]
    changes: dict[str, np.ndarray]
    gradients: dict[str, np.ndarray]
    """Of the outputs, each weighed by `cotangent`. They are named as the weights, or numbered as the inputs."""
    by_module: list[tuple[str, np.ndarray]]
    """On request, the values that were computed on the way, in order."""


def cotangent(shape: Sequence[int]) -> np.ndarray:
    """Weights for an output's values, which unlike ones do not cancel in a softmax or a norm."""
    return np.cos(np.arange(np.prod(shape, dtype=int)) ** 2 % 1009).reshape(shape)


class Capturer(Protocol):
    """Turns functions that use one model's weights into graphs. The model's own adapter provides it."""

    def graph(
        self, key: Hashable, function: Callable[..., Tree], arguments: Tree, known: Collection[str]
    ) -> Graph:
        """The graph of `function(*arguments)`, whose tensors are given as `Spec`s, in the `known` operators.

        Graphs are kept by `key`, and by the modes and plain attributes that the model has now.
        """

    def settings(self) -> Hashable:
        """Changes when the model's graphs may, and is cheap to ask for."""

    def weights(self) -> dict[str, np.ndarray]: ...

    def call(self, function: Callable[..., Tree], arguments: Tree) -> Tree:
        """Run the function in its own framework, from NumPy to NumPy."""

    def observe(
        self, function: Callable[..., Tree], arguments: Tree, inputs: int | None, traces: bool
    ) -> Observed:
        """As `call`, without chance or effect. Unless `inputs` is None, the weights and that many inputs get gradients."""

    def refuse_broadcasting(self, function: Callable[..., Tree], arguments: Tree) -> None:
        """For a loss, whose first two arguments are the outputs and the targets."""

    def in_float64(self) -> AbstractContextManager[Any]: ...


@dataclass(frozen=True)
class OriginalWeight:
    """One of an original's weights. A shared one is the same object under each of its names."""

    read: Callable[[], np.ndarray]
    is_buffer: bool
    trainable: bool
    is_kernel: bool


class Original(Protocol):
    """A framework's model inside a portable one."""

    def tensors(self) -> Mapping[str, OriginalWeight]: ...

    def synchronised(self) -> Collection[str]:
        """The paths of the batch norm layers that take their statistics over all replicas."""

    def remove_dropout(self) -> None:
        """Set the usual rates of dropout and of stochastic depth to zero, so that two backends can be compared."""

    def capturer(self, dtype: np.dtype, training: bool) -> Capturer:
        """Of the model in that type and mode."""

    def function(self, dtype: np.dtype) -> Callable[..., Tree]:
        """Calls that model with a tuple of arguments and a dict of keywords."""


class Interpreter(Protocol):
    """Runs graphs. An adapter's `interpreter()` gives it."""

    @property
    def OPERATORS(self) -> Collection[str]: ...

    def observe(
        self,
        graph: Graph,
        weights: Mapping[str, np.ndarray],
        inputs: Sequence[np.ndarray],
        differentiated: Collection[str],
        traces: bool,
    ) -> Observed:
        """What `Capturer.observe` gives, with the gradients that are named."""


def specs_of(arguments: Tree) -> Tree:
    return tree.map_leaves(
        lambda leaf: Spec(leaf.dtype.name, tuple(leaf.shape)) if is_tensor(leaf) else leaf, arguments
    )


def is_tensor(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")
