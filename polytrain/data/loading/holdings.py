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

from polytrain.data.loading import frameworks
from polytrain.data.loading.device_tensors import as_numpy
from polytrain.utils import references
from polytrain.utils.origins import is_users_module, package_of
from polytrain.utils.references import PLAIN, Named, referred_to

# A longer container holds samples, unless its first item is a data set or a transform.
_LONGEST_OPENED, _MOST_PARTS = 64, 1024
_MOST_VALUES, _MOST_COMPARED_VALUES = 50_000, 2**22
_CONTAINERS = (list, tuple, dict, deque, set)
_ARRAY_LIBRARIES = ("numpy", "pandas")
# polytrain's other objects lead to all of a program.
_OPENED_FOLDERS = ("polytrain.data.", "polytrain.families.", "polytrain.nn.", "polytrain.losses.")

Variable = tuple[type | FunctionType, str, object]
"""A class and its attribute, or a function and one of its globals, with the value."""


def walk(root: object, through_code: bool = True, but: object = None) -> Iterator[Named]:
    """Each value with its path: the attributes first, then what their classes and functions refer to."""
    skipped = {name for framework in frameworks.loaded() for name in framework.pass_attributes}

    def attributes(path: str, value: object) -> list[Named]:
        return [(f"{path}.{key}", part) for key, part in _attributes(value, skipped)]

    def in_code(path: str, value: object) -> list[Named]:
        return [(f"{path}.{key}", part) for key, part in _references(value)]

    found = references.walk([("loader", root)], attributes, [id(but)], in_code if through_code else None)
    return islice(found, _MOST_VALUES)


def _attributes(value: Any, skipped: set[str]) -> Iterable[tuple[object, object]]:
    """It goes by the type, as a proxy's attributes run code."""
    kind = type(value)
    if kind in (MethodType, BuiltinMethodType):
        return [("self", value.__self__)]
    if kind is partial:
        return enumerate((value.func, value.args, value.keywords))
    found: list[tuple[object, object]] = []
    if base := next((base for base in _CONTAINERS if issubclass(kind, base)), None):
        items = dict.items(value) if base is dict else enumerate(base.__iter__(value))
        found = list(islice(items, _MOST_PARTS + 1))
        if len(found) > _MOST_PARTS or (len(found) > _LONGEST_OPENED and not _is_active(found[0][1])):
            found = []
    if not _may_hold_state(kind):  # type: ignore[arg-type]
        return found
    with suppress(AttributeError):
        attributes = list(object.__getattribute__(value, "__dict__").items())
        found += [pair for pair in attributes if pair[0] not in skipped]
    for name, slot in _slots(kind):  # type: ignore[arg-type]
        with suppress(AttributeError):
            found.append((name, slot.__get__(value)))
    return found


def _is_active(item: object) -> bool:
    kind = type(item)
    is_data = issubclass(kind, (*PLAIN, *_CONTAINERS)) or hasattr(kind, "__array__")
    return not is_data and (callable(item) or hasattr(kind, "__getitem__") or hasattr(kind, "__iter__"))


@lru_cache(1024)
def _may_hold_state(kind: type) -> bool:
    """Python's own objects do not, as a logger leads to all of a program."""
    if issubclass(kind, (type, ModuleType)):
        return False
    if (package := package_of(kind)) == "polytrain":
        return kind.__module__.startswith(_OPENED_FOLDERS)
    opaque = [
        *_ARRAY_LIBRARIES,
        *(name for framework in frameworks.loaded() for name in framework.opaque_packages),
    ]
    is_opaque = package in opaque or package in sys.stdlib_module_names
    return kind is SimpleNamespace or kind.__name__ == "Namespace" or not is_opaque


@lru_cache(1024)
def _slots(kind: type) -> list[tuple[str, MemberDescriptorType]]:
    members = (pair for base in kind.__mro__ if "__slots__" in vars(base) for pair in vars(base).items())
    return [(name, member) for name, member in members if type(member) is MemberDescriptorType]


