"""The steps for checkpoints. They change the state as it is stored, where an array is only referred to by name."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from polytrain.errors import PolytrainError
from polytrain.migration import Steps, loader_places, migrate
from polytrain.storage.values import Json
from polytrain.utils.weight_names import plain_name
from polytrain.version import __version__

_State = dict[str, Json]

_VERSION_KEY = "polytrain"
"""In the state, as a user's store may keep a snapshot without its manifest."""
_LAST_WITHOUT_VERSION = "0.2.0"


class _Contents(NamedTuple):
    state: _State
    weights: dict[str, np.ndarray]

    def hooks_with(self, *keys: str) -> Iterator[_State]:
        """A hook is known by the keys of its state, as a subclass is stored under another name."""
        return (saved for saved in self.state["hooks"].values() if saved.keys() >= set(keys))


def migrate_checkpoint(
    state: _State, weights: dict[str, np.ndarray], manifest_version: str | None = None
) -> None:
    """Changes both in place."""
    version = state.get(_VERSION_KEY) or manifest_version or _LAST_WITHOUT_VERSION
    if version != __version__:
        migrate(_Contents(state, weights), version, _STEPS)
        state[_VERSION_KEY] = __version__


def _strip_compile_prefix(checkpoint: _Contents) -> None:
    state = checkpoint.state
    averages = [saved["offered_weights"] for saved in checkpoint.hooks_with("offered_weights")]
    for named in (checkpoint.weights, state["trained"], state["optimizer"], *averages):
        for name in list(named):
            named[plain_name(name)] = named.pop(name)


def _rename_average(checkpoint: _Contents) -> None:
    # A user's hook of the same form still reads the old key.
    for saved in checkpoint.hooks_with("updates", "offered_weights"):
        saved["averaged_weights"] = saved["offered_weights"]


def _add_directions(checkpoint: _Contents) -> None:
    for saved in checkpoint.hooks_with("metric", "best", "stale"):
        saved["mode"] = "min" if "loss" in saved["metric"] or "error" in saved["metric"] else "max"
    for saved in checkpoint.hooks_with("metric", "best", "permanent"):
        saved["mode"] = None


def _add_given_settings(checkpoint: _Contents) -> None:
    """Those that the user gave a native optimizer were not recorded."""
    checkpoint.state["given"] = {}


def _add_unrecorded(checkpoint: _Contents) -> None:
    """None stands for what is not known. The logged keys show which validation sets the run had."""
    state = checkpoint.state
    state.setdefault("fingerprints", dict.fromkeys(key.partition("/")[0] for key in state["metrics"]))
    state.setdefault("is_closing", False)
    state["ledger"] = {"skipped": [], "counted_from": 0} | state["ledger"]
    for saved in checkpoint.hooks_with("metric", "best", "permanent"):
        saved.setdefault("stoppers_best", {})
        saved.setdefault("options", None)


def _convert_loader_places(checkpoint: _Contents) -> None:
    for place in checkpoint.state["hooks"].get("LoaderPlace", {}).get("places", ()):
        loader_places.from_next_window(place, checkpoint.state["position"])


_STEPS: Steps[_Contents] = {
    "0.1.0": [_strip_compile_prefix, _rename_average, _add_directions, _add_given_settings],
    "0.2.0": [_add_unrecorded, _convert_loader_places],
}


def named_keras_slots(
    saved: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]]
) -> Mapping[str, np.ndarray]:
    """0.1.0 numbered a Keras optimizer's variables, which only the live optimizer can name.

    `shapes` has today's keys, in the order of `optimizer.variables`. Any later state is returned as it is.
    """
    if "keras/0" not in saved:
        return saved
    numbered = {key: array.shape for key, array in saved.items() if key.startswith("keras/")}
    if numbered != {f"keras/{number}": shape for number, shape in enumerate(shapes.values())}:
        raise PolytrainError(
            "The checkpoint's optimizer had other variables: other layers were frozen, or its LR was of another "
            "kind. Resume it as it was for one step, after which both may change."
        )
    return {key: saved[f"keras/{number}"] for number, key in enumerate(shapes)}
