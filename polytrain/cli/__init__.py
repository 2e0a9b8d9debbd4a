"""The `polytrain` command."""

from collections.abc import Sequence

from polytrain.cli.messages import complain, plain_warnings
from polytrain.errors import PolytrainError, RunFailed, printable
from polytrain.utils.streams import surviving_closed_output


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, 2 for an error that the user can mend, or 1 for a run that failed."""
    with surviving_closed_output():
        return _run(arguments)


def _run(arguments: Sequence[str] | None) -> int:
    from cyclopts import CycloptsError

    from polytrain.cli.commands import app

    try:
        with plain_warnings():
            return app(arguments, exit_on_error=False, print_error=False, result_action="return_value") or 0
    except CycloptsError as error:
        complain("error", f"{printable(str(error))} See `polytrain --help`.")
        return 2
    except PolytrainError as error:
        if not error.shown_elsewhere:
            complain("error", error)
        return 1 if isinstance(error, RunFailed) else 2
