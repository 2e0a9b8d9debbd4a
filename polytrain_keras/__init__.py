"""What both adapters know of Keras.

Importing Keras loads a framework, so a module that does so is imported only once the user has loaded Keras.
The package uses Keras's private attributes, as they are in the versions of `TESTED_VERSIONS`.
"""

import sys
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

from polytrain.errors import PolytrainError

TESTED_VERSIONS = ("3.16",)
NO_PRECISE_NORM = "PreciseBatchNorm cannot see into a Keras model. Leave that hook out."


def is_loaded() -> bool:
    return "keras" in sys.modules


def is_a(thing: object, kind: str) -> bool:
    """Whether this is an instance of a class of Keras, such as "Layer" or "optimizers.Adam"."""
    return is_loaded() and isinstance(thing, attrgetter(kind)(sys.modules["keras"]))


def runs_on(model: object, framework: str) -> bool:
    """Whether this is a Keras model, or a dict of them, and Keras uses that framework."""
    first = next(iter(model.values()), None) if isinstance(model, Mapping) else model
    return is_a(first, "Layer") and sys.modules["keras"].backend.backend() == framework


def mask_of(tensor: object) -> Any:
    return getattr(tensor, "_keras_mask", None)


def with_mask_of(source: object, tensor: Any) -> Any:
    if (mask := mask_of(source)) is not None:
        tensor._keras_mask = mask
    return tensor


def refuse_untrained(
    held: Iterable[tuple[str, object, bool]], trained: Iterable[object], holder_kind: str
) -> None:
    """For a loss's variables of Keras or TensorFlow, whose optimizers do not say which ones they are meant for."""
    known = set(map(id, trained))
    for name, value, _ in held:
        if hasattr(value, "assign") and getattr(value, "trainable", False) and id(value) not in known:
            raise PolytrainError(
                f"The loss's variable {name!r} would be neither trained nor saved, as it is not one of the model's. "
                f"To train it, make the loss {holder_kind} that holds it. Else make it with trainable=False."
            )
