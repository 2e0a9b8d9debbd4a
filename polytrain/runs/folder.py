"""The folder that a run writes to."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from polytrain.checkpoint.store import CheckpointStore
from polytrain.errors import PolytrainError
from polytrain.runs.locks import DiskLock, Lease
from polytrain.runs.places import Place

CHECKPOINTS, CONFIG, METRICS, SUMMARY = "checkpoints", "config.yaml", "metrics.jsonl", "summary.json"
SPLIT = "split.json"
ENVIRONMENT = "environment.json"
"""Written first, so it marks a folder as a run's."""
_APPENDED = (METRICS, ENVIRONMENT, "train.log")
_RUN_FILES = (
    CHECKPOINTS, CONFIG, SUMMARY, SPLIT, *_APPENDED, "curves.png", "metrics.csv", "mlperf", "pictures", "profile",
    "results.csv", "script.py", "tensorboard",
)  # fmt: skip


class RunFolder:
    """On an object store, logs are written to a local folder and sent with each checkpoint."""

    def __init__(self, location: str) -> None:
        self.place = Place.of(location)
        self.location = str(self.place)
        self.store = CheckpointStore(self.place / CHECKPOINTS)
        self.path = Path(self.location)
        self._lock: DiskLock | Lease | None = None
        self._sent: dict[Path, tuple[int, int]] = {}

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except PolytrainError:
            raise
        except Exception as error:  # each store's client has errors of its own
            cause = getattr(error, "strerror", None) or error
            raise PolytrainError(f"Cannot write to {self.location}: {cause}. Choose another folder.") from error

    def claim(self) -> None:
        with self._reaching():
            self._lock = DiskLock(self.place) if self.place.is_local else Lease(self.place)
            if not self.place.is_local:
                self.path = Path(tempfile.mkdtemp(prefix="polytrain-run-"))
                for name in _APPENDED:
                    with suppress(FileNotFoundError):
                        (self.path / name).write_bytes((self.place / name).read())

    def require_no_run(self) -> None:
        if self.holds_run() and not self._failed_before_a_step():
            raise PolytrainError(
                f"{self.location} already holds a run. Go on with it with --resume (resume=True), replace it with "
                "--overwrite (overwrite=True), or choose another folder."
            )
        self.clear()

    def holds_run(self) -> bool:
        """Raises for a folder in which files that are no run's have a run's names."""
        names = set(self.place.names())
        if ENVIRONMENT in names or self.store.steps():
            return True
        if clashes := sorted(names & set(_RUN_FILES)):
            raise PolytrainError(
                f"{self.location} holds no run, but has a {clashes[0]} that a run would replace. Choose another folder."
            )
        return False

    def _failed_before_a_step(self) -> bool:
        with suppress(OSError, ValueError, KeyError, TypeError):
            summary = json.loads((self.place / SUMMARY).read())
            return summary["status"] == "failed" and summary["step"] == 0 and not self.store.steps()
        return False

    def clear(self) -> None:
        """Delete what a run writes, and nothing else."""
        with self._reaching():
            for name in sorted(_RUN_FILES, key=ENVIRONMENT.__eq__):
                (self.place / name).remove()
                (Place(str(self.path)) / name).remove()

    def publish(self) -> None:
        if self.place.is_local or self._lock is None:
            return
        with self._reaching():
            self._lock.confirm()
            for file in self.path.rglob("[!.]*"):
                if file.is_file() and self._sent.get(file) != (stamp := _stamp(file)):
                    with (self.place / file.relative_to(self.path).as_posix()).writing() as stream:
                        stream.write(file.read_bytes())
                    self._sent[file] = stamp

    def release(self) -> None:
        if self._lock is None:
            return
        with suppress(PolytrainError):  # a failed run's own error matters more
            self.publish()
        self._lock.release()
        self._lock = None
        if not self.place.is_local:
            shutil.rmtree(self.path, ignore_errors=True)


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_mtime_ns, status.st_size
