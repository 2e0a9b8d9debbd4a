"""The rules for which the order of a weight's axes makes no difference. Slots have PyTorch's names."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from polytrain import ops
from polytrain.errors import PolytrainError, require_number
from polytrain.ops import Tensor
from polytrain.optim.base import STEP, Context, Optimizer, Slots, has_rule_of
from polytrain.schedules import LRSchedule
from polytrain.utils.origins import is_polytrains

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """Stochastic gradient descent, with PyTorch's arithmetic. It runs in the frameworks' fused kernels.

    ```text
    g = g + weight_decay × w
    b = momentum × b + g
    w = w - lr × b                      or, with Nesterov, w - lr × (g + momentum × b)
    ```

    It also takes `groups` and `base_batch_size`, which `Optimizer` describes.

    Args:
        lr: The learning rate, as a number or a schedule.
        weight_decay: The factor by which a weight is added to its gradient.
        momentum: The share of the buffer `b` that is kept at each step, from 0 to below 1.
        nesterov: Whether to use Nesterov's momentum.

    Examples:
        >>> from polytrain import optim
        >>> optim.SGD(0.1, momentum=0.9, weight_decay=1e-4).slots
        ('momentum_buffer',)
    """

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

    def update(self, weight: Tensor, gradient: Tensor, slots: Slots, context: Context) -> tuple[Tensor, Slots]:
        if not self.momentum:
            return weight - context.lr * gradient, {}
        buffer = self.momentum * slots["momentum_buffer"] + gradient
        direction = gradient + self.momentum * buffer if self.nesterov else buffer
        return weight - context.lr * direction, {"momentum_buffer": buffer}


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), with PyTorch's arithmetic. It runs in the frameworks' fused kernels.

    ```text
    g = g + weight_decay × w
    m = β1 × m + (1 - β1) × g
    v = β2 × v + (1 - β2) × g²
    u = (m / (1 - β1^t)) / (sqrt(v / (1 - β2^t)) + eps)
    w = w - lr × u
    ```

    It also takes `groups` and `base_batch_size`, which `Optimizer` describes.

    Args:
        lr: The learning rate, as a number or a schedule.
        weight_decay: The factor by which a weight is added to its gradient.
        betas: β1 and β2, the shares of `m` and `v` that are kept at each step.
        eps: Keeps the denominator above zero.

    Examples:
        >>> from polytrain import optim
        >>> optim.Adam(2e-4, betas=(0.5, 0.999)).slots
        ('exp_avg', 'exp_avg_sq', 'step')
    """

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    slots = (*MOMENTS, STEP)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("eps", self.eps)
        require_betas(self.betas)

    def update(self, weight: Tensor, gradient: Tensor, slots: Slots, context: Context) -> tuple[Tensor, Slots]:
        direction, moments = adam_direction(gradient, slots, context.step, self.betas, self.eps)
        return weight - context.lr * direction, moments


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019). It runs in the frameworks' fused kernels.

    ```text
    w = w × (1 - lr × weight_decay) - lr × u        where u is Adam's, from the plain gradient
    ```

    It also takes the other arguments of `Adam`.

    Args:
        lr: The learning rate, as a number or a schedule.
        weight_decay: Each step shrinks a weight by the share `lr × weight_decay`.

    Examples:
        >>> from polytrain import optim
        >>> optimizer = optim.AdamW(1e-3, weight_decay=0.05, groups=[optim.Group("*.bias", weight_decay=0.0)])
    """

    weight_decay: float = 0.01
    decoupled: ClassVar[bool] = True


@dataclass(frozen=True)
class RMSprop(Optimizer):
    """RMSprop (Tieleman and Hinton, 2012), with the arithmetic and the defaults of PyTorch's.

    ```text
    g = g + weight_decay × w
    v = alpha × v + (1 - alpha) × g²
    b = momentum × b + g / (sqrt(v) + eps)
    w = w - lr × b
    ```

    It also takes `groups` and `base_batch_size`, which `Optimizer` describes.

    Args:
        lr: The learning rate, as a number or a schedule.
        weight_decay: The factor by which a weight is added to its gradient.
        alpha: The share of the mean square `v` that is kept at each step.
        eps: Keeps the denominator above zero. It is added outside the root.
        momentum: The share of the buffer `b` that is kept at each step.
        centered: Whether the square of the gradient's running mean is subtracted from `v` under the root.

    Examples:
        >>> from polytrain import optim
        >>> optim.RMSprop(1e-3, momentum=0.9).slots
        ('square_avg', 'momentum_buffer')
    """

    lr: float | LRSchedule = 1e-2
    _: KW_ONLY
    alpha: float = 0.99
    eps: float = 1e-8
    momentum: float = 0.0
    centered: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("alpha", self.alpha, below=1)
        require_eps(self.eps)
        require_number("momentum", self.momentum, below=1)

    @property
    def slots(self) -> tuple[str, ...]:
        used = {"square_avg": True, "grad_avg": self.centered, "momentum_buffer": self.momentum}
        return tuple(slot for slot, is_used in used.items() if is_used)

    def update(self, weight: Tensor, gradient: Tensor, slots: Slots, context: Context) -> tuple[Tensor, Slots]:
        new = {}
        variance = new["square_avg"] = averaged(slots["square_avg"], ops.square(gradient), self.alpha)
        if self.centered:
            new["grad_avg"] = averaged(slots["grad_avg"], gradient, self.alpha)
            # Rounding can take the difference below zero.
            variance = ops.clip(variance - ops.square(new["grad_avg"]), min=0.0)
        direction = gradient / (ops.sqrt(variance) + self.eps)
        if self.momentum:
            direction = new["momentum_buffer"] = self.momentum * slots["momentum_buffer"] + direction
        return weight - context.lr * direction, new


@dataclass(frozen=True)
class LAMB(Optimizer):
    """Adam with a trust ratio for each parameter, made for large batches (You et al., 2020).

    ```text
    r = u + weight_decay × w            where u is Adam's, from the plain gradient
    w = w - lr × (‖w‖ / ‖r‖) × r        where the ratio is 1 if either norm is 0
    ```

    It also takes `groups` and `base_batch_size`, which `Optimizer` describes.

    Args:
        lr: The share of its own norm by which each parameter moves in a step, as a number or a schedule.
        weight_decay: The factor by which a weight is added to Adam's direction.
        betas: The shares of Adam's two moments that are kept at each step.
        eps: Keeps Adam's denominator above zero.

    Examples:
        >>> from polytrain import optim, schedules
        >>> optimizer = optim.LAMB(schedules.Warmup(5e-3, 100), weight_decay=0.02)
    """

    lr: float | LRSchedule = 1e-2
    _: KW_ONLY
    weight_decay: float = 0.01
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-6
    slots = MOMENTS

    def __post_init__(self) -> None:
        super().__post_init__()
        require_eps(self.eps)
        require_betas(self.betas)

    def decay(self, weight: Tensor, gradient: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        # The trust ratio covers the decay too, so `update` applies it.
        return weight, gradient

    def update(self, weight: Tensor, gradient: Tensor, slots: Slots, context: Context) -> tuple[Tensor, Slots]:
        direction, moments = adam_direction(gradient, slots, context.step, self.betas, self.eps)
        if context.weight_decay:
            direction = direction + context.weight_decay * weight
        size, length = ops.vector_norm(weight), ops.vector_norm(direction)
        trust = ops.where((size > 0) & (length > 0), size / length, 1.0)
        return weight - context.lr * trust * direction, moments


@dataclass(frozen=True)
class Lion(Optimizer):
    """Steps by the sign of the momentum, with one slot where Adam has two (Chen et al., 2023).

    ```text
    w = w × (1 - lr × weight_decay) - lr × sign(β1 × m + (1 - β1) × g)
    m = β2 × m + (1 - β2) × g
    ```

    It also takes `groups` and `base_batch_size`, which `Optimizer` describes.

    Args:
        lr: The learning rate, as a number or a schedule. Take a third to a tenth of AdamW's.
        weight_decay: Each step shrinks a weight by the share `lr × weight_decay`.
        betas: β1 and β2, the shares of `m` in the step's direction and in the next `m`.

    Examples:
        >>> from polytrain import optim
        >>> optim.Lion(1e-4, weight_decay=0.1).slots
        ('exp_avg',)
    """

    lr: float | LRSchedule = 3e-4
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.99)
    decoupled: ClassVar[bool] = True
    slots = ("exp_avg",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_betas(self.betas)

    def update(self, weight: Tensor, gradient: Tensor, slots: Slots, context: Context) -> tuple[Tensor, Slots]:
        direction, momentum = (averaged(slots["exp_avg"], gradient, beta) for beta in self.betas)
        return weight - context.lr * ops.sign(direction), {"exp_avg": momentum}


def is_fusable(optimizer: Optimizer) -> bool:
    """Whether the frameworks' kernels for SGD, Adam and AdamW compute just what its rule does."""
    return has_rule_of(optimizer, Adam) or (has_rule_of(optimizer, SGD) and not optimizer.decoupled)


