"""Where whatever a user gives as a loss becomes a `Loss`."""

from collections.abc import Callable

from polytrain import backends
from polytrain.errors import PolytrainError
from polytrain.losses.base import Loss
from polytrain.losses.functions import FunctionLoss, Separable, argument_names
from polytrain.losses.model_loss import OwnLoss
from polytrain.nn import sizes
from polytrain.utils.tree import Tree

GivenLoss = Loss | Callable[..., Tree]

_MODEL_NAMES = (["model"], ["models"], ["net"], ["network"], ["module"])


def as_loss(loss: GivenLoss) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, type) or not callable(loss):
        raise PolytrainError(
            f"The loss is {loss!r}. Give an instance such as losses.CrossEntropy(), or a function of outputs "
            "and targets. For several outputs, add up losses.Sum(a=pick(loss, output=0, target=0), ...)."
        )
    mean_over = None
    if isinstance(loss, Separable):
        mean_over, loss = loss.mean_over or sizes.rows, loss.function
    if argument_names(loss)[:1] in _MODEL_NAMES:
        return OwnLoss(loss, mean_over=mean_over)
    known: Loss | None = backends.ask(lambda backend: backend.adopt_loss(loss))
    if known is None or mean_over is not None:
        return FunctionLoss(loss, mean_over, None if known is None else known.single_score_is_logit)
    return known
