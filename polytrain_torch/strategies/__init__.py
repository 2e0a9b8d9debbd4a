"""How steps run on torch. Pass one as `Trainer(strategy=...)`, by name or as an object with options."""

from polytrain.errors import require_choice
from polytrain_torch.strategies.single import SingleDevice

__all__ = ["SingleDevice"]

_BY_NAME = {"single": SingleDevice}


def by_name(name: str) -> SingleDevice:
    require_choice("strategy for torch", name, ["auto", *_BY_NAME])
    return _BY_NAME["single" if name == "auto" else name]()
