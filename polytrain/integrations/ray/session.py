"""What the Ray Train worker or the Ray Tune trial that this process is knows of its run."""

import os
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from polytrain.checkpoint.folders import files_needed
from polytrain.storage import filesystems
from polytrain.storage.paths import AnyPath

_runs: Counter[str] = Counter()


class Session:
    """`api` is `ray.train` or `ray.tune`, and `folder` is Ray's own for the run or the trial."""

    def __init__(self, api: ModuleType, folder: str, storage: Any = None) -> None:
        self._api, self._storage, self._folder = api, storage, AnyPath.of(folder)
        # A function may train several models. After a restart they come in the same order.
        _runs[folder] += 1
        self._name = "polytrain" + (f"-{_runs[folder]}" if _runs[folder] > 1 else "")
        self._sign = self._folder / f".{self._name}-started"

    @property
    def keeps_run(self) -> bool:
        """Whether Ray's folder outlives a worker, so that a run there can be resumed and reported in place."""
        return self._storage is not None

    def default_out(self) -> str:
        if self.keeps_run:
            return str(self._folder / self._name)
        return tempfile.mkdtemp(prefix=f"{self._name}-", dir=self._folder.path)

    def was_started(self) -> bool:
        return self._sign.is_file()

    def note_start(self) -> None:
        with self._sign.writing():
            pass

    def given_checkpoint(self) -> str | None:
        """A local copy of the one that Ray wants a trial to go on from, which may be another trial's."""
        checkpoint = self._api.get_checkpoint()
        return checkpoint and checkpoint.to_directory(
            tempfile.mkdtemp(prefix="checkpoint-", dir=self._folder.path)
        )

    def report(self, metrics: dict[str, float]) -> None:
        self._api.report(metrics)

    def report_in_place(self, metrics: dict[str, float], checkpoint: AnyPath) -> None:
        reference = self._api.Checkpoint(checkpoint.path.rpartition("://")[2], self._storage.storage_filesystem)
        self._api.report(metrics, reference, checkpoint_upload_mode=self._api.CheckpointUploadMode.NO_UPLOAD)

    def report_copy(self, metrics: dict[str, float], checkpoint: AnyPath) -> None:
        with tempfile.TemporaryDirectory(prefix="polytrain-ray-") as folder:
            for file in files_needed(checkpoint):
                _put(file, Path(folder, file.name))
            self._api.report(metrics, checkpoint=self._api.Checkpoint.from_directory(folder))


def _put(file: AnyPath, target: Path) -> None:
    if file.is_local:
        with suppress(OSError):  # it is on another disk
            return os.link(file.path, target)
    with file.streaming() as source, target.open("wb") as copy:
        shutil.copyfileobj(source, copy)


def in_train_worker() -> bool:
    utilities = sys.modules.get("ray.train.v2._internal.execution.context")
    with suppress(RuntimeError):  # which is how Ray says no
        return utilities is not None and utilities.get_train_context() is not None
    return False


def _address(filesystem: Any, path: str) -> str:
    """Ray's file system holds the endpoint and the credentials, so the address is made to open that very one."""
    if (kind := filesystem.type_name) == "local":
        return path
    from polytrain.integrations.ray.arrow import ArrowFileSystem

    address = f"{'gs' if 'gcs' in kind else 's3' if 's3' in kind else 'ray'}://{path}"
    filesystems.mount(address, ArrowFileSystem(filesystem))
    return address


def open_session() -> Session | None:
    if in_train_worker():
        api = sys.modules["ray.train"]
        storage = api.get_context().get_storage()
        return Session(api, _address(storage.storage_filesystem, storage.experiment_fs_path), storage)
    if (tune := sys.modules.get("ray.tune")) and (folder := tune.get_context().get_trial_dir()):
        return Session(tune, folder)
    return None
