"""The options of `Trainer(precision=...)` and `Trainer(device=...)`, and the rule of loss scaling."""

import re
from dataclasses import KW_ONLY, dataclass

from polytrain import ops
from polytrain.errors import PolytrainError, require_choice, require_count, require_number
from polytrain.ops import Tensor

_HALF_TYPES = {"fp16": "float16", "bf16": "bfloat16"}
LOWEST_SCALE, HIGHEST_SCALE = 1.0, 2.0**24


@dataclass(frozen=True)
class Precision:
    """In "fp16" and "bf16", convolutions and matrix products run in that type. Weights, losses and the statistics of
    norms stay in float32.

    `loss_scale` fixes the factor on the loss. Without it fp16 scales dynamically: from `initial_scale`, halved at each
    skipped step and doubled after `growth_interval` good ones. `engine` names a library that an adapter can hand the
    update to, and is written after a colon in the short form: "fp16:apex-O1".
    """

    name: str = "fp32"
    _: KW_ONLY
    loss_scale: float | None = None
    initial_scale: float = 2.0**16
    growth_interval: int = 2000
    engine: str | None = None

    def __post_init__(self) -> None:
        require_choice("precision", self.name, ("fp32", "fp16", "bf16", "fp64"))
        require_count("growth_interval", self.growth_interval)
        require_number("initial_scale", self.initial_scale, LOWEST_SCALE)
        if self.loss_scale is not None:
            require_number("loss_scale", self.loss_scale, LOWEST_SCALE)

    @staticmethod
    def of(precision: "str | Precision", loss_scale: float | None = None) -> "Precision":
        if isinstance(precision, Precision):
            return precision
        name, _, engine = str(precision).partition(":")
        return Precision(name, engine=engine or None, loss_scale=loss_scale)

    @property
    def half_type(self) -> str | None:
        return _HALF_TYPES.get(self.name)

    @property
    def is_dynamic(self) -> bool:
        return self.name == "fp16" and self.loss_scale is None

    @property
    def first_scale(self) -> float | None:
        """None where the loss is not scaled."""
        return self.initial_scale if self.is_dynamic else self.loss_scale

    def next_scale(self, scale: Tensor, good_steps: Tensor, skipped: Tensor) -> tuple[Tensor, Tensor]:
        """The dynamic scale and its count of good steps after one step, computed on the device."""
        good_steps = ops.where(skipped, 0.0, good_steps + 1)
        grows = good_steps >= self.growth_interval
        scale = ops.where(skipped, scale / 2, ops.where(grows, scale * 2, scale))
        highest = max(HIGHEST_SCALE, self.initial_scale)
        return ops.clip(scale, LOWEST_SCALE, highest), ops.where(grows, 0.0, good_steps)


@dataclass(frozen=True)
class Device:
    """`name` is "auto", "cpu", "mps", "cuda", "cuda:N", "npu" or "npu:N". The options hold for the whole process.

    `tf32` lets a GPU round float32 products to 10 bits. `tune` lets it try kernels for each new shape.
    `deterministic` allows only kernels that repeat their results, and turns tuning off. `channels_last` gives a
    `torch.nn.Module` that order of memory, which convolutions are faster in. Its tensors keep their shapes.
    """

    name: str = "auto"
    _: KW_ONLY
    tf32: bool = True
    tune: bool = True
    deterministic: bool = False
    channels_last: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|mps|(cuda|npu)(:[0-9]{1,4})?", str(self.name)):
            raise PolytrainError(
                f'Unknown device {self.name!r}. Choose from "auto", "cpu", "cuda:N", "npu:N" and "mps".'
            )

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    def index(self, default: int = 0) -> int:
        return int(self.name.partition(":")[2] or default)
