"""A run outlasts a closed pipe, a signal, a disk that is full for a moment, and a folder that goes away."""

import errno
import multiprocessing
import os
import signal
import sys

import pytest

from polytrain.checkpoint import store
from polytrain.errors import PolytrainWarning
from polytrain.storage import writing
from tests.support.models import At, assert_identical, make, read_log, read_summary, rows, saved_steps


def fit(out, *chosen, progress=False, **options):
    trainer = make(None, out=out, hooks=chosen, progress=progress)
    trainer.fit(rows(), **{"steps": 6, "log_every": 1, "checkpoint_every": None} | options)
    return trainer


def sending(name, step=3):
    return At(step, lambda state: signal.raise_signal(getattr(signal, name)))


def assert_whole(run, trainer):
    assert [line["step"] for line in read_log(run)] == [1, 2, 3, 4, 5, 6]
    assert read_summary(run)["status"] == "finished" and (run / "config.yaml").exists()
    assert_identical(fit(run, resume=True).weights(), trainer.weights())


@pytest.fixture
def handle():
    """Sets a signal's handler for the length of a test."""
    before = {}
    yield lambda number, handler: before.setdefault(number, signal.signal(number, handler))
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("name", ["SIGHUP", "SIGQUIT", "SIGUSR2", "SIGXCPU"])
def test_every_signal_that_asks_a_job_to_end_saves_it(tmp_path, handle, name):
    number = getattr(signal, name)
    handle(number, signal.SIG_DFL)

    def check_before_it_ends_the_tests(state):
        assert callable(signal.getsignal(number))

    with pytest.raises(SystemExit) as stop:
        fit(tmp_path, At(1, check_before_it_ends_the_tests), sending(name))
    assert (stop.value.code, saved_steps(tmp_path)) == (128 + number, [3])
    assert signal.getsignal(number) == signal.SIG_DFL


def test_a_hangup_that_the_program_ignores_or_handles_ends_no_run_unless_the_handler_exits(tmp_path, handle):
    heard = []
    for name, handler in {"nohup": signal.SIG_IGN, "reload": lambda *_: heard.append(1)}.items():
        handle(signal.SIGHUP, handler)
        fit(tmp_path / name, sending("SIGHUP"))
        assert saved_steps(tmp_path / name) == [6]
    handle(signal.SIGHUP, lambda *_: sys.exit(1))
    with pytest.raises(SystemExit):
        fit(tmp_path / "exit", sending("SIGHUP"))
    assert heard == [1] and saved_steps(tmp_path / "exit") == [3]


def test_a_signal_that_also_kills_a_loaders_workers_saves_the_run(torch, tmp_path):
    others = set(multiprocessing.active_children())

    def signal_the_job(state):
        signal.raise_signal(signal.SIGTERM)
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)

    loader = torch.utils.data.DataLoader(list(zip(*rows(), strict=True)), 4, num_workers=1)
    with pytest.raises(SystemExit):
        make("torch", out=tmp_path, hooks=[At(3, signal_the_job)]).fit(loader, epochs=1)
    assert saved_steps(tmp_path) == [3]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
def test_a_loaders_workers_outlive_a_signal_for_the_length_of_a_run(torch, tmp_path, name):
    """Replicas stop together some steps after a signal, and need batches until then."""
    others, workers, started = set(multiprocessing.active_children()), [], tmp_path / "started"

    def signal_the_workers(state):
        workers.extend(set(multiprocessing.active_children()) - others)
        for worker in workers:
            os.kill(worker.pid, getattr(signal, name))

    options = {"num_workers": 1, "persistent_workers": True, "worker_init_fn": lambda worker: started.touch()}
    loader = torch.utils.data.DataLoader(list(zip(*rows(), strict=True)), 4, **options)
    assert make("torch", out=tmp_path, hooks=[At(2, signal_the_workers)]).fit(loader, epochs=1).step == 10
    assert started.exists() and loader.worker_init_fn is options["worker_init_fn"]
    [worker] = workers
    worker.terminate()
    worker.join()
    assert worker.exitcode == 0


def test_ctrl_c_saves_when_it_has_closed_the_pipe_too(tmp_path, monkeypatch):
    reader, writer = os.pipe()

    def end_tee(state):
        os.close(reader)
        print("a hook's own line", flush=True)

    with os.fdopen(writer, "w", buffering=1) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        patch.setattr(sys, "stderr", pipe)
        with pytest.raises(SystemExit) as stop:
            fit(tmp_path, At(2, end_tee), sending("SIGINT"), progress=True)
        assert sys.stdout is pipe
    assert (stop.value.code, saved_steps(tmp_path), read_summary(tmp_path)["status"]) == (
        130,
        [3],
        "interrupted",
    )


def test_no_line_is_lost_or_torn_while_the_disk_is_full(tmp_path, handle):
    """A limit on the size of files makes the system cut a real write short."""
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    handle(signal.SIGXFSZ, signal.SIG_IGN)

    def fill(state):
        resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "metrics.jsonl").stat().st_size + 9, usual[1]))

    def free(state=None):
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)

    try:
        with pytest.warns(PolytrainWarning, match="kept in memory"):
            trainer = fit(tmp_path, At(2, fill), At(4, free))
    finally:
        free()
    assert (tmp_path / "train.log").read_text().count("train/loss ") == 6
    assert_whole(tmp_path, trainer)


def test_a_save_that_meets_a_full_disk_is_tried_again(tmp_path, monkeypatch):
    write, failures = store._write, [OSError(errno.ENOSPC, "No space left on device")] * 2

    def write_or_fail(file, chunks):
        if failures and file.name == "training.safetensors":
            raise failures.pop()
        return write(file, chunks)

    monkeypatch.setattr(store, "_write", write_or_fail)
    monkeypatch.setattr(writing, "RETRY_SECONDS", (0, 0))
    assert_whole(tmp_path, fit(tmp_path))
    assert not failures and not list(tmp_path.glob("checkpoints/.partial-*"))
