"""All that the core asks of an adapter package. It names the types of every layer, and so stands above them."""

from __future__ import annotations

from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Collection, Mapping, Sequence
    from pathlib import Path
    from types import ModuleType

    from polytrain.backends import CallStyle, ExportRunner, Finding
    from polytrain.data.iterables.user_loader import UserLoader
    from polytrain.data.loading.frameworks import FrameworkObjects
    from polytrain.export.pipeline import Pipeline
    from polytrain.losses.base import Loss
    from polytrain.losses.conventions import Conventions
    from polytrain.metrics.base import Metric
    from polytrain.native.models import NativeModel
    from polytrain.native.optimizers import OptimizerControls
    from polytrain.nn.graph import Capturer, Original
    from polytrain.nn.module import Module
    from polytrain.nn.twins import Built
    from polytrain.step.options import Device
    from polytrain.step.program import Program
    from polytrain.step.strategies.protocol import Strategy
    from polytrain.step.whole_batch.users_calls import WatchedCalls
    from polytrain.utils.tree import Tree


class _Adopting:
    """The members of a backend that recognise its framework's objects. They are asked once it has been loaded."""

    def adopt_model(self, model: object) -> NativeModel | None:
        """For a model of this framework, or a dict of them. None for anything else."""

    def adopt_loss(self, loss: object) -> Loss | None:
        """For one of the framework's own losses. None for anything else."""

    def adopt_metric(self, metric: object) -> Metric | None:
        """For a metric of the framework's libraries. None for anything else."""

    def adopt_optimizer(self, optimizer: object, scheduler: object) -> OptimizerControls | None:
        """For one of the framework's optimizers, with its scheduler. None for anything else."""

    def adopt_loader(self, loader: object) -> UserLoader | None:
        """For one of the framework's loaders or pipelines. None for anything else."""

    def conventions(self, model: NativeModel) -> Conventions | None:
        """What losses and metrics follow beside one of this backend's models. None for the usual ones."""

    def watched_calls(self) -> WatchedCalls | None:
        """The framework's functions whose use in a loss means that it must see the whole batch."""

    def call_style(self, module: object) -> CallStyle | None:
        """How to call a module that is wrapped, or that follows a library's conventions. None for any other."""

    def state_dict_notes(self, state: Mapping[str, object]) -> Mapping[str, Tree] | None:
        """What one of the framework's state dicts holds beside its items, under keys that no weight has."""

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

    def original(self, model: object, example: Tree) -> Original | None:
        """What `nn.from_torch` wraps, for a model of this framework. None for anything else."""

    def loss_capturer(self, parts: Sequence[object], always: bool) -> Capturer | None:
        """For a loss that holds these `parts`, if any is this framework's, or if `always` holds."""

    def timm_backbone(self, name: str, seed: int, *options: object) -> object | None:
        """A model of the framework that gives the feature maps of one of timm's. None if it cannot run those."""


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

    def framework_objects(self) -> FrameworkObjects:
        """What knows the framework's random generators, tensors and models in the user's data and code."""
        raise NotImplementedError

    def strategy(self, name: str) -> Strategy:
        """A new strategy. "auto" is the one that fits how the process was started."""
        raise NotImplementedError

    def bf16_pays(self, device: Device, model: Module | NativeModel) -> bool:
        """Whether `precision="auto"` stands for bfloat16, for a large model on this device."""
        return False

    def ways_to_run(self, program: Program) -> list[dict[str, object]]:
        """The options that `tune` tries."""
        return []

    def export(
        self,
        format: str,
        model: Built,
        example: Tree,
        path: Path,
        facts: Tree,
        pipeline: Pipeline | None = None,
    ) -> None:
        """Write a strategy's model in one of `EXPORTS`, with a free batch size, and inside its pipeline."""
        raise NotImplementedError

    def open_export(self, format: str, path: Path) -> ExportRunner:
        """A function that runs what `export` wrote, on arrays by their names."""
        raise NotImplementedError

    def read_weights(self, stream: IO[bytes], name: str) -> dict[str, Tree] | None:
        """The arrays and other values in a file of the framework's own format. None for any other file."""

    def diagnose(self) -> list[Finding]:
        """What works on this machine, and how to get what does not. It changes no setting and takes no device."""
        return []
