"""Opens a recipe's data with the split that a run recorded, and records it for a new one."""

import warnings
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

from polytrain.data.io import files
from polytrain.data.io.bands import Bands
from polytrain.data.listing import account, choices, faults, index
from polytrain.data.listing.context import DataContext
from polytrain.errors import PolytrainError, listing, warn
from polytrain.families.common.samples import Picked, name_of
from polytrain.families.splits import opening
from polytrain.families.splits.copies import CopyFinder
from polytrain.families.splits.earlier_run import EarlierRun
from polytrain.families.splits.entries import Entries, folders_of
from polytrain.families.splits.split_changes import Comparison, Sides
from polytrain.families.splits.split_record import SIDES, Entry, SplitRecord, match
from polytrain.runs.folder import SPLIT

_SPLITTING_KEYS = ("val_share", "keep_groups", "fold", "train_split", "val_split")


class _Recipe(Protocol):
    config: Any

    @property
    def workers(self) -> int: ...

    def dataset(self, split: str) -> Any: ...


class KeptSplit:
    """The data sets of the splits, of which no held-out one shares a sample with training.

    Only those that name their files can be recorded and compared.
    """

    def __init__(self, recipe: _Recipe) -> None:
        self._recipe = recipe
        self.earlier: EarlierRun | None = None
        self.epoch_length: int | None = None
        """That of a resumed run, once its data is open."""
        self.copies: dict[str, str] | None = None
        """A check of the data sets this. Copies then stay in, and it gets a sentence for each, by its held-out name."""
        self._opened: dict[str, Any] = {}
        self._is_opening = False
        self._absent: list[Entry] = []
        self._skipped: list[PolytrainError] = []

        self.context, self._account = DataContext(), getattr(recipe, "account", None) or account.Account()

    def file_report(self) -> dict[str, Any]:
        return opening.report(self._recipe.config.data, self._account)

    def file_lines(self) -> list[str]:
        return account.as_lines(self.file_report())

    def save_cache(self) -> None:
        index.save()

    def require_visible(self, paths: Any) -> None:
        opening.require_visible(self._recipe.config.data, paths)

    def resolve_pixels(self, training: Any, may_change: bool) -> None:
        opening.settle_pixels(self._recipe.config, training, may_change)

    def read_with(self, bands: Bands) -> None:
        for reader in self.readers():
            reader._read_image = bands

    def dataset(self, side: str) -> Any:
        if self._is_opening:
            return self._open(side)
        with opening.reading(self._recipe.config.data, self._account):
            return self._dataset(side)

    def record(self, epoch_length: int) -> SplitRecord | None:
        with opening.reading(self._recipe.config.data, self._account):
            return self._make_record(epoch_length)

    def _dataset(self, side: str) -> Any:
        # A recipe's own `dataset` may ask for the other split, or for its classes.
        if self._is_opening:
            return self._open(side)
        if side == "test":
            return self._unseen(self._open(side))
        return self._fresh(side) if self._kept is None else self._kept[0][side]

    def readers(self, kind: type = files.ImageReader) -> list[Any]:
        """Those of polytrain's readers of this kind that are open."""
        return [own for own in self._opened.values() if isinstance(own, kind)]

    def _make_record(self, epoch_length: int) -> SplitRecord | None:
        is_test_apart = not self._does_test_validate
        if self._kept is not None:
            return SplitRecord(self._kept[1], self._absent, epoch_length, is_test_apart)
        if not _names_its_files(self._open("train")):
            return None
        entries = self._entries(self._apart)
        return SplitRecord(entries, [], epoch_length, is_test_apart)  # type: ignore[arg-type]

    def summary(self) -> Mapping[str, Any] | None:
        """What an export keeps of the earlier run's split."""
        if self.earlier is None or not self._is_scored:
            return None
        with suppress(PolytrainError):  # an export needs no split
            if self._record:
                return self._record.summary() | {"is_selected": self.earlier.is_selected}
        return self.earlier.summary

    @cached_property
    def _record(self) -> SplitRecord | None:
        return self.earlier.read_record(self._recipe.config.data.root) if self.earlier else None

    @property
    def _is_trained(self) -> bool:
        return self.earlier is not None and self.earlier.use != "start"

    @property
    def _is_scored(self) -> bool:
        return self.earlier is not None and self.earlier.use == "score"

    @property
    def _does_test_validate(self) -> bool:
        """An older run has trained on all that would be held out today."""
        if self.earlier and self.earlier.summary:
            return not self.earlier.summary.get("test_is_apart")
        return self._is_trained and not (self._record and self._record.is_test_apart)

    def _fresh(self, side: str) -> Any:
        samples = self._open(side)
        if not hasattr(samples, "fingerprint") or self._keeps_copies:
            return samples
        if side == "train" and self._recipe.config.data.classes is None:
            # Validation is opened next, and must have the same.
            self._recipe.config.data.classes = list(getattr(samples, "classes", ())) or None
        return self._apart[side]

    @property
    def _keeps_copies(self) -> bool:
        """With `data.repeats=keep`, a run trains on its files as they are listed."""
        return choices.current().keeps_repeats and not self._is_scored

    @cached_property
    def _apart(self) -> dict[str, Any]:
        """Both splits, where none is recorded. Training gives up its copies, unless it may have seen them already."""
        datasets = self._open_both("val" if self._is_scored else "train", is_strict=False)
        finder, count = self._finder(datasets), len(datasets["train"])
        sides = {"train": range(count), "val": range(count, count + len(datasets["val"]))}
        data, kept = self._recipe.config.data, {}
        if self.earlier and self._is_trained and not self.earlier.summary:
            # Release 0.1.0 recorded only a split that it had made.
            is_its_data = self.earlier.data.get("root") == data.root
            kept["val"] = self._to_score(finder, sides, sides["val"] if is_its_data else ())
        else:
            kept["train"] = list(self._without_copies(finder, sides["train"], sides["val"], "train", "val"))
        datasets |= {side: _picked(finder, kept[side]) for side in kept if len(kept[side]) < len(sides[side])}
        is_made = getattr(datasets["val"], "is_split_made", False)
        if self.earlier and self._is_scored and is_made and data.split == "recorded":
            self.earlier.require_same_split(list(self._entries(datasets)), data.root)
        return datasets

    def _finder(self, datasets: Mapping[str, Any]) -> CopyFinder:
        return CopyFinder(list(datasets.values()), 2 * self._recipe.workers)

    def _without_copies(
        self, finder: CopyFinder, numbers: Sequence[int], others: Sequence[int], side: str, other: str
    ) -> Sequence[int]:
        """`numbers` itself, if none of them has a copy among `others`."""
        if not (found := finder.among(numbers, others)):
            return numbers
        pairs = [(name_of(*finder.locate(a)), name_of(*finder.locate(b))) for a, b in found.items()]
        example = f"{pairs[0][0]} is the same as {pairs[0][1]}"
        if self._keeps_copies and side != "test":
            warn(f"With data.repeats=keep, {len(pairs)} training samples are validated on too: {example}.")
            return numbers
        if len(found) == len(numbers):
            if not (self._is_scored or self._recipe.config.eval.enabled or side == "test"):
                return numbers
            ways_out = {
                "train": "Take the validation split out of the data, and polytrain holds out a share of the rest",
                "val": "Give other data as --data, or go on training with eval.enabled=false",
            }
            raise PolytrainError(
                f"Every sample of the {side} split is in the {other} split too: {example}. "
                f"{ways_out.get(side, 'Give other data as --data')}."
            )
        if self.copies is not None:
            for pair in pairs:
                held, trained = pair[::-1] if side == "train" else pair
                cause = f"{held} in {other if side == 'train' else side} is the same as {trained} in train"
                self.copies.setdefault(held, f"{cause}. A run leaves out the one in {side}.")
            return numbers
        warn(
            f"{len(pairs)} samples of the {side} split are left out, as the {other} split has them too: {example}."
        )
        return [number for number in numbers if number not in found]

    def _unseen(self, test: Any) -> Any:
        """The test samples, without those that the weights were trained on or chosen by."""
        if not hasattr(test, "fingerprint") or not len(test):
            return test
        if self.earlier and self._record:
            # The record also knows the samples whose files are gone.
            entries = list(self._entries({"test": test}))
            if len(kept := self.earlier.unseen(entries, self._record)) < len(test):
                test = Picked([(test, at) for at in kept], [entries[at].name for at in kept], test)
        for side in self.earlier.seen_sides if self.earlier else ["train"]:
            others: Any = ()
            # Scoring needs no other files.
            with suppress(PolytrainError), warnings.catch_warnings(action="ignore"):
                others = self.dataset(side)
            finder = self._finder({"test": test, side: others})
            numbers, rest = range(len(test)), range(len(test), len(test) + len(others))
            if (unseen := self._without_copies(finder, numbers, rest, "test", side)) is not numbers:
                test = _picked(finder, unseen)
        return test

    def _open(self, side: str) -> Any:
        if side not in self._opened:
            was_opening, self._is_opening = self._is_opening, True
            try:
                with choices.using(replace(choices.current(), test_validates=self._does_test_validate)):
                    self._opened[side] = self._recipe.dataset(side)
            finally:
                self._is_opening = was_opening
        return self._opened[side]

    def _open_both(self, needed: str, is_strict: bool = True) -> dict[str, Any]:
        """Scoring needs no training files, and a run without evaluation no others."""
        both = {needed: self._open(needed)}
        other = "val" if needed == "train" else "train"
        if other == "val" and self._recipe.config.eval.enabled:
            # Unless it is needed now, its fault is raised when it is asked for.
            with suppress(*() if is_strict else (PolytrainError,)):
                both[other] = self._open(other)
        else:
            # A recipe's own `dataset` may fail in any way for a split that it does not expect to open.
            with suppress(Exception), faults.collecting([]), warnings.catch_warnings(action="ignore"):
                both[other] = self._open(other)
        return {side: both.get(side, ()) for side in SIDES}

    def _entries(self, datasets: Mapping[str, Any]) -> Entries:
        return Entries(datasets, folders_of(self._recipe.config.data.model_dump()), 2 * self._recipe.workers)

    @cached_property
    def _kept(self) -> tuple[dict[str, Any], list[Entry]] | None:
        """The data sets and their entries, where there is an earlier split to keep."""
        run, record = self.earlier, self._record
        if run is None or record is None:
            return None
        with faults.handling(self._skip):
            datasets = self._open_both("val" if run.use == "score" else "train")
        if not any(map(_names_its_files, datasets.values())):
            self._require_no_fault()
            return None
        every, finder = list(self._entries(datasets)), self._finder(datasets)
        opened = {side: [at for at, entry in enumerate(every) if entry.side == side] for side in SIDES}
        # A copy that the run has not trained on stays out of training, as it does in a new run.
        known = match(record, every)
        new = [at for at in opened["train"] if at not in known]
        copies = {} if choices.current().keeps_repeats else finder.among(new, opened["val"])
        numbers = [at for at in range(len(every)) if at not in copies]
        is_made = any(getattr(samples, "is_split_made", False) for samples in datasets.values())
        chosen = self._choose(run, Comparison(record, [every[at] for at in numbers], is_made))
        sides = {side: [numbers[at] for at in chosen[side]] for side in SIDES}
        entries = [every[at]._replace(side=side) for side in SIDES for at in sides[side]]
        recorded = {number for number, entry in enumerate(record.entries) if entry.side == "val"}
        sides["val"] = self._to_score(finder, sides, {at for at in known if known[at] in recorded})
        self.epoch_length = record.epoch_length if run.use == "resume" else None
        return {
            side: datasets[side]
            if kept == opened[side]
            else _picked(finder, kept, [every[at].name for at in kept])
            for side, kept in sides.items()
        }, entries

    def _to_score(
        self, finder: CopyFinder, sides: Mapping[str, Sequence[int]], logged: Container[int]
    ) -> list[int]:
        """Validation without copies of training. A run of an earlier release keeps those that it has `logged` scores of."""
        is_older = not (self._record and self._record.is_test_apart)
        keeps_scores = is_older and self._is_trained and self._recipe.config.data.split == "recorded"
        if staying := finder.among(
            [at for at in sides["val"] if keeps_scores and at in logged], sides["train"]
        ):
            names = [name_of(*finder.locate(at)) for at in staying]
            warn(
                f"The run's recorded scores include {len(names)} copies of training samples ({listing(names, 3)}), and "
                "so do these. data.split=current scores without them."
            )
        others = [at for at in sides["val"] if at not in staying]
        kept = {*staying, *self._without_copies(finder, others, sides["train"], "val", "train")}
        return [at for at in sides["val"] if at in kept]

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
            if run.use == "score" or self._recipe.config.eval.enabled:
                way_out = "give other data as --data" if run.use == "score" else "set eval.enabled=false"
                if run.use == "start" and comparison.is_made:
                    way_out += ". If the data has a test split, data.val_share=0 validates on that"
                raise PolytrainError(
                    f"{run.path} was trained on all {len(trained)} validation samples of {root}, so their scores would "
                    f"say nothing about new data. Add a validation split of new samples, or {way_out}."
                )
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


def _picked(finder: CopyFinder, numbers: Sequence[int], names: Sequence[str] | None = None) -> Picked:
    picks = list(map(finder.locate, numbers))
    first = (picks[0] if picks else finder.locate(0))[0]
    return Picked(picks, names or [name_of(*pick) for pick in picks], first)


def _names_its_files(samples: Any) -> bool:
    return hasattr(samples, "fingerprint") or getattr(samples, "is_split_made", False)


def _differs(saved: Any, value: Any) -> bool:
    """A run's settings are read with their numbers as text."""
    return str(saved) != str(value) and not (isinstance(value, float) and float(saved) == value)
