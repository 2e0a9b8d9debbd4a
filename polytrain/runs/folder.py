"""The folder that a run writes to."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from polytrain.checkpoint.store import FolderStore
from polytrain.errors import PolytrainError, cause_of
from polytrain.storage import contents
from polytrain.storage.contents import RUN, checksum_of
from polytrain.storage.locks import LOCK, DiskLock, Lease
from polytrain.storage.paths import AnyPath, as_any_path, read_json, starts_with
from polytrain.storage.writing import Writer

CHECKPOINTS, CONFIG, METRICS, SUMMARY = "checkpoints", "config.yaml", "metrics.jsonl", "summary.json"
SPLIT, ENVIRONMENT, SCRIPT = "split.json", "environment.json", "script.py"
_ALWAYS_WRITTEN = (CONFIG, ENVIRONMENT, METRICS, SUMMARY)
_READ_BY_NAME = (*_ALWAYS_WRITTEN, SPLIT)
_USUAL_NAMES = (
    *_READ_BY_NAME, CHECKPOINTS, SCRIPT, "curves.png", "metrics.csv", "mlperf", "pictures", "profile", "results.csv",
    "tensorboard", "train.log",
)  # fmt: skip


class RunStart(NamedTuple):
    """One call of `fit` that wrote to a folder."""

    run_id: str
    time: str


class RunFolder:
    """On an object store, logs are written to the local folder `path` and sent with each checkpoint."""

    def __init__(self, location: str) -> None:
        self.root = AnyPath.of(location)
        self.location = str(self.root)
        self.path = Path(self.location)
        self.store = FolderStore(self.root / CHECKPOINTS, self._before_saving)
        self.writer = Writer(self._require_in_place)
        self.holds_run = False
        self._lock: DiskLock | Lease | None = None
        self._stored: set[str] = set()
        self._sent: dict[Path, tuple[int, int]] = {}
        self._chosen_names: dict[str, str] = {}

    @contextmanager
    def reaching(self) -> Iterator[None]:
        try:
            yield
        except PolytrainError:
            raise
        except Exception as error:  # each store's client has errors of its own
            raise PolytrainError(
                f"Cannot write to {self.location}: {cause_of(error)}. Choose another folder."
            ) from error

    def claim(self, may_be_restarted: bool = False) -> None:
        """Lock the folder, unless it has files of the user's in a run's way."""
        with self.reaching():
            if not contents.is_run(self.root):
                self._require_room()
            self._lock = DiskLock(self.root, waits=may_be_restarted) if self.root.is_local else Lease(self.root)
            self._inventory = contents.Inventory(self.root, RUN)
            self.holds_run = self._inventory.exists
            if not self.root.is_local:
                self.path = Path(tempfile.mkdtemp(prefix="polytrain-run-"))
                self._stored = set(self.root.files())
            for name in _ALWAYS_WRITTEN:
                self._require_replaceable(name)
            self.store.recover()

    @property
    def is_claimed(self) -> bool:
        return self._lock is not None

    def _require_room(self) -> None:
        for name in sorted({*self.root.names()} & {*_USUAL_NAMES, LOCK}):
            path = self.root / name
            is_empty_folder = path.exists() and not path.is_file() and not path.names()
            if not (starts_with(path, rb'\{"token": |\Z') if name == LOCK else is_empty_folder):
                raise PolytrainError(
                    f"{self.location} holds no run, but has a {name} that a run would replace. Choose another folder."
                )

    def _require_replaceable(self, name: str) -> None:
        if self._is_users(name):
            raise PolytrainError(
                f"A run would replace {self.root / name}, which polytrain did not write. Move it away, or choose "
                "another folder."
            )

    def _is_users(self, name: str) -> bool:
        is_there = os.path.lexists(self.path / name) if self.root.is_local else name in self._stored
        return is_there and not self._inventory.owns(name)

    def _require_in_place(self) -> None:
        if isinstance(self._lock, DiskLock):
            self._lock.confirm()

    def _before_saving(self) -> None:
        with self.writer.lock:
            self._require_in_place()
            # A log that cannot be written is no reason to go without a checkpoint.
            self.writer.close()

    def clear(self, sparing: str | None = None) -> None:
        """Delete the run's files, and nothing else."""
        with self.reaching():
            owner = self.store.root.resolve().parent
            if owner != self.root.resolve() and contents.is_run(owner) and (owner / SUMMARY).exists():
                raise PolytrainError(
                    f"{self.store.root} is a link to the checkpoints of the run {owner}, which would be deleted. "
                    "Remove the link, or choose another folder."
                )
            # Were this cut short, the inventory would still tell what is left.
            self._inventory.save()
            self.store.clear()
            self._inventory.checksums.pop(sparing or "", None)
            self._inventory.remove_files()
            self._inventory.save()
            self._stored = set() if self.root.is_local else set(self.root.files())

    def starts(self) -> list[RunStart]:
        """Each start of the run that is in the folder, in order."""
        return [RunStart(str(start.get("run_id")), str(start.get("started"))) for start in self.environments()]

    def environments(self) -> list[dict[str, object]]:
        """What each start has recorded of its environment."""
        listed = read_json(as_any_path(self.path) / ENVIRONMENT) or read_json(self.root / ENVIRONMENT)
        return [start for start in listed if isinstance(start, dict)] if isinstance(listed, list) else []

    def take_over_records(self) -> None:
        """Fetch the files that an earlier start wrote, and that this one reads or adds to."""
        with self.reaching():
            for name in (ENVIRONMENT, METRICS, SPLIT, "train.log"):
                if not self.root.is_local and self._inventory.owns(name):
                    (self.path / name).write_bytes((self.root / name).read())
            self.list_files({})

    def register(self, name: str, checksum: str | None = None) -> Path:
        """List a file as the run's, and give its path: with a number in it, if the user has a file of that name."""
        with self.writer.lock:
            chosen = self._chosen_names.get(name)
            if chosen is None and name in _READ_BY_NAME:
                self._require_replaceable(name)
            if chosen is None or (checksum is not None and self._is_users(chosen)):
                chosen = self._chosen_names[name] = contents.free_name(name, self._is_users, self.root)
            if self._inventory.checksums.get(chosen, "") != checksum:
                self.list_files({chosen: checksum})
            return self.path / chosen

    def write(self, name: str, content: bytes) -> None:
        """A file that polytrain does not read again becomes the user's once they edit it."""
        self.writer.write(self.register(name, None if name in _READ_BY_NAME else checksum_of(content)), content)

    def list_files(self, checksums: Mapping[str, str | None]) -> None:
        with self.writer.lock:
            self._inventory.checksums |= checksums
            self.writer.write(self.path / RUN, self._inventory.to_bytes())

    def publish(self) -> None:
        """Send the logs that have changed to an object store."""
        if not isinstance(self._lock, Lease) or self.writer.withheld:
            return
        with self.reaching():
            self._lock.confirm()
            if not (self.root / RUN).exists():
                self._sent = {}
            self.writer.close()
            for file in filter(Path.is_file, [self.path / RUN, *self.path.rglob("[!.]*")]):
                if self._sent.get(file) != (stamp := (file.stat().st_mtime_ns, file.stat().st_size)):
                    (self.root / file.relative_to(self.path).as_posix()).replace(file.read_bytes())
                    self._sent[file] = stamp

    def finish(self) -> None:
        """After a run that did not fail, see that the folder is whole."""
        self.writer.require_written()
        self.publish()

    def release(self) -> None:
        if self._lock is None:
            return
        try:
            self.writer.close()
            with suppress(PolytrainError):  # a failed run's own error matters more
                self.publish()
        finally:
            self._lock.release()
            self._lock = None
        if self.path != Path(self.location):  # the local stand-in for a store's folder
            shutil.rmtree(self.path, ignore_errors=True)
