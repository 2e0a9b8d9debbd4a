"""Adds up the scores of batches, and of processes."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial, reduce

import numpy as np

from polytrain.errors import PolytrainError
from polytrain.losses.base import divided, loss_values, weight_of
from polytrain.losses.conventions import AttachedLoss
from polytrain.metrics.base import packed
from polytrain.metrics.figures import Curves, Matrix
from polytrain.step.program import Program
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.step.values import Scored
from polytrain.utils import tree
from polytrain.utils.tree import Tree

DeferredMetrics = dict[str, Callable[[], Tree]]
"""By a metric's name, what computes it."""
Totals = dict[str, np.ndarray]
"""By a term of the loss, its sum, and what that is divided by."""


class Tally:
    def __init__(self, program: Program) -> None:
        self._loss, self._metrics = program.loss, program.metrics
        self.keeps_batches = isinstance(self._loss, AttachedLoss)
        """Whether the loss is averaged over batches by their rows, and not divided once for all the data."""
        self._terms: Totals = {}
        self._batches: list[tuple[str, Totals]] = []
        self._states = {name: metric.empty() for name, metric in self._metrics.items()}

    def add(self, scored: Scored) -> None:
        self._terms = _added(self._terms, _totals(scored))
        for name, metric in self._metrics.items():
            self._states[name] = metric.update(self._states[name], scored.reduced[name])

    def add_to_batch(self, batch: str, scored: Scored, rows: int) -> None:
        self._batches.append((batch, _totals(scored, rows)))

    def packed_states(self, strategy: FullStrategy) -> dict[str, Tree]:
        if strategy.processes == 1:
            return self._states
        return {name: packed(metric, self._states[name]) for name, metric in self._metrics.items()}

    def result(
        self, strategy: FullStrategy, processes: int, deferred: DeferredMetrics | None
    ) -> dict[str, Tree]:
        """Over the first `processes`."""
        parts = strategy.gather((self._terms, self.packed_states(strategy), self._batches))[:processes]
        terms: Totals = reduce(_added, (terms for terms, _, _ in parts), {})
        values: dict[str, Tree] = loss_values(
            {
                term: float(total / weight if weight > 0 else divided(total, weight))
                for term, (total, weight) in terms.items()
            }
        )
        for name, metric in self._metrics.items():
            compute = partial(metric.compute, reduce(metric.merge, [states[name] for _, states, _ in parts]))
            if deferred is not None and getattr(metric, "background", False):
                deferred[name] = compute
            else:
                values |= flat_values(name, compute())
        if isinstance(self._loss, AttachedLoss):
            values |= _batch_means([batch for _, _, batches in parts for batch in batches]).values(self._loss)
        return values


class RowMeans:
    """The terms of a loss as means over batches, each of which weighs as its rows."""

    def __init__(self) -> None:
        self.totals: dict[str, list[float]] = {}

    def add(self, term: str, value: float, rows: float) -> None:
        total, counted = self.totals.get(term, (0, 0))
        self.totals[term] = [total + value * rows, counted + rows]

    def values(self, loss: AttachedLoss) -> dict[str, float]:
        terms = {term: float(total / rows) for term, (total, rows) in self.totals.items()}
        return loss_values(terms) | loss.extra_logs(terms)


def _batch_means(parts: list[tuple[str, Totals]]) -> RowMeans:
    """Arrays and data sets come in parts of a batch."""
    batches: dict[str, Totals] = defaultdict(dict)
    for batch, totals in parts:
        batches[batch] = _added(batches[batch], totals)
    means = RowMeans()
    for totals in batches.values():
        for term, (total, weight, rows) in totals.items():
            means.add(term, divided(total, weight), rows)
    return means


def _totals(scored: Scored, *more: float) -> Totals:
    sums, weights, _ = scored
    return {term: np.array([sums[term], weight_of(term, weights), *more], np.float64) for term in sums}


def _added(a: Totals, b: Totals) -> Totals:
    return a | {term: a.get(term, 0) + totals for term, totals in b.items()}


def flat_values(name: str, value: Tree) -> dict[str, Tree]:
    if isinstance(value, Mapping):
        parts = (flat_values(f"{name}/{key}" if name else str(key), part) for key, part in value.items())
        return {key: number for part in parts for key, number in part.items()}
    if isinstance(value, (Matrix, Curves)):
        return {name: value}
    if np.ndim(value) or value is None:
        raise PolytrainError(
            f"The metric {name!r} gave {tree.describe(value)}. Return a number, or a dict of them."
        )
    return {name: float(value)}


def computed(jobs: DeferredMetrics) -> dict[str, Tree]:
    return flat_values("", {key: job() for key, job in jobs.items()})
