"""A loss that is written for torch, on TensorFlow's tensors."""

from collections.abc import Callable
from functools import partial

from polytrain import backends
from polytrain.data.loading.sample_weights import split
from polytrain.losses.base import Loss, Weights, sums_of
from polytrain.metrics.means import Mean
from polytrain.native.loss_weights import reachable
from polytrain.nn.graph import Capturer, is_tensor
from polytrain.nn.verifying import Comparison
from polytrain.ops import Tensor
from polytrain.step.program import Program
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_tf.translation.observer import Observer

_PORTABLE = (
    "polytrain.losses.classification",
    "polytrain.losses.elementwise",
    "polytrain.losses.overlap",
    "polytrain.families.",
)


def is_portable(loss: Loss | None) -> bool:
    """Whether it is known to hold no code but `polytrain.ops`."""
    return loss is None or type(loss).__module__.startswith(_PORTABLE)


def scores_portably(program: Program) -> bool:
    metrics = program.metrics.values()
    return is_portable(program.loss) and all(
        type(metric).__module__.startswith("polytrain.metrics.") and not isinstance(metric, Mean)
        for metric in metrics
    )


def capturer_of(loss: Loss | None, always: bool) -> Capturer | None:
    """Beside a portable model: for a loss with parts of another framework, or with `always`, for any but polytrain's."""
    parts = [] if is_portable(loss) else [part for _, part, _ in reachable(loss)]
    return backends.ask(lambda backend: backend.loss_capturer(parts, always)) if parts else None


class TranslatedLoss(Loss):
    def __init__(self, loss: Loss, capturer: Capturer, run: Callable[..., Tree]) -> None:
        self._loss, self._capturer, self._run = loss, capturer, run
        self._sums = partial(sums_of, loss)

    def sums(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> dict[str, Tensor]:
        return self._run("sums", self._sums, outputs, targets, sample_weight)

    def weights(self, targets: Tree) -> Weights:
        return self._run("weights", self._loss.weights, targets)

    def masked_weights(self, outputs: Tree, targets: Tree, sample_weight: Tree) -> Weights:
        return self._run("masked weights", self._loss.masked_weights, outputs, targets, sample_weight)

    def verify(self, outputs: Tree, targets: Tree, device: str) -> None:
        arguments, count = (outputs, *split(targets)), sum(map(is_tensor, tree.leaves(outputs)))
        self._capturer.refuse_broadcasting(self._sums, arguments)
        Comparison(self._capturer, Observer(device), "sums", self._sums, arguments, count).verify("The loss")
