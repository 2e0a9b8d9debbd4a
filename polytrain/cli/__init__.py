"""The `polytrain` command."""

import sys
import warnings
from collections.abc import Sequence

from polytrain.errors import PolytrainError, PolytrainWarning, RunFailed


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, 2 for an error that the user can mend, or 1 for a run that failed."""
    from cyclopts import CycloptsError

    from polytrain.cli.commands import app

    try:
        with warnings.catch_warnings():
            show_warnings_plainly()
            return app(arguments, exit_on_error=False, print_error=False, result_action="return_value") or 0
    except CycloptsError as error:
        print(f"error: {error} See `polytrain --help`.", file=sys.stderr)
        return 2
    except PolytrainError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, RunFailed) else 2


def show_warnings_plainly() -> None:
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: object, **named: object) -> None:
        if issubclass(category, PolytrainWarning):
            print(f"warning: {message}", file=sys.stderr)
        else:
            usual(message, category, *place, **named)  # type: ignore[arg-type]

    warnings.showwarning = show  # type: ignore[assignment]
