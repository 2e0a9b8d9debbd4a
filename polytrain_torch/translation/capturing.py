"""Captures functions of a torch model with `torch.export`, as `polytrain.nn.graph.Capturer` describes."""

import contextlib
import copy
import io
import logging
import pickle
import random
import traceback
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.export import Dim

from polytrain.errors import PolytrainError
from polytrain.nn.graph import Graph, Observed, Ref, Spec, Untranslatable, is_tensor
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import plain_name
from polytrain_torch import arrays
from polytrain_torch.native import buffers
from polytrain_torch.step.broadcasting import BroadcastCheck
from polytrain_torch.translation import conversion, observing
from polytrain_torch.translation.constants import CapturedConstants
from polytrain_torch.translation.rewriting import Rewriting, assignments_in_place
from polytrain_torch.translation.shapes import Conditions, Shape

_PLAIN = (bool, int, float, str, type(None))
# A capture with open sizes takes several times as long, and most runs have a full batch and a short last one.
_EXACT_CAPTURES = 2
_MOST_KEPT = 32
_ON_TORCH = 'train it with backend="torch"'


class _Holder(torch.nn.Module):
    """Export swaps the weights of the modules that it can see, wherever they are then called from."""

    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        super().__init__()
        for number, module in enumerate(modules):
            self.add_module(f"part{number}", module)

    def forward(self, inputs: tuple[Tensor, ...]) -> Any:
        return self.call(inputs)


class _Captured(NamedTuple):
    graph: Graph
    conditions: Conditions
    shapes: list[list[int]]


