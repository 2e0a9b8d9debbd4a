"""The run whose weights are used, and what it is known to have seen."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from polytrain.errors import PolytrainError, listing, warn
from polytrain.families.splits.split_record import SplitEntry, SplitRecord, SplitSummary
from polytrain.migration.samples import migrated_split
from polytrain.runs.folder import CONFIG, SPLIT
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
    summary: SplitSummary | None = None
    """What an export says of its run's split."""

    @property
    def seen_sides(self) -> list[str]:
        """The splits that have had a part in the weights."""
        is_selected = self.is_selected or (self.summary and self.summary.get("is_selected"))
        return ["train", "val"] if is_selected else ["train"]

    def read_record(self, now: Mapping[str, Any]) -> SplitRecord | None:
        """`now` has the `data` keys of this command."""
        if not (self.path / CONFIG).is_file():
            # Weights that do not say otherwise may have been trained on all that would be held out.
            return SplitRecord([], test_is_apart=bool(self.summary and self.summary.get("test_is_apart")))
        try:
            saved = json.loads(file.read()) if (file := self.path / SPLIT).is_file() else None
            if saved and self.use == "score" and self.data.get("root") != now["root"]:
                saved.pop("format", None)  # other data may be in another
            if saved is not None or self.use != "start":
                saved = migrated_split(saved, self.path, self.data, now)
            return None if saved is None else SplitRecord.of(saved)
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            raise PolytrainError(
                f"{file} is damaged, so the run's split is not known. Restore it. Only if no file of the data has "
                "changed since the run began can it be deleted, and the split be made again."
            ) from None

    def unseen(self, test: Sequence[SplitEntry], record: SplitRecord) -> list[int]:
        """The indices of the test samples that have had no part in the weights."""
        kept = list(range(len(test)))
        for side in self.seen_sides:
            known = record.contents(side)
            names = [test[at].name for at in kept if test[at].content in known]
            kept, cause = [at for at in kept if test[at].content not in known], f"{self.path} was {_USES[side]}"
            if not kept:
                raise PolytrainError(f"{cause} all {len(names)} test samples. {_WAYS_OUT[side]}.")
            if names:
                warn(f"Test samples are left out, as {cause} them: {len(names)} ({listing(names, 3)}).")
        return kept

    def require_same_split(self, now: list[SplitEntry], root: str | None) -> None:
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
