"""What one call of `fit` was given, checked and resolved."""

import os
from collections.abc import Mapping

from polytrain.checkpoint.base import Checkpoint
from polytrain.checkpoint.checked import CheckedStore
from polytrain.data.loading.source import BatchSource
from polytrain.distributed.replicas import require_same
from polytrain.errors import PolytrainError, require_count, warn
from polytrain.hooks.base import FitOptions
from polytrain.loop.triggers import Triggers
from polytrain.native.models import interface_of
from polytrain.runs.folder import RunFolder
from polytrain.scheduling.schedule import StepSchedule
from polytrain.state import Fingerprints, RunState
from polytrain.step.splitting import AUTO
from polytrain.utils.origins import is_polytrains

_ENDLESS_CHECKPOINT_EVERY = "10min"
_INTERVALS = ("epochs", "steps", "eval_every", "log_every", "checkpoint_every")


def check_options(options: FitOptions) -> None:
    if options.epochs is None and options.steps is None:
        raise PolytrainError("fit does not know where to stop. Pass epochs or steps.")
    for name, value in (("epochs", options.epochs), ("steps", options.steps)):
        if value is not None:
            require_count(name, value, minimum=0)
    if options.resume and not isinstance(options.resume, (bool, str, os.PathLike)):
        raise PolytrainError(
            f"resume is {options.resume!r}. Give True or a path, and give a store to the Trainer as `checkpoint`."
        )
    if options.resume and options.overwrite:
        raise PolytrainError("resume goes on with a run and overwrite discards it. Choose one.")


class FitPlan:
    """The data, the places to save to, the rate of each step, and what is due when."""

    def __init__(
        self, state: RunState, options: FitOptions, train: BatchSource, validation: Mapping[str, BatchSource]
    ) -> None:
        trainer, strategy = state.trainer, state.strategy
        self._state, self.options, self.train, self.validation = state, options, train, validation
        self.sources = {"": train, **validation}
        self.folder = None if trainer.out is None else RunFolder(trainer.out)
        self.user_store = None if trainer.checkpoint is None else CheckedStore(trainer.checkpoint)
        self.store: Checkpoint | None = self.user_store or (self.folder.store if self.folder else None)
        self.uses_checkpoints = self.store is not None or bool(options.resume)
        self.has_user_hooks = not all(map(is_polytrains, options.hooks))
        self.fingerprints: Fingerprints = {}
        self._require_trainable()
        checkpoint_every = options.checkpoint_every if self.store else None
        self._check_epochs_end(train)
        train.agree_on_epochs()
        if train.is_endless and str(checkpoint_every).endswith("ep"):
            checkpoint_every = _ENDLESS_CHECKPOINT_EVERY
        self.identity = {"seed": trainer.program.seed, **train.identity()}
        """What a resume must keep."""
        if strategy.processes > 1:
            self._require_agreement()
        state.steps_per_epoch = train.steps_per_epoch
        self.schedule = StepSchedule(
            trainer.program, strategy, trainer.phases, train.steps_per_epoch, train.batch_size
        )
        self.triggers = Triggers(state, options, options.eval_every if validation else None, checkpoint_every)

    def _require_trainable(self) -> None:
        program = self._state.trainer.program
        if program.step is None and (program.loss is None or program.optimizer is None):
            raise PolytrainError(
                "fit needs a loss and an optimizer. Pass both to the Trainer, or compile a Keras model."
            )
        if not program.groups:
            raise PolytrainError("The model has no parameter to train: it has none, or all are frozen.")
        if self.options.resume is True and self.store is None:
            raise PolytrainError(
                "resume=True goes on from `out` or `checkpoint`, and neither is set. Set one, or give resume a path."
            )

    def _check_epochs_end(self, train: BatchSource) -> None:
        if self.options.steps is None:
            train.require_end("Say where to stop with steps in place of epochs.")
            if train.loader is self._state.swept_iterator:
                raise PolytrainError(
                    f"{train.reading.name} is an iterator whose first batches find_lr has taken. Make it again."
                )
        if train.is_endless and self.validation and str(self.options.eval_every).endswith("ep"):
            warn(
                "The training data is endless, so no epoch ends, and only the last step is evaluated. Give eval_every a "
                "number of steps."
            )

    def _require_agreement(self) -> None:
        """Processes that differ in these would wait for each other at different steps."""
        options, program = self.options, self._state.trainer.program
        settings = {key: getattr(options, key) for key in (*_INTERVALS, "batch_size", "overwrite")} | {
            "class_weight": str(options.class_weight),
            "val": list(self.validation),
            "hooks": [(type(hook).__name__, hook.every) for hook in options.hooks],
            "having an out": self.folder is not None,
            "having a checkpoint store": self.user_store is not None,
            "accumulate": AUTO if program.auto_accumulate else program.accumulate,
        }
        require_same(self._state.strategy, self.identity | settings)

    def config(self) -> dict[str, object]:
        """The configuration of a run that no recipe made."""
        trainer, program = self._state.trainer, self._state.trainer.program
        return {
            "model": type(interface_of(program.model).root).__name__,
            "loss": type(program.loss).__name__,
            "optimizer": repr(program.optimizer or program.optimizers),
            "backend": self._state.strategy.backend,
            "precision": program.precision.name,
            "accumulate": AUTO if program.auto_accumulate else program.accumulate,
            "clip_norm": program.clip_norm,
            "compile": program.compile,
            **{key: getattr(self.options, key) for key in _INTERVALS},
            **{key.replace(" ", "_"): value for key, value in self.identity.items()},
            "phases": trainer.phases,
            **({"classes": program.classes} if program.classes else {}),
        }
