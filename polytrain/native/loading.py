"""What a native model tells about the loading of weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from polytrain.errors import listing

OTHER_VALUES = "other values"
"""In a model's extra state, a source's values that are no arrays, such as the `_extra_state` of a torch file."""
METADATA = "_metadata"
"""Among those, the versions of the modules that torch notes in a state dict."""
RECURRENT_STATE = "state "
"""Starts the keys of what a stateful Keras layer carries to its next batch, which only a resume needs."""


@dataclass(frozen=True)
class LoadReport:
    loaded: list[str]
    missing: list[str]
    """In the model, and not in the source."""
    unexpected: list[str]
    """In the source, and not in the model."""
    mismatched: dict[str, tuple[tuple[int, ...], tuple[int, ...]]]
    """The source's shape and the model's."""

    def __str__(self) -> str:
        shapes = [f"{name} ({found} for {wanted})" for name, (found, wanted) in self.mismatched.items()]
        problems = {"missing": self.missing, "unexpected": self.unexpected, "of another shape": shapes}
        parts = [f"{len(names)} {kind}: {listing(names)}" for kind, names in problems.items() if names]
        return "; ".join([f"{len(self.loaded)} loaded", *parts])


class Adapter(NamedTuple):
    """A model's active PEFT adapter."""

    names: dict[str, str | None]
    """By its name in a saved adapter, the model's name of each weight. None for a value that is computed."""
    config: dict[str, Any]


def plain_values(state: Mapping[Any, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """A state dict with each of its leaves converted, and with torch's metadata among its values."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        return type(value)(map(plain, value)) if type(value) in (list, tuple) else convert(value)

    metadata = {METADATA: getattr(state, METADATA)} if hasattr(state, METADATA) else {}
    return {str(key): plain(value) for key, value in {**state, **metadata}.items()}
