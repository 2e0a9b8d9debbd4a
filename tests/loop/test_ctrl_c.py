"""Ctrl-C at any moment leaves a Trainer whose next `fit` ends as an unbroken one."""

import signal
import sys
from contextlib import contextmanager

import numpy as np
import pytest

from polytrain import Hook, hooks, losses, optim
from tests.support.isolation import isolated_python
from tests.support.models import At, assert_identical, make, pixel_net, pixels, rows


@pytest.fixture
def prompt(monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)


@contextmanager
def _pressed_at(*moments):
    """Counts the calls of polytrain's functions, and sends the signal at these."""
    calls = [0]

    def count(frame, event, argument):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("polytrain"):
            calls[0] += 1
            if calls[0] in moments:
                signal.raise_signal(signal.SIGINT)

    sys.settrace(count)
    try:
        yield calls
    finally:
        sys.settrace(None)


def _trainer(backend, out=None):
    chosen = [hooks.MovingAverage(0.5)]
    return make(
        backend,
        pixel_net(norm=True),
        loss=losses.CrossEntropy(ignore_index=255),
        metrics={},
        optimizer=optim.Adam(0.01),
        accumulate=2,
        hooks=chosen,
        out=out,
    )


def _fit(trainer):
    result = trainer.fit(pixels(8), val=pixels(4, 1), steps=4, batch_size=4, log_every=1, checkpoint_every=None)
    return trainer.weights() | {f"{line['step']} {key}": line[key] for line in result.history for key in line}


@pytest.mark.parametrize("has_out", [False, True])
def test_interrupt_at_any_moment_changes_nothing(torch, has_out, prompt, tmp_path, monkeypatch):
    # Every evaluation is long enough to be cut short, and no time goes into drawing curves.
    monkeypatch.setattr("polytrain.distributed.cancellation._VOTE_SECONDS", 0)
    monkeypatch.setattr("polytrain.trackers.plots.PictureFiles.close", lambda self: None)
    _fit(_trainer("torch"))
    whole = _trainer("torch", tmp_path / "whole" if has_out else None)
    with _pressed_at() as calls:
        expected = _fit(whole)
    for moment in np.linspace(1, 0.97 * calls[0], 12 if has_out else 30, dtype=int):
        trainer = _trainer("torch", tmp_path / str(moment) if has_out else None)
        with pytest.raises(KeyboardInterrupt), _pressed_at(moment, moment + 3):
            _fit(trainer)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert_identical(_fit(trainer), expected)


def _press(times):
    return lambda state: [signal.raise_signal(signal.SIGINT) for _ in range(times)]


def test_script_without_a_folder_stops_after_the_step_and_a_third_press_does_not_wait(backend):
    after = []
    chosen = [
        At(2, _press(1)),
        At(4, _press(3)),
        *(At(step, lambda state: after.append(state.step)) for step in (2, 4)),
    ]
    trainer, whole = make(backend, hooks=chosen), make(backend)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(rows(), steps=6, batch_size=8)
    assert after == [2]
    assert trainer.fit(rows(), steps=6, batch_size=8) == whole.fit(rows(), steps=6, batch_size=8)


@pytest.mark.parametrize("event", ["before_eval", "after_eval"])
def test_interrupt_that_is_raised_in_an_evaluation_leaves_the_trained_weights(torch, event):
    def once(self, *arguments):
        delattr(type(self), event)
        raise KeyboardInterrupt

    trainer = _trainer("torch")
    trainer.hooks.append(type("Once", (Hook,), {event: once})())
    with pytest.raises(KeyboardInterrupt):
        _fit(trainer)
    _fit(trainer), _fit(whole := _trainer("torch"))
    assert_identical(trainer.weights(), whole.weights())


NOTEBOOK = """
from jupyter_client import KernelManager

manager = KernelManager(transport="ipc", ip="kernel")
manager.start_kernel()
client = manager.client()
client.start_channels()
client.wait_for_ready(timeout=200)

def run(cell, interrupt=False):
    outputs = []
    def note(message):
        nonlocal interrupt
        outputs.append((message["msg_type"], message["content"]))
        if interrupt and message["msg_type"] == "update_display_data" and "loss" in str(message["content"]):
            interrupt = manager.interrupt_kernel()
    reply = client.execute_interactive(cell, output_hook=note, timeout=200)["content"]
    return reply.get("ename"), outputs

def of(kind, outputs):
    return [content for message_type, content in outputs if message_type == kind]

try:
    assert run("from tests.support.models import *")[0] is None
    for out in (None, "run"):
        error, outputs = run(
            f"trainer = make(None, progress=True, out={out!r}); trainer.fit(rows(), steps=10**7, checkpoint_every=None)",
            interrupt=True,
        )
        assert error == "KeyboardInterrupt", outputs
        assert len(of("display_data", outputs)) == 1
        assert "interrupted" in of("update_display_data", outputs)[-1]["data"]["text/plain"]
        error, outputs = run(
            "end = trainer.state.step + 2; trainer.fit(rows(), val=rows(), steps=end)\\n"
            "(whole := make(None)).fit(rows(), steps=end); assert_identical(trainer.weights(), whole.weights())"
        )
        assert error is None, outputs
        assert "finished" in of("update_display_data", outputs)[-1]["data"]["text/plain"]
        assert {stream["name"] for stream in of("stream", outputs)} == {"stdout"}
        assert "val/accuracy" in str(of("stream", outputs))
    assert "image/png" in of("execute_result", run("trainer.find_lr(rows())")[1])[0]["data"]
finally:
    manager.shutdown_kernel(now=True)
"""


@pytest.mark.slow
def test_real_notebook_shows_one_bar_and_goes_on_after_an_interrupt(tmp_path):
    pytest.importorskip("ipykernel")
    isolated_python("-c", NOTEBOOK, cwd=tmp_path, HOME=str(tmp_path))
