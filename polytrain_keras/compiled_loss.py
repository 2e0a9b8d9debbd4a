"""The loss of a compiled Keras model."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from polytrain import ops
from polytrain.data.loading.sample_weights import Absent
from polytrain.errors import PolytrainError
from polytrain.losses.base import PENALTY, Weights, row_count, weight_of
from polytrain.losses.combined import joined_weights
from polytrain.losses.conventions import AttachedLoss
from polytrain.nn import sizes
from polytrain.ops import Tensor
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_keras.losses import KerasLoss
from polytrain_keras.models import KerasModel

# Stands for a loss weight of 0. It changes no sum, and the loss that Keras logs can be read back from it.
_NEGLIGIBLE = 2.0**-60


class _Leaf:
    """Stands for a tensor while Keras works out which loss gets it."""

    def __init__(self, path: tuple[object, ...], shape: tuple[int | None, ...]) -> None:
        self.path, self.shape = path, shape

    def __repr__(self) -> str:
        return "*"


def _layout(part: Tree, path: tuple[object, ...] = ()) -> Tree:
    if isinstance(part, Mapping):
        return {key: _layout(branch, (*path, key)) for key, branch in part.items()}
    if isinstance(part, (tuple, list)):
        branches = [_layout(branch, (*path, at)) for at, branch in enumerate(part)]
        return type(part)(*branches) if hasattr(part, "_fields") else type(part)(branches)
    return None if part is None else _Leaf(path, tuple(part.shape))


class _Output(NamedTuple):
    name: str
    loss: KerasLoss
    factor: float


class CompiledLoss(AttachedLoss):
    """The losses of `compile`, each weighed as any Keras loss is, and the model's own penalties.

    Keras has many ways to match losses, outputs, targets and sample weights. So its own code does that here, once
    for each layout of a batch, with losses that only note what they are given.
    """

    def __init__(self, model: KerasModel) -> None:
        self._model, self._matcher = model, None
        self.needs_targets = model.root._compile_loss is not None
        self._outputs: list[_Output] = []
        self._routes: dict[str, list[Tree]] = {}
        self._given: list[Tree] = []
        self._output_layout: Tree = None

    @property
    def is_opaque(self) -> bool:
        return any(output.loss.is_opaque for output in self._outputs)

    def _new_matcher(self) -> Any:
        compiled = self._model.root._compile_loss
        matcher = type(compiled)(
            compiled._user_loss, compiled._user_loss_weights, output_names=compiled.output_names
        )
        build = matcher.build

        def note(y_true: Tree, y_pred: Tree, sample_weight: Tree) -> np.float32:
            self._given.append((y_pred, y_true, sample_weight))
            return np.float32(0)

        def build_and_replace(y_true: Tree, y_pred: Tree) -> None:
            build(y_true, y_pred)
            for _, loss, factor, name in matcher._flat_losses:
                while name == PENALTY or any(name == output.name for output in self._outputs):
                    name += "_"
                self._outputs.append(_Output(name, KerasLoss(loss), 1.0 if factor is None else factor))
            matcher._flat_losses = [
                flat._replace(loss=note, loss_weights=None) for flat in matcher._flat_losses
            ]
            matcher._metrics[:] = [None] * len(matcher._metrics)

        matcher.build = build_and_replace
        return matcher

    def _matched(self, outputs: Tree, targets: Tree, sample_weight: Tree) -> list[tuple[str, _Output, Tree]]:
        """For each loss, the name of its term, and its outputs, targets and sample weights."""
        if not self.needs_targets:
            return []
        if self._output_layout is None:
            self._output_layout = _layout(self._model.last_pass.outputs if outputs is None else outputs)
        given = outputs, targets, sample_weight
        layouts = self._output_layout, _layout(targets), _layout(sample_weight)
        if (key := repr(layouts)) not in self._routes:
            self._routes[key] = self._route(*layouts)
        return [
            (output.name if len(self._outputs) > 1 else "", output, list(map(_filled, route, given)))
            for output, route in zip(self._outputs, self._routes[key], strict=True)
        ]

    def _route(self, outputs: Tree, targets: Tree, sample_weight: Tree) -> list[Tree]:
        matcher, self._given = self._matcher or self._new_matcher(), []
        self._matcher = matcher
        try:
            matcher.call(targets, outputs, sample_weight)
        except (ValueError, LookupError, TypeError) as error:
            raise PolytrainError(
                "Keras cannot match the compiled losses with the model's outputs, the targets and the sample weights: "
                f"{' '.join(str(error).split())} Give the targets and the weights the layout of the outputs."
            ) from error
        return self._given

    def sums(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> dict[str, Tensor]:
        sums = {}
        for term, (_, loss, factor), given in self._matched(outputs, targets, sample_weight):
            total, *others = loss.sums(*given).values()
            total = sum(others, total)
            if isinstance(factor, (int, float)) and not factor:
                sums[term] = total * 0.0 + ops.stop_gradient(total) * _NEGLIGIBLE
            else:
                sums[term] = total * getattr(factor, "value", factor)
        if (penalty := self._model.penalty()) is not None:
            sums[PENALTY] = penalty * sizes.factor(sizes.rows(targets), penalty)
        elif not sums and self._model.training:
            raise PolytrainError(
                "The model was compiled without a loss, and adds none by add_loss. Give compile or the Trainer a loss."
            )
        return sums

    def masked_weights(self, outputs: Tree, targets: Tree, sample_weight: Tree) -> Weights:
        weights = {
            term: weight_of("", output.loss.masked_weights(*given))
            for term, output, given in self._matched(outputs, targets, sample_weight)
        }
        return joined_weights({PENALTY: row_count(targets)} | weights)

    def check(self, outputs: Tree, targets: Tree) -> None:
        if self._matcher is None:
            self._matched(outputs, targets, None)

    def extra_logs(self, terms: Mapping[str, float]) -> dict[str, float]:
        """Keras's names for the losses of several outputs, which it logs before their weights."""
        factors = {name: float(factor) or _NEGLIGIBLE for name, _, factor in self._outputs if name in terms}
        names = factors if len(self._outputs) > 1 else ()
        return {f"{name}_loss": terms[name] / factors[name] for name in names}


def _filled(layout: Tree, part: Tree) -> Tree:
    return None if part is None else tree.map_leaves(lambda leaf: reduce(getitem, leaf.path, part), layout)


class OverriddenLoss(CompiledLoss):
    """The model's own `compute_loss`, which is called on the whole batch as Keras calls it."""

    is_opaque = True

    def __init__(self, model: KerasModel) -> None:
        super().__init__(model)
        self.needs_targets = False

    def sums(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> dict[str, Tensor]:
        value = self._model.compute_loss(outputs, None if type(targets) is Absent else targets, sample_weight)
        return {"": value * sizes.factor(sizes.rows(targets), value)}
