"""A Keras model on TensorFlow, or a `tf.Module`, as the model of a strategy."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import tensorflow as tf

from polytrain.errors import PolytrainError
from polytrain.native import loss_weights
from polytrain.native.calling import Caller
from polytrain.native.loss_weights import Held
from polytrain.native.models import Entry, NativeModel
from polytrain.step.program import Program
from polytrain.utils import tree
from polytrain.utils.shared_scope import SharedScope
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import LOSS_PREFIX, by_first_name
from polytrain_keras import models as keras
from polytrain_tf import devices, variables
from polytrain_tf.step import randomness


def adopt(model: Any) -> NativeModel | None:
    if keras.runs_on(model, "tensorflow"):
        return KerasOnTensorFlow(model)
    if isinstance(model, Mapping) and model and all(isinstance(part, tf.Module) for part in model.values()):
        return ModuleModel(Models(model))
    return ModuleModel(model) if isinstance(model, tf.Module) else None


class KerasOnTensorFlow(keras.KerasModel):
    backend = "tf"
    takes_text = _has_cudnn = True

    @cached_property
    def _draws(self) -> randomness.Draws:
        return randomness.Draws()

    def place(self, program: Program, device: str | None) -> None:
        self.require_types(program.dtype)
        self._variables, self._layers = self.variables(), self.root._flatten_layers()
        self._prepared = SharedScope()
        self._global_seeds = self.keras.random.SeedGenerator(0, name="global")
        """Stands in for the generator that functions of `keras.random` use if they are given no seed."""
        # Keras picks cuDNN wherever it sees a GPU, but XLA and a CPU have no kernel for it.
        self._has_cudnn = not program.compile and (device is None or devices.is_accelerator(device))
        before = self.identities()
        for variable in (
            *self._variables.values(),
            *([*self.seed_states(), self._global_seeds.state] if device else ()),
        ):
            variable._value = variables.placed(variable._value, device)
        for layer in self._layers if self.identities() != before else ():
            if keras.is_a(layer, "Model"):
                # Keras's own graphs would go on reading the variables that were replaced.
                layer.train_function = layer.test_function = layer.predict_function = None
        self.tensors.clear()
        self.tensors.update({name: variable._value for name, variable in self._variables.items()})

    def trainable_flags(self) -> list[bool]:
        return [own._trainable for own in (*self._layers, *self._variables.values())]

    @property
    def network(self) -> Any:
        return self.forward

    def optimizer_variables(self) -> Mapping[str, Any]:
        return self._variables

    @contextmanager
    def choosing_kernels(self, has_cudnn: bool) -> Iterator[None]:
        """Without cuDNN, recurrent layers that leave the choice open run Keras's own loop."""
        roots = () if has_cudnn else (self.root, *self._losses.values())
        layers = [layer for root in roots for layer in root._flatten_layers()]
        recurrent = [layer for layer in layers if getattr(layer, "use_cudnn", None) == "auto"]
        try:
            for layer in recurrent:
                layer.use_cudnn = False
            yield
        finally:
            for layer in recurrent:
                layer.use_cudnn = "auto"

    def outputs_for_masks(self, inputs: Tree) -> Tree:
        with self.choosing_kernels(self._has_cudnn):
            return super().outputs_for_masks(inputs)

    @contextmanager
    def passing(self, half_type: str | None, seed: tf.Tensor | None) -> Iterator[None]:
        """Layers draw from the step's seed, and each replica keeps its own batch norm statistics."""
        states = [*self.seed_states(), self._global_seeds.state] if seed is not None else []
        seeds = [
            (state, tf.cast(tf.add(seed, [0, number << 10]), state.dtype))
            for number, state in enumerate(states)
        ]
        # Keras's regularisers read only what the scope was given.
        given = [(own, own._value) for own in self._variables.values() if own.regularizer is not None]
        with (
            self._prepared.entered(self.mixed(half_type), self.choosing_kernels(self._has_cudnn)),
            self._draws.seeded(seed),
            randomness.refusing_python_draws(),
            keras.global_seeds(self._global_seeds),
            self.keras.StatelessScope(seeds + given, collect_losses=True) as scope,
        ):
            before, remember = dict(scope.state_mapping), scope.add_update

            def update(assignment: tuple[Any, Any]) -> None:
                # Spectral norm assigns to a kernel, and no gradient flows through that.
                if assignment[0].trainable:
                    variables.assign_here(assignment[0]._value, assignment[1])
                else:
                    remember(assignment)

            scope.add_update = update
            yield
        for name, variable in self._variables.items():
            if (value := scope.get_current_value(variable)) is not before.get(id(variable)):
                variables.assign_here(self.tensors[name], value)
        for state in self.recurrent_states():
            if (value := scope.get_current_value(state)) is not None:
                state.assign(value)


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
    takes_text = True

    def __init__(self, model: tf.Module) -> None:
        super().__init__(model)
        self._draws = randomness.Draws()
        if not callable(model):
            raise PolytrainError(f"{type(model).__name__} cannot be called. Give it a __call__(self, x).")
        self._supplied = ("training",) if "training" in inspect.signature(model.__call__).parameters else ()
        self._caller = Caller(model, self._supplied)
        self._roots = {"": model}
        self.is_built = bool(self._paths())

    def take_loss(self, held: list[Held], functions: list[Held], optimizer: Any) -> None:
        """A loss that is a module is trained."""
        modules = {name: own for name, own, _ in functions if isinstance(own, tf.Module)}
        loss_weights.refuse_trainable([own for own in functions if own.name not in modules], "a tf.Module")
        self._roots |= {LOSS_PREFIX + (name and f"{name}."): own for name, own in modules.items()}
        loss_weights.refuse_untrained(held, self._variables().values(), "a tf.Module")

    def _paths(self) -> list[tuple[str, tuple[Any, ...], tf.Variable]]:
        """Each variable as often as it is held: the key of its root, and its path from there."""
        return [
            (prefix, path, variable)
            for prefix, root in self._roots.items()
            for path, variable in root._flatten(
                predicate=lambda own: isinstance(own, tf.Variable), with_path=True
            )
        ]

    def _named(self) -> dict[str, tuple[tf.Variable, tuple[str, ...]]]:
        return by_first_name((prefix + ".".join(map(str, path)), own) for prefix, path, own in self._paths())

    def _variables(self) -> dict[str, tf.Variable]:
        return {name: variable for name, (variable, _) in self._named().items()}

    def build(self, inputs: Tree) -> None:
        with self.preserved():
            self.network(tree.map_leaves(tf.constant, inputs))
        self.is_built = True

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """A variable that is made inside is left with its first value."""
        saved = [(own, own.numpy()) for own in self._variables().values() if not own.trainable]

        def create(make: Any, **options: Any) -> tf.Variable:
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

    def entries(self) -> dict[str, Entry]:
        return {
            name: Entry(tuple(own.shape), own.trainable, not own.trainable, aliases)
            for name, (own, aliases) in self._named().items()
        }

    def identities(self) -> dict[str, int]:
        return {name: id(variable) for name, variable in self._variables().items()}

    def trainable_flags(self) -> list[bool]:
        """TensorFlow fixes them when a variable is made."""
        return []

    def changing_buffers(self) -> list[str]:
        return [name for name, variable in self.tensors.items() if not variable.trainable]

    def constraints(self) -> dict[str, Callable[[Any], Any]]:
        return {name: own.constraint for name, own in self.tensors.items() if own.constraint is not None}

    def place(self, program: Program, device: str | None) -> None:
        if program.precision.half_type is not None:
            raise PolytrainError(
                f"TensorFlow has no {program.precision.name} mode for a tf.Module. Write the model in Keras or "
                'polytrain.nn, or set precision="fp32".'
            )
        for path, layer in self.root._flatten(predicate=lambda own: keras.is_a(own, "Layer"), with_path=True):
            if layer.trainable_variables:
                raise PolytrainError(
                    f"{'.'.join(map(str, path))} is a Keras layer, whose weights a tf.Module does not list, so they "
                    f"would be neither trained nor saved. Derive {type(self.root).__name__} from keras.Model."
                )
        found = self._variables().values()
        self.require_type({own.dtype.name for own in found if own.trainable}, program.dtype)
        placed = {id(own): variables.placed(own, device) for own in found}
        for prefix, path, variable in self._paths():
            if placed[id(variable)] is not variable:
                _replace(self._roots[prefix], path, placed[id(variable)])
        self.tensors.clear()
        self.tensors.update(self._variables())

    def network(self, inputs: Tree) -> Tree:
        return self._caller(self.root, inputs, **dict.fromkeys(self._supplied, self.training))

    def supplied_arguments(self) -> tuple[str, ...]:
        return self._supplied

    def optimizer_variables(self) -> Mapping[str, Any]:
        return self.tensors

    def is_random(self) -> bool:
        return True

    @contextmanager
    def passing(self, half_type: str | None, seed: tf.Tensor | None) -> Iterator[None]:
        with self._draws.seeded(seed), randomness.refusing_python_draws():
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
