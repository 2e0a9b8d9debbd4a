"""The `polytrain` command."""

import sys
from collections.abc import Sequence

from polytrain.cli.messages import plain_warnings
from polytrain.errors import PolytrainError, RunFailed


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, 2 for an error that the user can mend, or 1 for a run that failed."""
    from cyclopts import CycloptsError

    from polytrain.cli.commands import app

    try:
        with plain_warnings():
            return app(arguments, exit_on_error=False, print_error=False, result_action="return_value") or 0
    except CycloptsError as error:
        print(f"error: {error} See `polytrain --help`.", file=sys.stderr)
        return 2
    except PolytrainError as error:
        if not error.shown_elsewhere:
            print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, RunFailed) else 2
