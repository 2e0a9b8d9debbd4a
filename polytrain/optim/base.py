"""The base class of optimizers, what it tells a rule, and groups of parameters."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from polytrain import schedules
from polytrain.errors import PolytrainError, listing, require_count, require_number
from polytrain.ops import Tensor
from polytrain.schedules import LRSchedule
from polytrain.utils.weight_names import plain_name

Slots = Mapping[str, Tensor]
STEP = "step"
"""The name under which a parameter's count of updates is stored, beside its slots."""


@dataclass(frozen=True)
class Group:
    """Settings for the parameters whose names match a pattern. The first group that matches a parameter wins.

    Args:
        pattern: A shell pattern for whole names, such as `"backbone.*"`. One that matches nothing is an error.
        lr_scale: A factor on the optimizer's LR, or a schedule of that factor.
        weight_decay: Replaces the optimizer's weight decay. 0 exempts these parameters.
        frozen: Whether these parameters are left out of training.
        name: The group's LR is logged as `lr/NAME`. By default it is the pattern, without the stars and dots at
            its ends.

    Examples:
        >>> from polytrain import optim
        >>> groups = [optim.Group("*.bias", weight_decay=0.0), optim.Group("backbone.*", lr_scale=0.1)]
        >>> optimizer = optim.AdamW(1e-3, groups=groups)
    """

    pattern: str
    _: KW_ONLY
    lr_scale: float | LRSchedule = 1.0
    weight_decay: float | None = None
    frozen: bool = False
    name: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.lr_scale):
            require_number(f"The lr_scale of the group {self.pattern!r}", self.lr_scale)
        if self.weight_decay is not None:
            require_number(f"The weight_decay of the group {self.pattern!r}", self.weight_decay)


class ResolvedGroup(NamedTuple):
    log_key: str
    parameters: list[str]
    lr_scale: LRSchedule
    weight_decay: float


class Context(NamedTuple):
    """What a rule is told about one update of one parameter."""

    name: str
    """The parameter's name."""
    lr: Tensor
    """The LR of the parameter's group at this step, as a scalar tensor."""
    weight_decay: float
    """The weight decay of the parameter's group."""
    step: Tensor
    """How many updates the parameter has had, with this one, as a floating-point scalar tensor. It starts at 1."""


