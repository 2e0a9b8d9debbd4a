"""How steps run on torch. Pass one as `Trainer(strategy=...)`, by name or as an object with options."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torch import distributed

from polytrain.distributed import cluster
from polytrain.errors import require_choice
from polytrain_torch.strategies.ddp import DDP
from polytrain_torch.strategies.horovod import Horovod
from polytrain_torch.strategies.single import SingleDevice

__all__ = ["DDP", "FSDP", "Horovod", "SingleDevice"]

_BY_NAME = {"single": SingleDevice, "ddp": DDP, "horovod": Horovod}

if TYPE_CHECKING:
    from polytrain_torch.strategies.fsdp import FSDP


def __getattr__(name: str) -> Any:
    """FSDP takes a second to import, which other runs are spared."""
    if name != "FSDP":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("polytrain_torch.strategies.fsdp").FSDP


def by_name(name: str) -> SingleDevice:
    require_choice("strategy for torch", name, ["auto", *_BY_NAME, "fsdp"])
    return (__getattr__("FSDP") if name == "fsdp" else _BY_NAME[_fitting() if name == "auto" else name])()


def _fitting() -> str:
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        return "ddp"
    job = cluster.detect()
    return "single" if job.size == 1 else "horovod" if job.launcher == "horovod" else "ddp"
