"""Tells whose code a class, a function or an object is: polytrain's, an installed library's or the user's."""

import site
import sys
import sysconfig
from functools import cache

PACKAGES = ("polytrain", "polytrain_keras", "polytrain_tf", "polytrain_torch")


def package_of(thing: object) -> str:
    """The top-level package that defines a class or a function, or an object's class."""
    return str(getattr(thing, "__module__", None) or type(thing).__module__).partition(".")[0]


def is_polytrains(thing: object) -> bool:
    return package_of(thing) in PACKAGES


def is_users_module(name: str | None) -> bool:
    """Whether a module is neither Python's, nor polytrain's, nor installed."""
    package = str(name).partition(".")[0]
    if package in sys.stdlib_module_names or package in PACKAGES:
        return False
    return not str(getattr(sys.modules.get(str(name)), "__file__", "")).startswith(_library_folders())


@cache
def _library_folders() -> tuple[str, ...]:
    return sysconfig.get_path("purelib"), site.getusersitepackages(), *site.getsitepackages()
