"""Sees whether the user's code calls collectives, and so is written for one replica's rows."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_ENGINES = ("torch.distributed", "horovod", "tensorflow.python.distribute")
_COLLECTIVE = re.compile("all_?(gather|reduce|to_?all)|reduce_?scatter|broadcast|batch_isend_irecv|merge_call")
# These communicate by themselves.
_LAYERS = (
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch.nn.modules.batchnorm",
    "keras.src.layers",
)


@contextmanager
def noting_collectives(enabled: bool) -> Iterator[list[str]]:
    """Collects the names of those that the user's code calls inside."""
    found: list[str] = []

    def note(frame: FrameType, event: str, argument: Any) -> None:
        if _module_of(frame).startswith(_ENGINES) and _COLLECTIVE.match(frame.f_code.co_name):
            caller: FrameType | None = frame
            while caller is not None and _is_frameworks(_module_of(caller)):
                if _module_of(caller).startswith(_LAYERS):
                    return
                caller = caller.f_back
            if caller is not None and not _module_of(caller).startswith("polytrain"):
                found.append(frame.f_code.co_name)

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
