"""Which checkpoints are kept, what they hold, and what happens when storage fails."""

import errno
import json
import socket
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file

from polytrain import Hook, PolytrainError, hooks
from polytrain.checkpoint import store
from polytrain.errors import PolytrainWarning
from polytrain.storage import writing
from tests.support.models import At, assert_identical, make, read_summary, rows, saved_steps
from tests.support.runs import hard_run


class Scripted(Hook):
    """Logs a score of its own at each evaluation, by epoch."""

    def __init__(self, *scores):
        self.scores = scores

    def after_eval(self, state, metrics):
        state.log({"val/reward": self.scores[state.epoch - 1]})


def fit(backend, out, *chosen, epochs, **options):
    trainer = make(backend, out=out, hooks=chosen)
    return trainer, trainer.fit(rows(8), val=rows(8), epochs=epochs, resume=True, **options)


def test_last_best_and_every_nth_are_kept(tmp_path):
    scores = Scripted(0.1, 0.9, 0.2, 0.3, float("nan"), 0.8, 0.1, 0.1, 0.1, 0.1, 0.1)
    for epochs in (5, 11):
        kept = hooks.Checkpoints(keep=2, best="val/reward", keep_best=2, keep_every=4)
        fit(None, tmp_path, scores, kept, epochs=epochs)
    assert saved_steps(tmp_path) == [2, 4, 6, 8, 10, 11]
    assert read_summary(tmp_path)["best_step"] == 2


def test_best_and_patience_survive_a_resume(tmp_path):
    def chosen():
        best = hooks.Checkpoints(keep=1, best="val/reward")
        return Scripted(0.6, 0.5, 0.5, 0.5, 0.7), hooks.EarlyStopping("val/reward", patience=3), best

    best, _ = fit(None, tmp_path, *chosen(), epochs=1)
    fit(None, tmp_path, *chosen(), epochs=2, checkpoint_every=None)
    for _ in range(2):
        trainer, result = fit(None, tmp_path, *chosen(), epochs=5, checkpoint_every=None)
        assert (result.step, result.status, saved_steps(tmp_path)) == (4, "stopped", [1, 4])
    trainer.load(tmp_path, best=True)
    assert_identical(trainer.weights(), best.weights())


def test_second_checkpoints_hook_is_refused_and_a_misspelt_metric_loses_nothing(tmp_path):
    with pytest.raises(PolytrainError, match="2 Checkpoints hooks"):
        fit(None, tmp_path, hooks.Checkpoints(), hooks.Checkpoints(best="val/loss"), epochs=1)
    for mode in (None, "max"):
        with pytest.raises(PolytrainError, match="id you mean 'val/accuracy'"):
            fit(None, tmp_path, hooks.Checkpoints(best="val/acuracy", mode=mode), epochs=9)
    assert saved_steps(tmp_path) == [1]


def test_weights_file_is_plain_safetensors(backend, tmp_path):
    tensors, _ = hard_run(backend, tmp_path, steps=2)
    saved = load_file(tmp_path / "checkpoints/step-00000002/weights.safetensors")
    assert_identical(saved, {name: array for name, array in tensors.items() if "/" not in name})


def test_training_goes_on_while_a_checkpoint_is_written(backend, tmp_path, monkeypatch):
    later_step, write = threading.Event(), store._write

    def held_write(file, chunks):
        assert later_step.wait(60)
        return write(file, chunks)

    monkeypatch.setattr(store, "_write", held_write)
    fit(backend, tmp_path, At(5, lambda state: later_step.set()), epochs=6, checkpoint_every=3)
    at_three, _ = fit(backend, tmp_path / "short", epochs=3)
    assert_identical(load_file(tmp_path / "checkpoints/step-00000003/weights.safetensors"), at_three.weights())


def test_hooks_state_comes_back_as_it_was(tmp_path):
    saved = {
        "array": np.arange(6, dtype=np.int16).reshape(2, 3).T,
        3: (float("-inf"), None),
        "$array": ["é", True],
    }

    class Stateful(Hook):
        def __init__(self, state):
            self.state = state

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    fit(None, tmp_path, Stateful({"first": 1}), Stateful(saved), epochs=1)
    fit(None, tmp_path, first := Stateful({}), second := Stateful({}), epochs=1)
    np.testing.assert_equal([first.state, second.state], [{"first": 1}, saved])
    with pytest.raises(PolytrainError, match="hooks/Stateful/bad is of type set"):
        fit(None, tmp_path / "bad", Stateful({"bad": {1}}), epochs=1)


