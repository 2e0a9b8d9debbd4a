"""What a hook is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from polytrain.state import Report, RunState
from polytrain.storage.paths import Location
from polytrain.utils.durations import Duration

HookState = dict[str, Any]
"""Numbers, text, NumPy arrays, and lists and dicts of them."""


class AveragedWeights(dict[str, np.ndarray]):
    """Arrays by weight name, which stand in for the trained weights in checkpoints and once `fit` has ended.

    A hook returns them as a value of its `state_dict`, under any key, and `load_state_dict` is given them as a plain
    dict. A resume, or a later `fit`, goes on from the trained weights. To have them evaluated too, swap them in
    yourself in `before_eval`, as `MovingAverage` does.

    Examples:
        >>> class Averaging(Hook):
        ...     mean = {}
        ...     def state_dict(self):
        ...         return {"mean": AveragedWeights(self.mean)}
        ...     def load_state_dict(self, saved):
        ...         self.mean = saved["mean"]
    """


@dataclass(slots=True)
class FitOptions:
    """The arguments of one call of `Trainer.fit`, which a hook's `before_fit` may change.

    `epochs`, `steps`, `batch_size`, `shuffle`, `drop_last`, `class_weight`, `eval_every`, `log_every`, `checkpoint_every`,
    `resume` and `overwrite` are as `fit` describes them.
    """

    epochs: int | None
    steps: int | None
    batch_size: int | None
    shuffle: bool
    drop_last: bool
    class_weight: Mapping[int, float] | None
    eval_every: Duration | None
    log_every: Duration
    checkpoint_every: Duration | None
    resume: bool | Location
    overwrite: bool
    hooks: list[Hook]
    """The hooks of this call alone. At first they are the Trainer's."""


class Hook:
    """The base class of code that runs at fixed points of the training loop, on every replica.

    Override any of its methods, which do nothing by default. Most are given the run's `state`, which tells
    where the run stands and has methods to log, to stop, and to ask for an evaluation or a checkpoint.

    Examples:
        >>> class StopAtThree(hooks.Hook):
        ...     def after_step(self, state, report):
        ...         if state.step == 3:
        ...             state.request_stop("three steps are enough")
        >>> trainer = Trainer(
        ...     nn.Linear(1, 1), loss=losses.MSE(), optimizer=optim.SGD(0.1), hooks=[StopAtThree()], progress=False
        ... )
        >>> trainer.fit((np.ones((8, 1)), np.ones((8, 1))), steps=100, batch_size=1).step
        3
    """

    every: Duration = 1
    """The interval at which `after_step` is called, in steps or in epochs as in `"1ep"`."""

    waits: bool = True
    """Whether `after_step` needs the report of this very step, which makes the host wait for the device. If
    not, it is given the last report that the loop has read.
    """

    runs_after_save: bool = False
    """Whether the hook is called last, once a step's checkpoint has been taken. It can then use `state.wait_for_save`."""

    def before_fit(self, state: RunState, options: FitOptions) -> None:
        """Is called before each `fit` opens its data or its folder. It may change `options` and `state.trainer.out`."""

    def on_start(self, state: RunState) -> None:
        """Is called at the start of each `fit`, after any checkpoint has been restored."""

    def after_step(self, state: RunState, report: Report) -> None:
        """Is called after a step, as often as `every` says. `report` holds the step's loss and learning rate."""

    def before_eval(self, state: RunState) -> None:
        """Is called before each evaluation that `fit` makes."""

    def cancel_eval(self, state: RunState) -> None:
        """Is called in place of `after_eval` when a signal cuts the evaluation short.

        The run is saved next, so this should undo what `before_eval` did. Unless it is overridden, the weights
        and the hook's `state_dict` are put back as they were.
        """

    def after_eval(self, state: RunState, metrics: Mapping[str, float]) -> None:
        """Is called after each evaluation that `fit` makes, with its `metrics` under keys such as `val/loss`.

        Metrics that are computed in the background are not among them yet. Use `after_score` for those.
        """

    def after_score(self, state: RunState, step: int, metrics: Mapping[str, float]) -> None:
        """Is called once all scores of an evaluation are known.

        That is right after `after_eval`, or later if a metric is computed in the background.

        Args:
            state: Where the run stands now.
            step: The step that was evaluated.
            metrics: The latest value of each logged key, as of that step.
        """

    def before_log(self, state: RunState) -> None:
        """Is called before a line of the log is written. This is the moment to add to it with `state.log`."""

    def after_sync(self, state: RunState) -> None:
        """Is called before the first step, and after each step at which the host has read results from the
        device.

        Any evaluation and logging of that step have been done by then.
        """

    def on_end(self, state: RunState) -> None:
        """Is called at the end of each `fit`, unless it failed."""

    def close(self) -> None:
        """Is called last, however the run ended. Release here what `on_start` acquired."""

    def state_dict(self) -> HookState:
        """Returns the state to keep in checkpoints: numbers, text, NumPy arrays, and lists and dicts of them.

        A value that is an `AveragedWeights` stands in for the model's own weights in the run's result.
        """
        return {}

    def load_state_dict(self, saved: HookState) -> None:
        """Restores the state from `saved`, which is what `state_dict` once returned."""
