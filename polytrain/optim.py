"""Optimizers, as descriptions that each adapter runs in its fused kernels. The arithmetic is PyTorch's."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase
from typing import ClassVar, NamedTuple

from polytrain import schedules
from polytrain.errors import PolytrainError, listing, require_count, require_number
from polytrain.protocols import LRSchedule

__all__ = ["SGD", "Adam", "AdamW", "Group"]


@dataclass(frozen=True)
class Group:
    """Settings for the parameters whose names match a shell pattern. The first group that matches wins."""

    pattern: str
    _: KW_ONLY
    lr_scale: float | LRSchedule = 1.0
    weight_decay: float | None = None
    frozen: bool = False
    name: str | None = None
    """Its LR is logged as `lr/NAME`. By default the pattern, without the stars and dots at its ends."""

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


@dataclass(frozen=True)
class Optimizer:
    lr: float | LRSchedule = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    groups: Sequence[Group] = ()
    base_batch_size: int | None = None
    """The batch size that `lr` was tuned for. When given, the LR is scaled by batch_size / base_batch_size."""

    def __post_init__(self) -> None:
        schedules.as_schedule(self.lr)
        require_number("weight_decay", self.weight_decay)
        if self.base_batch_size is not None:
            require_count("base_batch_size", self.base_batch_size)

    @property
    def slots(self) -> tuple[str, ...]:
        """The state that each parameter has, by torch's names."""
        raise NotImplementedError

    def resolve(self, parameters: Sequence[str]) -> list[ResolvedGroup]:
        """The groups that are trained, with the parameters that no pattern matched last."""
        resolved, remaining = [], list(parameters)
        for group in self.groups:
            matched = [name for name in remaining if fnmatchcase(name, group.pattern)]
            if not matched:
                taken = any(fnmatchcase(name, group.pattern) for name in parameters)
                raise PolytrainError(
                    f"The group {group.pattern!r} matches only parameters that earlier groups took. Move it up."
                    if taken
                    else f"The group {group.pattern!r} matches no trainable parameter. Patterns match whole "
                    f"names, such as {listing(parameters)}; * stands for any text."
                )
            remaining = [name for name in remaining if not fnmatchcase(name, group.pattern)]
            if not group.frozen:
                key = f"lr/{group.name or group.pattern.strip('*.') or 'all'}"
                decay = self.weight_decay if group.weight_decay is None else group.weight_decay
                resolved.append(ResolvedGroup(key, matched, schedules.as_schedule(group.lr_scale), decay))
        if remaining:
            resolved.append(ResolvedGroup("lr", remaining, schedules.Constant(1.0), self.weight_decay))
        return resolved


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """g += weight_decay × w;  b = momentum × b + g;  w -= lr × b, or lr × (g + momentum × b) with Nesterov."""

    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("momentum", self.momentum, below=1)
        if self.nesterov and not self.momentum:
            raise PolytrainError("nesterov=True needs momentum. Add one, such as momentum=0.9.")

    @property
    def slots(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """w -= lr × m̂ / (sqrt(v̂) + eps), where weight decay is added to the gradient."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    decoupled: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("eps", self.eps)
        for beta in self.betas:
            require_number("Each of betas", beta, below=1)

    @property
    def slots(self) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq", "step"


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """Adam, where weight decay is w *= 1 - lr × weight_decay."""

    weight_decay: float = 0.01
    decoupled: ClassVar[bool] = True
