"""What an adapter package provides, and how one is found by name."""

import os
import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from polytrain.errors import PolytrainError, require_choice
from polytrain.utils.tree import Tree

_DEFAULT = "torch"
GPU_GUIDE = "docs/guides/install-gpu.md"


class Finding(NamedTuple):
    """A line of `polytrain doctor`, which says whether one thing works on this machine."""

    what: str
    """The thing that was checked, such as a framework or a kind of device."""
    works: bool
    """Whether it works."""
    detail: str
    """What was found if it works, and else how to get it."""

    @staticmethod
    def of(what: str, works: bool, advice: str, detail: str = "") -> "Finding":
        """Returns a finding that shows `detail` if the thing works, and else `advice`."""
        return Finding(what, works, detail if works else advice)


class Backend(Protocol):
    """An adapter package, named in the entry point group `polytrain.backends`.

    Importing the package must not import its framework. It may also define `loading_functions()`, which gives a module
    that knows the framework's random generators and loaders, as `polytrain_torch.loading` does, and
    `adopt_metric(metric)`, which gives a `Metric` for a metric of the framework's libraries, or else None. To have its
    models translated it defines `original` and `loss_capturer`, and to run such models, `interpreter`.
    `bf16_pays(device, model)` decides `precision="auto"`, and `ways_to_run(program)` lists the options that `tune` tries.
    """

    FRAMEWORK: str
    """The framework's top-level module."""
    EXPORTS: tuple[str, ...]

    def tensor_functions(self) -> Any:
        """The module that implements `polytrain.ops` for its `TENSOR_TYPES`."""

    def strategy(self, name: str) -> Any:
        """A new `Strategy`. "auto" is the one that fits how the process was started."""

    def adopt(self, model: Any) -> Any:
        """A `NativeModel` for a model of this framework, or a dict of them. None for anything else."""

    def export(self, format: str, model: Any, example: Tree, path: Path, facts: Mapping[str, Any]) -> None:
        """Write a strategy's built model in one of `EXPORTS`, with a free batch size."""

    def diagnose(self) -> list[Finding]:
        """What works on this machine, and how to get what does not. It changes no setting and takes no device."""

    def read_weights(self, content: bytes, name: str) -> dict[str, Any] | None:
        """The tensors in a file of the framework's own format, or None for any other file."""


@cache
def adapters() -> dict[str, Backend]:
    from importlib.metadata import entry_points

    found = {entry.name: entry.module for entry in entry_points(group="polytrain.backends")}
    if not found:
        # Run from a checkout that was never installed, where the adapters lie beside this package.
        beside = [path.parent.name for path in Path(__file__).parents[1].glob("polytrain_*/strategies")]
        found = {package.removeprefix("polytrain_"): package for package in sorted(beside)}
    return {name: cast(Backend, import_module(module)) for name, module in found.items()}


def installed() -> list[str]:
    return [name for name, adapter in adapters().items() if find_spec(adapter.FRAMEWORK)]


def imported() -> list[Backend]:
    """The adapters whose framework this process has loaded."""
    return [adapter for adapter in adapters().values() if adapter.FRAMEWORK in sys.modules]


def choose(name: str | None) -> str:
    """`name`, else POLYTRAIN_BACKEND, else the only backend installed, else the default."""
    available = installed()
    name = name or os.environ.get("POLYTRAIN_BACKEND") or (available[0] if len(available) == 1 else _DEFAULT)
    require_choice("backend", name, adapters())
    if name not in available:
        other = f", or use the backend {available[0]!r}" if available else ""
        raise PolytrainError(
            f"The backend {name!r} needs {adapters()[name].FRAMEWORK}, which is not installed. "
            f'Run `pip install ".[{name}]"` in polytrain\'s folder{other}.'
        )
    return name
