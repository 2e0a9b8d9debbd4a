"""What a service such as Ray knows of the process that it has started."""

import pkgutil
import sys
from collections.abc import Sequence

# By the package that a service's workers have loaded. Each is imported only in such a process.
_DETECTORS = {"ray": "polytrain.integrations.ray.worker:detect"}


class JobEnvironment:
    """That of a process which no such service has started. An integration overrides what it knows better."""

    restarts_processes = False
    """Whether this process may have been started in the place of a lost one."""

    def granted_devices(self, kind: str) -> list[int] | None:
        """Which of the visible devices of a kind, "GPU" or "NPU", the process was given. None if it may use all."""
        return None

    def hooks(self) -> Sequence[object]:
        """The hooks that a Trainer gets here, unless it has one of the same class."""
        return ()


def current() -> JobEnvironment:
    found = (pkgutil.resolve_name(name)() for package, name in _DETECTORS.items() if package in sys.modules)
    return next(filter(None, found), JobEnvironment())
