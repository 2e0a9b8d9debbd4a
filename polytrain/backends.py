"""What an adapter package provides, how one is found by name, and how the core asks those that are loaded."""

import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from polytrain.errors import PolytrainError, require_choice
from polytrain.utils.tree import Tree

T = TypeVar("T")
Interface = Any
"""A class of a higher layer, which imports this module. Each docstring names it."""
ExportRunner = Callable[[Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]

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


class CallStyle(NamedTuple):
    """How a module wants to be called."""

    forward: Callable[..., Tree]
    """The function whose signature names its arguments."""
    is_transformer: bool = False
    """Whether it is a model of Hugging Face's Transformers, which takes a dict as keywords."""
    defaults: Mapping[str, object] = {}
    """Keywords that it is given unless the batch has them."""


class _Adopting:
    """The members of a backend that recognise its framework's objects. They are asked once it has been loaded."""

    def adopt_model(self, model: object) -> Interface | None:
        """A `NativeModel` for a model of this framework, or for a dict of them. None for anything else."""

    def adopt_loss(self, loss: object) -> Interface | None:
        """A `Loss` for one of the framework's own losses. None for anything else."""

    def adopt_metric(self, metric: object) -> Interface | None:
        """A `Metric` for a metric of the framework's libraries. None for anything else."""

    def adopt_optimizer(self, optimizer: object, scheduler: object) -> Interface | None:
        """`OptimizerControls` for one of the framework's optimizers, with its scheduler. None for anything else."""

    def adopt_loader(self, loader: object) -> Interface | None:
        """A `UserLoader` for one of the framework's loaders or pipelines. None for anything else."""

    def conventions(self, model: Interface) -> Interface | None:
        """The `Conventions` that losses and metrics follow beside one of this backend's `NativeModel`s."""

    def watched_calls(self) -> Interface | None:
        """The framework's functions whose use in a loss means that it must see the whole batch."""

    def call_style(self, module: object) -> CallStyle | None:
        """How to call a module that is wrapped, or that follows a library's conventions. None for any other."""

    def is_module(self, value: object) -> bool:
        """Whether this is one of the framework's modules or layers, which list their weights themselves."""
        return False

    def has_trainable_weights(self, value: object) -> bool:
        """Whether this is a module with weights that look meant to be trained."""
        return False


class _Translating:
    """The members of a backend by which a model of one framework runs on another."""

    INTERPRETS = False
    """Whether it runs the graphs that another backend has captured."""

    def operators(self) -> Collection[str]:
        """The operators that such a graph may hold."""
        return ()

    def original(self, model: object, example: Tree) -> Interface | None:
        """What `nn.from_torch` wraps, for a model of this framework. None for anything else."""

    def loss_capturer(self, parts: Sequence[object], always: bool) -> Interface | None:
        """A `Capturer` for a loss that holds these `parts`, if any is this framework's, or if `always` holds."""

    def timm_backbone(self, name: str, seed: int, *options: object) -> Interface | None:
        """The feature maps of one of timm's models, from the backend whose framework runs those."""


class Backend(_Adopting, _Translating):
    """The base class of backends. An adapter package has one as `BACKEND`.

    The package is named in the entry point group `polytrain.backends`, and importing it must not import its framework.
    A backend must give `FRAMEWORK`, `tensor_functions`, `framework_objects` and `strategy`. All else has a default.
    """

    FRAMEWORK: str
    """The framework's top-level module."""
    EXPORTS: tuple[str, ...] = ()
    """The formats that `export` writes."""
    END_TO_END: tuple[str, ...] = ()
    """Those of them that can hold a recipe's preprocessing too."""

    def tensor_functions(self) -> ModuleType:
        """The module that implements `polytrain.ops` for its `TENSOR_TYPES`."""
        raise NotImplementedError

    def framework_objects(self) -> Interface:
        """Its `FrameworkObjects`, which know the random generators, tensors and models in the user's data and code."""
        raise NotImplementedError

    def strategy(self, name: str) -> Interface:
        """A new `Strategy`. "auto" is the one that fits how the process was started."""
        raise NotImplementedError

    def bf16_pays(self, device: Interface, model: Interface) -> bool:
        """Whether `precision="auto"` stands for bfloat16, for a large model on this `Device`."""
        return False

    def ways_to_run(self, program: Interface) -> list[dict[str, object]]:
        """The options that `tune` tries for a `Program`."""
        return []

    def export(
        self, format: str, model: Interface, example: Tree, path: Path, facts: Tree, pipeline: Interface = None
    ) -> None:
        """Write a strategy's `Built` model in one of `EXPORTS`, with a free batch size, and inside its `Pipeline`."""
        raise NotImplementedError

    def open_export(self, format: str, path: Path) -> ExportRunner:
        """A function that runs what `export` wrote, on arrays by their names."""
        raise NotImplementedError

    def read_weights(self, stream: IO[bytes], name: str) -> dict[str, Tree] | None:
        """The arrays and other values in a file of the framework's own format. None for any other file."""

    def diagnose(self) -> list[Finding]:
        """What works on this machine, and how to get what does not. It changes no setting and takes no device."""
        return []


def deferred(load: Callable[[str], ModuleType], module: str, function: str) -> Callable[..., Interface]:
    """A backend's method that calls a function of its package, whose module is loaded only then."""
    return lambda backend, *arguments: getattr(load(module), function)(*arguments)


@cache
def adapters() -> dict[str, Backend]:
    from importlib.metadata import entry_points

    found = {entry.name: entry.module for entry in entry_points(group="polytrain.backends")}
    if not found:
        # Run from a checkout that was never installed, where the adapters lie beside this package.
        beside = [path.parent.name for path in Path(__file__).parents[1].glob("polytrain_*/strategies")]
        found = {package.removeprefix("polytrain_"): package for package in sorted(beside)}
    return {name: import_module(module).BACKEND for name, module in found.items()}


def installed() -> list[str]:
    return [name for name, adapter in adapters().items() if find_spec(adapter.FRAMEWORK)]


def imported() -> list[Backend]:
    """The backends whose framework this process has loaded."""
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


def ask(question: Callable[[Backend], T | None]) -> T | None:
    """The first answer other than None from a backend whose framework is loaded."""
    return next((answer for answer in map(question, imported()) if answer is not None), None)


def adopt_model(model: object) -> Interface | None:
    return ask(lambda backend: backend.adopt_model(model))


def adopt_loss(loss: object) -> Interface | None:
    return ask(lambda backend: backend.adopt_loss(loss))


def adopt_metric(metric: object) -> Interface | None:
    return ask(lambda backend: backend.adopt_metric(metric))


def adopt_optimizer(optimizer: object, scheduler: object = None) -> Interface | None:
    return ask(lambda backend: backend.adopt_optimizer(optimizer, scheduler))


def adopt_loader(loader: object) -> Interface | None:
    return ask(lambda backend: backend.adopt_loader(loader))
