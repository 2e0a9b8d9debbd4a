"""Runs a function of tensors as CUDA graphs, one for each shape of its inputs."""

import gc
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from polytrain.errors import PolytrainError
from polytrain.step.graphs.guard import Guard, Trace
from polytrain.step.graphs.python_state import Roots
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_torch.graphs.tracing import FRAMEWORK, SHARED_BY_MODULES, Capturing, Tracer


class _CUDAGraph:
    def __init__(self, inputs: Tree, variable: Set[int], device: torch.device) -> None:
        self.graph, self.inputs = torch.cuda.CUDAGraph(), tree.map_leaves(torch.clone, inputs)
        self.numbers = {place: torch.zeros((), dtype=torch.float64, device=device) for place in variable}
        self.outputs: Tree = None
        self.pool_bytes = 0
        """The memory that the graph keeps to itself."""

    def set_numbers(self, numbers: Mapping[int, float]) -> None:
        for place, tensor in self.numbers.items():
            tensor.fill_(numbers[place])

    def replay(self, inputs: Tree) -> Tree:
        for buffer, tensor in zip(tree.leaves(self.inputs), tree.leaves(inputs), strict=True):
            buffer.copy_(tensor)
        self.graph.replay()
        return self.outputs


class _Function:
    """Eager calls run on the stream of the capture, which warms its libraries up."""

    framework = FRAMEWORK

    def __init__(self, function: Callable[[Tree], Tree], owner: "Graphed") -> None:
        self._function, self._owner, self._stream = function, owner, owner.stream

    def run(self, inputs: Tree) -> Tree:
        with self._eagerly():
            return self._function(inputs)

    def trace(self, inputs: Tree) -> tuple[Tree, Trace]:
        # As in a graph, each input has memory of its own.
        inputs = tree.map_leaves(torch.clone, inputs)
        with self._eagerly(), _backward_in_this_thread(), Tracer(tree.leaves(inputs)) as tracer:
            return self._function(inputs), tracer.result()

    def capture(self, inputs: Tree, trace: Trace, variable: Set[int]) -> _CUDAGraph:
        self._owner.drop_oldest()
        graph, mode = _CUDAGraph(inputs, variable, self._stream.device), None
        graph.set_numbers(trace.numbers)
        # A mode turns torch.compile off, so there is one only where it has work.
        if variable or not trace.is_complete:
            mode = Capturing(graph.numbers)
        with _without_garbage_collection(), _explaining_failure(), _backward_in_this_thread():
            free = _free_bytes()
            # Other threads, such as a loader's that pins memory, may go on using CUDA meanwhile.
            capture = torch.cuda.graph(graph.graph, stream=self._stream, capture_error_mode="thread_local")
            # A capture that fails leaves its stream the current one.
            with torch.cuda.stream(torch.cuda.current_stream()), capture, mode or nullcontext():
                graph.outputs = self._function(graph.inputs)
            if mode is not None and mode.taken != variable:
                raise RuntimeError(
                    "it runs other operations while it is captured, and one of its numbers changes"
                )
        graph.pool_bytes = free - _free_bytes()
        return graph

    @contextmanager
    def _eagerly(self) -> Iterator[None]:
        self._owner.make_room()
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            main.wait_stream(self._stream)


class Graphed:
    """Calls `function(static, tensors)`, as a graph once the same shapes have come several times in a row.

    The calls before a capture are real ones, so there is nothing to undo, and a shape that comes only now and then stays
    eager. The outputs are overwritten by the next call. At most `keep` graphs are kept, and none where an eager call
    would not fit beside them.
    """

    def __init__(
        self, function: Callable[[Any, Tree], Tree], roots: Roots, device: torch.device, keep: int
    ) -> None:
        self._function, self._keep = function, keep
        self._roots = roots._replace(objects=[*roots.objects, *SHARED_BY_MODULES])
        self.stream = torch.cuda.Stream(device)
        self._guards: dict[Hashable, Guard] = {}
        self._last_key: Hashable = None

    def __call__(self, static: Hashable, tensors: Tree) -> Tree:
        key = static, tree.signature(tensors)
        is_repeated, self._last_key = key == self._last_key, key
        if key not in self._guards:
            function = _Function(partial(self._function, static), self)
            if not is_repeated:
                return function.run(tensors)
            self._guards = self._with_graphs() | {key: Guard(function, self._roots)}
        return self._guards[key](tensors)

    def trace_again(self) -> None:
        for guard in self._guards.values():
            guard.trace_again()

    def drop_oldest(self) -> None:
        for key in list(self._with_graphs())[: 1 - self._keep or None]:
            del self._guards[key]

    def make_room(self) -> None:
        """An eager call, as for a short last batch, needs about a graph's memory again, and cannot use the graph's."""
        graphs: list[Any] = [guard.graph for guard in self._with_graphs().values()]
        needed = max((graph.pool_bytes for graph in graphs), default=0)
        if needed > 0 and torch.cuda.mem_get_info()[0] < needed and _free_bytes() < needed:
            for guard in self._guards.values():
                guard.graph = None

    def _with_graphs(self) -> dict[Hashable, Guard]:
        return {key: guard for key, guard in self._guards.items() if guard.graph is not None}


def _backward_in_this_thread() -> AbstractContextManager[object]:
    return torch.autograd.set_multithreading_enabled(False)


def _free_bytes() -> int:
    """After torch has handed back what it only caches, which is slow."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A dropped Trainer's graphs wait for the collector, and freeing a graph during a capture spoils that."""
    gc.collect()
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _explaining_failure() -> Iterator[None]:
    """The same call has just run eagerly, so the capture is the cause."""
    try:
        yield
    except (PolytrainError, torch.OutOfMemoryError):
        raise
    except RuntimeError as error:
        # Ending a spoilt capture fails too, which says less.
        first = error.__context__ if isinstance(error.__context__, RuntimeError) else error
        cause = str(first).partition("\n")[0].rstrip(".")
        raise PolytrainError(
            f"The step cannot be captured as a CUDA graph: {cause}{_users_line(first)}. Keep its shapes fixed and its "
            "values on the device, as ops.where does, or leave compile out."
        ) from error


def _users_line(error: BaseException) -> str:
    """The last one before the call enters the framework for good."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in (*FRAMEWORK.packages, "contextlib"):
            place = f", at {frame.f_code.co_filename}:{line}"
    return place
