"""Sample weights, which travel with the targets of a batch."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from polytrain import ops
from polytrain.data.loading import device_tensors
from polytrain.data.loading.batch import Shard
from polytrain.errors import PolytrainError, require_number
from polytrain.ops import Tensor
from polytrain.utils import tree
from polytrain.utils.tree import Part, Tree

TO_DROP = (
    "If the third part of the data is no weight, leave it out with data.Loader(data, inputs=0, targets=1)."
)


class Weighted(NamedTuple):
    """The targets of a batch `(inputs, targets, sample_weight)`."""

    targets: Tree
    sample_weight: Tree


class Absent(NamedTuple):
    """In place of the targets, for data that has none and a loss that needs none."""

    inputs: Tree
    """Any part of them, which tells the number of rows."""


def split(targets: Tree) -> tuple[Tree, Tree]:
    """The targets themselves, and their sample weights or None."""
    return targets if type(targets) is Weighted else (targets, None)


def takes_weights(function: Callable[..., object]) -> bool:
    return _names_weights(getattr(function, "__func__", function))


@cache
def _names_weights(function: Callable[..., object]) -> bool:
    return "sample_weight" in inspect.signature(function).parameters


def part_for(sample_weight: Tree, which: Part) -> Tree:
    """One array weighs all targets, and several are laid out as the targets are."""
    if sample_weight is None or hasattr(sample_weight, "shape"):
        return sample_weight
    return tree.part(sample_weight, which, "target")


def aligned_weights(sample_weight: Tree, values: Tensor, user: str) -> Tensor:
    """The weights with the rank of `values`. They have its leading axes, where broadcasting would take the last."""
    if not hasattr(sample_weight, "shape"):
        raise PolytrainError(
            f"{user} takes one array of sample weights, but got {tree.describe(sample_weight)}. Choose the part with "
            "polytrain.pick."
        )
    weights, shape = sample_weight, tuple(values.shape)
    while len(weights.shape) > len(shape) and weights.shape[-1] == 1:
        weights = ops.squeeze(weights, -1)
    pairs = zip(weights.shape, shape, strict=False)
    if len(weights.shape) > len(shape) or any(side not in (1, size) for side, size in pairs):
        raise PolytrainError(
            f"{user} has values of shape {shape}, which sample weights of shape {tuple(sample_weight.shape)} do not "
            f"fit. Give one weight for each row, or for each value. {TO_DROP}"
        )
    for _ in range(len(shape) - len(weights.shape)):
        weights = ops.expand_dims(weights, -1)
    return weights


def weighed(values: Tensor, sample_weight: Tree, user: str) -> Tensor:
    if sample_weight is None:
        return values
    return values * ops.astype(aligned_weights(sample_weight, values, user), values.dtype)


def check_weights(sample_weight: Tree, takes_integers: bool) -> None:
    """On the host. Many data sets have an index or a second label in third place, which must not pass for a weight."""
    for weights in tree.leaves(sample_weight):
        if weights.dtype.kind in "iu" and not takes_integers:
            raise PolytrainError(
                f"The data has three parts, and the third holds integers. Give sample weights as floats. {TO_DROP}"
            )
        if not (is_fine := np.isfinite(weights) & (weights >= 0)).all():
            raise PolytrainError(
                f"The sample weights hold {weights[~is_fine][0]}. Give finite numbers that are not negative. {TO_DROP}"
            )


class ClassWeights:
    """Gives each label its class's weight as a sample weight, as Keras's `fit` does.

    `outputs` are those of any batch, or None. They tell one-hot rows from rows of labels.
    """

    def __init__(self, by_class: Mapping[int, float] | None, dtype: np.dtype, outputs: Tree) -> None:
        if not (isinstance(by_class, Mapping) and by_class and all(str(key).isdigit() for key in by_class)):
            raise PolytrainError(
                f"class_weight is {by_class!r}. Give a dict of weights by class index, such as {{0: 1.0, 1: 5.0}}."
            )
        self._dtype, self._rank = dtype, getattr(outputs, "ndim", None)
        self._by_class = {
            int(key): require_number("Each class_weight", float(by_class[key])) for key in by_class
        }

    def added_to(self, shard: Shard) -> Shard:
        targets = shard.targets
        if type(targets) is Weighted:
            raise PolytrainError(
                "The data has sample weights, and class_weight is given too. Multiply the two, and give the product "
                "as the sample weights."
            )
        is_on_device = device_tensors.is_on_device(targets)
        if not (is_on_device or isinstance(targets, np.ndarray)):
            raise PolytrainError(
                f"class_weight needs one array of targets, but they are {tree.describe(targets)}. Give sample weights "
                "for each of them, as the third part of the data."
            )
        labels = targets
        if targets.ndim > 1 and targets.shape[-1] == 1:
            labels = targets[..., 0]
        elif targets.ndim > 1 and self._rank in (None, targets.ndim):
            labels = targets.argmax(-1)
        if is_on_device:
            labels = ops.astype(labels, self._dtype).round()
            weights = ops.ones_like(labels)
        else:
            labels, weights = np.round(labels), np.ones(labels.shape, self._dtype)
        for label, weight in self._by_class.items():
            weights[labels == label] = weight
        return shard._replace(targets=Weighted(targets, weights))
