"""Opens a recipe's data with the split that a run recorded, and records it for a new one."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol

from polytrain.data.io import faults, files
from polytrain.data.io.fingerprints import file_digest
from polytrain.data.samples import Sample
from polytrain.errors import PolytrainError, listing, warn
from polytrain.families.common.entries import Entries, relative
from polytrain.families.common.split_changes import Comparison, Sides
from polytrain.families.common.split_record import SIDES, Entry, SplitRecord
from polytrain.runs.folder import SPLIT
from polytrain.storage.paths import AnyPath

_SPLITTING_KEYS = ("val_share", "keep_groups", "fold", "train_split", "val_split")


@dataclass(frozen=True)
class EarlierRun:
    """The run whose weights are used: to go on with it, to score it, or to start a new one."""

    path: AnyPath
    data: Mapping[str, Any]
    """Its `data` settings."""
    use: Literal["resume", "score", "start"]


class _Recipe(Protocol):
    config: Any

    @property
    def workers(self) -> int: ...

    def dataset(self, split: str) -> Any: ...


class KeptSplit:
    """The data sets of both splits. Only those that name their files can be recorded."""

    def __init__(self, recipe: _Recipe) -> None:
        self._recipe = recipe
        self.earlier: EarlierRun | None = None
        self.epoch_length: int | None = None
        """That of a resumed run, once its data is open."""
        self._opened: dict[str, Any] = {}
        self._is_opening = False
        self._absent: list[Entry] = []
        self._skipped: list[PolytrainError] = []

    def dataset(self, side: str) -> Any:
        if side == "test":
            return self._untrained(self._open(side))
        # A recipe's own `dataset` may ask for the other split, or for its classes.
        return self._open(side) if self._is_opening or self._kept is None else self._kept[0][side]

    def readers(self, kind: type = files.ImageReader) -> list[Any]:
        """Those of polytrain's readers of this kind that are open."""
        return [own for own in self._opened.values() if isinstance(own, kind)]

    def _untrained(self, test: Any) -> Any:
        """The test samples, without those that the earlier run was trained on."""
        run = self.earlier
        if run is None or not (run.path / SPLIT).is_file() or not hasattr(test, "fingerprint"):
            return test
        sides = {
            entry.content: entry.side
            for entry in reversed(SplitRecord.read(run.path / SPLIT).entries)
            if entry.content
        }
        entries = list(self._entries({"test": test}))
        trained, validated = (
            [own.name for own in entries if sides.get(own.content or "") == side] for side in SIDES
        )
        if validated:
            warn(
                f"{run.path} was validated on {len(validated)} of the {len(entries)} test samples, so its best checkpoint "
                "was chosen on them. Give the data a validation split of its own."
            )
        if not trained:
            return test
        warn(
            f"Test samples are left out, as {run.path} was trained on them: {len(trained)} ({listing(trained, 3)})."
        )
        kept = [at for at, own in enumerate(entries) if sides.get(own.content or "") != "train"]
        return _Picked([(test, at) for at in kept], [entries[at].name for at in kept], test)

    def record(self, epoch_length: int) -> SplitRecord | None:
        if self._kept is not None:
            return SplitRecord(self._kept[1], self._absent, epoch_length)
        if not _names_its_files(self._open("train")):
            return None
        entries = self._entries(self._open_both("train"))
        if shared := entries.in_both_splits():
            warn(
                f"{len(shared)} validation samples are the same as training samples, which flatters the scores: "
                f"{listing(shared, 3)}. Take them out of one split."
            )
        return SplitRecord(entries, [], epoch_length)  # type: ignore[arg-type]

    def _open(self, side: str) -> Any:
        if side not in self._opened:
            was_opening, self._is_opening = self._is_opening, True
            try:
                self._opened[side] = self._recipe.dataset(side)
            finally:
                self._is_opening = was_opening
        return self._opened[side]

    def _open_both(self, needed: str) -> dict[str, Any]:
        """Scoring needs no training files, and a run without evaluation no others."""
        both = {needed: self._open(needed)}
        other = "val" if needed == "train" else "train"
        if other == "val" and self._recipe.config.eval.enabled:
            both[other] = self._open(other)
        else:
            # A recipe's own `dataset` may fail in any way for a split that it does not expect to open.
            with suppress(Exception), faults.collecting([]), warnings.catch_warnings(action="ignore"):
                both[other] = self._open(other)
        return {side: both.get(side, ()) for side in SIDES}

    def _entries(self, datasets: Mapping[str, Any]) -> Entries:
        return Entries(datasets, _folders(self._recipe.config.data.model_dump()), 2 * self._recipe.workers)

    @cached_property
    def _kept(self) -> tuple[dict[str, Any], list[Entry]] | None:
        """The data sets and their entries, where there is an earlier split to keep."""
        run = self.earlier
        if run is None:
            return None
        if not (run.path / SPLIT).is_file():
            if run.use == "score" and getattr(self._open("val"), "is_split_made", False):
                warn(
                    f"{run.path} records no split, so one is made. Unless these are the very files that it was trained "
                    "with, training samples may be scored. Score the run's folder where you can."
                )
            return None
        record = _read_record(run, self._recipe.config.data.root)
        with faults.handling(self._skip):
            datasets = self._open_both("val" if run.use == "score" else "train")
        if not any(map(_names_its_files, datasets.values())):
            self._require_no_fault()
            return None
        now = list(self._entries(datasets))
        is_made = any(getattr(samples, "is_split_made", False) for samples in datasets.values())
        sides = self._choose(run, Comparison(record, now, is_made))
        self.epoch_length = record.epoch_length if run.use == "resume" else None
        pool = [(samples, index) for samples in datasets.values() for index in range(len(samples))]
        kept = {}
        for side, numbers in sides.items():
            is_as_opened = numbers == [number for number, entry in enumerate(now) if entry.side == side]
            picks, names = [pool[number] for number in numbers], [now[number].name for number in numbers]
            kept[side] = datasets[side] if is_as_opened else _Picked(picks, names, pool[0][0])
        return kept, [now[number]._replace(side=side) for side in SIDES for number in sides[side]]

    def _skip(self, error: PolytrainError) -> None:
        if not isinstance(error, (faults.MissingFile, faults.UnknownClass)):
            raise error
        self._skipped.append(error)

    def _require_no_fault(self) -> None:
        if self._skipped:
            raise self._skipped[0]

    def _choose(self, run: EarlierRun, comparison: Comparison) -> Sides:
        data = self._recipe.config.data
        # The run may be of another family, with other keys.
        shared = [key for key in _SPLITTING_KEYS if key in run.data and hasattr(data, key)]
        keys = [key for key in shared if _differs(run.data[key], getattr(data, key))]
        has_same_root = run.data.get("root") == data.root
        if data.split == "recorded" and run.use == "resume":
            if not comparison.is_same_data(SIDES, has_same_root):
                self._require_no_fault()
                raise PolytrainError(
                    f"Cannot resume {run.path}: {data.root} holds few or none of the samples in its {SPLIT}. Give the "
                    f"run's data as --data, or start a new run from its weights with weights={run.path}."
                )
            if keys:
                warn(f"data.{keys[0]} has changed, but {run.path} keeps the split that it recorded.")
            return self._as_recorded(run, comparison)
        is_asked = bool(keys) or not has_same_root
        scores_recorded = data.split == "recorded" and run.use == "score" and not keys
        is_runs_data = has_same_root or comparison.is_same_data(SIDES, has_same_root)
        if scores_recorded and comparison.is_same_data(["val"], is_runs_data):
            return self._as_recorded(run, comparison)
        self._require_no_fault()
        return self._as_they_are(run, comparison, comparison.is_made and not keys, is_asked)

    def _as_recorded(self, run: EarlierRun, comparison: Comparison) -> Sides:
        sides = comparison.as_recorded()
        self._absent = comparison.absent(sides)
        unknown = [error for error in self._skipped if isinstance(error, faults.UnknownClass)]
        if unknown and set(self._absent) & set(comparison.record.entries):
            # Samples of the run may have been given that class.
            raise unknown[0]
        had_validation = any(entry.side == "val" for entry in comparison.record.entries)
        if had_validation and not sides["val"] and self._recipe.config.eval.enabled:
            raise PolytrainError(
                f"None of the validation samples that {run.path} recorded is in the data. Put them back, or set "
                "data.split=current to validate on others that were not trained on."
            )
        notes = comparison.changes(sides, trains=run.use == "resume")
        if run.use == "score" and any(entry.side == "val" for entry in comparison.left_out(sides)):
            notes.append(
                "data.split=current scores today's validation split, less any samples that were trained on."
            )
        if self._skipped:
            causes = list(dict.fromkeys(map(str, self._skipped)))
            notes.append(f"Samples are left out for {len(causes)} faults, the first of which is: {causes[0]}")
        if notes:
            warn(
                f"The data has changed since {run.path} recorded its split, which is kept, with {len(sides['val'])} "
                f"validation samples. {' '.join(notes)}"
            )
        return sides

    def _as_they_are(
        self, run: EarlierRun, comparison: Comparison, holds_validation: bool, is_asked: bool
    ) -> Sides:
        root, sides = self._recipe.config.data.root, comparison.as_they_are(holds_validation)
        own = {
            side: [number for number, entry in enumerate(comparison.now) if entry.side == side]
            for side in SIDES
        }
        trained = [comparison.now[number].name for number in sorted({*own["val"]} - {*sides["val"]})]
        if trained and not sides["val"]:
            if run.use == "score" and not is_asked:
                raise PolytrainError(
                    f"{root} holds only samples that {run.path} was trained on, and none of its validation samples. "
                    "Put those back, or give other data as --data."
                )
            warn(
                f"{run.path} was trained on all {len(trained)} validation samples of {root}, so their scores say "
                "nothing about new data."
            )
            return own
        if run.use != "score" and comparison.is_same_data(SIDES, has_same_root=True):
            self._absent = [entry for entry in comparison.absent(sides) if entry.side == "train"]
        notes = []
        if run.use != "start":
            share = f" (data.val_share of its {len(comparison.now)})" if comparison.is_made else ""
            notes.append(
                f"The {len(sides['val'])} validation samples are those of {root} as it is split now{share}, and not those "
                f"that {run.path} recorded."
            )
        if trained:
            notes.append(
                f"Kept out of validation, as {run.path} was trained on them or on their source: {len(trained)} "
                f"({listing(trained, 3)})."
            )
        if notes:
            warn(" ".join(notes))
        return sides


