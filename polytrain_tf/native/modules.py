"""A `tf.Module` as the model of a strategy."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from polytrain.errors import PolytrainError
from polytrain.native import loss_weights
from polytrain.native.calling import Caller
from polytrain.native.loss_weights import Held
from polytrain.native.models import require_type
from polytrain.native.weights import WeightEntry
from polytrain.optim.layouts import WeightLayout, kernel_layout
from polytrain.step.program import Program
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import by_first_name
from polytrain_keras import is_a, refuse_untrained
from polytrain_tf import variables
from polytrain_tf.native.base import TensorFlowModel


def adopt(model: object) -> "ModuleModel | None":
    if isinstance(model, Mapping) and model and all(isinstance(part, tf.Module) for part in model.values()):
        return ModuleModel(Models(model))
    return ModuleModel(model) if isinstance(model, tf.Module) else None


class Models(tf.Module):
    def __init__(self, models: Mapping[str, tf.Module]) -> None:
        super().__init__()
        self._first = next(iter(models))
        for name, model in models.items():
            setattr(self, name, model)

    def __call__(self, x: Tree) -> Tree:
        return getattr(self, self._first)(x)


class ModuleModel(TensorFlowModel):
    def __init__(self, model: tf.Module) -> None:
        super().__init__(model)
        if not callable(model):
            raise PolytrainError(f"{type(model).__name__} cannot be called. Give it a __call__(self, x).")
        self._supplied = ("training",) if "training" in inspect.signature(model.__call__).parameters else ()
        self._caller = Caller(model, self._supplied)
        self._roots = {"": model}
        self._is_built = bool(self._paths())

    @property
    def is_built(self) -> bool:
        return self._is_built

    def take_loss(self, held: list[Held], functions: list[Held], optimizer: object) -> None:
        """A loss that is a module is trained."""
        self._roots |= loss_weights.take_modules(functions, tf.Module, "a tf.Module")
        refuse_untrained(held, self._variables().values(), "a tf.Module")

    def _paths(self) -> list[tuple[str, tuple[str | int, ...], tf.Variable]]:
        """Each variable as often as it is held: the key of its root, and its path from there."""
        return [
            (prefix, path, variable)
            for prefix, root in self._roots.items()
            for path, variable in root._flatten(
                predicate=lambda value: isinstance(value, tf.Variable), with_path=True
            )
        ]

    def _named(self) -> dict[str, tuple[tf.Variable, tuple[str, ...]]]:
        return by_first_name(
            (prefix + ".".join(map(str, path)), variable) for prefix, path, variable in self._paths()
        )

    def _variables(self) -> dict[str, tf.Variable]:
        return {name: variable for name, (variable, _) in self._named().items()}

    def build(self, inputs: Tree) -> None:
        with self.preserved():
            self.network(tree.map_leaves(tf.constant, inputs))
        self._is_built = True

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """A variable that is made inside is left with its first value."""
        saved = [
            (variable, variable.numpy()) for variable in self._variables().values() if not variable.trainable
        ]

        def create(make: Callable[..., tf.Variable], **options: object) -> tf.Variable:
            if not (variable := make(**options)).trainable and tf.executing_eagerly():
                saved.append((variable, variable.numpy()))
            return variable

        # A graph of the model's own would hold on to the variables, which `place` may replace.
        was_eager = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(was_eager or not self.is_built)
        try:
            with tf.variable_creator_scope(create):
                yield
        finally:
            tf.config.run_functions_eagerly(was_eager)
            for variable, value in saved:
                variable.assign(value)

    def entries(self) -> dict[str, WeightEntry]:
        return {
            name: WeightEntry(tuple(variable.shape), variable.trainable, not variable.trainable, aliases)
            for name, (variable, aliases) in self._named().items()
        }

    def identities(self) -> dict[str, int]:
        return {name: id(variable) for name, variable in self._variables().items()}

    def changing_buffers(self) -> list[str]:
        return [name for name, variable in self.tensors.items() if not variable.trainable]

    def constraints(self) -> dict[str, Callable[[tf.Tensor], tf.Tensor]]:
        return {
            name: variable.constraint
            for name, variable in self.tensors.items()
            if variable.constraint is not None
        }

    def layouts(self) -> dict[str, WeightLayout]:
        """It does not say what its variables are, so they are taken as TensorFlow's operators take them."""
        return {
            name: kernel_layout(weight.shape) for name, weight in self.tensors.items() if len(weight.shape) > 1
        }

    def place(self, program: Program, device: str | None) -> None:
        if program.precision.half_type is not None:
            raise PolytrainError(
                f"TensorFlow has no {program.precision.name} mode for a tf.Module. Write the model in Keras or "
                'polytrain.nn, or set precision="fp32".'
            )
        for path, layer in self.root._flatten(predicate=lambda value: is_a(value, "Layer"), with_path=True):
            if layer.trainable_variables:
                raise PolytrainError(
                    f"{'.'.join(map(str, path))} is a Keras layer, whose weights a tf.Module does not list, so they "
                    f"would be neither trained nor saved. Derive {type(self.root).__name__} from keras.Model."
                )
        found = self._variables().values()
        require_type({variable.dtype.name for variable in found if variable.trainable}, program.dtype)
        placed = {id(variable): variables.placed(variable, device) for variable in found}
        for prefix, path, variable in self._paths():
            if placed[id(variable)] is not variable:
                _replace(self._roots[prefix], path, placed[id(variable)])
        self.tensors.clear()
        self.tensors.update(self._variables())

    def network(self, inputs: Tree) -> Tree:
        return self._caller(self.root, inputs, **dict.fromkeys(self._supplied, self.training))

    def supplied_arguments(self) -> tuple[str, ...]:
        return self._supplied


def _replace(holder: Any, path: tuple[str | int, ...], value: tf.Variable) -> Any:
    """`holder`, with `value` at `path`."""
    if not path:
        return value
    if isinstance(holder, tf.Module):
        setattr(holder, str(path[0]), _replace(getattr(holder, str(path[0])), path[1:], value))
    elif isinstance(holder, tuple):
        return tuple(
            _replace(part, path[1:], value) if at == path[0] else part for at, part in enumerate(holder)
        )
    else:
        holder[path[0]] = _replace(holder[path[0]], path[1:], value)
    return holder
