"""Muon, which orthogonalises the update of each matrix."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import ClassVar

from numpy.typing import ArrayLike

from polytrain import ops
from polytrain.errors import PolytrainError, listing, require_choice, require_count, require_number
from polytrain.ops import Tensor
from polytrain.optim.base import Context, Optimizer, ResolvedGroup, Slots, zeros
from polytrain.optim.rules import MOMENTS, adam_direction, averaged, require_betas, require_eps
from polytrain.utils.weight_names import plain_name

_LR_FACTORS = {
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
}


@dataclass(frozen=True, kw_only=True)
class Muon(Optimizer):
    """Momentum, orthogonalised for each matrix (Jordan et al., 2024). All other parameters follow AdamW.

    ```text
    b = momentum × b + (1 - momentum) × g
    d = momentum × b + (1 - momentum) × g           or, without Nesterov, b
    w = w × (1 - lr × weight_decay) - lr × 0.2 × sqrt(max(rows, columns)) × NewtonSchulz(d)
    ```

    A weight is taken in torch's axis order, as a matrix with one row for each index of its first axis. So a
    convolution has a row for each filter. Scalars, vectors, and weights with a single row or column are no matrices.
    It also takes `groups` and `base_batch_size`, which `Optimizer` describes.

    Args:
        lr: The learning rate of both parts, as a number or a schedule.
        weight_decay: Each step shrinks a weight by the share `lr × weight_decay`.
        momentum: The share of the buffer `b` that is kept at each step.
        nesterov: Whether to use Nesterov's momentum.
        ns_steps: The number of Newton-Schulz iterations. They run in the type of the weights.
        adjust_lr_fn: `"match_rms_adamw"` gives the factor above, with which an LR that suits AdamW suits Muon too.
            `"original"` gives `sqrt(max(1, rows / columns))`.
        adamw: Shell patterns for the names of matrices that follow AdamW all the same, as embeddings and the output
            layer usually should.
        betas: The betas of the AdamW part.
        eps: The eps of the AdamW part.

    Examples:
        >>> from polytrain import optim
        >>> optimizer = optim.Muon(3e-3, adamw=["embedding.*", "head.*"])
        >>> list(optimizer.init("body.weight", (8, 4))), list(optimizer.init("head.weight", (8, 4)))
        (['momentum_buffer'], ['exp_avg', 'exp_avg_sq'])
    """

    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_steps: int = 5
    adjust_lr_fn: str = "match_rms_adamw"
    adamw: Sequence[str] = ()
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    decoupled: ClassVar[bool] = True
    slots = ("momentum_buffer", *MOMENTS)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("momentum", self.momentum, below=1)
        require_count("ns_steps", self.ns_steps)
        require_choice("adjust_lr_fn", self.adjust_lr_fn, _LR_FACTORS)
        require_betas(self.betas)
        require_eps(self.eps)
        if not isinstance(self.adamw, (list, tuple)) or not all(
            isinstance(pattern, str) for pattern in self.adamw
        ):
            raise PolytrainError(
                f'adamw must be a list of patterns, such as ["head.*"], but it is {self.adamw!r}.'
            )

    def init(self, name: str, shape: tuple[int, ...]) -> Mapping[str, ArrayLike]:
        is_matrix = len(shape) > 1 and min(shape[0], math.prod(shape[1:])) > 1
        is_excluded = any(fnmatchcase(name, plain_name(pattern)) for pattern in self.adamw)
        return zeros(["momentum_buffer"] if is_matrix and not is_excluded else MOMENTS, shape)

    def update(self, weight: Tensor, gradient: Tensor, slots: Slots, context: Context) -> tuple[Tensor, Slots]:
        if "momentum_buffer" not in slots:
            direction, moments = adam_direction(gradient, slots, context.step, self.betas, self.eps)
            return weight - context.lr * direction, moments
        buffer = averaged(slots["momentum_buffer"], gradient, self.momentum)
        direction = averaged(buffer, gradient, self.momentum) if self.nesterov else buffer
        matrix = _orthogonalised(ops.reshape(direction, (weight.shape[0], -1)), self.ns_steps)
        lr = context.lr * _LR_FACTORS[self.adjust_lr_fn](*matrix.shape)
        return weight - lr * ops.reshape(matrix, weight.shape), {"momentum_buffer": buffer}

    def resolve(self, parameters: Sequence[str], frozen: Collection[str] = ()) -> list[ResolvedGroup]:
        for pattern in self.adamw:
            if not any(fnmatchcase(name, plain_name(pattern)) for name in parameters):
                raise PolytrainError(
                    f"Muon's adamw pattern {pattern!r} matches no trainable parameter. Patterns match whole names, "
                    f"such as {listing(parameters)}; * stands for any text."
                )
        return super().resolve(parameters, frozen)


def _orthogonalised(matrix: Tensor, steps: int) -> Tensor:
    """Takes the singular values to near 1, by the quintic Newton-Schulz iteration with the authors' coefficients."""
    if matrix.shape[0] > matrix.shape[1]:
        # The result is the same, and the Gram matrix is smaller.
        return _transposed(_orthogonalised(_transposed(matrix), steps))
    matrix = matrix / ops.clip(ops.vector_norm(matrix), min=1e-7)
    for _ in range(steps):
        gram = ops.matmul(matrix, _transposed(matrix))
        matrix = 3.4445 * matrix + ops.matmul(2.0315 * ops.matmul(gram, gram) - 4.775 * gram, matrix)
    return matrix


def _transposed(matrix: Tensor) -> Tensor:
    return ops.permute_dims(matrix, (1, 0))
