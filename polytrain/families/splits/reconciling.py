"""Decides whether a command keeps a run's recorded split or takes today's, and tells the user what that means."""

from polytrain.data.listing.context import MissingFile, UnknownClass
from polytrain.errors import PolytrainError, listing, warn
from polytrain.families.common.config import Config
from polytrain.families.splits.earlier_run import EarlierRun
from polytrain.families.splits.split_changes import Sides, SplitComparison
from polytrain.families.splits.split_record import SIDES, SplitEntry
from polytrain.runs.folder import SPLIT

_SPLITTING_KEYS = ("val_share", "keep_groups", "fold", "train_split", "val_split")


class Reconciler:
    def __init__(self, run: EarlierRun, config: Config) -> None:
        self._run, self._data, self._evaluates = run, config.data, config.eval.enabled
        self._skipped: list[PolytrainError] = []

    def skip(self, error: PolytrainError) -> None:
        """Lets a reader go on past the faults that changed data has."""
        if not isinstance(error, (MissingFile, UnknownClass)):
            raise error
        self._skipped.append(error)

    def require_no_fault(self) -> None:
        if self._skipped:
            raise self._skipped[0]

    def choose(self, comparison: SplitComparison) -> tuple[Sides, list[SplitEntry]]:
        """Today's samples on their sides, and the recorded ones that are absent."""
        run, data, now = self._run, self._data, self._data.model_dump()
        # The run may be of another family, with other keys.
        shared = [key for key in _SPLITTING_KEYS if key in run.data and key in now]
        keys = [key for key in shared if _differs(run.data[key], now[key])]
        has_same_root = run.data.get("root") == data.root
        is_runs_data = comparison.is_same_data(SIDES, has_same_root)
        if data.split == "recorded" and (run.use == "resume" or (run.use == "score" and not keys)):
            if unlisted := comparison.unlisted():
                raise PolytrainError(
                    f"{run.path} was validated on {listing(unlisted, 3)}, which polytrain no longer reads as samples of "
                    f"{data.root}. List and label them, or set data.split=current to validate on today's split."
                )
            if run.use == "resume" and not is_runs_data:
                self.require_no_fault()
                raise PolytrainError(
                    f"Cannot resume {run.path}: {data.root} holds few or none of the samples in its {SPLIT}. Give the "
                    f"run's data as --data, or start a new run from its weights with weights={run.path}."
                )
            if keys:
                warn(f"data.{keys[0]} has changed, but {run.path} keeps the split that it recorded.")
            if run.use == "resume" or comparison.is_same_data(["val"], has_same_root or is_runs_data):
                return self._as_recorded(comparison)
        self.require_no_fault()
        return self._as_they_are(comparison, comparison.is_made and not keys)

    def _as_recorded(self, comparison: SplitComparison) -> tuple[Sides, list[SplitEntry]]:
        run, recorded = self._run, comparison.record.entries
        absent = comparison.absent(sides := comparison.as_recorded())
        for error in self._skipped if set(absent) & set(recorded) else ():
            if isinstance(error, UnknownClass):
                raise error  # samples of the run may have been given that class
        if not sides["val"] and self._evaluates and any(entry.side == "val" for entry in recorded):
            raise PolytrainError(
                f"None of the validation samples that {run.path} recorded is in the data. Put them back, or set "
                "data.split=current to validate on others that were not trained on."
            )
        notes = comparison.changes(sides, trains=run.use == "resume")

        if causes := list(dict.fromkeys(map(str, self._skipped))):
            notes.append(f"Samples are left out for {len(causes)} faults, the first of which is: {causes[0]}")
        if notes:
            warn(
                f"The data has changed since {run.path} recorded its split, which is kept, with {len(sides['val'])} "
                f"validation samples. {' '.join(notes)} data.split=current takes today's split."
            )
        return sides, absent

    def _as_they_are(
        self, comparison: SplitComparison, holds_validation: bool
    ) -> tuple[Sides, list[SplitEntry]]:
        run, root, sides = self._run, self._data.root, comparison.as_they_are(holds_validation)
        trained = [comparison.now[at].name for at in sides["train"] if comparison.now[at].side == "val"]
        if trained and not sides["val"] and (run.use == "score" or self._evaluates):
            raise PolytrainError(
                f"{run.path} was trained on all {len(trained)} validation samples of {root}, so their scores would say "
                "nothing about new data. Put those back that it was validated on, add new ones, or give other data as "
                "--data. To train, set eval.enabled=false, or validate on a test split with data.val_share=0."
            )
        notes = []
        if run.use != "start":
            share = f" (data.val_share of its {len(comparison.now)})" if comparison.is_made else ""
            found = f"The {len(sides['val'])} validation samples are those of {root} as it is split now{share}"
            notes.append(f"{found}, and not those that {run.path} recorded.")
        if trained:
            cause = f"{run.path} was trained on them or on their source"
            notes.append(f"Kept out of validation, as {cause}: {len(trained)} ({listing(trained, 3)}).")
        if notes:
            warn(" ".join(notes))
        goes_on = run.use != "score" and comparison.is_same_data(SIDES, has_same_root=True)
        return sides, [entry for entry in comparison.absent(sides) if goes_on and entry.side == "train"]


def _differs(saved: str | float, value: object) -> bool:
    """A run's settings are read with their numbers as text."""
    return str(saved) != str(value) and not (isinstance(value, float) and float(saved) == value)
