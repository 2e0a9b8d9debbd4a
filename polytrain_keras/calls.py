"""What a call of a Keras layer reads and changes beside its arguments, so that it can be made again."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager

import keras
from keras.src.backend.common import global_state

from polytrain_keras.models import KerasModel

_CONTEXT = "current_call_ctx"


class LayerCalls:
    def __init__(self, model: KerasModel) -> None:
        self.model = model

    def layers(self, parts: Collection[str]) -> dict[str, keras.Layer]:
        """By paths that all processes give alike, and that start with the name of the part that holds the layer."""
        root, found = self.model.root, {}
        for name, holder in [("", root), *((name, getattr(root, name, None)) for name in parts if name)]:
            for number, layer in enumerate(holder._flatten_layers() if isinstance(holder, keras.Layer) else ()):
                path = f"{name}.{type(layer).__name__}_{number}".lstrip(".") if number else name
                found[id(layer)] = path, layer
        return dict(found.values())

    def mode(self) -> bool | None:
        """What the enclosing layer was told of `training`."""
        return getattr(global_state.get_global_attribute(_CONTEXT), "training", None)

    def replay(self, layer: keras.Layer) -> Callable[..., AbstractContextManager[Callable[[], bool]]]:
        """Inside what this returns, the layer has today's state and mode, or a given mode, and its changes are dropped.

        The context gives what tells if the layer has done more than draw and follow its batches' statistics.
        """
        parts = layer._flatten_layers()
        seeds = [source.state for part in parts for source in part._seed_generators]
        buffers = [variable for part in parts for variable in part._non_trainable_variables]
        values = [(variable, keras.ops.copy(variable.value)) for variable in (*seeds, *buffers)]
        context = copy.copy(global_state.get_global_attribute(_CONTEXT))
        statistics = [variable for variable in buffers if variable.name in ("moving_mean", "moving_variance")]
        harmless = set(map(id, (*statistics, *seeds)))
        # Their updates are noted for the log, and would be noted again.
        has_metrics = not set(map(id, self.model.held_metrics().values())).isdisjoint(map(id, layer.metrics))

        @contextmanager
        def replayed(training: bool | None = None) -> Iterator[Callable[[], bool]]:
            outer, inner = global_state.get_global_attribute(_CONTEXT), copy.copy(context)
            if inner is not None and training is not None:
                inner.training = training
            global_state.set_global_attribute(_CONTEXT, inner)
            try:
                with keras.StatelessScope(values, collect_losses=True) as scope, self.model.recording({}):
                    before = dict(scope.state_mapping)

                    def has_changed_more() -> bool:
                        now = scope.state_mapping
                        written = {key for key in now if now[key] is not before.get(key)}
                        return has_metrics or bool(scope.losses or written - harmless)

                    yield has_changed_more
            finally:
                global_state.set_global_attribute(_CONTEXT, outer)

        return replayed
