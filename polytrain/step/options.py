"""The options of `Trainer(precision=...)` and `Trainer(device=...)`."""

import re
from dataclasses import KW_ONLY, dataclass

from polytrain.errors import PolytrainError, require_choice, require_count, require_number

_HALF_TYPES = {"fp16": "float16", "bf16": "bfloat16"}
LOWEST_SCALE, HIGHEST_SCALE = 1.0, 2.0**24


@dataclass(frozen=True)
class Precision:
    """The floating-point type to train in, with the settings of loss scaling.

    `Trainer(precision=...)` takes this, or just its name. In `"fp16"` and `"bf16"`, convolutions and matrix
    products run in that type, while weights, losses and the statistics of norms stay in float32.

    Args:
        name: `"fp32"`, `"fp16"`, `"bf16"` or `"fp64"`. The Trainer replaces `"auto"` by `"bf16"` where the device has it
            and the model gains from it, and else by `"fp32"`.
        loss_scale: A fixed factor on the loss, which keeps small gradients from vanishing. Without it, fp16
            uses a dynamic factor, which is halved at each skipped step.
        initial_scale: The dynamic factor's first value.
        growth_interval: The number of good steps in a row after which the dynamic factor is doubled.
        engine: A library that the backend hands the update to, such as `"apex-O1"`. In a name, it is written
            after a colon: `"fp16:apex-O1"`.
    """

    name: str = "fp32"
    _: KW_ONLY
    loss_scale: float | None = None
    initial_scale: float = 2.0**16
    growth_interval: int = 2000
    engine: str | None = None

    def __post_init__(self) -> None:
        require_choice("precision", self.name, ("fp32", "fp16", "bf16", "fp64", "auto"))
        require_count("growth_interval", self.growth_interval)
        require_number("initial_scale", self.initial_scale, LOWEST_SCALE)
        if self.loss_scale is not None:
            require_number("loss_scale", self.loss_scale, LOWEST_SCALE)

    @staticmethod
    def of(precision: "str | Precision", loss_scale: float | None = None) -> "Precision":
        """Returns `precision` as a `Precision`. A name may carry an engine, and is given the `loss_scale`."""
        if isinstance(precision, Precision):
            return precision
        name, _, engine = str(precision).partition(":")
        return Precision(name, engine=engine or None, loss_scale=loss_scale)

    @property
    def half_type(self) -> str | None:
        """The name of the 16-bit type that products run in, or None in full precision."""
        return _HALF_TYPES.get(self.name)

    @property
    def is_dynamic(self) -> bool:
        """Whether the loss scale changes as the run goes on."""
        return self.name == "fp16" and self.loss_scale is None

    @property
    def first_scale(self) -> float | None:
        """The loss scale of the first step, or None if the loss is not scaled."""
        return self.initial_scale if self.is_dynamic else self.loss_scale


@dataclass(frozen=True)
class Device:
    """The device to train on, with its settings.

    `Trainer(device=...)` takes this, or just its name. `tf32`, `tune`, `deterministic` and `threads` hold for the
    whole process. Where you leave one out, the framework's setting stays as it is.

    Args:
        name: `"auto"`, `"cpu"`, `"cuda"`, `"cuda:N"`, `"npu"`, `"npu:N"` or `"mps"`. `"auto"` is a CUDA GPU if
            there is one, and else the CPU.
        tf32: Whether a GPU may round the inputs of float32 products to 10 bits, which is faster.
        tune: Whether a GPU tries several kernels for each new shape, and keeps the fastest.
        deterministic: Whether only kernels that repeat their results are allowed. This turns `tune` off.
        channels_last: Whether a `torch.nn.Module` is given the channels-last order in memory, in which
            convolutions are faster. Its tensors keep their shapes.
        onednn_linear: Whether the large float32 `Linear` layers of a `torch.nn.Module` run on oneDNN on an x86 CPU.
            That is faster on AMD's CPUs with AVX-512. A compiled step ignores it.
        threads: The number of CPU threads that one kernel may use. By default the framework chooses.
    """

    name: str = "auto"
    _: KW_ONLY
    tf32: bool | None = None
    tune: bool | None = None
    deterministic: bool = False
    channels_last: bool = False
    onednn_linear: bool = False
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.threads is not None:
            require_count("threads", self.threads)
        if not re.fullmatch(r"auto|cpu|mps|(cuda|npu)(:[0-9]{1,4})?", str(self.name)):
            raise PolytrainError(
                f'Unknown device {self.name!r}. Choose from "auto", "cpu", "cuda:N", "npu:N" and "mps".'
            )

    @property
    def kind(self) -> str:
        """The name without its number, such as `"cuda"`."""
        return self.name.partition(":")[0]

    def index(self, default: int = 0) -> int:
        """Returns the number in the name, or `default` if it has none."""
        return int(self.name.partition(":")[2] or default)
