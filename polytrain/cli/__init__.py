"""The `polytrain` command."""

from collections.abc import Sequence

from polytrain.cli.messages import complain, plain_warnings
from polytrain.errors import PolytrainError, RunFailed, printable, require_package

# Those that the commands import before they know a recipe. The others are asked for where they are used.
_PACKAGES = ("cyclopts", "rich", "pydantic", "PIL", "cv2")


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, 2 for an error that the user can mend, or 1 for a run that failed."""
    with plain_warnings():
        try:
            return _run(arguments)
        except PolytrainError as error:
            if not error.shown_elsewhere:
                complain("error", error)
            return 1 if isinstance(error, RunFailed) else 2


def _run(arguments: Sequence[str] | None) -> int:
    for package in _PACKAGES:
        require_package(package, "The command", "recipes")
    from cyclopts import CycloptsError

    from polytrain.cli.commands import app

    try:
        return app(arguments, exit_on_error=False, print_error=False, result_action="return_value") or 0
    except CycloptsError as error:
        raise PolytrainError(f"{printable(str(error))} See `polytrain --help`.") from None
