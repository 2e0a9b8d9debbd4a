"""Shows a loss or a metric one part of the outputs and of the targets."""

from typing import Any

from polytrain import tree
from polytrain.losses.base import Loss, Weights, as_loss
from polytrain.ops import Tensor
from polytrain.protocols import Metric
from polytrain.tree import Part, Tree


def pick(user: Any, *, output: Part = None, target: Part = None) -> Any:
    """`user` is a loss or a metric. A part is a key, an index or a function, and None takes the whole.

    >>> from polytrain import losses
    >>> loss = pick(losses.CrossEntropy(class_axis=1), output="out", target="mask")
    >>> isinstance(loss, losses.Loss)
    True
    """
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

    def sums(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        return self._user.sums(*self._parts(outputs, targets))

    def weights(self, targets: Tree) -> Weights:
        return self._user.weights(tree.part(targets, self._target, "target"))

    def check(self, outputs: Tree, targets: Tree) -> None:
        # A function is written for the framework's tensors, and the check has NumPy's.
        if not callable(self._output) and not callable(self._target):
            self._user.check(*self._parts(outputs, targets))


class _PickedMetric(_Picked):
    _user: Any

    def __init__(self, user: Any, output: Part, target: Part) -> None:
        super().__init__(user, output, target)
        self.empty, self.update, self.merge, self.compute = user.empty, user.update, user.merge, user.compute
        self.background, self.classes = getattr(user, "background", False), getattr(user, "classes", None)

    def reduce(self, outputs: Tree, targets: Tree) -> Tree:
        parts = self._parts(outputs, targets)
        return self._user.reduce(*parts) if hasattr(self._user, "reduce") else parts