@dataclass(frozen=True)
class Optimizer:
    """The base class of optimizers. Derive from it, name the `slots` and write `update` to make one of your own.

    An optimizer is a rule that takes one parameter to its next value. It is written in operators and `polytrain.ops`,
    so it runs on both backends. The Trainer keeps its state, and sees to groups, clipping, loss scaling, skipped
    steps, replicas and checkpoints.

    Args:
        lr: The learning rate, as a number or a schedule.
        weight_decay: The strength of weight decay, which `decay` applies.
        groups: Other settings for some of the parameters.
        base_batch_size: The batch size that `lr` was tuned for. When it is given, the LR is multiplied by
            `batch_size / base_batch_size`.

    Examples:
        >>> from dataclasses import dataclass
        >>> from polytrain import ops, optim
        >>> @dataclass(frozen=True, kw_only=True)
        ... class Adagrad(optim.Optimizer):
        ...     eps: float = 1e-10
        ...     slots = ("sum",)
        ...
        ...     def update(self, weight, gradient, slots, context):
        ...         total = slots["sum"] + ops.square(gradient)
        ...         return weight - context.lr * gradient / (ops.sqrt(total) + self.eps), {"sum": total}
        >>> optimizer = Adagrad(0.1, weight_decay=1e-4)
    """

    lr: float | LRSchedule = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    groups: Sequence[Group] = ()
    base_batch_size: int | None = None
    decoupled: ClassVar[bool] = False
    """Whether weight decay shrinks the weight, as in AdamW. Otherwise it is added to the gradient."""

    def __post_init__(self) -> None:
        schedules.as_schedule(self.lr)
        require_number("weight_decay", self.weight_decay)
        if self.base_batch_size is not None:
            require_count("base_batch_size", self.base_batch_size)

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of the tensors that are kept for each parameter. `"step"` stands for `context.step`."""
        return ()

    def init(self, name: str, shape: tuple[int, ...]) -> Mapping[str, ArrayLike]:
        """Return the first value of each slot of one parameter. By default these are zeros in its shape.

        Override this for slots of other shapes or values. They are kept in the type of the weights.

        Args:
            name: The parameter's name.
            shape: Its shape, as `update` sees it.
        """
        return zeros([slot for slot in self.slots if slot != STEP], shape)

    def decay(self, weight: Tensor, gradient: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Apply weight decay, and return the weight and the gradient that `update` is given.

        A rule that uses `context.weight_decay` itself overrides this to return both unchanged.
        """
        if not context.weight_decay:
            return weight, gradient
        if self.decoupled:
            return weight * (1 - context.lr * context.weight_decay), gradient
        return weight, gradient + context.weight_decay * weight

    def update(self, weight: Tensor, gradient: Tensor, slots: Slots, context: Context) -> tuple[Tensor, Slots]:
        """Compute one update of one parameter. It must change no argument, and not branch on a tensor's value.

        Args:
            weight: The parameter. A kernel has torch's axis order on either backend, with the outputs first.
            gradient: Its gradient: dense, summed over replicas and micro-batches, unscaled and clipped.
            slots: The parameter's state, by name.
            context: The LR and the count of updates.

        Returns:
            The new weight, and the new value of every slot.
        """
        raise PolytrainError(
            f"The optimizer {type(self).__name__} has no rule. Add update(self, weight, gradient, slots, context), "
            "or use one such as optim.Adam()."
        )

    def resolve(self, parameters: Sequence[str], frozen: Collection[str] = ()) -> list[ResolvedGroup]:
        """Sort parameters into the groups that are trained. Those that no pattern matches come last.

        Args:
            parameters: The names of the optimizer's parameters.
            frozen: Those that the user has frozen. They are matched and left out, so that the groups stay the same
                when that changes.
        """
        resolved, remaining = [], list(parameters)
        for group in self.groups:
            pattern = plain_name(group.pattern)
            matched = [name for name in remaining if fnmatchcase(name, pattern)]
            if not matched:
                taken = any(fnmatchcase(name, pattern) for name in parameters)
                raise PolytrainError(
                    f"The group {group.pattern!r} matches only parameters that earlier groups took. Move it up."
                    if taken
                    else f"The group {group.pattern!r} matches no trainable parameter. Patterns match whole "
                    f"names, such as {listing(parameters)}; * stands for any text."
                )
            remaining = [name for name in remaining if not fnmatchcase(name, pattern)]
            if not group.frozen:
                key = f"lr/{group.name or group.pattern.strip('*.') or 'all'}"
                decay = self.weight_decay if group.weight_decay is None else group.weight_decay
                resolved.append(ResolvedGroup(key, matched, schedules.as_schedule(group.lr_scale), decay))
        if remaining:
            resolved.append(ResolvedGroup("lr", remaining, schedules.Constant(1.0), self.weight_decay))
        trained = [
            group._replace(parameters=[name for name in group.parameters if name not in frozen])
            for group in resolved
        ]
        return trained if any(group.parameters for group in trained) else []


def zeros(slots: Sequence[str], shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    return {slot: np.broadcast_to(0.0, shape) for slot in slots}


def has_rule_of(optimizer: Optimizer, *kinds: type[Optimizer]) -> bool:
    """Whether the optimizer is of one of these classes, and overrides no part of that class's rule."""
    return any(
        isinstance(optimizer, kind)
        and all(
            getattr(type(optimizer), part) is getattr(kind, part) and part not in vars(optimizer)
            for part in ("slots", "init", "decay", "update")
        )
        for kind in kinds
    )
