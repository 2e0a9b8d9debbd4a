"""Shows polytrain's warnings as one line each."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from polytrain.errors import PolytrainWarning


@contextmanager
def plain_warnings(shown: bool = True) -> Iterator[None]:
    usual = warnings.showwarning

    def show(message: Any, category: type[Warning], *place: Any, **named: Any) -> None:
        if not issubclass(category, PolytrainWarning):
            usual(message, category, *place, **named)
        elif shown:
            print(f"warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