def ignores_layout(optimizer: Optimizer) -> bool:
    return has_rule_of(optimizer, SGD, Adam, RMSprop, LAMB, Lion)


def stored_name(optimizer: object) -> str:
    """What a checkpoint calls it. A user's rule may have the name of a built-in one, and must not resume as that."""
    is_users = (
        isinstance(optimizer, Optimizer) and not is_polytrains(type(optimizer)) and not is_fusable(optimizer)
    )
    return type(optimizer).__name__ + (" (your own)" if is_users else "")


def averaged(average: Tensor, value: Tensor, beta: float) -> Tensor:
    return beta * average + (1 - beta) * value


def bias_correction(beta: float, step: Tensor) -> Tensor:
    """1 - beta ** step, in a form that keeps float32's digits at small steps."""
    return -ops.expm1(step * math.log(max(beta, 1e-300)))


def adam_direction(
    gradient: Tensor, slots: Slots, step: Tensor, betas: Sequence[float], eps: float
) -> tuple[Tensor, Slots]:
    mean = averaged(slots["exp_avg"], gradient, betas[0])
    square = averaged(slots["exp_avg_sq"], ops.square(gradient), betas[1])
    spread = ops.sqrt(square / bias_correction(betas[1], step)) + eps
    return mean / bias_correction(betas[0], step) / spread, {"exp_avg": mean, "exp_avg_sq": square}


def require_betas(betas: Sequence[float]) -> None:
    if not hasattr(betas, "__len__") or len(betas) != 2:
        raise PolytrainError(f"betas must be two numbers, such as (0.9, 0.99), but it is {betas!r}.")
    for beta in betas:
        require_number("Each of betas", beta, below=1)


def require_eps(eps: float) -> None:
    if not require_number("eps", eps):
        raise PolytrainError(
            "eps is 0, so a gradient of zero would give NaN. Give a small number, such as 1e-8."
        )
