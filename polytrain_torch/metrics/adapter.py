"""A metric or a collection of torchmetrics as a `polytrain.protocols.Metric`."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
import torchmetrics
from torchmetrics import wrappers
from torchmetrics.aggregation import BaseAggregator

from polytrain.errors import PolytrainError
from polytrain.metrics.base import WrappedMetric
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_torch.metrics import results, states
from polytrain_torch.metrics.states import AnyMetric

_REMEMBERING = (wrappers.MinMaxMetric, wrappers.MetricTracker, wrappers.Running)
_MOST_HELD_SCORES = 2**16


@dataclass
class _Share:
    """What one process has seen of an evaluation."""

    metric: AnyMetric | states.Packed | None
    """A copy of the user's, or its packed states, or None before the first batch."""
    has_logits: bool = False
    held: list[Tree] = field(default_factory=list)
    """Batches whose scores could be logits or probabilities."""
    held_scores: int = 0


class TorchMetric(WrappedMetric):
    """Each evaluation updates a copy, so the user's object never changes. The state is a list of shares."""

    def __init__(self, metric: AnyMetric) -> None:
        self._given, self._kind = metric, type(metric).__name__
        self.name = "" if isinstance(metric, torchmetrics.MetricCollection) else self._kind
        for part in metric.modules():
            if isinstance(part, _REMEMBERING):
                raise PolytrainError(
                    f"{type(part).__name__} follows a metric over time, and each evaluation scores all its data afresh. "
                    "Give the metric that it wraps. The scores of all evaluations are in the history that fit returns."
                )
        self.higher_is_better = results.direction(metric)
        leaves = states.leaves(metric)
        self._needed = max(map(_needed_arguments, leaves), key=len, default=[])
        self._guesses_logits = all(map(_guesses_logits, leaves))
        self.classes_second = all(type(leaf).__name__.startswith("Multiclass") for leaf in leaves)
        self._first_leaf = leaves[0] if leaves else None

    @property
    def _device(self) -> torch.device | str:
        """It moves with a model or a loss that holds it."""
        return "cpu" if self._first_leaf is None else self._first_leaf.device

    def empty(self) -> list[_Share]:
        return [_Share(None)]

    def update(self, state: list[_Share], reduced: Tree) -> list[_Share]:
        share, scores = state[0], reduced[0]
        if self._guesses_logits and isinstance(scores, np.ndarray) and scores.dtype.kind == "f":
            # torchmetrics tells logits from probabilities batch by batch, which would make the score depend on the split.
            if ((scores < 0) | (scores > 1)).any():
                share.has_logits = True
            elif share.has_logits:
                reduced = _as_probabilities(reduced)
            elif share.held_scores < _MOST_HELD_SCORES:
                if not share.held:
                    self._feed(self._fresh(), reduced)  # so that a batch which does not fit fails now
                share.held.append(reduced)
                share.held_scores += scores.size
                return state
        if share.metric is None:
            share.metric = self._fresh()
        self._feed(share.metric, reduced)
        return state

    def merge(self, a: list[_Share], b: list[_Share]) -> list[_Share]:
        return a + b

    def compute(self, state: list[_Share]) -> Tree:
        found = [share.metric for share in state if share.metric is not None]
        if held := [batch for share in state for batch in share.held]:
            found.append(late := self._fresh())
            are_logits = any(share.has_logits for share in state)
            for batch in held:
                self._feed(late, _as_probabilities(batch) if are_logits else batch)
        if len(found) == 1 and not isinstance(found[0], dict):
            metric = found[0]
        else:
            states.unpack(metric := self._fresh(), list(map(self._plain, found)), self._device)
        return results.loggable(metric, metric.compute())

    def pack(self, state: list[_Share]) -> list[_Share]:
        states.require_mergeable(self._given)
        return [_Share(self._plain(share.metric), share.has_logits, share.held) for share in state]

    def _plain(self, metric: Tree) -> Tree:
        return metric if metric is None or isinstance(metric, dict) else states.pack(metric, self._fresh())

    def _fresh(self) -> AnyMetric:
        # A metric such as LPIPS holds a network, which is only read.
        metric = copy.deepcopy(self._given, {id(weight): weight for weight in self._given.parameters()})
        states.isolate(metric)
        return metric

    def _feed(self, metric: AnyMetric, batch: Tree) -> None:
        outputs, targets = states.to_tensors(batch, self._device)
        arguments, keywords = [outputs, targets][: len(self._needed)], {}
        if len(self._needed) > 2:
            if not isinstance(targets, Mapping) or not targets.keys() >= set(self._needed[1:]):
                raise PolytrainError(
                    f"{self._kind} needs {', '.join(self._needed[1:])} beside the outputs. Give the targets as a dict "
                    "with those keys, or make one with polytrain.pick(metric, target=function)."
                )
            arguments, keywords = [outputs], {name: targets[name] for name in self._needed[1:]}
        try:
            metric.update(*arguments, **keywords)
        except (ValueError, RuntimeError, TypeError, AttributeError, LookupError) as error:
            raise PolytrainError(
                f"{self._kind} cannot take the outputs {tree.describe(batch[0])[:200]} and the targets "
                f"{tree.describe(batch[1])[:200]}: {' '.join(str(error).split()).rstrip('.')}. Show it the right parts "
                "and shapes with polytrain.pick(metric, output=..., target=...), which also takes functions."
            ) from error


def _needed_arguments(metric: AnyMetric) -> list[str]:
    """The names of what `update` is given. A metric of one argument, such as a mean of values, gets the outputs."""
    every = list(inspect.signature(metric.update).parameters.values())
    named = [found for found in every if found.kind not in (found.VAR_POSITIONAL, found.VAR_KEYWORD)]
    required = [found.name for found in named if found.default is found.empty]
    if isinstance(metric, BaseAggregator) or len(every) == len(named) == 1:
        return ["value"]
    return required if len(required) > 2 else ["preds", "target"]


def _guesses_logits(metric: AnyMetric) -> bool:
    kind = type(metric)
    return kind.__module__.startswith("torchmetrics.classification") and kind.__name__.startswith(
        ("Binary", "Multilabel")
    )


def _as_probabilities(batch: Tree) -> Tree:
    return torch.tensor(batch[0]).sigmoid().numpy(), batch[1]
