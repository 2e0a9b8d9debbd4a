"""What a data set or a loader holds, at any depth: the things that it wraps, and the state that it reads."""

import gc
import inspect
import sys
import zlib
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import (
    BuiltinMethodType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from polytrain.utils.arrays import as_numpy
from polytrain.utils.references import referred_to

# A longer container holds samples, unless its first item is a data set or a transform.
_LONGEST_OPENED, _MOST_PARTS = 64, 1024
_MOST_VALUES, _MOST_COMPARED_VALUES = 50_000, 2**22
_PLAIN = (type(None), bool, int, float, str, bytes)
_CONTAINERS = (list, tuple, dict, deque, set)
_FRAMEWORKS = ("torch", "torchdata", "tensorflow", "keras", "numpy", "pandas", "datasets")

Variable = tuple[type | FunctionType, str, Any]
"""A class and its attribute, or a function and one of its globals, with the value."""


def walk(root: Any, through_code: bool = True, but: Any = None) -> Iterator[tuple[str, Any]]:
    """Each value with its path: the attributes first, then what their classes and functions refer to."""
    attributes, references = deque([("loader", root)]), deque[tuple[str, Any]]()
    # The objects are held, so that no id is used again.
    seen = {id(but): but}
    for _ in range(_MOST_VALUES):
        if not attributes and not references:
            return
        path, value = (attributes or references).popleft()
        if type(value) in _PLAIN:
            yield path, value
        elif id(value) not in seen:
            seen[id(value)] = value
            yield path, value
            attributes += [(f"{path}.{key}", part) for key, part in _attributes(value)]
            if through_code:
                references += [(f"{path}.{key}", part) for key, part in _references(value)]


def _attributes(value: Any) -> Iterable[tuple[Any, Any]]:
    """It goes by the type, as a proxy's attributes run code."""
    kind = type(value)
    if kind in (MethodType, BuiltinMethodType):
        return [("self", value.__self__)]
    if kind is partial:
        return enumerate((value.func, value.args, value.keywords))
    found: list[tuple[Any, Any]] = []
    if issubclass(kind, _CONTAINERS):
        base = next(base for base in _CONTAINERS if issubclass(kind, base))
        items: Any = dict.items(value) if base is dict else enumerate(base.__iter__(value))
        found = list(islice(items, _MOST_PARTS + 1))
        if len(found) > _MOST_PARTS or (len(found) > _LONGEST_OPENED and not _is_active(found[0][1])):
            found = []
    if issubclass(kind, (type, ModuleType)) or not _may_hold_state(kind):
        return found
    with suppress(AttributeError):
        # A DataLoader's running pass is made anew from the rest.
        found += [
            pair for pair in list(object.__getattribute__(value, "__dict__").items()) if pair[0] != "_iterator"
        ]
    for name, slot in _slots(kind):  # type: ignore[arg-type]
        with suppress(AttributeError):
            found.append((name, slot.__get__(value)))
    return found


def _is_active(item: Any) -> bool:
    kind = type(item)
    is_data = issubclass(kind, (*_PLAIN, *_CONTAINERS)) or hasattr(kind, "__array__")
    return not is_data and (callable(item) or hasattr(kind, "__getitem__") or hasattr(kind, "__iter__"))


def _package(kind: Any) -> str:
    return str(kind.__module__).partition(".")[0]


def _may_hold_state(kind: type) -> bool:
    """A logger leads to all of a program, and so does a Trainer."""
    if _package(kind) == "polytrain":
        return kind.__module__.startswith(
            ("polytrain.data.", "polytrain.families.", "polytrain.nn.", "polytrain.losses.")
        )
    is_opaque = _package(kind) in ("tensorflow", "numpy", "pandas") or _package(kind) in sys.stdlib_module_names
    return kind is SimpleNamespace or kind.__name__ == "Namespace" or not is_opaque


@lru_cache(1024)
def _slots(kind: type) -> list[tuple[str, Any]]:
    members = (pair for base in kind.__mro__ if "__slots__" in vars(base) for pair in vars(base).items())
    return [(name, member) for name, member in members if type(member) is MemberDescriptorType]


def _references(value: Any) -> Iterable[tuple[str, Any]]:
    kind = type(value)
    if kind is MethodType:
        return [("function", value.__func__)]
    if kind is FunctionType:
        return [*referred_to(value), ("defaults", value.__defaults__)] if _is_users(value) else ()
    if not issubclass(kind, type):
        return [("class", kind)] if _is_foreign(kind) else ()
    # What `__init__` has kept is among the attributes.
    return [
        (name, getattr(member, "fget" if type(member) is property else "__func__", member))
        if type(member) in (property, staticmethod, classmethod)
        else (name, member)
        for base in filter(_is_foreign, value.__mro__)
        for name, member in vars(base).items()
        if name != "__init__" and (type(member) is FunctionType or not name.startswith("__"))
    ]


def _is_foreign(kind: type) -> bool:
    return (package := _package(kind)) not in (
        "polytrain",
        *_FRAMEWORKS,
    ) and package not in sys.stdlib_module_names


def _is_users(value: Any) -> bool:
    """Whether a class or a function is the program's, and no installed library's."""
    file = getattr(sys.modules.get(value.__module__), "__file__", None) or ""
    return _is_foreign(value) and "-packages" not in file


def with_set_epoch(root: Any) -> list[Any]:
    """The outer ones first."""
    return [
        value
        for _, value in walk(root, through_code=False)
        if type(value) not in _PLAIN and not isinstance(value, type) and _takes_epoch(value)
    ]


def _takes_epoch(value: Any) -> bool:
    try:
        inspect.signature(value.set_epoch).bind(0)
    except Exception:  # an object that forwards its attributes may fail in any way
        return False
    return True


def set_epoch(root: Any, epoch: int) -> None:
    """Calls each `set_epoch` once, so it leaves out those that a wrapper has called itself."""
    told: set[int] = set()

    def note(frame: FrameType, event: str, argument: Any) -> None:
        if frame.f_code.co_name == "set_epoch" and frame.f_code.co_argcount:
            told.add(id(frame.f_locals.get(frame.f_code.co_varnames[0])))

    for holder in with_set_epoch(root):
        if id(getattr(holder.set_epoch, "__self__", holder)) not in told:
            debugger = sys.gettrace()
            sys.settrace(note)
            try:
                holder.set_epoch(epoch)
            finally:
                sys.settrace(debugger)


def summary(root: Any) -> list[Hashable]:
    """A value that differs, in this process, once something that `root` reads has changed."""
    return [_summary(value) for _, value in walk(root)]


def _summary(value: Any) -> Hashable:
    kind = type(value)
    if kind in _PLAIN or issubclass(kind, np.generic):
        return value if value == value else None
    if issubclass(kind, _CONTAINERS):
        if len(items := gc.get_referents(value)) <= _LONGEST_OPENED:
            return len(items)
        # Samples may be changed in place.
        parts = gc.get_referents(*items)
        inner = gc.get_referents(*(part for part in parts if type(part) in _CONTAINERS))
        return hash(tuple(map(id, (*items, *parts, *inner))))
    if hasattr(kind, "__array__") and _package(kind) in _FRAMEWORKS and kind is not np.memmap:
        with suppress(Exception):  # such as a sparse tensor
            return _content(value)
    return id(value)


def _content(array: Any) -> Hashable:
    if not getattr(array, "is_cpu", True):
        return array.data_ptr(), array._version
    array = as_numpy(array)
    values = array.flat[:: array.size // _MOST_COMPARED_VALUES + 1]
    return array.shape, hash(tuple(values)) if array.dtype.hasobject else zlib.crc32(values)


def variables(root: Any) -> list[Variable]:
    """The plain values of classes and modules, which a pickle of `root` leaves out."""
    found: list[Variable] = []
    for _, value in walk(root):
        if issubclass(type(value), (type, FunctionType)) and _is_users(value) and _is_importable(value):
            is_class = isinstance(value, type)
            names = dict(vars(value) if is_class else referred_to(value))
            found += [
                (value, name, part)
                for name, part in names.items()
                if type(part) in _PLAIN
                and not name.startswith("__")
                and (is_class or name in value.__globals__)
            ]
    return found


def _is_importable(value: Any) -> bool:
    holder: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        holder = getattr(holder, name, None)
    return holder is value


def set_variables(saved: Iterable[Variable]) -> None:
    for owner, name, value in saved:
        if isinstance(owner, FunctionType):
            owner.__globals__[name] = value
        elif getattr(owner, name, None) != value:
            setattr(owner, name, value)
