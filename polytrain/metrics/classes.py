"""What all metrics over classes share: the shapes that they take, and one score a row as two classes."""

from typing import Any, NamedTuple

from polytrain import ops
from polytrain.data.loading.sample_weights import weighed
from polytrain.errors import PolytrainError, warn
from polytrain.metrics.base import unweighted_error
from polytrain.nn import sizes
from polytrain.ops import Tensor
from polytrain.utils.labels import check_label_shape

_THRESHOLDS = {"logits": 0.0, "probabilities": 0.5}


class _WithWeights(NamedTuple):
    reduced: Any
    weights: Tensor
    """One for each label."""


class OverClasses:
    """A single score is a logit or a probability, which only all of them together tell. So both readings are counted,
    in a dict that takes the place of the state, and `compute` chooses.
    """

    higher_is_better = True
    from_logits: bool | None = None
    ignore_index: int | None
    class_axis: int

    def empty(self) -> Any:
        raise NotImplementedError

    def _reduce(self, outputs: Tensor, targets: Tensor, class_axis: int) -> Any:
        raise NotImplementedError

    def _update(self, state: Any, reduced: Any) -> Any:
        raise NotImplementedError

    def _update_weighted(self, state: Any, reduced: Any, weights: Any) -> Any:
        raise unweighted_error(self)

    def _merge(self, a: Any, b: Any) -> Any:
        return a + b

    def _compute(self, state: Any) -> Any:
        raise NotImplementedError

    def reduce(self, outputs: Tensor, targets: Tensor, sample_weight: Tensor = None) -> Any:
        reduced = self._reduce_any(outputs, targets)
        if sample_weight is None:
            return reduced
        ones = ops.ones_like(ops.astype(targets, "float64"))
        return _WithWeights(reduced, weighed(ones, sample_weight, type(self).__name__))

    def _reduce_any(self, outputs: Tensor, targets: Tensor) -> Any:
        if hasattr(outputs, "shape") and hasattr(targets, "shape"):
            scores, labels = list(outputs.shape), list(targets.shape)
            if _is_binary(scores, labels, self.class_axis):
                return self._reduce_binary(sizes.with_unit_axes(outputs, labels), targets)
            if len(labels) == len(scores) > 1 and labels[self.class_axis] == 1:
                targets = ops.squeeze(targets, self.class_axis)
        check_label_shape(outputs, targets, self.class_axis, type(self).__name__)
        return self._reduce(outputs, targets, self.class_axis)

    def _reduce_binary(self, scores: Tensor, labels: Tensor) -> dict[str, Any]:
        if self.ignore_index in (0, 1):
            raise PolytrainError(
                f"{type(self).__name__} ignores the label {self.ignore_index}, and so would score only one of two "
                "classes. Leave ignore_index out."
            )
        scores, counts = ops.astype(scores, "float64"), ops.astype(labels, "int64")
        axes = {1, self.class_axis % len(labels.shape)} if len(labels.shape) > 2 else ()
        return {
            **{
                reading: self._reduce(ops.stack([ops.zeros_like(scores) + at, scores], -1), labels, -1)
                for reading, at in _THRESHOLDS.items()
            },
            "unbounded": ops.any((scores < 0) | (scores > 1)),
            "not one-hot": [ops.any(ops.sum(counts, axis) != 1) for axis in axes if labels.shape[axis] != 1],
        }

    def update(self, state: Any, reduced: Any) -> Any:
        reduced, weights = reduced if isinstance(reduced, _WithWeights) else (reduced, None)

        def updated(state: Any, own: Any) -> Any:
            return self._update(state, own) if weights is None else self._update_weighted(state, own, weights)

        if not isinstance(reduced, dict):
            return updated(state, reduced)
        if not all(reduced["not one-hot"]):
            raise PolytrainError(f"{type(self).__name__} got one-hot labels. Give class indices.")
        both = {reading: updated(self.empty(), reduced[reading]) for reading in _THRESHOLDS}
        return self.merge(state, both | {"unbounded": bool(reduced["unbounded"])})

    def merge(self, a: Any, b: Any) -> Any:
        if isinstance(a, dict) and isinstance(b, dict):
            both = {reading: self._merge(a[reading], b[reading]) for reading in _THRESHOLDS}
            return both | {"unbounded": a["unbounded"] or b["unbounded"]}
        # Beside a dict, any other state is still empty.
        return a if isinstance(a, dict) else b if isinstance(b, dict) else self._merge(a, b)

    def compute(self, state: Any) -> Any:
        if not isinstance(state, dict):
            return self._compute(state)
        name = type(self).__name__
        if self.from_logits is None and not state["unbounded"]:
            warn(
                f"The model's single scores all lie between 0 and 1, so {name} takes them for probabilities and splits "
                f"them at 0.5. Say what they are with {name}(from_logits=False), or True."
            )
        is_logit = state["unbounded"] if self.from_logits is None else self.from_logits
        return self._compute(state["logits" if is_logit else "probabilities"])


def _is_binary(scores: list[int], labels: list[int], class_axis: int) -> bool:
    """Whether there is one score for each label. A table of several columns holds classes, with one-hot labels."""
    if len(scores) == 2 and scores[1] != 1 and class_axis != 0:
        return False
    return scores[:1] == labels[:1] and [n for n in scores[1:] if n != 1] == [n for n in labels[1:] if n != 1]
