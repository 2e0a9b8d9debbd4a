"""What Keras's layers keep beside their variables, or derive from them when they are loaded."""

from collections.abc import Iterator, Mapping

import keras
import numpy as np

from polytrain.errors import PolytrainError
from polytrain.utils.tree import Tree

# Keras's other layers only fill their variables, and its way would merge a LoRA into its kernel.
_WITH_STATE = ("keras.src.layers.preprocessing.", "keras.src.utils.torch_utils")


def read(layers: Mapping[str, keras.Layer]) -> dict[str, object]:
    """By the path of each layer that has any, its state without the values of its variables."""
    states = {path: dict(_state_of(layer)) for path, layer in layers.items()}
    return {path: state for path, state in states.items() if state}


def _state_of(layer: keras.Layer) -> Iterator[tuple[str, object]]:
    if _loads_itself(layer) and (store := _store_of(layer)):
        yield "store", store
    if _is_lookup(layer) and layer._frozen_vocab_size:
        words = np.array(layer.get_vocabulary())
        yield "vocabulary", words if words.dtype.kind == "i" else words.tolist()
    if isinstance(layer, keras.layers.Discretization) and layer.bin_boundaries is not None:
        yield "bins", list(map(float, layer.bin_boundaries))


def _store_of(layer: keras.Layer) -> dict[str, object]:
    """One of the layer's variables stands as its place among them."""
    store: dict[str, object] = {}
    layer.save_own_variables(store)
    places = {id(variable): place for place, variable in enumerate(layer.variables)}

    def stored(value: object) -> object:
        if id(value) in places:
            return places[id(value)]
        is_tensor = keras.ops.is_tensor(value) or isinstance(value, keras.Variable)
        array = np.array(keras.ops.convert_to_numpy(value) if is_tensor else value)
        return array if array.dtype.kind in "biufc" else {"text": array.astype(str).tolist()}

    return {key: stored(value) for key, value in store.items()}


def write(layers: Mapping[str, keras.Layer], saved: Mapping[str, Tree]) -> bool:
    """Once the variables are loaded. Tells whether any layer had more to do."""
    has_acted = False
    for path, layer in layers.items():
        try:
            has_acted |= _load(layer, saved.get(path, {}))
        except Exception as error:
            raise PolytrainError(
                f"The layer {layer.name} cannot take its saved state ({' '.join(str(error).split())[:300]}). Make the "
                "layer as it was when it was saved."
            ) from error
    return has_acted


def _load(layer: keras.Layer, state: Mapping[str, Tree]) -> bool:
    def restored(value: object) -> np.ndarray:
        if isinstance(value, int):
            return np.array(keras.ops.convert_to_numpy(layer.variables[value]))
        return np.array(value["text"] if isinstance(value, dict) else value)

    has_acted = False
    if _loads_itself(layer):
        if has_acted := bool(store := state.get("store") or _store_of(layer)):
            layer.load_own_variables({key: restored(value) for key, value in store.items()})
    elif has_acted := hasattr(layer, "finalize_state") and bool(layer.variables):
        layer.finalize_state()
    if "vocabulary" in state and list(state["vocabulary"]) != list(layer.get_vocabulary()):
        weights = {"idf_weights": state["store"]["idf_weights"]} if "store" in state else {}
        layer.set_vocabulary(state["vocabulary"], **weights)
        has_acted = True
    if "bins" in state and not np.array_equal(state["bins"], layer.bin_boundaries):
        layer.bin_boundaries, has_acted = state["bins"], True
    return has_acted


def _loads_itself(layer: keras.Layer) -> bool:
    origin = type(layer).load_own_variables.__module__
    return layer.built and (origin.startswith(_WITH_STATE) or not origin.startswith("keras."))


def _is_lookup(layer: keras.Layer) -> bool:
    return any(kind.__name__ == "IndexLookup" for kind in type(layer).__mro__)
