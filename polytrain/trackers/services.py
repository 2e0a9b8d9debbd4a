"""What the trackers of outside services share."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from polytrain.errors import PolytrainError, printable
from polytrain.metrics.figures import Matrix
from polytrain.state import RunState
from polytrain.trackers.base import Tracker
from polytrain.trackers.plots import draw_matrix


class ServiceTracker(Tracker):
    """Draws the last value of each confusion matrix when the run ends, as a drawing takes longer than many steps."""

    def __init__(self, package: str, name: str | None) -> None:
        if find_spec(package) is None:
            raise PolytrainError(
                f'{package} is not installed. Run `pip install ".[{package}]"` in polytrain\'s folder.'
            )
        self.name = name
        self._matrices: dict[str, tuple[int, Matrix]] = {}

    def log_matrix(self, step: int, name: str, matrix: Matrix) -> None:
        self._matrices[name] = step, matrix

    def _log_matrices(self) -> None:
        matrices, self._matrices = self._matrices, {}
        for name, (step, matrix) in matrices.items():
            self.log_image(step, name, draw_matrix(matrix))

    def _run_name(self, state: RunState) -> str | None:
        name = self.name or (state.logger.folder.root.name if state.out else None)
        return name and printable(name)


def dotted(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as a recipe's command line writes them."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= (
            dotted(value, f"{prefix}{key}.") if isinstance(value, Mapping) and value else {prefix + key: value}
        )
    return flat
