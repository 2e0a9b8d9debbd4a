"""How steps run on torch. Pass one as `Trainer(strategy=...)`, by name or as an object with options."""

from torch import distributed

from polytrain.distributed import cluster
from polytrain.errors import require_choice
from polytrain_torch.strategies.ddp import DDP
from polytrain_torch.strategies.horovod import Horovod
from polytrain_torch.strategies.single import SingleDevice

__all__ = ["DDP", "Horovod", "SingleDevice"]

_BY_NAME = {"single": SingleDevice, "ddp": DDP, "horovod": Horovod}


def by_name(name: str) -> SingleDevice:
    require_choice("strategy for torch", name, ["auto", *_BY_NAME])
    return _BY_NAME[_fitting() if name == "auto" else name]()


def _fitting() -> str:
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        return "ddp"
    place = cluster.detect()
    return "single" if place.size == 1 else "horovod" if place.launcher == "horovod" else "ddp"
