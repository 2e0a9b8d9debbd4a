"""What the library behind a model expects of its loss, its metrics and its data."""

from collections.abc import Callable, Mapping
from typing import Any

from polytrain.losses.base import Loss, MaskedLoss
from polytrain.utils.tree import Tree


class AttachedLoss(MaskedLoss):
    """A loss that came with the model, as by Keras's `compile`. It is averaged over batches by their rows."""

    needs_targets = True

    def extra_logs(self, terms: Mapping[str, float]) -> dict[str, float]:
        """What the model's library logs beside the total, given the terms."""
        return {}


class Conventions:
    """Those of a portable model and of a plain torch module. `Backend.conventions` gives any other's."""

    may_pass_targets_first = False
    """Whether a loss function may expect that, so that both orders must be tried where its names do not tell."""
    computes_loss = False
    """Whether the model returns a loss for the keywords that `as_keywords` makes of a batch."""
    has_penalties = False
    """Whether the model's layers add to any loss, which `NativeModel.penalty` then gives."""
    takes_integer_weights = False
    """Whether sample weights may be integers. Elsewhere those are more likely indices."""
    takes_one_argument = False
    """Whether several inputs go to the model as one tuple or dict, so that its signature does not show them."""

    def compiled_arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The Trainer's arguments that the model brings along, beside those that the user has `given`."""
        return {}

    def require(self, call: str, shards: int = 1) -> None:
        """Refuses the Trainer's `call` if it cannot do as the model's own would. A step has `shards` parts in all."""

    def wrap_loss(self, function: Callable[..., Tree]) -> Loss | None:
        """A function of `(targets, outputs)` as the model's library would call and reduce it."""

    def as_keywords(self, batch: Tree) -> dict[str, Tree]:
        raise NotImplementedError

    def has_added_losses(self) -> bool:
        """Whether the last pass has added more to the loss than the regularisers of the weights."""
        return False

    def input_names(self) -> tuple[str, ...] | None:
        """The keys of the dict that the model was declared to take."""

    def is_channels_last(self, rank: int) -> bool:
        """Whether scores of this rank are known to have their classes on the last axis."""
        return False