class ExportCapturer:
    """`modules` are the model and the modules of its loss, and `others` the loss's other parts.

    `read_weights` gives the saved tensors by name.
    """

    def __init__(
        self,
        modules: Sequence[torch.nn.Module],
        read_weights: Callable[[], Mapping[str, Tensor]],
        others: Sequence[Any] = (),
    ) -> None:
        self._holder, self._read_all = _Holder(modules), read_weights
        self._captured: dict[Hashable, list[_Captured]] = {}
        self._examples: dict[str, list[list[int]]] = {}
        self._fixed: set[Hashable] = set()
        self._constants = CapturedConstants([*list(self._holder.modules())[1:], *filter(callable, others)])

    def settings(self) -> Hashable:
        return self._constants.read()

    def _read_weights(self) -> dict[str, Tensor]:
        """A shared one comes once, by its first name."""
        named = self._read_all()
        first = {id(tensor): name for name, tensor in reversed(list(named.items()))}
        return {name: tensor for name, tensor in named.items() if first[id(tensor)] == name}

    def weights(self) -> dict[str, np.ndarray]:
        return {
            name: arrays.for_numpy(weight.detach()).numpy(force=True)
            for name, weight in self._read_weights().items()
        }

    def graph(
        self, key: Hashable, function: Callable[..., Tree], arguments: Tree, known: Collection[str] | None
    ) -> Graph:
        specs = [leaf for leaf in tree.leaves(arguments) if type(leaf) is Spec]
        shapes = [spec.shape for spec in specs]
        form = repr(
            tree.map_leaves(
                lambda leaf: (leaf.dtype, len(leaf.shape)) if type(leaf) is Spec else leaf, arguments
            )
        )
        key = key, form, self.settings(), tuple(parameter.dtype for parameter in self._holder.parameters())
        earlier = self._captured[key] = self._captured.pop(key, [])
        if len(self._captured) > _MOST_KEPT:
            del self._captured[next(iter(self._captured))]
        for graph, conditions, _ in earlier:
            if (limits := conditions.limits_for(shapes)) is not None:
                return graph._replace(limits=limits)
        example, captured = self._example(form, shapes), None
        is_exact = not any(None in shape for shape in shapes)
        if not is_exact or (len(earlier) >= _EXACT_CAPTURES and key not in self._fixed):
            try:
                captured = self._capture(
                    function, arguments, example, _open_axes(shapes, example, earlier), known
                )
            except Untranslatable:
                if not is_exact:
                    raise
                self._fixed.add(key)
        earlier.append(captured or self._capture(function, arguments, example, [[] for _ in example], known))
        if is_exact:
            return earlier[-1].graph
        if (limits := earlier[-1].conditions.limits_for(shapes)) is None:
            raise Untranslatable(
                f"The model's code depends on the sizes that {tree.describe(arguments)} leaves open, so no one graph "
                "serves them all. Use the sizes only in arithmetic, and do not branch or loop on them."
            )
        return earlier[-1].graph._replace(limits=limits)

    def _example(self, form: str, shapes: Sequence[Shape]) -> list[list[int]]:
        """Where a size is open, one that was seen before."""
        seen = self._examples.get(form) or [[2] * len(shape) for shape in shapes]
        self._examples[form] = [
            [max(before, 2) if size is None else size for size, before in zip(*pair, strict=True)]
            for pair in zip(shapes, seen, strict=True)
        ]
        return self._examples[form]

    def _capture(
        self,
        function: Callable[..., Tree],
        arguments: Tree,
        shapes: list[list[int]],
        open_axes: list[list[int]],
        known: Collection[str] | None,
    ) -> _Captured:
        specs, forms = [leaf for leaf in tree.leaves(arguments) if type(leaf) is Spec], []
        names = {weight.data_ptr(): name for name, weight in self._read_weights().items() if weight.numel()}

        def call(inputs: Sequence[Tensor]) -> list[Any]:
            remaining, chance = iter(inputs), _chance()
            with Rewriting(), assignments_in_place(self._holder):
                result = function(
                    *tree.map_leaves(lambda leaf: next(remaining) if type(leaf) is Spec else leaf, arguments)
                )
            if _chance() != chance:
                raise Untranslatable(
                    "The model or its loss draws from the random generator of Python or NumPy, and a graph would repeat "
                    f"one draw for ever. Draw with torch.rand and choose with torch.where, or {_ON_TORCH}."
                )
            forms.append(tree.map_leaves(_marked, result))
            return [leaf for leaf in tree.leaves(result) if type(_marked(leaf)) is Ref]

        inputs = tuple(
            torch.zeros(shape, dtype=getattr(torch, spec.dtype), device=self._device)
            for spec, shape in zip(specs, shapes, strict=True)
        )
        dynamic = tuple(dict.fromkeys(axes, Dim.AUTO) for axes in open_axes)
        attributes = [(vars(module), dict(vars(module))) for module in self._holder.modules()]
        self._holder.call = call
        try:
            with self._containers_kept(), torch.enable_grad(), _quietly(), _without_validation():
                exported = torch.export.export(self._holder, (inputs,), dynamic_shapes=(dynamic,), strict=False)
                program = exported if known is None else conversion.decomposed(exported, known)
        except PolytrainError as error:
            # The Trainer's own advice would be about the data, which ran well on torch.
            if isinstance(error, Untranslatable) or not isinstance(error.__cause__, Exception):
                raise
            raise self._refusal(error.__cause__) from error.__cause__
        except Exception as error:
            raise self._refusal(error) from error
        finally:
            # Export leaves copies in the place of a module's lists and dicts.
            for held, before in attributes:
                held.clear()
                held.update(before)
        if known is None:  # only to see whether it can be captured
            return _Captured(Graph([], {}, {}, [], None, {}), Conditions(program), shapes)
        graph = conversion.to_graph(
            program, forms[-1], self._holder, lambda weight: names.get(weight.data_ptr()), known
        )
        return _Captured(graph, Conditions(program), shapes)

    def _refusal(self, error: Exception) -> Untranslatable:
        paths = {
            id(module): plain_name(f"{path}.".partition(".")[2])[:-1]
            for path, module in self._holder.named_modules()
        }
        module = line = ""
        for frame, number in traceback.walk_tb(error.__traceback__):
            module = paths.get(id(frame.f_locals.get("self")), module)
            if conversion.is_users(file := frame.f_code.co_filename):
                line = f"{file}, line {number}"
        where = conversion.place(module, line)
        if "DataDependent" in type(error).__name__:
            return Untranslatable(
                f"{where} branches on a tensor's value, or reads it as a number, which a graph cannot hold. Use "
                f"torch.where, or {_ON_TORCH}."
            )
        cause = str(error).strip().partition("\n")[0][:300].rstrip(".")
        return Untranslatable(
            f"{where} cannot be captured by torch.export: {cause}. Mend that, or {_ON_TORCH}."
        )

    @property
    def _device(self) -> torch.device:
        return next((tensor.device for tensor in self._read_all().values()), torch.device("cpu"))

    @contextmanager
    def _containers_kept(self) -> Iterator[None]:
        """A cache in a dict or a list would keep the tensors of tracing, or values that training outdates."""
        held: list[Any] = [
            (attribute, copy.copy(attribute))
            for module in self._holder.modules()
            for key, attribute in vars(module).items()
            if type(attribute) is list
            or (type(attribute) is dict and key not in ("_parameters", "_buffers", "_modules"))
        ]
        try:
            yield
        finally:
            for attributes, before in held:
                attributes.clear()
                attributes.update(before) if type(attributes) is dict else attributes.extend(before)

    def _tensors(self, arguments: Tree) -> Tree:
        return tree.map_leaves(
            lambda leaf: torch.tensor(leaf, device=self._device) if is_tensor(leaf) else leaf, arguments
        )

    @torch.no_grad()
    def call(self, function: Callable[..., Tree], arguments: Tree) -> Tree:
        with self._containers_kept():
            return tree.map_leaves(arrays.to_host, function(*self._tensors(arguments)))

    def observe(
        self, function: Callable[..., Tree], arguments: Tree, inputs: int | None, traces: bool
    ) -> Observed:
        traced = next(self._holder.children(), None) if traces else None
        if inputs is not None:
            observing.refuse_gradient_hooks(self._holder)
        with self._containers_kept(), buffers.preserved(self._holder), torch.random.fork_rng([]):
            before = self._constants.read()
            # Only the saved tensors are put back here, so that a second pass shows any other state.
            with observing.kept(self._holder, self._read_weights()):
                observed = observing.observe(
                    function, self._tensors(arguments), inputs, self._read_weights, traced
                )
            if changed := self._constants.changed(before, numbers_only=False):
                self._refuse_other_state(function, arguments, observed, changed)
        return observed

    def refuse_broadcasting(self, function: Callable[..., Tree], arguments: Tree) -> None:
        outputs, targets, *others = self._tensors(arguments)
        for leaf in tree.leaves(outputs):
            if isinstance(leaf, Tensor) and leaf.is_floating_point():
                leaf.requires_grad_()
        with buffers.preserved(self._holder), torch.enable_grad(), BroadcastCheck(targets):
            function(
                tree.map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, outputs),
                targets,
                *others,
            )

    def _refuse_other_state(
        self, function: Callable[..., Tree], arguments: Tree, first: Observed, changed: list[str]
    ) -> None:
        """An attribute that only notes a size or a result neither moves on in a second pass, nor changes that."""
        before = self._constants.read()
        second = observing.observe(function, self._tensors(arguments), None, self._read_weights, None)
        pairs = zip(first.outputs, second.outputs, strict=True)
        is_same = all(a.shape == b.shape and np.allclose(a, b, 1e-6, 1e-9, equal_nan=True) for a, b in pairs)
        if odd := self._constants.changed(before, numbers_only=True) or ([] if is_same else changed):
            raise Untranslatable(
                f"Each forward pass changes the attribute {odd[0]}, which a graph would not repeat. Keep it in a "
                f"persistent buffer, or {_ON_TORCH}."
            )

    @contextmanager
    def in_float64(self) -> Iterator[None]:
        tensors = chain(self._holder.parameters(), self._holder.buffers(), self._read_all().values())
        held = [(tensor, tensor.data) for tensor in tensors if tensor.is_floating_point()]
        try:
            for original, data in held:
                original.data = data.double()
            yield
        finally:
            for original, data in held:
                original.data = data


