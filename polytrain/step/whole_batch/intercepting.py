"""Hands each outermost call of a model's modules to a handler, however the user's code has reached them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

from polytrain.utils.tree import Tree

Handler = Callable[[str, Any, Callable[..., Tree], tuple[Any, ...], dict[str, Any]], Tree]
"""It is given a module's path, the module, the method that was called, and its arguments."""

_handler: ContextVar[Handler | None] = ContextVar("handler", default=None)


@contextmanager
def handled_by(handler: Handler | None) -> Iterator[None]:
    """For this thread, as each of TensorFlow's replicas is traced in one of its own."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


class Interception:
    """Replaces `method` in the classes of `modules`. Python looks `__call__` up nowhere else."""

    def __init__(self, modules: Mapping[str, Any], method: str) -> None:
        self._method, self._paths = (
            method,
            {id(module): path for path, module in reversed(list(modules.items()))},
        )
        found = {kind: inspect.getattr_static(kind, method, None) for kind in set(map(type, modules.values()))}
        self._methods = {
            kind: (vars(kind).get(method), self._wrapped(kind, original))
            for kind, original in found.items()
            if callable(original) and hasattr(type(original), "__get__")
        }

    def covers(self, module: Any) -> bool:
        return type(module) in self._methods and self._method not in vars(module)

    def _wrapped(self, kind: type, original: Any) -> Callable[..., Tree]:
        @wraps(original, updated=())
        def call(module: Any, *args: Any, **kwargs: Any) -> Tree:
            bound, handler = original.__get__(module, type(module)), _handler.get()
            if handler is None or type(module) is not kind or id(module) not in self._paths:
                return bound(*args, **kwargs)
            return handler(self._paths[id(module)], module, bound, args, kwargs)

        return call

    def install(self) -> None:
        for kind, (_, wrapped) in self._methods.items():
            setattr(kind, self._method, wrapped)

    def remove(self) -> None:
        for kind, (declared, _) in self._methods.items():
            if declared is None:
                delattr(kind, self._method)
            else:
                setattr(kind, self._method, declared)

    @contextmanager
    def installed(self) -> Iterator[None]:
        self.install()
        try:
            yield
        finally:
            self.remove()

    @contextmanager
    def removed(self) -> Iterator[None]:
        self.remove()
        try:
            yield
        finally:
            self.install()
