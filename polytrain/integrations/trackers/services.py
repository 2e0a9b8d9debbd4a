"""What the trackers of outside services share."""

from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from polytrain.errors import printable, require_package, without_credentials
from polytrain.integrations.trackers.relay import Relayed
from polytrain.state import RunState
from polytrain.trackers.plots import DrawsMatrices

_ANSWER_SECONDS = 5


class ServiceTracker(Relayed, DrawsMatrices):
    def __init__(self, package: str, name: str | None) -> None:
        require_package(package, f"The tracker {type(self).__name__}", package)
        self.name, self.package = name, package
        self._server: str | None = None

    def is_reachable(self) -> bool:
        return self._server is None or _answers(self._server)

    def _log_matrices(self) -> None:
        for step, name, picture in self.draw_matrices():
            self.log_image(step, name, picture)

    def _run_name(self, state: RunState) -> str | None:
        name = self.name or (Path(without_credentials(str(state.folder.root))).name if state.folder else None)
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


def dotted(config: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Nested keys as a recipe's command line writes them."""
    flat: dict[str, object] = {}
    for key, value in config.items():
        flat |= (
            dotted(value, f"{prefix}{key}.") if isinstance(value, Mapping) and value else {prefix + key: value}
        )
    return flat
