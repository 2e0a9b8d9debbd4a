"""Ties a run to Ray Train or Ray Tune."""

from typing import Any, NamedTuple

from polytrain.checkpoint.store import FolderStore
from polytrain.distributed import progress
from polytrain.distributed.replicas import on_chief
from polytrain.errors import PolytrainError
from polytrain.hooks.base import Hook
from polytrain.hooks.checkpoints import Checkpoints
from polytrain.integrations.ray import session as ray_session
from polytrain.state import RunState
from polytrain.step.capabilities import FullStrategy


class Start(NamedTuple):
    out: str | None
    resume: Any
    overwrite: bool


class RayReport(Hook):
    """Reports each evaluation and each checkpoint to Ray, and resumes the run when Ray starts it again.

    A Trainer in a Ray Train worker has this hook unasked. In a plain Ray Tune trial, pass it yourself. A Trainer
    without `out` then writes its run to Ray's folder.

    Args:
        enabled: With False, the Trainer has nothing to do with Ray but for joining its processes.

    Examples:
        >>> hook = RayReport()
    """

    def __init__(self, *, enabled: bool = True) -> None:
        self.enabled = enabled
        self._session: ray_session.Session | None = None
        self._is_in_rays_folder = False

    def _start(self, strategy: FullStrategy, given: Start, has_store: bool) -> Start:
        """Where and how a `fit` starts. A later one of the same Trainer just goes on."""
        if self._session is not None:
            return given
        if (session := ray_session.open_session()) is None:
            raise PolytrainError(
                "RayReport works in a Ray Train worker or a Ray Tune trial. Leave it out here."
            )
        self._session, start = session, given
        if given.out is None and not has_store:
            start, self._is_in_rays_folder = given._replace(out=session.default_out()), session.keeps_run
            if not session.keeps_run:
                checkpoint = session.given_checkpoint()
                return start._replace(resume=checkpoint, overwrite=False) if checkpoint else start
        return (
            start._replace(resume=True, overwrite=False) if on_chief(strategy, session.was_started) else start
        )

    def _attach(self, checkpoints: Checkpoints | None, store: object, is_in_place: bool) -> None:
        self._checkpoints, self._store, self._is_in_place = checkpoints, store, is_in_place

    def on_start(self, state: RunState) -> None:
        assert self._session is not None
        self._reported: int | None = self._saved_step()
        if state.is_chief:
            self._session.note_start()

    def _saved_step(self) -> int | None:
        return None if self._checkpoints is None else self._checkpoints._saved_step

    def after_sync(self, state: RunState) -> None:
        if not state.should_stop:
            self._report(state)

    def on_end(self, state: RunState) -> None:
        self._report(state)

    def _report(self, state: RunState) -> None:
        """Ray wants a call from every worker, and a checkpoint that is whole."""
        assert self._session is not None
        is_saved = self._saved_step() == state.step != self._reported
        if not is_saved and state.evaluated_step != state.step:
            return
        if is_saved and self._checkpoints is not None:
            self._reported = state.step
            self._checkpoints._finish_saving(state)
        metrics = state.metrics | {"step": state.step, "epoch": state.epoch}
        with progress.patience():
            if not (is_saved and state.is_chief and isinstance(self._store, FolderStore)):
                self._session.report(metrics)
            elif self._is_in_place:
                self._session.report_in_place(metrics, self._store, state.step)
            else:
                self._session.report_copy(metrics, self._store, state.step)
