"""What the trackers of outside services share."""

import threading
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from polytrain.errors import PolytrainError, printable, without_credentials
from polytrain.metrics.figures import Matrix
from polytrain.state import RunState
from polytrain.trackers.base import Tracker
from polytrain.trackers.plots import draw_matrix

_ANSWER_SECONDS = 5
# Trackers close side by side, and matplotlib is not made for threads.
_drawing = threading.Lock()


class ServiceTracker(Tracker):
    """A `Relay` calls it, in another thread than training's, and again if a call fails.

    It draws the last value of each confusion matrix when the run ends, as a drawing takes longer than many steps.
    """

    _start_seconds = 15.0
    """How long the first step waits for the start, as hooks may use the run that it opens."""
    _longest_call_seconds = 900.0
    """How long the end of a run waits for one call, such as an upload, while the server answers."""

    def __init__(self, package: str, name: str | None) -> None:
        if find_spec(package) is None:
            raise PolytrainError(
                f'{package} is not installed. Run `pip install ".[{package}]"` in polytrain\'s folder.'
            )
        self.name, self._package = name, package
        self._server: str | None = None
        self._failure: BaseException | None = None
        self._matrices: dict[str, tuple[int, Matrix]] = {}

    @property
    def _client_key(self) -> object:
        """Trackers with equal keys cannot be open at once. Most clients have one current run for the process."""
        return self._package

    def _prepare(self) -> None:
        """What must be done in training's thread. It does not use the network."""
        import_module(self._package)

    def _is_reachable(self) -> bool:
        return self._server is None or _answers(self._server)

    def log_matrix(self, step: int, name: str, matrix: Matrix) -> None:
        self._matrices[name] = step, matrix

    def _log_matrices(self) -> None:
        matrices, self._matrices = self._matrices, {}
        for name, (step, matrix) in matrices.items():
            with _drawing:
                picture = draw_matrix(matrix)
            self.log_image(step, name, picture)

    def _run_name(self, state: RunState) -> str | None:
        name = self.name or (
            Path(without_credentials(str(state.logger.folder.root))).name if state.out else None
        )
        return name and printable(name)


def _answers(server: str) -> bool:
    """A refusal of the request is an answer too, but not a gateway's report that the server is down."""
    import ssl
    from http.client import HTTPException
    from urllib import request

    # Without the other handlers, no redirect is followed and no status raises.
    opener = request.OpenerDirector()
    for handler in (request.ProxyHandler(), request.HTTPHandler(), request.HTTPSHandler()):
        opener.add_handler(handler)
    address = urlsplit(server)
    if address.scheme not in ("http", "https"):
        return True
    try:
        url = f"{address.scheme}://{address.netloc.rpartition('@')[2]}{address.path}"
        with opener.open(url, timeout=_ANSWER_SECONDS) as response:
            return response.status not in (502, 503, 504)
    except (OSError, HTTPException, ValueError) as error:
        # The client may have certificates that this request lacks.
        return isinstance(getattr(error, "reason", None), ssl.SSLError) or isinstance(error, ssl.SSLError)


def dotted(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as a recipe's command line writes them."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= (
            dotted(value, f"{prefix}{key}.") if isinstance(value, Mapping) and value else {prefix + key: value}
        )
    return flat
