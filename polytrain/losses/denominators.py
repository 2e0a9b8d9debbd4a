"""Finds out what a loss of unknown inside is a mean over, by watching one call of it for torch's own losses."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from polytrain.losses import torch_losses
from polytrain.losses.base import UNDIVIDED, Loss, Weights
from polytrain.ops import Tensor
from polytrain.utils import tree
from polytrain.utils.tree import Tree

_OPTIONS = ("weight", "ignore_index", "reduction")
_DIVISIONS = ("div", "div_", "true_divide", "__truediv__", "__itruediv__")


class Call(NamedTuple):
    """One call of a loss in `torch.nn.functional`."""

    function: "partial[Tensor]"
    targets: Tensor
    result: Tensor

    @property
    def is_row_mean(self) -> bool:
        options = self.function.keywords
        has_all = bool((self.targets != options.get("ignore_index", -100)).all())
        return has_all and options.get("weight") is None and options.get("reduction", "mean") == "mean"


class Denominator(NamedTuple):
    """Counts, in any batch, what a call was seen to divide by."""

    part: str | int | None
    is_shifted: bool
    """Whether each position predicts the next, so that the first label does not count."""
    loss: Loss
    start: int | None = None
    """The position of the logits that scores the first label, if those of a learned prompt stand in front."""

    def labels(self, batch: Tree) -> Tensor:
        labels = tree.part(batch, self.part, "labels")
        return labels[..., 1:] if self.is_shifted else labels

    def logits(self, logits: Tensor, batch: Tree) -> Tensor:
        """The positions that the labels are scored against."""
        if self.start is None:
            return logits[..., :-1, :]
        return logits[..., self.start : self.start + self.labels(batch).shape[-1], :]

    def __call__(self, batch: Tree) -> Weights:
        return self.loss.weights(self.labels(batch))


class Calls(list[Call]):
    has_own_mean = False
    """Whether a scalar was divided by another that is no weight, as a masked mean is by the sum of its mask."""

    @property
    def are_row_means(self) -> bool:
        return not self.has_own_mean and all(own.is_row_mean for own in self)


@contextmanager
def watching(enabled: bool) -> Iterator[Calls]:
    calls = Calls()
    torch: Any = sys.modules.get("torch")
    if not enabled or torch is None:
        yield calls
        return

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **(kwargs := kwargs or {}))
            if len(args) == 2 and torch_losses.adopt(function) is not None and not result.ndim:
                options = {key: kwargs[key] for key in _OPTIONS if key in kwargs}
                calls.append(Call(partial(function, **options), args[1], result))
            elif getattr(function, "__name__", "") in _DIVISIONS and len(args) == 2:
                calls.has_own_mean |= type(args[1]) is torch.Tensor and not result.ndim
            return result

    with Watch():
        yield calls


def of_call(call: Call, batch: Tree) -> Denominator | None:
    """None unless the call's targets are a part of the batch."""
    loss: Any = torch_losses.adopt(call.function)
    if loss.weights(call.targets) is UNDIVIDED:
        return Denominator(None, False, _Summed())
    has_labels = "ignore_index" in call.function.keywords
    if has_labels and call.targets.is_floating_point():
        return None
    seen, ignored = call.targets.flatten(), call.function.keywords.get("ignore_index")
    candidates = [
        Denominator(part, is_shifted, loss)
        for part, leaf in _parts(batch)
        for is_shifted in ([False, True] if has_labels and leaf.ndim > 1 else [False])
    ]
    for candidate in candidates:
        labels = candidate.labels(batch)
        if _is_equal(labels.flatten(), seen):
            return candidate
        # Transformers shifts the labels, and fills the last position with the ignored label.
        is_filled = candidate.is_shifted and len(seen) == labels.numel() + labels[..., :1].numel()
        if is_filled and _is_equal(labels, seen.view(*labels.shape[:-1], -1)[..., :-1]):
            return candidate
    # A prompt that is learned puts ignored labels in front.
    for candidate in candidates if has_labels else ():
        labels = candidate.labels(batch)
        if _is_equal(labels[labels != ignored], seen[seen != ignored]):
            return candidate._replace(start=_start_of(labels, seen))
    return None


def _start_of(labels: Tensor, seen: Tensor) -> int | None:
    """Where the labels stand in each row of those that the loss saw."""
    if labels.ndim < 2 or len(seen) % labels[..., 0].numel():
        return None
    rows, length = seen.view(*labels.shape[:-1], -1), labels.shape[-1]
    starts = range(rows.shape[-1] - length + 1)
    return next((start for start in starts if _is_equal(labels, rows[..., start : start + length])), None)


class _Summed(Loss):
    def weights(self, targets: Tree) -> Weights:
        return UNDIVIDED


def _parts(batch: Tree) -> list[tuple[Any, Tensor]]:
    """Labels first, as a language model's inputs may equal them in the batch that is watched."""
    if isinstance(batch, Mapping):
        found = sorted(
            batch.items(), key=lambda pair: not any(own in str(pair[0]) for own in ("label", "target"))
        )
    else:
        found = list(enumerate(batch))[::-1] if isinstance(batch, tuple) else [(None, batch)]
    return [(part, leaf) for part, leaf in found if getattr(leaf, "ndim", 0)]


def _is_equal(own: Tensor, seen: Tensor) -> bool:
    return own.shape == seen.shape and bool((own.to(seen) == seen).all())


class Finding(NamedTuple):
    by_term: dict[str, Denominator]
    """Any other term is taken for a mean over rows."""
    is_exact: bool
    """False where some call was seen that a split batch would weigh otherwise."""

    def summary(self) -> list[Any]:
        """Equal on processes that have found the same."""
        return [[term, own.part, own.is_shifted] for term, own in self.by_term.items()]


NOTHING = Finding({}, True)


def find(terms: Mapping[str, Tensor], calls: Calls, batch: Tree) -> Finding:
    """A term that is the very result of a call has its denominator. So has a lone term that only one call matters to."""
    by_term, left = {}, list(calls)
    for term, value in terms.items():
        call = next((own for own in calls if own.result is value), None)
        if call is not None and (found := of_call(call, batch)) is not None:
            by_term[term], left = found, [own for own in left if own is not call]
    rows = tree.count_rows(batch)
    left = [own for own in left if not (own.is_row_mean and own.targets.shape[:1] == (rows,))]
    if len(terms) == 1 and not by_term and len(left) == 1 and (found := of_call(left[0], batch)) is not None:
        # The term may be this call's result and more, so it is not exact. A sum may have been divided afterwards.
        by_term = {} if isinstance(found.loss, _Summed) else dict.fromkeys(terms, found)
    return Finding(by_term, not left and not calls.has_own_mean)


def weights_of(finding: Finding, batch: Tree, rows: Weights) -> Weights:
    counted = {term: denominator(batch) for term, denominator in finding.by_term.items()}
    return counted[""] if "" in counted else counted | {"": rows} if counted else rows
