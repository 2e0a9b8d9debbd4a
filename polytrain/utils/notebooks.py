"""Tells whether a person is working at a prompt or in a notebook."""

import sys
from typing import Any


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_notebook() -> bool:
    return getattr(_shell(), "kernel", None) is not None


def is_interactive() -> bool:
    """Whether the process goes on after an exception, and so must not be ended."""
    return hasattr(sys, "ps1") or _shell() is not None
