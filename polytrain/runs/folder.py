"""The folder that a run writes to."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from polytrain.checkpoint.store import FolderStore
from polytrain.errors import PolytrainError, RunFailed, warn
from polytrain.storage import contents
from polytrain.storage.contents import RUN, checksum_of
from polytrain.storage.locks import LOCK, DiskLock, Lease
from polytrain.storage.paths import AnyPath, starts_with
from polytrain.storage.writing import Writer

CHECKPOINTS, CONFIG, METRICS, SUMMARY = "checkpoints", "config.yaml", "metrics.jsonl", "summary.json"
SPLIT, ENVIRONMENT, SCRIPT = "split.json", "environment.json", "script.py"
_ALWAYS_WRITTEN = (CONFIG, ENVIRONMENT, METRICS, SUMMARY)
_READ_BY_NAME = (*_ALWAYS_WRITTEN, SPLIT)
_USUAL_NAMES = (
    *_READ_BY_NAME, CHECKPOINTS, SCRIPT, "curves.png", "metrics.csv", "mlperf", "pictures", "profile", "results.csv",
    "tensorboard", "train.log",
)  # fmt: skip


class Start(NamedTuple):
    """One call of `fit` that wrote to a folder."""

    run_id: str
    time: str


class RunFolder:
    """On an object store, logs are written to the local folder `path` and sent with each checkpoint."""

    def __init__(self, location: str) -> None:
        self.root = AnyPath.of(location)
        self.location = str(self.root)
        self.store = FolderStore(self.root / CHECKPOINTS, self._before_saving)
        self.path = Path(self.location)
        self.writer = Writer(self._find_again)
        self.on_remade: Callable[[], None] = lambda: None
        """Called when the folder had gone, and has been made again."""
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
            cause = getattr(error, "strerror", None) or error
            raise PolytrainError(f"Cannot write to {self.location}: {cause}. Choose another folder.") from error

    def claim(self, may_be_restarted: bool = False) -> None:
        """Lock the folder, unless it has files of the user's in a run's way."""
        with self.reaching():
            self._require_run_or_room()
            self._lock = DiskLock(self.root, waits=may_be_restarted) if self.root.is_local else Lease(self.root)
            self.holds_run = contents.is_run(self.root)
            self._inventory = contents.Inventory(self.root, RUN)
            if not self.root.is_local:
                self.path = Path(tempfile.mkdtemp(prefix="polytrain-run-"))
                self._stored = set(self.root.files())
            for name in _ALWAYS_WRITTEN:
                self._require_own(name)
            self.store.recover()

    @property
    def is_claimed(self) -> bool:
        return self._lock is not None

    def _require_run_or_room(self) -> None:
        if contents.is_run(self.root):
            return
        names = set(self.root.names())
        clashes = [name for name in _USUAL_NAMES if name in names and not _is_empty_folder(self.root / name)]
        if LOCK in names and not starts_with(self.root / LOCK, rb'\{"token": |\Z'):
            clashes.append(LOCK)
        if clashes:
            raise PolytrainError(
                f"{self.location} holds no run, but has a {clashes[0]} that a run would replace. Choose another folder."
            )

    def _require_own(self, name: str) -> None:
        if self._is_users(name):
            raise PolytrainError(
                f"A run would replace {self.root / name}, which polytrain did not write. Move it away, or choose "
                "another folder."
            )

    def _is_users(self, name: str) -> bool:
        is_there = os.path.lexists((self.root / name).path) if self.root.is_local else name in self._stored
        return is_there and not self._inventory.owns(name)

    def clear(self, sparing: str | None = None) -> None:
        """Delete the run's own files, and nothing else."""
        with self.reaching():
            self._require_own_checkpoints()
            # Were this cut short, the inventory would still tell what is left.
            self._inventory.save()
            self.store.clear()
            self._inventory.checksums.pop(sparing or "", None)
            self._inventory.remove_files()
            self._inventory.save()
            self._stored = set() if self.root.is_local else set(self.root.files())

    def _require_own_checkpoints(self) -> None:
        if not self.store.root.is_link():
            return
        owner = Path(self.store.root.path).resolve().parent
        if owner != self.path.resolve() and contents.is_run(owner) and (owner / SUMMARY).exists():
            raise PolytrainError(
                f"{self.store.root} is a link to the checkpoints of the run {owner}, which would be deleted. Remove the "
                "link, or choose another folder."
            )

    def starts(self) -> list[Start]:
        """Each start of the run that is in the folder, in order."""
        folder = AnyPath(str(self.path)) if (self.path / ENVIRONMENT).exists() else self.root
        with suppress(OSError, ValueError, TypeError, AttributeError):
            listed = json.loads((folder / ENVIRONMENT).read())
            return [Start(str(start.get("run_id")), str(start.get("started"))) for start in listed]
        return []

    def take_over_records(self) -> None:
        """Fetch the files that an earlier start wrote, and that this one reads or adds to."""
        with self.reaching():
            for name in (ENVIRONMENT, METRICS, SPLIT, "train.log"):
                if self._inventory.owns(name):
                    if not self.root.is_local:
                        (self.path / name).write_bytes((self.root / name).read())
                    self.writer.keep(self.path / name)
            self.list_files({})

    def own(self, name: str, checksum: str | None = None) -> Path:
        """List a file as the run's, and give its path: with a number in it, if the user has a file of that name."""
        with self.writer.lock:
            if name in _READ_BY_NAME and name not in self._chosen_names:
                self._require_own(name)
            if name not in self._chosen_names or (
                checksum is not None and self._is_users(self._chosen_names[name])
            ):
                self._chosen_names[name] = contents.free_name(name, self._is_users, self.root)
            chosen = self._chosen_names[name]
            if self._inventory.checksums.get(chosen, "") != checksum:
                self.list_files({chosen: checksum})
            return self.path / chosen

    def write(self, name: str, content: bytes, *, restorable: bool = True) -> None:
        """A file that polytrain does not read again becomes the user's once they edit it."""
        path = self.own(name, None if name in _READ_BY_NAME else checksum_of(content))
        self.writer.write(path, content, restorable=restorable)

    def list_files(self, checksums: Mapping[str, str | None]) -> None:
        with self.writer.lock:
            self._inventory.checksums |= checksums
            self.writer.write(self.path / RUN, self._inventory.to_bytes())

    def _before_saving(self) -> None:
        """A log that cannot be written is no reason to go without a checkpoint."""
        with self.writer.lock:
            self._find_again()
            with suppress(OSError):
                self.writer.catch_up()

    def _find_again(self) -> None:
        """If the folder was moved or deleted, make it again: under another name, if something else is there now."""
        old = self._lock
        if not isinstance(old, DiskLock) or self.writer.withheld or old.is_held():
            return
        is_same = old.is_in_place() or self.writer.is_unchanged(self.path / ENVIRONMENT)
        is_taken = contents.is_run(self.root) or any(
            (self.root / name).exists() for name in self._inventory.checksums
        )
        lock = None if is_taken and not is_same else _try_lock(self.root)
        if lock is None:
            names = (f"{Path(self.location).resolve()}-recovered-{number}" for number in count(1))
            beside = AnyPath(next(name for name in names if not os.path.lexists(name)))
            lock, is_same = DiskLock(beside), False
            self.root, self._inventory.folder, self.store.root = beside, beside, beside / CHECKPOINTS
            self.writer.redirect(self.path, Path(beside.path))
        self._lock, moved_to = lock, old.whereabouts()
        old.release()
        self.writer.restore()
        if not is_same:
            if moved_to is not None:
                self.store.link_from(FolderStore(moved_to / CHECKPOINTS))
            self.on_remade()
            fate = "was moved or deleted" if moved_to is None else f"was moved to {moved_to}"
            warn(f"{self.location} {fate} during the run, which goes on in a new folder, {self.root}.")

    def publish(self) -> None:
        if not isinstance(self._lock, Lease) or self.writer.withheld:
            return
        with self.reaching():
            self._lock.confirm()
            if not (self.root / RUN).exists():
                self._sent = {}
            with self.writer.lock, suppress(OSError):
                self.writer.catch_up()
            for file in [self.path / RUN, *self.path.rglob("[!.]*")]:
                if file.is_file() and self._sent.get(file) != (stamp := _stamp(file)):
                    (self.root / file.relative_to(self.path).as_posix()).replace(file.read_bytes())
                    self._sent[file] = stamp

    def finish(self, save_if_lost: Callable[[], None]) -> None:
        """After a run that did not fail, see that the folder is whole."""
        self._before_saving()
        save_if_lost()
        self.writer.require_written()
        self.publish()
        if str(self.root) != self.location:
            raise RunFailed(
                f"Something else took the place of {self.location} during the run. The run is whole, in {self.root}."
            )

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


def _is_empty_folder(path: AnyPath) -> bool:
    return path.exists() and not path.is_file() and not path.names()


def _try_lock(path: AnyPath) -> DiskLock | None:
    with suppress(PolytrainError, FileExistsError):
        return DiskLock(path)
    return None


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_mtime_ns, status.st_size
