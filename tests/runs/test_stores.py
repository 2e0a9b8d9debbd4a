"""Runs on file servers and on Ray's storage, and the locks that a lost host leaves behind."""

import json
import pickle
import threading
import time
from types import SimpleNamespace
from urllib.parse import urlsplit

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from polytrain import PolytrainError
from polytrain.errors import PolytrainWarning
from polytrain.integrations.ray import session
from polytrain.storage import filesystems, locks
from polytrain.storage.paths import AnyPath
from tests.support.models import assert_identical, make, read_summary, rows


class FileServer(LocalFileSystem):
    """As FTP's does, it needs its host, makes no folder unasked, and serves one thread."""

    protocol, cachable = "served", False

    def __init__(self, host, **options):
        if host != "here":
            raise ConnectionRefusedError("no such host")
        super().__init__()
        self._thread = threading.current_thread()

    @staticmethod
    def _get_kwargs_from_urls(address):
        return {"host": urlsplit(address).hostname}

    @classmethod
    def _strip_protocol(cls, path):
        return urlsplit(path).path

    def _open(self, *arguments, **options):
        assert threading.current_thread() is self._thread
        return super()._open(*arguments, **options)


fsspec.register_implementation("served", FileServer)


def fit(out, steps, **options):
    trainer = make(None, out=out)
    trainer.fit(rows(), steps=steps, batch_size=8, checkpoint_every=1, **options)
    return trainer.weights()


def assert_resumes(address, folder):
    fit(address, 2)
    assert_identical(fit(address, 4, resume=True), fit(None, 4))
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == [
        "step-00000003",
        "step-00000004",
    ]
    assert read_summary(folder)["step"] == 4 and not (folder / ".lock").exists()


def test_address_keeps_its_host(tmp_path):
    assert_resumes(address := f"served://here{tmp_path}/new/run", tmp_path / "new/run")
    assert (pickle.loads(pickle.dumps(AnyPath.of(address))) / "summary.json").is_file()
    with pytest.raises(PolytrainError, match=r"Cannot open served://there/run: no such host"):
        fit("served://me:secret@there/run", 1)


def test_rays_file_system_is_used_as_it_is_configured(tmp_path, monkeypatch):
    arrow = pytest.importorskip("pyarrow.fs")
    filesystem = arrow.SubTreeFileSystem(str(tmp_path), arrow.LocalFileSystem())
    storage = SimpleNamespace(storage_filesystem=filesystem, experiment_fs_path="bucket/trial #1")
    api = SimpleNamespace(get_context=lambda: SimpleNamespace(get_storage=lambda: storage))
    monkeypatch.setattr(filesystems, "_mounts", {})
    with monkeypatch.context() as patch:
        patch.setitem(session.sys.modules, "ray.train", api)
        patch.setattr(session, "in_train_worker", lambda: True)
        out = session.open_session().default_out()
    assert_resumes(out, tmp_path / "bucket/trial #1/polytrain")


@pytest.fixture
def leased(tmp_path, monkeypatch):
    """An address, and a function by which another host renews its lease on that."""
    monkeypatch.setattr(locks, "_POLL_SECONDS", 0.01)

    def renew(ahead=0):
        holder = {"token": "a", "host": "elsewhere", "pid": 1, "renewed": time.time() + ahead}
        AnyPath.of(tmp_path / ".lock").replace(json.dumps(holder).encode())

    return f"served://here{tmp_path}", renew


@pytest.mark.parametrize("clock_ahead", [0, 3600])
def test_restart_outwaits_the_lease_of_a_lost_host(leased, clock_ahead, monkeypatch):
    address, renew = leased
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.5)
    renew(clock_ahead)
    with pytest.warns(PolytrainWarning, match="waits up to"):
        locks.Lease(AnyPath.of(address)).release()


def test_lease_that_is_renewed_keeps_a_second_run_out(leased, monkeypatch):
    address, renew = leased
    renew()
    monkeypatch.setattr(locks, "warn", lambda message: renew(1))
    with pytest.raises(PolytrainError, match=r"Another run is writing .* on elsewhere"):
        fit(address, 1, resume=True)


def test_only_a_restarted_job_waits_for_the_lock_on_a_disk(tmp_path, monkeypatch):
    fit(tmp_path, 1)
    lost = locks.DiskLock(AnyPath.of(tmp_path))
    monkeypatch.setattr(locks, "warn", lambda message: threading.Timer(0.1, lost.release).start())
    with pytest.raises(PolytrainError, match="Another run is writing"):
        fit(tmp_path, 2, resume=True)
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    fit(tmp_path, 2, resume=True)

    live = locks.DiskLock(AnyPath.of(tmp_path))
    monkeypatch.setattr(locks, "warn", lambda message: None)
    monkeypatch.setattr(locks, "_LOST_HOST_SECONDS", 0.1)
    with pytest.raises(PolytrainError, match="Another run is writing"):
        fit(tmp_path, 3, resume=True)
    live.release()
