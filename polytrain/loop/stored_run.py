"""Takes a run's folder and its store, finds the checkpoint to go on from, and leaves both whole at the end."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from polytrain.checkpoint.base import latest
from polytrain.checkpoint.checked import CheckedStore
from polytrain.checkpoint.folders import CheckpointReader, read_checkpoint
from polytrain.checkpoint.snapshot import Snapshot
from polytrain.checkpoint.store import FolderStore
from polytrain.distributed import cluster, sharded_runs
from polytrain.distributed.replicas import on_chief
from polytrain.errors import PolytrainError, warn
from polytrain.loop import snapshots
from polytrain.loop.plan import FitPlan
from polytrain.loop.run import Run
from polytrain.runs import record
from polytrain.runs.folder import METRICS, SCRIPT, RunFolder
from polytrain.state import History, Status
from polytrain.storage.paths import AnyPath
from polytrain.storage.values import decode
from polytrain.storage.writing import with_retries
from polytrain.trackers.files import read_history
from polytrain.utils.background import in_thread
from polytrain.weights import reading

UNFINISHED = "unfinished"
"""The status in the summary of a run that has not said how it ended. It stays true if the run is killed."""


class StoredRun:
    """A `fit` that goes on with a stored run holds its files back until its first step or save."""

    def __init__(self, run: Run, plan: FitPlan) -> None:
        self._run, self._plan, self._state, self._options = run, plan, run.state, plan.options
        self.is_provisional = False
        """On the chief: whether this goes on with a stored run, and has not yet changed it."""
        self._was_cut_off = False

    def open(self) -> tuple[Snapshot, History] | None:
        """The checkpoint to go on from, if any, and the folder's log up to it."""
        run, plan = self._run, self._plan
        if not plan.uses_checkpoints:
            return None
        if not run.strategy.is_sharded or (plan.user_store is not None and self._options.resume is True):
            snapshot, history = on_chief(run.strategy, partial(self._open_on_chief, read_checkpoint))
        else:
            history, snapshot = sharded_runs.read_together(
                run.strategy, partial(snapshots.local_rows, run), lambda read: self._open_on_chief(read)[1]
            )
        if run.checkpoints is not None and run.validates_otherwise(plan):
            run.checkpoints.retention.forget_scores()
        return None if snapshot is None else (snapshot, history)

    def _open_on_chief(self, read: CheckpointReader) -> tuple[Snapshot | None, History]:
        """Refusals come before deletions."""
        run, plan, resume, snapshot = self._run, self._plan, self._options.resume, None
        folder, store, user_store = plan.folder, plan.store, plan.user_store
        if resume and resume is not True:
            snapshot = reading.find_checkpoint(AnyPath.of(resume), read=read)
            snapshots.require_same_run(run, plan, snapshot, os.fspath(resume))
        if user_store is not None:
            self._check_user_store(user_store)
        goes_on = folder is None or self._claim(folder)
        if user_store is not None and self._options.overwrite:
            for step in user_store.steps():
                user_store.delete(step)
        if resume is True and store is not None:
            load = (lambda step: read(store.at(step), True)) if isinstance(store, FolderStore) else store.load
            if snapshot := latest(store.steps(), load):
                location = user_store.name if user_store else str(self._state.trainer.out)
                snapshots.require_same_run(run, plan, snapshot, location)
        self.is_provisional = goes_on and store is not None and bool(store.steps())
        if folder is None:
            return snapshot, []
        if self.is_provisional:
            folder.writer.withheld = folder.path
        folder.take_over_records()
        with folder.reaching():
            folder.store.remove_partial()
        return snapshot, [] if snapshot is None else read_history(folder.path / METRICS, snapshot.step)

    def _check_user_store(self, store: CheckedStore) -> None:
        state, options, last = self._state, self._options, self._run.last_plan
        # Asked from another thread, as saves are made, so that a store that allows only one fails before training.
        if not (steps := in_thread(store.steps).result()) or options.overwrite:
            return
        if last is not None and last.user_store is not None and last.user_store.store is store.store:
            snapshot = latest(steps, store.load)
            is_other = snapshot is not None and snapshot.state.get("run_id", state.run_id) != state.run_id
            if is_other or (steps[-1] > state.step and not options.resume):
                raise _taken_over(str(store))
        elif options.resume is not True:
            raise PolytrainError(
                f"{store} already holds a run, up to step {steps[-1]}. Go on with it with resume=True, replace it with "
                "overwrite=True, or give an empty store."
            )

    def _claim(self, folder: RunFolder) -> bool:
        """Tells whether this goes on with a run that the folder holds."""
        run, last, resume = self._run, self._run.last_plan, self._options.resume
        folder.claim(may_be_restarted=bool(resume) and cluster.may_be_restarted())
        if not folder.holds_run:
            return False
        summary = record.read_summary(folder.root)
        if resume is True:
            _require_same_store(folder, self._plan.user_store, summary)
        resumes_here = resume and (resume is True or AnyPath.of(resume).is_inside(folder.root))
        if (last is not None or resumes_here) and not self._options.overwrite:
            starts = folder.starts()
            if last is not None and starts and starts[-1] not in run.starts:
                is_other = starts[-1].run_id != self._state.run_id
                # A resume in a folder that this Trainer has not used yet is a new Trainer's.
                if not resumes_here or (is_other and last.folder and last.folder.location == folder.location):
                    raise _taken_over(folder.location)
            if resumes_here:
                run.starts.update(starts)
            return True
        failed_at_once = summary.get("status") == Status.FAILED and summary.get("step") == 0
        if not self._options.overwrite and (not failed_at_once or folder.store.steps()):
            raise PolytrainError(
                f"{folder.location} already holds a run. Go on with it with --resume (resume=True), replace it with "
                "--overwrite (overwrite=True), or choose another folder."
            )
        # A run can be repeated by its own copy of the script.
        folder.clear(sparing=SCRIPT if record.script() == (folder.path / SCRIPT).resolve() else None)
        return False

    def note_resumed(self, snapshot: Snapshot) -> None:
        """Settings that no step will use are not the run's. A run that was killed as it ended is still to be closed."""
        if self.is_provisional and self._plan.triggers.is_finished():
            self._state.config = decode(snapshot.state["config"], {})
        if self.is_provisional and self._plan.folder is not None and snapshot.state["is_closing"]:
            status = record.read_summary(self._plan.folder.root).get("status")
            self._was_cut_off = status not in (Status.FINISHED, Status.STOPPED)

    def write_start(self) -> None:
        state = self._state
        if state.folder is not None:
            devices = state.strategy.describe()
            state.run_id = record.write_start(state.folder, state.step, state.run_id, state.config, devices)
            self._run.write_summary(UNFINISHED)
        if state.is_chief and not self.is_provisional:
            self._take_over()

    def commit_if_advanced(self) -> None:
        if self.is_provisional and self._state.step > self._state.first_step:
            self.commit()

    def commit(self) -> None:
        if self.is_provisional:
            self.is_provisional = False
            self._take_over()

    def _take_over(self) -> None:
        """From here on, the stored run is the one that goes on from this `fit`'s first step."""
        folder, first = self._plan.folder, self._state.first_step
        for store in (self._plan.user_store, folder.store if folder else None):
            if store is not None:
                for step in [step for step in store.steps() if step > first]:
                    warn(f"Going on from step {first}, so step {step} is moved to {store.set_aside(step)}.")
        if folder is not None:
            folder.writer.withheld = None
            with folder.reaching():
                with_retries(folder.writer.catch_up)
            self._run.starts.update(folder.starts())

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Surrounds the training, and records in the summary how it ended."""
        try:
            yield
            if self._was_cut_off:
                self.commit()
            on_chief(self._run.strategy, self._run.logger.writer.require_written)
        except BaseException as error:
            with suppress(PolytrainError):  # the run's own error matters more
                self.commit_if_advanced()
            self._run.record_failure(error)
            raise
        self._run.write_summary(self._state.status)
        if self._plan.folder is not None:
            on_chief(self._run.strategy, self._plan.folder.finish)

    def release(self) -> None:
        if self._plan.folder is not None:
            self._plan.folder.release()


def _taken_over(place: str) -> PolytrainError:
    return PolytrainError(
        f"{place} holds another run than this Trainer's, or one that has been trained further. Go on with it in a new "
        "Trainer with resume=True, replace it with overwrite=True, or set trainer.out or trainer.checkpoint elsewhere."
    )


def _require_same_store(folder: RunFolder, user_store: CheckedStore | None, summary: dict[str, object]) -> None:
    """A resume that looked in the wrong store would start afresh, or from another run, and cut the log back."""
    earlier, steps = summary.get("checkpoint_store"), user_store.steps() if user_store else []
    if user_store is not None and folder.store.steps() and not (earlier and steps):
        raise PolytrainError(
            f"{folder.location} keeps its checkpoints in its own folder, and not in {user_store.name}. Leave "
            f"`checkpoint` out, or pass resume={folder.location!r} to go on from them with an empty store."
        )
    was_saved = summary.get("status") not in (UNFINISHED, Status.RUNNING, Status.FAILED)
    if earlier and (user_store is None or (was_saved and not steps)):
        raise PolytrainError(
            f"{folder.location} saved its checkpoints in a store of the class {earlier}, which this Trainer was not "
            "given. Pass that store as `checkpoint`, or start again with overwrite=True."
        )
