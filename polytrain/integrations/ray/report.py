"""Ties a run to Ray Train or Ray Tune."""

from polytrain.distributed import progress
from polytrain.distributed.replicas import on_chief
from polytrain.errors import PolytrainError
from polytrain.hooks.base import FitOptions, Hook
from polytrain.hooks.checkpoints import Checkpoints
from polytrain.integrations.ray.session import Session, open_session
from polytrain.state import RunState


class RayReport(Hook):
    """Reports each evaluation and each checkpoint to Ray, and resumes the run when Ray starts it again.

    A Trainer in a Ray Train worker has this hook unasked. In a plain Ray Tune trial, pass it yourself. A Trainer
    without `out` then writes its run to Ray's folder.

    Args:
        enabled: With False, the Trainer has nothing to do with Ray but for joining its processes.

    Examples:
        >>> hook = RayReport()
    """

    runs_after_save = True

    def __init__(self, *, enabled: bool = True) -> None:
        self.enabled = enabled
        self._session: Session | None = None
        self._is_in_rays_folder = False

    def before_fit(self, state: RunState, options: FitOptions) -> None:
        if not self.enabled:
            options.hooks.remove(self)
            return
        if self._session is None:  # a later fit of the same Trainer just goes on
            self._join(state, options)
        # Ray may refer to checkpoints in its own folder, so long as it alone deletes them.
        has_policy = any(isinstance(hook, Checkpoints) for hook in options.hooks)
        self._reports_in_place = self._is_in_rays_folder and not has_policy
        if self._reports_in_place:
            options.hooks.append(Checkpoints(keep=None))

    def _join(self, state: RunState, options: FitOptions) -> None:
        if (session := open_session()) is None:
            raise PolytrainError(
                "RayReport works in a Ray Train worker or a Ray Tune trial. Leave it out here."
            )
        self._session, trainer = session, state.trainer
        resume: bool | str | None
        if has_no_place := trainer.out is None and trainer.checkpoint is None:
            trainer.out, self._is_in_rays_folder = session.default_out(), session.keeps_run
        if has_no_place and not session.keeps_run:
            resume = session.given_checkpoint()
        else:
            resume = on_chief(state.strategy, session.was_started)
        if resume:
            options.resume, options.overwrite = resume, False

    def on_start(self, state: RunState) -> None:
        assert self._session is not None
        self._reported = state.step if state.wait_for_save() else None
        if state.is_chief:
            self._session.note_start()

    def after_sync(self, state: RunState) -> None:
        if not state.should_stop:
            self.on_end(state)

    def on_end(self, state: RunState) -> None:
        """Ray wants a call from every worker, and a checkpoint that is whole."""
        assert self._session is not None
        if is_saved := state.step != self._reported and state.wait_for_save():
            self._reported = state.step
        elif state.evaluated_step != state.step:
            return
        metrics = state.metrics | {"step": state.step, "epoch": state.epoch}
        with progress.excused():
            if not is_saved or state.folder is None or state.trainer.checkpoint is not None:
                self._session.report(metrics)
            elif self._reports_in_place:
                self._session.report_in_place(metrics, state.folder.store.at(state.step))
            else:
                self._session.report_copy(metrics, state.folder.store.at(state.step))
