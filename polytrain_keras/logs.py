"""The means that Keras's `fit` logs, which a run with a compiled loss logs too."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from polytrain.losses.base import divided, loss_values, weight_of
from polytrain.step.program import Program
from polytrain.step.values import Scored, ScoredStep
from polytrain_keras.compiled_loss import CompiledLoss


class BatchMeans:
    """Keras averages the losses of its batches by their rows, where polytrain divides the sums of all the data."""

    def __init__(self) -> None:
        self.batches: dict[str, dict[str, list[float]]] = {}
        """For each term of a batch, the sum, the weight and the rows."""

    def add(self, batch: Hashable, scored: Scored, rows: int) -> None:
        own = {
            term: [float(value), float(weight_of(term, scored.weights)), rows]
            for term, value in scored.sums.items()
        }
        self.merge({str(batch): own})

    def merge(self, batches: Mapping[str, Mapping[str, Sequence[float]]]) -> None:
        for batch, terms in batches.items():
            known = self.batches.setdefault(batch, {})
            for term, own in terms.items():
                known[term] = [a + b for a, b in zip(known.get(term, (0, 0, 0)), own, strict=True)]

    def values(self, loss: CompiledLoss) -> dict[str, float]:
        totals: dict[str, list[float]] = {}
        for terms in self.batches.values():
            for term, (total, weight, rows) in terms.items():
                _add(totals, term, divided(total, weight), rows)
        return _logged(loss, totals)


class EpochMeans:
    """The loss and the metrics over the training batches of the epoch so far."""

    def __init__(self, program: Program) -> None:
        self._loss, self._metric = program.loss, program.training_metric
        self._start()

    def _start(self) -> None:
        self._totals: dict[str, list[float]] = {}
        self._state: Any = None if self._metric is None else self._metric.empty()
        self._is_over = False

    def add(self, parts: Sequence[ScoredStep], terms: Mapping[str, float], starts_epoch: bool) -> None:
        """One step, as each process saw it. A step whose loss is not finite comes without terms."""
        if self._is_over or starts_epoch:
            self._start()
        for term, value in terms.items():
            _add(self._totals, term, value, sum(part.rows for part in parts))
        if self._metric is not None:
            for reduced in (own for part in parts for own in part.reduced):
                self._state = self._metric.update(self._state, reduced)
        self._is_over = parts[0].ends_epoch

    def values(self) -> dict[str, Any]:
        values = _logged(self._loss, self._totals) if isinstance(self._loss, CompiledLoss) else {}
        return values if self._metric is None else values | self._metric.compute(self._state)

    def state_dict(self) -> dict[str, Any]:
        return {"totals": self._totals, "metrics": self._state, "is_over": self._is_over}

    def load_state_dict(self, saved: Mapping[str, Any] | None) -> None:
        self._start()
        if saved and not saved["is_over"]:
            self._totals = saved["totals"]
            if self._metric is not None and self._metric.fits(saved["metrics"]):
                self._state = saved["metrics"]


def _add(totals: dict[str, list[float]], term: str, value: float, rows: float) -> None:
    total, counted = totals.get(term, (0, 0))
    totals[term] = [total + value * rows, counted + rows]


def _logged(loss: CompiledLoss, totals: Mapping[str, Sequence[float]]) -> dict[str, float]:
    terms = {term: total / rows for term, (total, rows) in totals.items()}
    return loss_values(terms) | loss.logged(terms)
