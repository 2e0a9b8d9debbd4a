"""Every public name is explained in a docstring and listed in the manual, and the docstrings' examples run."""

import doctest
import inspect
import re
from enum import Enum
from importlib import import_module

import numpy as np
import pytest

import polytrain
from polytrain import protocols
from polytrain.data import transforms
from polytrain.families.catalogue import RECIPES
from tests.support.places import REPOSITORY

FAMILIES = sorted({f"polytrain.families.{family}" for family, _, _ in RECIPES.values()})
PACKAGES = [name for name in polytrain.__all__ if inspect.ismodule(getattr(polytrain, name))]
CORE = [
    "polytrain",
    *(f"polytrain.{name}" for name in [*PACKAGES, "nn.init", "data.transforms", "protocols"]),
    *FAMILIES,
]
WITH_EXAMPLES = [
    ".".join(path.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((REPOSITORY / "polytrain").rglob("*.py"))
    if ">>> " in path.read_text()
]
RECIPE_METHODS = {"dataset", "transform", "network", "loss", "metrics", "schedule", "hooks"}


def public_names(path):
    module = import_module(path)
    defined = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == path]
    return {name: getattr(module, name) for name in getattr(module, "__all__", defined) if name[0] != "_"}


def written_docstring(value):
    """Dataclasses and named tuples make one up from their signature."""
    text = value.__doc__ or ""
    return "" if text.startswith(f"{getattr(value, '__name__', '')}(") else text


def polytrain_bases(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith("polytrain")]


def unexplained_arguments(value):
    if inspect.isclass(value):
        if getattr(value, "_is_protocol", False) or issubclass(value, (Exception, Enum, dict)):
            return []
        text = " ".join(f"{written_docstring(base)} {base.__init__.__doc__}" for base in polytrain_bases(value))
        sources = "".join(map(inspect.getsource, polytrain_bases(value)))
        text += " ".join(
            f"`{field}`" for field in re.findall(r'^    (\w+): .*\n    """', sources, re.MULTILINE)
        )
    else:
        text = value.__doc__
    names = inspect.signature(value).parameters.keys() - {"x"}
    return sorted(name for name in names if not re.search(rf"`{name}\b|\b{name}:", text))


def undocumented_methods(kind):
    """One that overrides a documented method, or that implements a protocol's, needs no docstring of its own."""
    members = [
        (name, member)
        for base in polytrain_bases(kind)
        for name, member in vars(base).items()
        if name[0] != "_"
        and (inspect.isfunction(member) or isinstance(member, (property, staticmethod, classmethod)))
    ]
    missing = {name for name, _ in members} - {name for name, member in members if member.__doc__} - {"forward"}
    missing -= set(getattr(kind, "__dataclass_fields__", ()))
    if hasattr(kind, "Config"):
        return sorted(missing & RECIPE_METHODS)
    if kind is not protocols.Metric and issubclass(kind, protocols.Metric):
        missing -= {"reduce", *vars(protocols.Metric)}
    return sorted(missing)


@pytest.mark.parametrize("path", CORE)
def test_every_public_name_argument_and_method_is_explained(path):
    lacking = []
    for name, value in public_names(path).items():
        if not written_docstring(value):
            lacking.append(name)
        elif callable(value):
            lacking += [f"{name}({argument}=)" for argument in unexplained_arguments(value)]
        if inspect.isclass(value):
            lacking += [f"{name}.{method}" for method in undocumented_methods(value)]
    assert not lacking, " ".join(lacking)


def test_every_strategy_has_a_docstring(backend):
    names = public_names(f"polytrain_{backend}.strategies")
    assert [name for name, value in names.items() if not written_docstring(value)] == []
    assert set(names) == listed_names(f"polytrain_{backend}.strategies")


def listed_names(path):
    rows = re.findall(
        r"^\| \[`([\w.]+)`\].*? \| (.*?) \|", (REPOSITORY / "docs/api.md").read_text(), re.MULTILINE
    )
    return {name for module, names in rows if module == path for name in re.findall(r"`(\w+)`", names)}


@pytest.mark.parametrize("path", CORE)
def test_api_page_lists_exactly_the_public_names(path):
    assert listed_names(path) == {
        name for name, value in public_names(path).items() if not inspect.ismodule(value)
    }


@pytest.mark.parametrize("path", WITH_EXAMPLES)
def test_docstring_examples_give_what_they_show(backend, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("POLYTRAIN_BACKEND", backend)
    imported = {"np": np, "transforms": transforms, **public_names("polytrain")}
    failed, attempted = doctest.testmod(import_module(path), extraglobs=imported)
    assert attempted and not failed
