"""Shows a loss or a metric one part of the outputs and of the targets."""

from typing import Any

from polytrain.data.loading.sample_weights import part_for
from polytrain.losses.adoption import as_loss
from polytrain.losses.base import Loss, MaskedLoss, Weights, sums_of, weights_of
from polytrain.metrics.adoption import adopted
from polytrain.metrics.base import Metric, WrappedMetric, packed, reduced_by
from polytrain.metrics.direction import stated_by
from polytrain.ops import Tensor
from polytrain.utils import tree
from polytrain.utils.tree import Part, Tree


def pick(user: Any, *, output: Part = None, target: Part = None) -> Any:
    """Returns a loss or a metric that sees only one part of the model's outputs and of the targets.

    Args:
        user: The loss or the metric.
        output: The part of the outputs: a key, an index, or a function of them. With None, it sees them whole.
        target: The part of the targets, given in the same way.

    Examples:
        >>> error = pick(losses.L1(), target="depth")
        >>> targets = {"depth": np.array([[1.0]]), "label": np.array([7])}
        >>> Trainer(nn.Identity(), loss=error).evaluate((np.array([[3.0]]), targets))
        {'loss': 2.0}
    """
    if (metric := adopted(user)) is not None:
        return _PickedAdopted(user, metric, output, target)
    if isinstance(user, Metric):
        return PickedMetric(user, output, target)
    return _PickedLoss(as_loss(user), output, target)


class _Selector:
    _output: Part
    _target: Part

    def _parts(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> tuple[Tree, Tree, Tree]:
        return (
            None if outputs is None else tree.part(outputs, self._output, "output"),
            tree.part(targets, self._target, "target"),
            part_for(sample_weight, self._target),
        )


class _PickedLoss(_Selector, MaskedLoss):
    def __init__(self, loss: Loss, output: Part, target: Part) -> None:
        self.loss, self._output, self._target = loss, output, target

    def sums(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> dict[str, Tensor]:
        return sums_of(self.loss, *self._parts(outputs, targets, sample_weight))

    def masked_weights(self, outputs: Tree, targets: Tree, sample_weight: Tree) -> Weights:
        return weights_of(self.loss, *self._parts(outputs, targets, sample_weight))

    def check(self, outputs: Tree, targets: Tree) -> None:
        # A function is written for the framework's tensors, and the check has NumPy's.
        if not callable(self._output) and not callable(self._target):
            self.loss.check(*self._parts(outputs, targets)[:2])


class PickedMetric(_Selector, WrappedMetric):
    def __init__(self, metric: Metric, output: Part, target: Part) -> None:
        self.metric, self._output, self._target, self.picked = metric, output, target, (output, target)
        self.empty, self.update = metric.empty, metric.update
        self.merge, self.compute = metric.merge, metric.compute
        self.background, self.classes = getattr(metric, "background", False), getattr(metric, "classes", None)
        self.higher_is_better = stated_by(metric)
        self.needs_example = isinstance(metric, WrappedMetric) and metric.needs_example

    def reduce(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> Tree:
        return reduced_by(self.metric, *self._parts(outputs, targets, sample_weight))

    def pack(self, state: Tree) -> Tree:
        return packed(self.metric, state)


class _PickedAdopted(PickedMetric):
    """Another library's metric. It stays callable, as a differentiable one may serve as a loss."""

    def __init__(self, given: Any, metric: Metric, output: Part, target: Part) -> None:
        super().__init__(metric, output, target)
        self._given = given

    def __call__(self, outputs: Tree, targets: Tree) -> Tensor:
        return self._given(*self._parts(outputs, targets)[:2])
