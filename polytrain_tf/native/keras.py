"""A Keras model on TensorFlow, as the model of a strategy."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import keras
import tensorflow as tf

from polytrain.step.program import Program
from polytrain.utils.shared_scope import SharedScope
from polytrain.utils.tree import Tree
from polytrain_keras.models import KerasModel, global_seeds
from polytrain_tf import devices, variables
from polytrain_tf.native.base import TensorFlowModel


class KerasOnTensorFlow(KerasModel, TensorFlowModel):
    _has_cudnn = True

    def place(self, program: Program, device: str | None) -> None:
        self.require_types(program.dtype)
        self._variables, self._layers = self.variables(), self.root._flatten_layers()
        self._prepared = SharedScope()
        self._global_seeds = keras.random.SeedGenerator(0, name="global")
        """Stands in for the generator that functions of `keras.random` use if they are given no seed."""
        # Keras picks cuDNN wherever it sees a GPU, but XLA and a CPU have no kernel for it.
        self._has_cudnn = not program.compile and (device is None or devices.is_accelerator(device))
        before = self.identities()
        for variable in (*self._variables.values(), *(self._all_seed_states() if device else ())):
            variable._value = variables.placed(variable._value, device)
        if self.identities() != before:
            self._drop_graphs()
        self.tensors.clear()
        self.tensors.update({name: variable._value for name, variable in self._variables.items()})

    def _all_seed_states(self) -> list[keras.Variable]:
        return [*self.seed_states(), self._global_seeds.state]

    def trainable_flags(self) -> list[bool]:
        return [part._trainable for part in (*self._layers, *self._variables.values())]

    @property
    def network(self) -> Callable[[Tree], Tree]:
        return self.forward

    def optimizer_variables(self) -> Mapping[str, keras.Variable]:
        return self._variables

    @contextmanager
    def choosing_kernels(self, has_cudnn: bool | None = None) -> Iterator[None]:
        """Without cuDNN, recurrent layers that leave the choice open run Keras's own loop."""
        roots = () if (self._has_cudnn if has_cudnn is None else has_cudnn) else self._roots.values()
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
        with self.choosing_kernels():
            return super().outputs_for_masks(inputs)

    @contextmanager
    def passing(self, half_type: str | None, seed: tf.Tensor | None) -> Iterator[None]:
        """Layers draw from the step's seed, and each replica keeps its own batch norm statistics."""
        states = self._all_seed_states() if seed is not None else []
        seeds = [
            (state, tf.cast(tf.add(seed, [0, number << 10]), state.dtype))
            for number, state in enumerate(states)
        ]
        # Keras's regularisers read only what the scope was given.
        given = [
            (variable, variable._value)
            for variable in self._variables.values()
            if variable.regularizer is not None
        ]
        with (
            self._prepared.entered(self.mixed(half_type), self.choosing_kernels()),
            super().passing(half_type, seed),
            global_seeds(self._global_seeds),
            keras.StatelessScope(seeds + given, collect_losses=True) as scope,
        ):
            before, remember = dict(scope.state_mapping), scope.add_update

            def update(assignment: tuple[keras.Variable, tf.Tensor]) -> None:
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
