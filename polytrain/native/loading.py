"""What a native model tells about the loading of weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from polytrain.errors import listing
from polytrain.utils.weight_names import LOSS_PREFIX

OTHER_VALUES = "other values"
"""In a model's extra state, a source's values that are no arrays, such as the `_extra_state` of a torch file."""
STATE_DICT, LAYERS = "state_dict", "layers"
"""In a run's, what a torch model's `state_dict` does beside listing tensors, and the state of Keras's layers."""
METADATA = "_metadata"
"""Among the other values, the versions of the modules that torch notes in a state dict."""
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


def moved_state(saved: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    """The part of a run's extra state that belongs to the weights, for weights that are loaded under other names."""
    state = {
        rename(key.lstrip(".")) or ".": value
        for key, value in saved.items()
        if key not in (STATE_DICT, LAYERS) and not key.startswith((LOSS_PREFIX, RECURRENT_STATE))
    }
    state[LAYERS] = moved_paths(saved.get(LAYERS, {}), rename)
    if stored := saved.get(STATE_DICT):
        state[STATE_DICT] = {
            "computed": {rename(name): value for name, value in stored["computed"].items()},
            "metadata": moved_paths(stored["metadata"], rename),
            **{key: list(map(rename, stored[key])) for key in ("left out", "grown")},
        }
    return state


def moved_paths(by_path: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    return {rename(f"{path}.".lstrip("."))[:-1]: value for path, value in by_path.items()}
