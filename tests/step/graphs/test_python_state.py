"""What a function's Python can read is followed wherever it lives. None of this needs a framework."""

import array
import functools
import itertools
import random
import sys
import threading
import types
import weakref
from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import pytest

from polytrain.step.graphs.python_state import Framework, PythonState, Roots, executed_code

NO_FRAMEWORK = Framework((), (), id, list)
settings = types.ModuleType("settings_of_a_test")


def state_of(function):
    with executed_code() as code:
        function()
    return PythonState(Roots([("function", function)], []), code, NO_FRAMEWORK)


def in_closure():
    value = 1

    def change():
        nonlocal value
        value = 2

    return lambda: value, change


def in_class():
    class Base:
        value = 1

    class Derived(Base):
        @property
        def twice(self):
            return 2 * self.value

    instance = Derived()
    return lambda: instance.twice, lambda: setattr(Base, "value", 2)


def in_slots():
    @dataclass(slots=True)
    class Options:
        value: float

    options = {"nested": [Options(1.0)]}
    return lambda: options["nested"][0].value, lambda: setattr(options["nested"][0], "value", 2.0)


def in_module():
    settings.value = 1

    @functools.wraps(abs)
    def helper():
        return [settings.value for _ in "a"]

    return functools.partial(helper), lambda: setattr(settings, "value", 2)


def in_imported_module():
    def read():
        import settings_of_a_test

        return settings_of_a_test.value

    settings.value = 1
    return read, lambda: setattr(settings, "value", 2)


def in_default():
    def read(*, value=1):
        return value

    return read, lambda: read.__kwdefaults__.update(value=2)


def in_neighbouring_queues():
    first, second = deque("a"), deque()
    return lambda: (len(first), len(second)), lambda: second.append(first.pop())


def in_memory():
    values = array.array("d", [1])
    return lambda: values[0], lambda: values.__setitem__(0, 2)


def in_weak_references():
    class Owner:
        pass

    inner, outer = Owner(), Owner()
    inner.value, outer.inner, reference = 1, weakref.proxy(inner), weakref.ref(outer)
    return lambda: reference().inner.value, lambda: setattr(outer.inner, "value", 2 * inner.value)


def in_computed_name():
    settings.hidden, name = 1, "".join(["hid", "den"])
    return lambda: getattr(settings, name), lambda: setattr(settings, name, 2)


def in_thread():
    local = threading.local()
    local.value = 1
    return lambda: local.value, lambda: setattr(local, "value", 2)


def in_context():
    variable = ContextVar("variable", default=1)
    return lambda: variable.get(), lambda: variable.set(2)


@pytest.mark.parametrize("place", [value for name, value in list(globals().items()) if name.startswith("in_")])
def test_change_is_seen_wherever_the_value_lives(place, monkeypatch):
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    read, change = place()
    state, before = state_of(read), read()
    assert state.side_effect() is None
    change()
    assert read() != before and state.change()


def test_what_the_function_cannot_read_may_change():
    options = types.SimpleNamespace(settings=1.5)
    rng = np.random.default_rng(0)
    state = state_of(lambda: options.settings or rng.random())
    settings.value, options.settings = object(), 3 / 2
    rng.random()
    assert state.change() is None


@pytest.mark.parametrize(
    "source",
    [
        random.Random(0).random,
        random.SystemRandom().random,
        np.random.rand,
        itertools.count().__next__,
        itertools.cycle("a").__next__,
        (x for x in "aaaa").__next__,
    ],
)
def test_draw_is_a_side_effect(source):
    state = state_of(lambda: source())
    source()
    assert state.side_effect()


def test_debugger_goes_on_afterwards():
    before = sys.gettrace()
    sys.settrace(debugger := lambda *arguments: None)
    try:
        state_of(lambda: None)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