def _references(value: Any) -> Iterable[Named]:
    kind = type(value)
    if kind is MethodType:
        return [("function", value.__func__)]
    if kind is FunctionType:
        return (
            [*referred_to(value), ("defaults", value.__defaults__)] if is_users_module(value.__module__) else ()
        )
    if not issubclass(kind, type):
        return [("class", kind)] if may_be_configured(kind) else ()
    # What `__init__` has kept is among the attributes.
    return [
        (name, getattr(member, "fget" if type(member) is property else "__func__", member))
        if type(member) in (property, staticmethod, classmethod)
        else (name, member)
        for base in filter(may_be_configured, value.__mro__)
        for name, member in vars(base).items()
        if name != "__init__" and (type(member) is FunctionType or not name.startswith("__"))
    ]


@lru_cache(1024)
def _is_frameworks(kind: type) -> bool:
    package = package_of(kind)
    return package in _ARRAY_LIBRARIES or any(
        package in framework.packages for framework in frameworks.loaded()
    )


def may_be_configured(kind: type) -> bool:
    """Whether a class is the user's, or of a library whose settings polytrain does not know, such as one of transforms."""
    package = package_of(kind)
    return package != "polytrain" and package not in sys.stdlib_module_names and not _is_frameworks(kind)


def with_set_epoch(root: object) -> list[Any]:
    """The outer ones first."""
    return [value for _, value in walk(root, through_code=False) if _takes_epoch(value)]


def _takes_epoch(value: Any) -> bool:
    try:
        inspect.signature(value.set_epoch).bind(0)
    except Exception:  # an object that forwards its attributes may fail in any way
        return False
    return not isinstance(value, type)


def set_epoch(root: object, epoch: int) -> None:
    """Calls each `set_epoch` once, so it leaves out those that a wrapper has called itself."""
    called: set[int] = set()

    def note(frame: FrameType, event: str, argument: object) -> None:
        if frame.f_code.co_name == "set_epoch" and frame.f_code.co_argcount:
            called.add(id(frame.f_locals.get(frame.f_code.co_varnames[0])))

    for holder in with_set_epoch(root):
        if id(getattr(holder.set_epoch, "__self__", holder)) not in called:
            debugger = sys.gettrace()
            sys.settrace(note)
            try:
                holder.set_epoch(epoch)
            finally:
                sys.settrace(debugger)


def summary(root: object) -> list[Hashable]:
    """A value that differs, in this process, once something that `root` reads has changed."""
    return [_summary(value) for _, value in walk(root)]


def _summary(value: Hashable) -> Hashable:
    kind = type(value)
    if kind in PLAIN or issubclass(kind, np.generic):
        return value if value == value else None
    if issubclass(kind, _CONTAINERS):
        if len(items := gc.get_referents(value)) <= _LONGEST_OPENED:
            return len(items)
        # Samples may be changed in place.
        parts = gc.get_referents(*items)
        inner = gc.get_referents(*(part for part in parts if type(part) in _CONTAINERS))
        return hash(tuple(map(id, (*items, *parts, *inner))))
    if hasattr(kind, "__array__") and _is_frameworks(kind) and kind is not np.memmap:
        with suppress(Exception):  # such as a sparse tensor
            return _content(value)
    return id(value)


def _content(value: object) -> Hashable:
    if (tensors := frameworks.tensors_of(type(value))) and (version := tensors.version(value)):
        return version
    array = as_numpy(value)
    values = array.flat[:: array.size // _MOST_COMPARED_VALUES + 1]
    return array.shape, hash(tuple(values)) if array.dtype.hasobject else zlib.crc32(values.tobytes())


def variables(root: object) -> list[Variable]:
    """The plain values of the user's classes and modules, which a pickle of `root` leaves out."""
    found: list[Variable] = []
    for _, owner in walk(root):
        if issubclass(type(owner), (type, FunctionType)) and _is_users_global(owner):
            is_class = isinstance(owner, type)
            found += [
                (owner, name, value)
                for name, value in (vars(owner).items() if is_class else referred_to(owner))
                if type(value) in PLAIN
                and not name.startswith("__")
                and (is_class or name in owner.__globals__)
            ]
    return found


def _is_users_global(owner: type | FunctionType) -> bool:
    holder: object = sys.modules.get(owner.__module__)
    for name in owner.__qualname__.split("."):
        holder = getattr(holder, name, None)
    return holder is owner and is_users_module(owner.__module__)


def set_variables(saved: Iterable[Variable]) -> None:
    for owner, name, value in saved:
        if isinstance(owner, FunctionType):
            owner.__globals__[name] = value
        elif getattr(owner, name, None) != value:
            setattr(owner, name, value)
