"""Hands a model its inputs as its `forward` takes them: whole, as several arguments, or as keywords."""

import inspect
from collections.abc import Callable, Mapping

from polytrain import backends
from polytrain.backends import CallStyle
from polytrain.errors import PolytrainError
from polytrain.utils.tree import Tree

Network = Callable[..., Tree]


def call_style(module: Network) -> CallStyle:
    style = backends.ask(lambda backend: backend.call_style(module))
    return style or CallStyle(getattr(module, "forward", module))


class Caller:
    """Calls one model. `supplied` names the arguments that polytrain passes itself."""

    def __init__(self, model: Network, supplied: tuple[str, ...] = ()) -> None:
        forward, self._is_transformer, defaults = call_style(model)
        self.defaults = dict(defaults)
        try:
            arguments = inspect.signature(forward).parameters.values()
        except (TypeError, ValueError):
            arguments = inspect.signature(lambda inputs: None).parameters.values()
        named = [
            argument
            for argument in arguments
            if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
            and argument.name not in supplied
        ]
        self.names = [argument.name for argument in named]
        self._takes_any_keyword = any(argument.kind is argument.VAR_KEYWORD for argument in arguments)
        self.takes_several = len(named) > 1 or len(named) + len(supplied) < len(arguments)
        needs_several = sum(argument.default is argument.empty for argument in named) > 1
        self._spreads: bool | None = True if needs_several else None if self.takes_several else False

    def __call__(self, model: Network, inputs: Tree, **supplied: object) -> Tree:
        given = inputs if isinstance(inputs, Mapping) else ()
        supplied |= {key: value for key, value in self.defaults.items() if key not in given}
        if self._spreads is False or not isinstance(inputs, (Mapping, tuple)):
            return model(inputs, **supplied)
        if self._spreads or (self._is_transformer and isinstance(inputs, Mapping)):
            return self.spread(model, inputs, **supplied)
        return self._find_out(model, inputs, supplied)

    def _find_out(self, model: Network, inputs: Tree, supplied: dict[str, object]) -> Tree:
        """`forward(x, mask=None)` may want both as `x`. Only a model that cannot take that gets them apart."""
        try:
            outputs, self._spreads = model(inputs, **supplied), False
        except Exception as error:
            try:
                outputs, self._spreads = self.spread(model, inputs, **supplied), True
            except Exception as second:
                is_meant = isinstance(inputs, Mapping) and not inputs.keys().isdisjoint(self.names[1:])
                raise (second if is_meant or isinstance(second, PolytrainError) else error) from None
        return outputs

    def spread(self, model: Network, parts: Tree, **supplied: object) -> Tree:
        """A dict goes as keywords, less those that the model does not take, and a tuple as arguments."""
        if not self.takes_several or not isinstance(parts, (Mapping, tuple)):
            return model(parts, **supplied)
        if isinstance(parts, tuple):
            return model(*parts, **supplied)
        # Transformers' models take any keyword, and read none that they do not name.
        if self._takes_any_keyword and not self._is_transformer and hasattr(parts, "require_text"):
            parts.require_text()
        known = (
            parts if self._takes_any_keyword else {name: parts[name] for name in self.names if name in parts}
        )
        return model(**known, **supplied) if known else model(parts, **supplied)