def _open_axes(shapes: Sequence[Shape], example: list[list[int]], earlier: list[_Captured]) -> list[list[int]]:
    """The rows, and the sizes that are asked to be open or were seen to change."""
    return [
        [
            axis
            for axis, size in enumerate(sizes)
            if size > 1
            and (
                not axis or shape[axis] is None or any(capture.shapes[at][axis] != size for capture in earlier)
            )
        ]
        for at, (shape, sizes) in enumerate(zip(shapes, example, strict=True))
    ]


def _chance() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _marked(leaf: Any) -> Any:
    if isinstance(leaf, (Tensor, torch.SymInt, torch.SymFloat)):
        return Ref("")
    if not isinstance(leaf, _PLAIN):
        raise Untranslatable(
            f"The model returns a {type(leaf).__name__}, and a graph gives only tensors in tuples, lists, dicts and "
            f"dataclasses. Return those, or {_ON_TORCH}."
        )
    return leaf


@contextmanager
def _quietly() -> Iterator[None]:
    """Export warns of what does not apply here, and prints a graph before it raises."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


@contextmanager
def _without_validation() -> Iterator[None]:
    """torch's distributions branch on their arguments to check them, which the trial pass has done."""
    kind = torch.distributions.Distribution
    before, kind._validate_args = kind._validate_args, False
    try:
        yield
    finally:
        kind._validate_args = before
