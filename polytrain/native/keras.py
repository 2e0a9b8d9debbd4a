"""What both adapters need of Keras. Importing it would load a framework, so this uses the one that the user loaded."""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from polytrain import backends
from polytrain.native.models import Entry, NativeModel
from polytrain.tree import Tree

NO_PRECISE_NORM = "PreciseBatchNorm cannot see into a Keras model. Leave that hook out."


def is_a(thing: Any, kind: str) -> bool:
    return "keras" in sys.modules and isinstance(thing, getattr(sys.modules["keras"], kind))


def runs_on(model: Any, framework: str) -> bool:
    first = next(iter(model.values()), None) if isinstance(model, Mapping) else model
    return is_a(first, "Layer") and sys.modules["keras"].backend.backend() == framework


class KerasModel(NativeModel):
    def __init__(self, model: Any) -> None:
        self.keras = sys.modules["keras"]
        super().__init__(self._joined(model) if isinstance(model, Mapping) else model)
        self._penalty = None

    def _joined(self, models: Mapping[str, Any]) -> Any:
        first = next(iter(models))
        joined = type("Models", (self.keras.Model,), {"call": lambda own, x: getattr(own, first)(x)})()
        for name, model in models.items():
            setattr(joined, name, model)
        joined.built = True
        return joined

    @property
    def is_built(self) -> bool:  # type: ignore[override]
        return self.root.built

    def build(self, inputs: Tree) -> None:
        self.root(inputs, training=False)

    def variables(self) -> dict[str, Any]:
        first_names = {
            id(variable): (name, variable) for name, variable in reversed(list(_walk("", self.root)))
        }
        return dict(reversed(first_names.values()))

    def entries(self) -> dict[str, Entry]:
        trained = set(map(id, self.root.trainable_variables))
        return {
            name: Entry(tuple(variable.shape), id(variable) in trained, id(variable) not in trained)
            for name, variable in self.variables().items()
        }

    def running_statistics(self) -> list[str]:
        return [name for name in self.tensors if name.endswith(("moving_mean", "moving_variance"))]

    def seed_states(self) -> list[Any]:
        return [source.state for layer in self.root._flatten_layers() for source in layer._seed_generators]

    def is_random(self) -> bool:
        return bool(self.seed_states())

    def forward(self, inputs: Tree) -> Tree:
        outputs = self.root(inputs, training=self.training)
        penalties = [self.keras.ops.sum(self.keras.ops.cast(own, self._float_type)) for own in self.root.losses]
        self._penalty = sum(penalties[1:], penalties[0]) if penalties else None
        return outputs

    def penalty(self) -> Any:
        return self._penalty

    def way_to(self, backend: str) -> str:
        return f"set KERAS_BACKEND={backends.adapters()[backend].FRAMEWORK} before Keras is imported"

    def require_type(self, found: set[str], wanted: np.dtype) -> None:
        super().require_type(found, wanted)
        self._float_type = wanted.name

    @contextmanager
    def mixed(self, half_type: str | None) -> Iterator[None]:
        """Keras's own mixed precision, with the layers left as they were afterwards."""
        layers = self.root._flatten_layers() if half_type else ()
        before = [(layer, layer.dtype_policy) for layer in layers if layer.dtype_policy.name == "float32"]
        try:
            for layer, _ in before:
                layer.dtype_policy = f"mixed_{half_type}"
            yield
        finally:
            for layer, policy in before:
                layer.dtype_policy = policy


def _walk(prefix: str, layer: Any) -> Iterator[tuple[str, Any]]:
    """Keras numbers its automatic names through the whole process, so they are counted afresh in each layer."""
    held = vars(layer) | getattr(layer, "_modules", {})
    attributes = {id(value): key for key, value in held.items() if not key.startswith("_")}
    seen: Counter[str] = Counter()

    def name_of(part: Any) -> str:
        stem = re.sub(r"_\d+$", "", part.name)
        is_automatic = stem.replace("_", "") == type(part).__name__.lower().replace("_", "")
        name = attributes.get(id(part)) or (stem if is_automatic else part.name)
        seen[name] += 1
        return prefix + (name if seen[name] == 1 else f"{name}_{seen[name] - 1}")

    for variable in (*layer._trainable_variables, *layer._non_trainable_variables):
        yield name_of(variable), variable
    for child in layer._flatten_layers(include_self=False, recursive=False):
        yield from _walk(f"{name_of(child)}.", child)


class KerasOptimizer:
    def __init__(self, optimizer: Any, variables: Sequence[Any]) -> None:
        self.optimizer, self._to_numpy = optimizer, sys.modules["keras"].ops.convert_to_numpy
        if not optimizer.built:
            optimizer.build(list(variables))

    def last_rates(self) -> list[float]:
        lr = self.optimizer._learning_rate
        value = lr(max(int(self._to_numpy(self.optimizer.iterations)) - 1, 0)) if callable(lr) else lr
        return [float(self._to_numpy(value))]

    def state(self) -> dict[str, np.ndarray]:
        variables = enumerate(self.optimizer.variables)
        return {f"keras/{number}": np.array(self._to_numpy(variable)) for number, variable in variables}

    def set_state(self, saved: Mapping[str, np.ndarray]) -> None:
        for number, variable in enumerate(self.optimizer.variables):
            variable.assign(np.array(saved[f"keras/{number}"], variable.dtype))


def as_mean(loss: Any) -> Any:
    """A Keras loss takes the targets first. Its own reduction is passed by, as that divides by the replicas too."""
    if not is_a(loss, "Loss") and not getattr(loss, "__module__", "").startswith("keras."):
        return loss
    ops, each = sys.modules["keras"].ops, getattr(loss, "call", loss)
    total = ops.sum if getattr(loss, "reduction", None) == "sum" else ops.mean
    return lambda outputs, targets: total(each(ops.cast(targets, outputs.dtype), outputs))
