"""Opens a recipe's data with the split that a run recorded, and records it for a new one."""

import warnings
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from polytrain.data.listing.context import DataContext, FaultHandler
from polytrain.data.listing.folders import base_folders
from polytrain.data.samples import SampleSet
from polytrain.errors import PolytrainError, listing, warn
from polytrain.families.splits.copies import CopyFinder
from polytrain.families.splits.earlier_run import EarlierRun
from polytrain.families.splits.pool import SamplePool, can_be_recorded, is_reader, is_split_made
from polytrain.families.splits.recipe_files import DataOwner, RecipeFiles
from polytrain.families.splits.reconciling import Reconciler
from polytrain.families.splits.split_changes import SplitComparison
from polytrain.families.splits.split_record import SIDES, SplitEntry, SplitRecord, SplitSummary, match

_WAYS_OUT = {
    "train": "Take the validation split out of the data, and polytrain holds out a share of the rest",
    "val": "Give other data as --data, or go on training with eval.enabled=false",
    "test": "Give other data as --data",
}


class KeptSplit(RecipeFiles):
    """The data sets of the splits, of which no held-out one shares a sample with training.

    Only polytrain's readers can be recorded and compared.
    """

    def __init__(self, owner: DataOwner) -> None:
        super().__init__(owner)
        self.earlier: EarlierRun | None = None
        self.epoch_length: int | None = None
        """That of a resumed run, once its data is open."""
        self.shows_copies = False
        """A check of the data sets this. It is then told of copies, which stay in."""

    def dataset(self, split: str) -> SampleSet:
        # A recipe's own `dataset` may ask for the other split, or for its classes.
        if self._active:
            return self._open(split)
        if split == "test":
            return self._unseen(self._open(split))
        if self._kept:
            return self._kept[0][split]
        if not is_reader(samples := self._open(split)) or self._keeps_copies:
            return samples
        if split == "train" and self._data.classes is None:
            # Validation is opened next, and must have the same.
            self._data.classes = list(samples.classes) or None
        return self._apart[split]

    def record(self, epoch_length: int) -> SplitRecord | None:
        if self._kept:
            return replace(self._kept[1], epoch_length=epoch_length)
        if not can_be_recorded(self._open("train")):
            return None
        return replace(self._rules, entries=self._pool(self._apart), epoch_length=epoch_length)

    def summary(self) -> SplitSummary | None:
        """What an export keeps of the earlier run's split."""
        if self.earlier is None or self.earlier.use != "score":
            return None
        with suppress(PolytrainError):  # an export needs no split
            if self._record and self._record.entries:
                return self._record.summary(self.earlier.is_selected)
        return self.earlier.summary

    @cached_property
    def _record(self) -> SplitRecord | None:
        return self.earlier.read_record(self._data.model_dump()) if self.earlier else None

    @property
    def _use(self) -> str:
        return self.earlier.use if self.earlier else "start"

    @property
    def _rules(self) -> SplitRecord:
        """The record whose way of splitting holds. A new run has its own, whatever weights it starts from."""
        return self._record if self._record and self._use != "start" else SplitRecord([])

    @property
    def _keeps_copies(self) -> bool:
        return self._data.repeats == "keep" and self._use != "score"

    def _context(self) -> DataContext:
        context, rules = super()._context(), self._rules
        if self._use == "resume" and rules.absent and not rules.entries:
            # The record knows only the files that were trained on besides the training split.
            paths = [Path(base_folders(self._data.folders())[0], entry.name) for entry in rules.absent]
            context = replace(context, trained_on={str(name) for path in paths for name in (path, path.parent)})
        test_validates = None if rules.test_is_apart else True
        return replace(context, format=context.format or rules.format, test_validates=test_validates)

    def _pool(self, datasets: Mapping[str, SampleSet]) -> SamplePool:
        return SamplePool(datasets, self._data, 2 * self._owner.workers, self._cache)

    def _open_both(self, on_fault: FaultHandler | None = None) -> dict[str, SampleSet]:
        """Scoring needs no training files, and a run without evaluation no others."""
        if self._use == "score":
            val = self._open("val", on_fault)
            return {"train": self._open_if_possible("train"), "val": val}
        train = self._open("train", on_fault)
        if not self._owner.config.eval.enabled:
            return {"train": train, "val": self._open_if_possible("val")}
        # Without a record, the fault of validation is raised when that is asked for.
        with suppress(*() if on_fault else (PolytrainError,)):
            return {"train": train, "val": self._open("val", on_fault)}
        return {"train": train, "val": ()}

    @cached_property
    def _apart(self) -> dict[str, SampleSet]:
        """Both splits, where none is recorded. Training gives up its copies, unless it may have seen them already."""
        finder, run = CopyFinder(pool := self._pool(self._open_both())), self.earlier
        sides: dict[str, Sequence[int]] = dict(pool.sides)
        if run and run.use != "start" and not run.summary:
            sides["val"] = self._to_score(finder, sides, sides["val"])
        else:
            sides["train"] = self._without_copies(finder, sides["train"], sides["val"], "train", "val")
        datasets = {side: pool.pick(side, numbers) for side, numbers in sides.items()}
        if run and run.use == "score" and is_split_made(datasets["val"]) and self._data.split == "recorded":
            run.require_same_split(list(self._pool(datasets)), self._data.root)
        return datasets

    @cached_property
    def _kept(self) -> tuple[dict[str, SampleSet], SplitRecord] | None:
        """The data sets and their new record, where there is an earlier split to keep."""
        if (run := self.earlier) is None or (record := self._record) is None or not record.entries:
            return None
        reconciler = Reconciler(run, self._owner.config)
        if not any(map(can_be_recorded, (datasets := self._open_both(reconciler.skip)).values())):
            reconciler.require_no_fault()
            return None
        pool, every = self._pool_for(record, datasets)
        finder, known = CopyFinder(pool), match(record, every)
        # A copy that the run has not trained on stays out of training, as it does in a new run.
        new = [at for at in pool.sides["train"] if at not in known and self._data.repeats != "keep"]
        copies = finder.among(new, pool.sides["val"])
        numbers = [at for at, entry in enumerate(every) if at not in copies and entry.side in SIDES]
        is_made = any(map(is_split_made, datasets.values()))
        chosen, absent = reconciler.choose(SplitComparison(record, [every[at] for at in numbers], is_made))
        sides = {side: [numbers[at] for at in chosen[side]] for side in SIDES}
        entries = [every[at]._replace(side=side) for side in SIDES for at in sides[side]]
        recorded = {index for index, entry in enumerate(record.entries) if entry.side == "val"}
        sides["val"] = self._to_score(finder, sides, {at for at in known if known[at] in recorded})
        self.epoch_length = record.epoch_length if run.use == "resume" else None
        picked = {side: pool.pick(side, kept, [every[at].name for at in kept]) for side, kept in sides.items()}
        return picked, replace(self._rules, entries=entries, absent=absent)

    def _pool_for(
        self, record: SplitRecord, datasets: dict[str, SampleSet]
    ) -> tuple[SamplePool, list[SplitEntry]]:
        """Where the test split is not apart, some of the recorded samples may be listed for that."""
        every = list(pool := self._pool(datasets))
        if self._rules.test_is_apart:
            return pool, every
        listed = {entry.name for entry in every}
        if not (lost := {entry.name: entry.side for entry in record.entries if entry.name not in listed}):
            return pool, every
        pool = self._pool(datasets | {"test": self._open_if_possible("test")})
        return pool, [entry._replace(side=lost.get(entry.name, entry.side)) for entry in pool]

    def _without_copies(
        self, finder: CopyFinder, numbers: Sequence[int], others: Sequence[int], side: str, other: str
    ) -> Sequence[int]:
        if not (found := finder.among(numbers, others)):
            return numbers
        example = " is the same as ".join(map(finder.pool.name, min(found.items())))
        if self._keeps_copies and side != "test":
            warn(f"With data.repeats=keep, {len(found)} training samples are validated on too: {example}.")
        elif len(found) < len(numbers):
            warn(f"{len(found)} samples of the {side} split are left out, as {other} has them too: {example}.")
            return [number for number in numbers if number not in found or self.shows_copies]
        elif self._use == "score" or self._owner.config.eval.enabled or side == "test":
            cause = f"Every sample of the {side} split is in the {other} split too"
            raise PolytrainError(f"{cause}: {example}. {_WAYS_OUT[side]}.")
        return numbers

    def _to_score(
        self, finder: CopyFinder, sides: Mapping[str, Sequence[int]], logged: Container[int]
    ) -> list[int]:
        """Validation without copies of training, unless the run's scores of the samples in `logged` include those."""
        keeps_scores = self._rules.scores_copies and self._data.split == "recorded"
        scored = [at for at in sides["val"] if keeps_scores and at in logged]
        if staying := finder.among(scored, sides["train"]):
            warn(
                f"The run's recorded scores include {len(staying)} copies of training samples "
                f"({listing(map(finder.pool.name, staying), 3)}), and so do these. data.split=current scores without them."
            )
        others = [at for at in sides["val"] if at not in staying]
        kept = {*staying, *self._without_copies(finder, others, sides["train"], "val", "train")}
        return [at for at in sides["val"] if at in kept]

    def _unseen(self, test: SampleSet) -> SampleSet:
        """The test samples, without those that the weights were trained on or chosen by."""
        if not is_reader(test) or not len(test):
            return test
        if self.earlier and self._record:
            # The record also knows the samples whose files are gone.
            entries = list(pool := self._pool({"test": test}))
            kept = self.earlier.unseen(entries, self._record)
            test = pool.pick("test", kept, [entries[at].name for at in kept])
        for side in self.earlier.seen_sides if self.earlier else ["train"]:
            others: SampleSet = ()
            # Scoring needs no other files.
            with suppress(PolytrainError), warnings.catch_warnings(action="ignore"):
                others = self.dataset(side)
            finder = CopyFinder(pool := self._pool({"test": test, side: others}))
            unseen = self._without_copies(finder, pool.sides["test"], pool.sides[side], "test", side)
            test = pool.pick("test", unseen)
        return test
