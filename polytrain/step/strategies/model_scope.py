"""Each call of a Trainer takes the model as the user left it, and hands it back so."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from polytrain.native.models import NativeModel, interface_of
from polytrain.step.program import Program
from polytrain.step.strategies.capabilities import FullStrategy


class ModelScope:
    def __init__(self, strategy: FullStrategy, program: Program) -> None:
        self._strategy, self._program = strategy, program
        self._stack: ExitStack | None = None

    @contextmanager
    def call(self, training: bool = False) -> Iterator[None]:
        """Surrounds a call of the Trainer. One that a hook makes is part of the `fit` that it runs in."""
        if self._stack is not None:
            yield
            return
        self._training = training
        try:
            with ExitStack() as self._stack:
                self._take()
                yield
        finally:
            self._stack = None

    @contextmanager
    def building(self) -> Iterator[None]:
        """Surrounds the opening of data, from which a model without weights makes them."""
        if self._program.is_built:
            yield
            return
        with interface_of(self._program.model).scope(()):
            yield
        self._take()

    def _take(self) -> None:
        program = self._program
        if self._stack is None or not program.is_built:
            return
        if isinstance(program.model, NativeModel):
            program.parameters.refresh()
            self._stack.enter_context(program.model.scope(program.trained))
        self._stack.enter_context(self._strategy.model_scope(self._training))