def _flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("weights.safetensors", _flip_a_bit),
        ("training.safetensors", lambda path: path.write_bytes(b"")),
        ("state.json", lambda path: path.write_text(path.read_text().replace('"step": 3', '"step": 2'))),
        ("manifest.json", lambda path: path.write_text("[")),
        ("manifest.json", lambda path: path.unlink()),
    ],
)
def test_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path, name, damage):
    expected, _ = fit(None, tmp_path, epochs=3)
    damage(tmp_path / "checkpoints/step-00000003" / name)
    if name != "training.safetensors":
        with pytest.raises(PolytrainError, match=r"step-00000003 is damaged.*step 2 is whole"):
            make(None).load(tmp_path)
    with pytest.warns(PolytrainWarning) as caught:
        trainer, _ = fit(None, tmp_path, epochs=3)
    assert "step-00000003 is damaged" in str(caught[0].message) and "Using" in str(caught[0].message)
    assert_identical(trainer.weights(), expected.weights())
    for weights in tmp_path.glob("checkpoints/*/weights.safetensors"):
        weights.write_bytes(b"")
    with pytest.raises(PolytrainError, match="No other is left"):
        fit(None, tmp_path, epochs=3)


def test_full_disk_is_named_and_the_last_checkpoint_still_loads(tmp_path, monkeypatch):
    first, _ = fit(None, tmp_path, hooks.Checkpoints(keep=1), epochs=1)
    write = store._write

    def fill_up(file, chunks):
        write(file, [b"half"])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store, "_write", fill_up)
    monkeypatch.setattr(writing, "RETRY_SECONDS", (0,))
    with pytest.raises(PolytrainError, match="step-00000002: No space left on device"):
        fit(None, tmp_path, hooks.Checkpoints(keep=1), epochs=50)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000001"]
    trainer = make(None)
    trainer.load(tmp_path)
    assert_identical(trainer.weights(), first.weights())


def test_newer_format_is_refused_by_name(tmp_path):
    fit(None, tmp_path, epochs=2)
    (tmp_path / "checkpoints/step-00000002/manifest.json").write_text('{"format": 3, "polytrain": "9.0"}')
    with pytest.raises(PolytrainError, match=r"checkpoint format 3.*Upgrade polytrain to 9\.0"):
        fit(None, tmp_path, epochs=3)
    assert saved_steps(tmp_path) == [1, 2]


@pytest.fixture(scope="module")
def s3():
    """A bucket on an S3 server of the test's own."""
    server, fsspec = pytest.importorskip("moto.server"), pytest.importorskip("fsspec")
    pytest.importorskip("s3fs")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    moto = server.ThreadedMotoServer("127.0.0.1", port, verbose=False)
    moto.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setitem(
            fsspec.config.conf,
            "s3",
            {"endpoint_url": f"http://127.0.0.1:{port}", "key": "test", "secret": "test"},
        )
        files = fsspec.filesystem("s3", use_listings_cache=False)
        files.makedirs("runs", exist_ok=True)
        yield files
    moto.stop()


@pytest.mark.slow
def test_run_on_an_object_store_resumes(backend, s3):
    out = f"s3://runs/{backend}"
    assert hard_run(backend, out, signal_at=6) == 143
    # What a kill leaves: a checkpoint without its manifest.
    s3.pipe(f"{out}/checkpoints/step-00000007/weights.safetensors", b"half")
    (tensors, _), (expected, whole) = hard_run(backend, out), hard_run(backend)
    assert_identical(tensors, expected)
    assert [json.loads(line) for line in s3.cat(f"{out}/metrics.jsonl").splitlines()] == whole.history
    assert [name[-2:] for name in s3.ls(f"{out}/checkpoints")] == ["08", "12"]
    assert json.loads(s3.cat(f"{out}/summary.json"))["status"] == "finished"


@pytest.mark.slow
def test_object_store_has_one_writer_and_falls_back_from_damage(s3, cli):
    out = "s3://runs/shared"

    def intrude(state):
        with pytest.raises(PolytrainError, match="Another run is writing"):
            fit(None, out, epochs=3)

    expected, _ = fit(None, out, At(1, intrude), epochs=2)
    s3.pipe(f"{out}/checkpoints/step-00000002/weights.safetensors", b"rot")
    s3.pipe(f"{out}/.lock", json.dumps({"token": "", "host": "elsewhere", "pid": 1, "renewed": 0}).encode())
    with pytest.warns(PolytrainWarning):
        assert_identical(fit(None, out, epochs=2)[0].weights(), expected.weights())
    cli("train", "digits", "steps=2", "--out", "s3://runs/digits")
    assert "val/accuracy" in cli("eval", "s3://runs/digits").out
    assert "Cannot write to s3://absent/run" in cli("train", "digits", "--out", "s3://absent/run", status=2).err
