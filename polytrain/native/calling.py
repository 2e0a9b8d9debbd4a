"""Hands a model its inputs as its `forward` takes them: whole, as several arguments, or as keywords."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from polytrain.errors import PolytrainError
from polytrain.utils.tree import Tree


def unwrapped(model: Any) -> Any:
    """The model inside the wrappers of `torch.compile` and PEFT."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def is_transformer(model: Any) -> bool:
    """Whether this is a model of Hugging Face's Transformers, with or without PEFT's adapters."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(unwrapped(model), kind)


def forward_of(model: Any) -> Callable[..., Any]:
    model = getattr(model, "_orig_mod", model)
    return getattr(model, "forward", model)


class Caller:
    """Calls one model. `supplied` names the arguments that polytrain passes itself."""

    def __init__(self, model: Any, supplied: tuple[str, ...] = ()) -> None:
        try:
            found = inspect.signature(forward_of(model)).parameters.values()
        except (TypeError, ValueError):
            found = inspect.signature(lambda inputs: None).parameters.values()
        named = [
            own
            for own in found
            if own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD) and own.name not in supplied
        ]
        self._names = [own.name for own in named]
        self._is_transformer = is_transformer(model)
        self.defaults: dict[str, Any] = {}
        if self._is_transformer and "use_cache" in inspect.signature(unwrapped(model).forward).parameters:
            # Nothing is generated, and beside a cache some models attend across the texts of a packed row.
            self.defaults = {"use_cache": False}
        self._takes_any_keyword = any(own.kind is own.VAR_KEYWORD for own in found)
        self.takes_several = len(named) > 1 or len(named) + len(supplied) < len(found)
        needs_several = sum(own.default is own.empty for own in named) > 1
        self._spreads: bool | None = True if needs_several else None if self.takes_several else False

    def __call__(self, model: Any, inputs: Tree, **supplied: Any) -> Tree:
        supplied |= {
            key: own
            for key, own in self.defaults.items()
            if not isinstance(inputs, Mapping) or key not in inputs
        }
        if self._spreads is False or not isinstance(inputs, (Mapping, tuple)):
            return model(inputs, **supplied)
        if self._spreads or (self._is_transformer and isinstance(inputs, Mapping)):
            return self.spread(model, inputs, **supplied)
        return self._find_out(model, inputs, supplied)

    def _find_out(self, model: Any, inputs: Tree, supplied: dict[str, Any]) -> Tree:
        """`forward(x, mask=None)` may want both as `x`. Only a model that cannot take that gets them apart."""
        try:
            outputs, self._spreads = model(inputs, **supplied), False
        except Exception as error:
            try:
                outputs, self._spreads = self.spread(model, inputs, **supplied), True
            except Exception as second:
                is_meant = isinstance(inputs, Mapping) and not inputs.keys().isdisjoint(self._names[1:])
                raise (second if is_meant or isinstance(second, PolytrainError) else error) from None
        return outputs

    def spread(self, model: Any, parts: Tree, **supplied: Any) -> Tree:
        """A dict goes as keywords, less those that the model does not take, and a tuple as arguments."""
        if not self.takes_several or not isinstance(parts, (Mapping, tuple)):
            return model(parts, **supplied)
        if isinstance(parts, tuple):
            return model(*parts, **supplied)
        # Transformers' models take any keyword, and read none that they do not name.
        if self._takes_any_keyword and not self._is_transformer and hasattr(parts, "require_text"):
            parts.require_text()
        known = (
            parts if self._takes_any_keyword else {name: parts[name] for name in self._names if name in parts}
        )
        return model(**known, **supplied) if known else model(parts, **supplied)
