"""Shows a loss or a metric one part of the outputs and of the targets."""

from typing import Any

from polytrain.data.loading.sample_weights import part_for
from polytrain.losses.base import Loss, Weights, sums_of
from polytrain.losses.functions import as_loss
from polytrain.metrics.adoption import adopted, packed
from polytrain.metrics.base import Metric, reduced_by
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
    return (_PickedMetric if isinstance(user, Metric) else _PickedLoss)(user, output, target)


class _Picked:
    def __init__(self, user: Any, output: Part, target: Part) -> None:
        self._user, self._output, self._target = (
            user if isinstance(user, Metric) else as_loss(user),
            output,
            target,
        )

    def _parts(self, outputs: Tree, targets: Tree) -> tuple[Tree, Tree]:
        return tree.part(outputs, self._output, "output"), tree.part(targets, self._target, "target")


class _PickedLoss(_Picked, Loss):
    _user: Loss

    def sums(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> dict[str, Tensor]:
        return sums_of(self._user, *self._parts(outputs, targets), part_for(sample_weight, self._target))

    def weights(self, targets: Tree) -> Weights:
        return self._user.weights(tree.part(targets, self._target, "target"))

    def _masked_weights(self, outputs: Tree, targets: Tree, sample_weight: Tree) -> Weights:
        return self._user._masked_weights(
            None if outputs is None else tree.part(outputs, self._output, "output"),
            tree.part(targets, self._target, "target"),
            part_for(sample_weight, self._target),
        )

    def check(self, outputs: Tree, targets: Tree) -> None:
        # A function is written for the framework's tensors, and the check has NumPy's.
        if not callable(self._output) and not callable(self._target):
            self._user.check(*self._parts(outputs, targets))


class _PickedMetric(_Picked):
    _user: Any

    def __init__(self, user: Any, output: Part, target: Part) -> None:
        super().__init__(user, output, target)
        self.picked = output, target
        self.empty, self.update, self.merge, self.compute = user.empty, user.update, user.merge, user.compute
        self.background, self.classes = getattr(user, "background", False), getattr(user, "classes", None)
        self.higher_is_better, self._needs_example = stated_by(user), getattr(user, "_needs_example", False)

    def reduce(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> Tree:
        return reduced_by(self._user, *self._parts(outputs, targets), part_for(sample_weight, self._target))

    def _packed(self, state: Any) -> Any:
        return packed(self._user, state)


class _PickedAdopted(_PickedMetric):
    """Another library's metric. It stays callable, as a differentiable one may serve as a loss."""

    def __init__(self, given: Any, metric: Metric, output: Part, target: Part) -> None:
        super().__init__(metric, output, target)
        self._given = given

    def __call__(self, outputs: Tree, targets: Tree) -> Any:
        return self._given(*self._parts(outputs, targets))
