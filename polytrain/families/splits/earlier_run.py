"""The run whose weights are used, and what it is known to have seen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from polytrain.data.listing.fingerprints import file_digest
from polytrain.errors import PolytrainError, listing, warn
from polytrain.families.splits.entries import folders_of, relative
from polytrain.families.splits.split_record import Entry, SplitRecord
from polytrain.runs.folder import SPLIT
from polytrain.storage.paths import AnyPath

_USES = {"train": "trained on", "val": "chosen by its scores on"}
_WAYS_OUT = {"train": "Give other data as --data", "val": "Score its last checkpoint, or train again"}


@dataclass(frozen=True)
class EarlierRun:
    """The run whose weights are used: to go on with it, to score it, or to start a new one."""

    path: AnyPath
    data: Mapping[str, Any]
    """Its `data` settings."""
    use: Literal["resume", "score", "start"]
    is_selected: bool = False
    """Whether validation scores have chosen these weights, as the best checkpoint or by stopping the run."""
    summary: Mapping[str, Any] | None = None
    """What an export says of its run's split."""

    @property
    def seen_sides(self) -> list[str]:
        """The splits that have had a part in the weights."""
        return ["train", "val"] if self.is_selected or (self.summary or {}).get("is_selected") else ["train"]

    def read_record(self, root: str | None) -> SplitRecord | None:
        """One of 0.1.0 has names alone. Where its data is still there, that tells it from other data of such names."""
        if not (self.path / SPLIT).is_file():
            return None
        record, folders = SplitRecord.read(self.path / SPLIT), folders_of(self.data)
        if folders and not any(entry.content for entry in record.entries):
            record.entries = [entry._replace(name=relative(entry.name, folders)) for entry in record.entries]
            if root != self.data["root"]:
                record.entries = [
                    entry._replace(content=file_digest(Path(folders[0], entry.name)))
                    for entry in record.entries
                ]
        return record

    def unseen(self, test: Sequence[Entry], record: SplitRecord) -> list[int]:
        """The indices of the test samples that have had no part in the weights."""
        kept = list(range(len(test)))
        for side in self.seen_sides:
            known = {entry.content for entry in (*record.entries, *record.absent) if entry.side == side} - {
                None
            }
            names = [test[at].name for at in kept if test[at].content in known]
            kept, cause = [at for at in kept if test[at].content not in known], f"{self.path} was {_USES[side]}"
            if not kept:
                raise PolytrainError(f"{cause} all {len(names)} test samples. {_WAYS_OUT[side]}.")
            if names:
                warn(f"Test samples are left out, as {cause} them: {len(names)} ({listing(names, 3)}).")
        return kept

    def require_same_split(self, now: list[Entry], root: str) -> None:
        """For weights without their run, which are scored on a split that is made anew."""
        if not self.summary:
            warn(
                f"{self.path} does not say what it was trained on, so a split is made. For weights of a run, score the "
                "run's folder, which has its split."
            )
            return
        is_its_data = not {entry.content for entry in now}.isdisjoint(self.summary.get("train", ()))
        if is_its_data and SplitRecord(now).summary()["val"] != self.summary.get("val"):
            raise PolytrainError(
                f"{root} is not split as it was when {self.path} was trained, so training samples may be scored. "
                "Score the run's folder, which has its split, or give other data as --data."
            )
