"""Decides, call by call, whether a function runs as a graph. docs/architecture.md gives the reasons.

A graph freezes what the function's Python did once. So a call is replayed only if a traced call has shown that the
Python changes nothing and gives this very graph, and nothing that it can read has changed since.
"""

from collections.abc import Hashable, Mapping, Set
from types import CodeType
from typing import NamedTuple, Protocol

from polytrain.errors import warn
from polytrain.step.graphs.python_state import Framework, PythonState, Roots, executed_code
from polytrain.utils.tree import Tree

_FREE_ATTEMPTS, _LONGEST_PAUSE = 4, 256


class Trace(NamedTuple):
    """What one call asked of the device."""

    operations: list[Hashable]
    numbers: dict[int, float]
    """By the place of its operation, each number that a graph could take as an input."""
    is_complete: bool
    """False if the call read a value from the device, or did work that a trace does not show."""
    draws_on_host: bool

    def differing_numbers(self, other: "Trace") -> set[int] | None:
        """None if more than numbers differ."""
        if self.operations != other.operations:
            return None
        return {place for place, number in self.numbers.items() if number != other.numbers[place]}


class CapturedGraph(Protocol):
    def set_numbers(self, numbers: Mapping[int, float]) -> None:
        """Take those that are its inputs."""

    def replay(self, inputs: Tree) -> Tree: ...


class Capturable(Protocol):
    """A function of tensors, in the three ways that a backend can call it."""

    framework: Framework

    def run(self, inputs: Tree) -> Tree: ...

    def trace(self, inputs: Tree) -> tuple[Tree, Trace]:
        """Run it, in this thread, and note its operations."""

    def capture(self, inputs: Tree, trace: Trace, variable: Set[int]) -> CapturedGraph:
        """Make a graph of it, which takes the numbers at the places `variable` as inputs."""


class Guard:
    """Calls `function` on inputs of one shape."""

    def __init__(self, function: Capturable, roots: Roots) -> None:
        self._function, self._roots = function, roots
        self.graph: CapturedGraph | None = None
        self._verified: PythonState | None = None
        """The state in which the last trace is the program."""
        self._trace: Trace | None = None
        self._code: set[CodeType] = set()
        self._variable: set[int] = set()
        self._attempts = self._pause = 0

    def __call__(self, inputs: Tree) -> Tree:
        if self._verified is not None and (change := self._verified.change()):
            self._postpone(f"{change} changes from step to step")
        if self._pause:
            self._pause -= 1
            return self._function.run(inputs)
        if self._verified is None or self._trace is None:
            return self._traced(inputs)
        if self.graph is None:
            self.graph = self._function.capture(inputs, self._trace, self._variable)
        self._attempts = 0
        return self.graph.replay(inputs)

    def trace_again(self) -> None:
        """Trace the next call, whatever seems to have changed."""
        self._verified, self._pause = None, 0

    def _traced(self, inputs: Tree) -> Tree:
        state = PythonState(self._roots, self._code, self._function.framework)
        with executed_code() as code:
            outputs, trace = self._function.trace(inputs)
        is_repeatable = self._follow(trace)
        if trace.draws_on_host:
            self._postpone("they draw random numbers on the host")
        elif effect := state.side_effect():
            self._postpone(f"they change {effect}")
        elif not state.covers(code):
            self._postpone("they refer to more objects than can be followed")
        elif not is_repeatable:
            self._postpone("they do not repeat their operations")
        else:
            self._verified = state
        self._code |= code
        return outputs

    def _follow(self, trace: Trace) -> bool:
        """Keep the graph if it gives this trace, and tell whether the trace is one that will come again."""
        earlier, self._trace = self._trace, trace
        differing = None if earlier is None else trace.differing_numbers(earlier)
        if (
            self.graph is not None
            and trace.is_complete
            and differing is not None
            and differing <= self._variable
        ):
            self.graph.set_numbers(trace.numbers)
            return True
        self.graph = None
        self._variable = set() if differing is None or not trace.is_complete else self._variable | differing
        # What follows from a value that was read may differ, and only the capture tells whether it can do without.
        return differing == set() or not trace.is_complete

    def _postpone(self, cause: str) -> None:
        """Tracing is slower than an eager call, so it is tried less and less often."""
        self._verified = None
        self._attempts += 1
        if (excess := self._attempts - _FREE_ATTEMPTS) > 0:
            self._pause = min(2**excess, _LONGEST_PAUSE)
        if excess == 1:
            warn(f"Steps run eagerly, and not as a graph, for as long as {cause}.")
