"""A service that is slow, down or gone holds up no step, and gets everything once it is back."""

import os
import signal
import socket
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from polytrain.errors import PolytrainWarning
from polytrain.integrations.trackers import relay
from tests.support.models import At, make, read_log, rows


class Service(relay.ServiceTracker):
    """Each call first runs `before(method)`, which stands for the network."""

    start_seconds = 0.05

    def __init__(self, before=lambda method: None, server=None):
        super().__init__("json", None)
        self.before, self._server, self.lines, self.others = before, server, [], []

    def start(self, state):
        self.before("start")
        self.state, self.lines = state, list(state.history)

    def log_scalars(self, line):
        self.before("log_scalars")
        self.lines.append(line)

    def log_image(self, step, name, image):
        self.others.append((name, step, int(image.max())))

    def log_checkpoint(self, step, location):
        self.others.append(("checkpoint", step))

    def close(self):
        self.before("close")
        self.others.append(str(self.state.status))


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(relay, "PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(relay, "_abandoned", {})


@contextmanager
def server(status):
    """`status()` is its answer to each request."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(status())
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://user:secret@127.0.0.1:{http.server_port}"
        http.shutdown()


def fit(*hooks, out=None, **options):
    return make(None, out=out, hooks=hooks).fit(rows(), steps=6, batch_size=8, log_every=1, **options)


@pytest.mark.parametrize("method", ["start", "log_scalars"])
def test_steps_go_on_while_a_call_hangs_and_nothing_is_lost(method):
    answered = threading.Event()
    service = Service(lambda called: called != method or answered.wait(60) or pytest.exit("a step waited"))
    result = fit(service, At(6, lambda state: answered.set()))
    assert service.lines == result.history and service.others == ["finished"]


@pytest.mark.parametrize("method", ["start", "log_scalars"])
def test_outage_of_any_length_loses_nothing(method):
    statuses = [200] + [503] * 20

    def refuse(called):
        if called == method and statuses:
            raise ConnectionRefusedError

    recovering = server(lambda: statuses.pop() if statuses else 404)
    with recovering as address, pytest.warns(PolytrainWarning, match=f"failed in {method}") as caught:
        result = fit(service := Service(refuse, address))
    assert service.lines == result.history and len(caught) == 1


def test_line_that_a_live_server_refuses_is_left_out_alone():
    refusals = [ValueError()] * 3

    def refuse(method):
        if method == "log_scalars" and refusals:
            raise refusals.pop()

    with pytest.warns(PolytrainWarning, match="ValueError"):
        result = fit(service := Service(refuse))
    assert service.lines == result.history[1:]


def test_tracker_that_can_never_start_does_not_delay_the_end():
    with pytest.warns(PolytrainWarning, match="ZeroDivisionError") as caught:
        fit(Service(lambda method: 1 / 0))
    assert len(caught) == 1


@pytest.mark.parametrize("accepts", [True, False])
def test_end_gives_up_on_a_dead_server_and_the_next_run_comes_after_it(accepts, tmp_path, monkeypatch):
    answered = threading.Event()
    with socket.socket() as dead, monkeypatch.context() as patch:
        patch.setattr(relay, "SILENCE_SECONDS", 0.2)
        dead.bind(("127.0.0.1", 0))
        if accepts:
            dead.listen()
        service = Service(lambda method: answered.wait(60), f"http://127.0.0.1:{dead.getsockname()[1]}")
        with pytest.warns(PolytrainWarning, match="did not finish in time"):
            result = fit(service, out=tmp_path)
    assert read_log(tmp_path) == result.history and not service.others
    service._server = None
    result = fit(service, At(3, lambda state: answered.set()))
    assert service.lines == result.history and service.others == ["finished", "finished"]


def test_long_upload_to_a_live_server_is_awaited_unless_a_signal_has_come(tmp_path, monkeypatch):
    monkeypatch.setattr(relay, "SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(relay, "MOST_SECONDS_AFTER_SIGNAL", 0.1)
    uploaded = threading.Event()
    with server(lambda: 401) as address:
        fit(service := Service(lambda method: method == "close" and time.sleep(1), address))
        assert service.others == ["finished"]
        service = Service(lambda method: method == "close" and uploaded.wait(60), address)
        with pytest.warns(PolytrainWarning, match="did not finish in time"), pytest.raises(SystemExit):
            fit(service, At(2, lambda state: os.kill(os.getpid(), signal.SIGTERM)), out=tmp_path)
    assert "interrupted" not in service.others
    uploaded.set()


def test_backlog_keeps_the_latest_pictures_and_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(relay, "_MOST_WAITING_BYTES", 2 * 48)
    picture = np.zeros((4, 4, 3), np.uint8)

    def draw(state):
        picture[:] = state.step
        state.log_image("picture", picture)

    def until_the_end(method):
        while not (tmp_path / "curves.png").exists():
            time.sleep(0.01)

    service, drawers = Service(until_the_end), [At(step, draw) for step in range(1, 5)]
    with pytest.warns(PolytrainWarning, match="oldest pictures"):
        fit(service, *drawers, out=tmp_path, checkpoint_every=2)
    assert service.others == [("picture", 3, 3), ("picture", 4, 4), ("checkpoint", 6), "finished"]
