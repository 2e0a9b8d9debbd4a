"""Finds the weights that a loss has of its own, which are trained and saved with the model's."""

from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple, TypeVar

from polytrain import backends
from polytrain.errors import PolytrainError, listing
from polytrain.utils.references import referred_to
from polytrain.utils.weight_names import LOSS_PREFIX

T = TypeVar("T")

# The attributes by which polytrain's wrappers hold a loss, which would only lengthen those names.
_WRAPPING = {"function", "loss", "parts", "_user"}


class Held(NamedTuple):
    """An object that a loss holds."""

    name: str
    value: Any
    is_referred: bool
    """Only the body of a function refers to it."""


def reachable(loss: object) -> Iterator[Held]:
    """Looks into losses, plain callable objects and functions, and not into a framework's modules."""
    seen: set[int] = set()

    def visit(name: str, part: object, is_referred: bool) -> Iterator[Held]:
        if id(part) in seen:
            return
        seen.add(id(part))
        yield Held(name, part, is_referred)
        if not is_referred:
            for key, value in _parts_of(part):
                yield from visit(f"{name}.{key}".strip("."), value, isinstance(part, FunctionType))

    return visit("", loss, False)


def _parts_of(part: Any) -> list[tuple[str, object]]:
    if isinstance(part, FunctionType):
        return list(referred_to(part))
    if isinstance(part, MethodType):
        return [("", part.__self__)]
    if isinstance(part, partial):
        return [("", part.func), ("", part.args), *part.keywords.items()]
    if type(part) is dict:
        return [(str(key), value) for key, value in part.items()]
    if type(part) in (list, tuple):
        items = [value for value in part if not isinstance(value, (int, float))]
        return [(str(key) if len(items) > 1 else "", value) for key, value in enumerate(items)]
    is_loss = (hasattr(part, "sums") or callable(part)) and not isinstance(part, type)
    if is_loss and not any(backend.is_module(part) for backend in backends.imported()):
        return [
            ("" if key in _WRAPPING else key, value) for key, value in getattr(part, "__dict__", {}).items()
        ]
    return []


def refuse_trainable(functions: list[Held], model_kind: str) -> None:
    """For losses whose kind of weights the model's adapter cannot train."""
    for _, function, _ in functions:
        if any(backend.has_trainable_weights(function) for backend in backends.imported()):
            raise PolytrainError(
                f"The loss {type(function).__name__} has weights of its own, which cannot be trained beside "
                f"{model_kind}. Move them into the model and return them with its outputs, or freeze them."
            )


def take_modules(functions: list[Held], kind: type[T], model_kind: str) -> dict[str, T]:
    """The losses that are modules of this kind, by what starts the names of their weights. No other may learn."""
    refuse_trainable([function for function in functions if not isinstance(function.value, kind)], model_kind)
    return {
        LOSS_PREFIX + (name and f"{name}."): value for name, value, _ in functions if isinstance(value, kind)
    }


def refuse_network(trained: list[str]) -> None:
    """A network inside a loss is more often a fixed critic, which training would ruin."""
    if len({name.rpartition(".")[0] for name in trained if name.rpartition(".")[0]}) > 2:
        raise PolytrainError(
            f"The loss holds a network whose weights would be trained too: {listing(trained)}. Freeze it if it is meant "
            "to stay as it is. To train it, move it into the model, or list it in a torch optimizer."
        )
