"""Puts the hooks that the loop needs among the given ones."""

from polytrain.errors import PolytrainError
from polytrain.hooks.base import Hook
from polytrain.hooks.checkpoints import Checkpoints
from polytrain.hooks.guards import NaNGuard
from polytrain.hooks.internal import LoaderPlace, Scheduling, StepGenerators
from polytrain.hooks.runner import HookRunner, find
from polytrain.loop.divergence import DivergenceCheck
from polytrain.loop.plan import FitPlan
from polytrain.loop.run import Run
from polytrain.loop.saving import Saver
from polytrain.loop.stored_run import StoredRun
from polytrain.loop.validation import Evaluations
from polytrain.native.models import interface_of
from polytrain.native.optimizers import NativeOptimizer
from polytrain.scheduling.schedule_check import RunLength, ScheduleCheck


def assemble_hooks(
    run: Run, plan: FitPlan, runner: HookRunner, evaluations: Evaluations, stored: StoredRun
) -> list[Hook]:
    """All hooks of a `fit`, in the order in which they are called."""
    given, train = plan.options.hooks, plan.train
    interface_of(run.program.model).is_watched = plan.has_user_hooks
    guard, checkpoints = find(given, NaNGuard) or NaNGuard(), find(given, Checkpoints)
    optimizers = [part.optimizer for part in run.program.parts.values()]
    natives = [optimizer for optimizer in optimizers if isinstance(optimizer, NativeOptimizer)]

    hooks: list[Hook] = (
        [] if guard.patience is None else [DivergenceCheck(guard.patience, run.statistics, train)]
    )
    hooks += [Scheduling(native) for native in natives if native.scheduler]
    hooks += [hook for hook in given if hook is not checkpoints and not hook.runs_after_save]
    hooks.append(evaluations)
    if run.state.step == 0:
        check = ScheduleCheck(optimizers, plan.options.epochs)
        if (steps := plan.triggers.last_step()) is None:
            hooks.append(check)
        else:
            check.run(RunLength(steps, train.steps_per_epoch))
    if (place := LoaderPlace.of(train)) is not None:
        hooks.append(place)
    if plan.uses_checkpoints and (generators := train.reading.step_generators()):
        hooks.append(StepGenerators(generators, train.reading))
    if plan.store is not None:
        checkpoints = checkpoints or run.checkpoints or Checkpoints()
        hooks += [checkpoints, Saver(run, plan, runner, evaluations, stored, checkpoints)]
    elif checkpoints is not None:
        raise PolytrainError(
            "The Checkpoints hook has nowhere to write. Give the Trainer an `out` folder or a `checkpoint` store."
        )
    return hooks + [hook for hook in given if hook.runs_after_save]
