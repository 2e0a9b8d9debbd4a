"""A Keras model on TensorFlow, or a `tf.Module`, as the model of a strategy."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from polytrain import tree
from polytrain.errors import PolytrainError
from polytrain.native import keras
from polytrain.native.models import Entry, NativeModel
from polytrain.program import Program
from polytrain.tree import Tree
from polytrain_tf import variables


def adopt(model: Any) -> NativeModel | None:
    if keras.runs_on(model, "tensorflow"):
        return KerasOnTensorFlow(model)
    if isinstance(model, Mapping) and model and all(isinstance(part, tf.Module) for part in model.values()):
        return ModuleModel(Models(model))
    return ModuleModel(model) if isinstance(model, tf.Module) else None


def _mirrored(variable: Any) -> tf.Variable:
    """A copy in the strategy whose scope is open. The user's object takes it in place of its own."""
    aggregation = tf.VariableAggregation.ONLY_FIRST_REPLICA
    return tf.Variable(variable.numpy(), trainable=variable.trainable, aggregation=aggregation)


class KerasOnTensorFlow(keras.KerasModel):
    backend = "tf"

    def place(self, program: Program, is_replicated: bool) -> None:
        self._variables = self.variables()
        self.require_type({variable.dtype for variable in self._variables.values()}, program.dtype)
        for variable in self._variables.values() if is_replicated else ():
            variable._value = _mirrored(variable)
        self.tensors = {name: variable._value for name, variable in self._variables.items()}

    @property
    def network(self) -> Any:
        return self.forward

    def optimizer_variable(self, name: str) -> Any:
        return self._variables[name]

    @contextmanager
    def passing(self, half_type: str | None, seed: tf.Tensor | None) -> Iterator[None]:
        """Layers draw from the step's seed, and each replica keeps its own batch norm statistics."""
        states = self.seed_states() if seed is not None else []
        seeds = [
            (state, tf.cast(tf.add(seed, [0, number << 10]), state.dtype))
            for number, state in enumerate(states)
        ]
        # Keras's regularisers read only what the scope was given.
        given = [(own, own._value) for own in self._variables.values() if own.regularizer is not None]
        with self.mixed(half_type), self.keras.StatelessScope(seeds + given, collect_losses=True) as scope:
            before = dict(scope.state_mapping)
            yield
        for name, variable in self._variables.items():
            if (value := scope.get_current_value(variable)) is not before.get(id(variable)):
                variables.assign_here(self.tensors[name], value)


class Models(tf.Module):
    def __init__(self, models: Mapping[str, tf.Module]) -> None:
        super().__init__()
        self._first = next(iter(models))
        for name, model in models.items():
            setattr(self, name, model)

    def __call__(self, x: Tree) -> Tree:
        return getattr(self, self._first)(x)


class ModuleModel(NativeModel):
    backend = "tf"

    def __init__(self, model: tf.Module) -> None:
        super().__init__(model)
        if not callable(model):
            raise PolytrainError(f"{type(model).__name__} cannot be called. Give it a __call__(self, x).")
        self._takes_mode = "training" in inspect.signature(model.__call__).parameters
        self.is_built = bool(self._paths())

    def _paths(self) -> list[tuple[tuple[Any, ...], tf.Variable]]:
        return list(self.root._flatten(predicate=lambda value: isinstance(value, tf.Variable), with_path=True))

    def _variables(self) -> dict[str, tf.Variable]:
        first = {
            id(variable): (".".join(map(str, path)), variable) for path, variable in reversed(self._paths())
        }
        return dict(reversed(first.values()))

    def build(self, inputs: Tree) -> None:
        self.network(tree.map_leaves(tf.constant, inputs))
        self.is_built = True

    def entries(self) -> dict[str, Entry]:
        found = self._variables().items()
        return {name: Entry(tuple(own.shape), own.trainable, not own.trainable) for name, own in found}

    def place(self, program: Program, is_replicated: bool) -> None:
        if program.precision.half_type is not None:
            raise PolytrainError(
                f"TensorFlow has no {program.precision.name} mode for a tf.Module. Write the model in Keras or "
                'polytrain.nn, or set precision="fp32".'
            )
        self.require_type({variable.dtype.name for _, variable in self._paths()}, program.dtype)
        copies = {id(own): _mirrored(own) for own in self._variables().values()} if is_replicated else {}
        for path, variable in self._paths() if copies else ():
            _replace(self.root, path, copies[id(variable)])
        self.tensors = self._variables()

    def network(self, inputs: Tree) -> Tree:
        return self.root(inputs, training=self.training) if self._takes_mode else self.root(inputs)

    def optimizer_variable(self, name: str) -> Any:
        return self.tensors[name]

    @contextmanager
    def passing(self, half_type: str | None, seed: tf.Tensor | None) -> Iterator[None]:
        yield


def _replace(holder: Any, path: tuple[Any, ...], value: tf.Variable) -> Any:
    """`holder`, with `value` at `path`."""
    if not path:
        return value
    if isinstance(holder, tf.Module):
        setattr(holder, path[0], _replace(getattr(holder, path[0]), path[1:], value))
    elif isinstance(holder, tuple):
        return tuple(_replace(own, path[1:], value) if at == path[0] else own for at, own in enumerate(holder))
    else:
        holder[path[0]] = _replace(holder[path[0]], path[1:], value)
    return holder
