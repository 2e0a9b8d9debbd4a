"""What a call of a Keras layer reads and changes beside its arguments, so that it can be made again."""

import copy
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from polytrain_keras.models import KerasModel, is_a

_CONTEXT = "current_call_ctx"


def layers_of(model: KerasModel, parts: Collection[str]) -> dict[str, Any]:
    """By paths that all processes give alike, and that start with the name of the part that holds the layer."""
    holders: dict[str, Any] = {"": model.root} | {
        name: getattr(model.root, name, None) for name in parts if name
    }
    found = {}
    for name, holder in holders.items():
        for number, layer in enumerate(holder._flatten_layers() if is_a(holder, "Layer") else ()):
            found[id(layer)] = f"{name}.{type(layer).__name__}_{number}".lstrip(".") if number else name, layer
    return dict(found.values())


def mode_of(layer: Any) -> Any:
    context = sys.modules["keras.src.backend.common.global_state"].get_global_attribute(_CONTEXT)
    return getattr(context, "training", None)


def replay(model: KerasModel, layer: Any) -> Callable[..., AbstractContextManager[Callable[[], bool]]]:
    """Inside what this returns, the layer has today's state and mode, or the given mode, and its changes are dropped.

    The context gives what tells if the layer has done more than draw and follow its batches' statistics.
    """
    keras, state = model.keras, sys.modules["keras.src.backend.common.global_state"]
    parts = layer._flatten_layers()
    seeds = [source.state for part in parts for source in part._seed_generators]
    buffers = [variable for part in parts for variable in part._non_trainable_variables]
    values = [(variable, keras.ops.copy(variable.value)) for variable in (*seeds, *buffers)]
    context = copy.copy(state.get_global_attribute(_CONTEXT))
    harmless = {id(variable) for variable in buffers if variable.name in ("moving_mean", "moving_variance")}
    harmless |= set(map(id, seeds))
    # Their updates are noted for the log, and would be noted again.
    has_metrics = not set(map(id, model.own_metrics().values())).isdisjoint(map(id, layer.metrics))

    @contextmanager
    def replayed(training: bool | None = None) -> Iterator[Callable[[], bool]]:
        outer, inner = state.get_global_attribute(_CONTEXT), copy.copy(context)
        if inner is not None and training is not None:
            inner.training = training
        state.set_global_attribute(_CONTEXT, inner)
        try:
            with keras.StatelessScope(values, collect_losses=True) as scope, model._recording({}):
                before = dict(scope.state_mapping)

                def has_changed_more() -> bool:
                    written = (
                        key for key, value in scope.state_mapping.items() if value is not before.get(key)
                    )
                    return has_metrics or bool(scope.losses) or not harmless.issuperset(written)

                yield has_changed_more
        finally:
            state.set_global_attribute(_CONTEXT, outer)

    return replayed
