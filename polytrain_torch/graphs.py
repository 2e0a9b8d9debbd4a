"""Captures a function of tensors as a CUDA graph, and replays it."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from polytrain.errors import PolytrainError
from polytrain.utils import tree
from polytrain.utils.tree import Tree

WARM_UP_CALLS = 3
_aten = torch.ops.aten


class CaptureCheck(TorchDispatchMode):
    """Raises at an operation that a graph cannot hold, by its name. CUDA's own error would not give that."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if cause := _objection(func, args, kwargs):
            raise PolytrainError(
                f"The step cannot be captured as a CUDA graph: {func.overloadpacket} {cause}. Rewrite it with static "
                "shapes and ops.where, or leave compile out."
            )
        return func(*args, **kwargs)


def _objection(func: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    if torch.Tag.data_dependent_output in func.tags:
        return "reads a value to the host, as .item() and a branch on a tensor do"
    if func is _aten.index.Tensor:
        is_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
        return "with a mask gives a shape that depends on the data" if is_mask else None
    if torch.Tag.dynamic_output_shape in func.tags:
        return "gives a shape that depends on the data"
    if func is _aten.lift_fresh.default:
        return "makes a tensor from host data, where ops.asarray would keep it on the device"
    if func is _aten._to_copy.default and args[0].is_cpu != (
        kwargs.get("device", args[0].device).type == "cpu"
    ):
        return "copies between the host and the device"
    return None


class _Captured(NamedTuple):
    graph: Any
    inputs: list[torch.Tensor]
    outputs: Tree
    pool_bytes: int
    """The memory that the graph keeps to itself."""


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


class Graphed:
    """Calls `function(static, tensors)`, as a graph once the same shapes have come several times in a row.

    The warm-up calls are real ones, so there is nothing to undo, and a shape that comes only now and then stays eager.
    The outputs are overwritten by the next call. At most `keep` graphs are kept, and none where an eager call would
    not fit beside them.
    """

    def __init__(self, function: Callable[[Any, Tree], Tree], api: Any, keep: int) -> None:
        self._function, self._api, self._keep = function, api, keep
        self._stream = api.Stream()
        self._captured: dict[Hashable, _Captured] = {}
        self._streak: tuple[Hashable, int] = (None, 0)

    def __call__(self, static: Hashable, tensors: Tree) -> Tree:
        key = static, tree.signature(tensors)
        self._streak = key, self._streak[1] + 1 if self._streak[0] == key else 1
        if key not in self._captured:
            if self._streak[1] <= WARM_UP_CALLS:
                return self._warm_up(static, tensors, checked=self._streak[1] == WARM_UP_CALLS)
            if len(self._captured) == self._keep:
                del self._captured[next(iter(self._captured))]
            self._captured[key] = self._capture(static, tensors)
        graph, inputs, outputs, _ = self._captured[key]
        for buffer, tensor in zip(inputs, tree.leaves(tensors), strict=True):
            buffer.copy_(tensor)
        graph.replay()
        return outputs

    def _warm_up(self, static: Hashable, tensors: Tree, checked: bool) -> Tree:
        self._make_room()
        main = self._api.current_stream()
        self._stream.wait_stream(main)
        try:
            with self._api.stream(self._stream), CaptureCheck() if checked else nullcontext():
                return self._function(static, tensors)
        finally:
            main.wait_stream(self._stream)

    def _capture(self, static: Hashable, tensors: Tree) -> _Captured:
        buffers, graph = tree.map_leaves(torch.clone, tensors), self._api.CUDAGraph()
        with _without_garbage_collection():
            free = self._free_bytes()
            # Other threads, such as a loader's that pins memory, may go on using CUDA meanwhile.
            with self._api.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                outputs = self._function(static, buffers)
        return _Captured(graph, tree.leaves(buffers), outputs, free - self._free_bytes())

    def _make_room(self) -> None:
        """An eager call, as for a short last batch, needs about a graph's memory again, and cannot use the graph's."""
        needed = max((captured.pool_bytes for captured in self._captured.values()), default=0)
        if needed > 0 and self._api.mem_get_info()[0] < needed and self._free_bytes() < needed:
            self._captured.clear()

    def _free_bytes(self) -> int:
        """After torch has handed back what it only caches, which is slow. 0 where the device does not tell."""
        if not hasattr(self._api, "mem_get_info"):
            return 0
        self._api.empty_cache()
        return self._api.mem_get_info()[0]