@dataclass
class _Picked:
    """Samples of several data sets as one. Methods that take an index are passed on, and all else is `first`'s."""

    picks: Sequence[tuple[Any, int]]
    names: Sequence[str]
    first: Any

    def __len__(self) -> int:
        return len(self.picks)

    def __getitem__(self, index: int) -> Sample:
        samples, own = self.picks[index]
        return samples[own]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "first":
            raise AttributeError(name)
        if not callable(found := getattr(self.first, name)):
            return found
        return lambda index: getattr(self.picks[index][0], name)(self.picks[index][1])


def _names_its_files(samples: Any) -> bool:
    return hasattr(samples, "fingerprint") or getattr(samples, "is_split_made", False)


def _differs(saved: Any, value: Any) -> bool:
    """A run's settings are read with their numbers as text."""
    return str(saved) != str(value) and not (isinstance(value, float) and float(saved) == value)


def _folders(data: Mapping[str, Any]) -> list[str]:
    """Those that names are relative to, so that the data can be moved."""
    given = [Path(data[key]) for key in ("root", "images", "sbd") if data.get(key)]
    return [
        str(
            files.data_folder(path)
            if path.is_file()
            else path.parent
            if path.suffix.lower() in files.LIST_SUFFIXES
            else path
        )
        for path in given
    ]


def _read_record(run: EarlierRun, root: str | None) -> SplitRecord:
    """A record of 0.1.0 has names alone. Where its data is still there, that tells it from other data of such names."""
    record, folders = SplitRecord.read(run.path / SPLIT), _folders(run.data)
    if folders and not any(entry.content for entry in record.entries):
        record.entries = [entry._replace(name=relative(entry.name, folders)) for entry in record.entries]
        if root != run.data["root"]:
            record.entries = [
                entry._replace(content=file_digest(Path(folders[0], entry.name))) for entry in record.entries
            ]
    return record
