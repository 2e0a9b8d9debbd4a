"""Sees whether the user's code calls collectives or takes gradients, either of which replicas must allow for."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_ENGINES = ("torch.distributed", "horovod", "tensorflow.python.distribute")
_COLLECTIVE = re.compile("all_?(gather|reduce|to_?all)|reduce_?scatter|broadcast|batch_isend_irecv|merge_call")
_GRADIENTS = {
    **{("torch.autograd", name): name for name in ("grad", "backward")},
    **{
        ("tensorflow.python.eager.backprop", name): "grad"
        for name in ("gradient", "jacobian", "batch_jacobian")
    },
}
# These communicate by themselves.
_LAYERS = (
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch.nn.modules.batchnorm",
    "keras.src.layers",
)


@contextmanager
def noting_calls(enabled: bool = True) -> Iterator[set[str]]:
    """Collects which of "collective", "grad" and "backward" the user's code calls inside."""
    found: set[str] = set()

    def note(frame: FrameType, event: str, argument: Any) -> None:
        module, name = _module_of(frame), frame.f_code.co_name
        is_collective = module.startswith(_ENGINES) and _COLLECTIVE.match(name)
        if kind := "collective" if is_collective else _GRADIENTS.get((module, name)):
            caller: FrameType | None = frame
            while caller is not None and _is_frameworks(_module_of(caller)):
                if _module_of(caller).startswith(_LAYERS):
                    return
                caller = caller.f_back
            if caller is not None and not _module_of(caller).startswith("polytrain"):
                found.add(kind)

    debugger = sys.gettrace()
    sys.settrace(note if enabled else debugger)
    try:
        yield found
    finally:
        sys.settrace(debugger)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_frameworks(module: str) -> bool:
    package = module.partition(".")[0]
    return package in ("torch", "horovod", "tensorflow", "keras") or package in sys.stdlib_module_names
