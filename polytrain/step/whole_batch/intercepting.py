"""Hands each outermost call of a model's modules to a handler, however the user's code has reached them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

from polytrain.utils.tree import Tree

Handler = Callable[[str, object, Callable[..., Tree], tuple[Tree, ...], dict[str, Tree]], Tree]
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

    def __init__(self, modules: Mapping[str, object], method: str) -> None:
        self._method = method
        self._paths = {id(module): path for path, module in reversed(list(modules.items()))}
        found = {kind: inspect.getattr_static(kind, method, None) for kind in set(map(type, modules.values()))}
        self._methods = {
            kind: (vars(kind).get(method), self._wrapped(kind, original))
            for kind, original in found.items()
            if callable(original) and hasattr(type(original), "__get__")
        }

    def covers(self, module: object) -> bool:
        return type(module) in self._methods and self._method not in vars(module)

    def _wrapped(self, kind: type, original: Any) -> Callable[..., Tree]:
        @wraps(original, updated=())
        def call(module: object, *args: Tree, **kwargs: Tree) -> Tree:
            bound, handler = original.__get__(module, type(module)), _handler.get()
            if handler is None or type(module) is not kind or id(module) not in self._paths:
                return bound(*args, **kwargs)
            return handler(self._paths[id(module)], module, bound, args, kwargs)

        return call

    @contextmanager
    def installed(self, is_installed: bool = True) -> Iterator[None]:
        """With False, it is taken out for the time."""
        self._install(is_installed)
        try:
            yield
        finally:
            self._install(not is_installed)

    def _install(self, is_installed: bool) -> None:
        for kind, (declared, wrapped) in self._methods.items():
            if is_installed or declared is not None:
                setattr(kind, self._method, wrapped if is_installed else declared)
            else:
                delattr(kind, self._method)
