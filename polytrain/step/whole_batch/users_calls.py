"""Sees whether the user's code calls collectives or takes gradients, either of which replicas must allow for."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

from polytrain import backends
from polytrain.utils.origins import PACKAGES

_COLLECTIVE = re.compile("all_?(gather|reduce|to_?all)|reduce_?scatter|broadcast|batch_isend_irecv|merge_call")


class WatchedCalls(NamedTuple):
    """A framework's modules, by their names."""

    packages: tuple[str, ...]
    """Those through which the user's code reaches the calls."""
    engines: tuple[str, ...]
    """Those that have collectives."""
    layers: tuple[str, ...]
    """Those that communicate by themselves."""
    gradients: Mapping[tuple[str, str], str]
    """By a module and a function, "grad" or "backward"."""

    def kind_of(self, frame: FrameType) -> str | None:
        module, name = _module_of(frame), frame.f_code.co_name
        is_collective = module.startswith(self.engines) and _COLLECTIVE.match(name)
        kind = "collective" if is_collective else self.gradients.get((module, name))
        caller: FrameType | None = frame
        while kind and caller is not None and not _module_of(caller).startswith(self.layers):
            package = _module_of(caller).partition(".")[0]
            if package not in self.packages and package not in sys.stdlib_module_names:
                return None if package in PACKAGES else kind
            caller = caller.f_back
        return None


@contextmanager
def noting_calls(enabled: bool = True) -> Iterator[set[str]]:
    """Collects which of "collective", "grad" and "backward" the user's code calls inside."""
    found: set[str] = set()
    frameworks = list(filter(None, (backend.watched_calls() for backend in backends.imported())))

    def note(frame: FrameType, event: str, argument: object) -> None:
        for framework in frameworks:
            if kind := framework.kind_of(frame):
                found.add(kind)

    debugger = sys.gettrace()
    sys.settrace(note if enabled else debugger)
    try:
        yield found
    finally:
        sys.settrace(debugger)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
