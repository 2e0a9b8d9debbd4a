"""Imports the libraries of the extra `recipes` when they are first used."""

from functools import cache
from importlib import import_module
from types import ModuleType

from polytrain.errors import require_package


@cache
def library(module: str, purpose: str = "Reading these files") -> ModuleType:
    require_package(module.partition(".")[0], purpose, "recipes")
    return import_module(module)


@cache
def opencv() -> ModuleType:
    cv2 = library("cv2", "Working on images")
    cv2.setNumThreads(0)  # the loader has threads of its own
    return cv2
