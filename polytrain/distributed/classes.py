"""Takes containers and records apart, and puts them together again without calling any code of their classes.

This covers the built-in containers and their subclasses, such as named tuples, and dataclasses and polytrain's errors.
"""

from collections import OrderedDict, defaultdict
from dataclasses import is_dataclass
from functools import cache
from importlib import import_module
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from polytrain.errors import PolytrainError

_CONTAINERS = (OrderedDict, defaultdict, dict, list, tuple, set, frozenset, SimpleNamespace)

# Two classes may have one name, as when a function defines one at each call. The one in use here is meant.
_by_name: dict[str, type] = {}


@cache
def base_of(kind: type) -> Any:
    """The built-in class that instances of `kind` can be rebuilt through, or None."""
    if issubclass(kind, PolytrainError):
        base: Any = Exception
    elif hasattr(kind, "__del__") or _restores_itself(kind):
        base = None
    else:
        base = next((own for own in kind.__mro__ if own in _CONTAINERS), object if is_dataclass(kind) else None)
    if base is None or _is_struct_sequence(kind):
        return base
    try:
        base.__new__(kind)
    except TypeError:  # a native class, which may hold more than its items
        return None
    return base


def name_of(kind: Any) -> str:
    name = _name(kind)
    _by_name[name] = kind
    return name


def named(name: str) -> type:
    """A class that this process has already defined. No module but polytrain's own is imported for it."""
    if name not in _by_name:
        module = name.partition(":")[0]
        if module.startswith("polytrain.") and "__" not in module:
            import_module(module)
        kinds: list[Any] = [object]
        for kind in kinds:
            subclasses: list[type] = type.__subclasses__(kind)
            kinds += [sub for sub in subclasses if sub.__base__ is kind]
        found = [kind for kind in kinds if f":{kind.__qualname__}:" in name and _name(kind) == name]
        if not found:
            raise PolytrainError(
                f"Another replica sent a value of the class {name.split(':')[1]}, which this one has not defined. "
                f"Import {module} at the top of the script."
            )
        _by_name[name] = found[-1]
    return _by_name[name]


def take_apart(value: Any) -> tuple[list[Any], dict[str, Any]]:
    """The items of `value`, with a dict's keys and values in turn, and its attributes."""
    kind: Any = type(value)
    base = base_of(kind)
    if issubclass(base, dict):
        items = [part for pair in base.items(value) for part in pair]
    elif base in (object, SimpleNamespace):
        items = []
    else:
        items = list(value.args if base is Exception else base.__iter__(value))
    attributes = dict(vars(value)) if kind.__dictoffset__ else {}
    for name, slot in _slots(kind).items():
        try:
            attributes[name] = slot.__get__(value)
        except AttributeError:
            continue
    return items, attributes


def put_together(kind: type, items: list[Any], attributes: dict[str, Any]) -> Any:
    if (base := base_of(kind)) is None:
        raise ValueError(f"{kind.__qualname__} does not cross as data")
    if _is_struct_sequence(kind):
        return kind(items)
    value = base.__new__(kind, items) if base in (tuple, frozenset) else base.__new__(kind)
    if issubclass(base, dict):
        for key, item in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(value, key, item)
    elif base in (list, set):
        base.__init__(value, items)
    elif base is Exception:
        base.__init__(value, *items)
    for name, attribute in attributes.items():
        if name in _slots(kind):
            _slots(kind)[name].__set__(value, attribute)
        else:
            vars(value)[name] = attribute
    return value


def _name(kind: Any) -> str:
    return f"{kind.__module__}:{kind.__qualname__}:{','.join(getattr(kind, '_fields', ()))}"


def _restores_itself(kind: Any) -> bool:
    """A frozen dataclass with slots is given such a method, which only sets the slots."""
    return hasattr(kind, "__setstate__") and getattr(kind.__setstate__, "__module__", None) != "dataclasses"


def _is_struct_sequence(kind: type) -> bool:
    """The native kind of named tuple, which `torch.max` returns."""
    return kind.__base__ is tuple and "n_sequence_fields" in vars(kind)


@cache
def _slots(kind: type) -> dict[str, Any]:
    if _is_struct_sequence(kind):
        return {}
    bases = [base for base in kind.__mro__ if base not in (BaseException, SimpleNamespace)]
    members = (pair for base in bases for pair in vars(base).items())
    return {name: member for name, member in members if isinstance(member, MemberDescriptorType)}
