"""The Trainer and its loop."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from polytrain.checkpoint.base import Checkpoint
from polytrain.checkpoint.checked import CheckedStore
from polytrain.data.loading.collation import as_pair
from polytrain.data.loading.sources import Source
from polytrain.distributed import watchdog
from polytrain.distributed.progress import tick
from polytrain.distributed.replicas import on_chief, require_weights, share_start
from polytrain.errors import PolytrainError
from polytrain.evaluation import preflight, scoring
from polytrain.evaluation.data_sources import open_data
from polytrain.export.writing import Export
from polytrain.hooks.base import Hook
from polytrain.hooks.guards import HangGuard
from polytrain.integrations.ray import session
from polytrain.integrations.ray.report import RayReport, Start
from polytrain.loop.context import FitOptions, Run
from polytrain.loop.fit import Fit
from polytrain.loop.interrupts import CtrlC
from polytrain.loop.logger import Logger
from polytrain.loop.step_statistics import StepStatistics
from polytrain.loop.stepping import take_step
from polytrain.losses.base import Loss
from polytrain.losses.functions import as_loss, for_model
from polytrain.lr_finder import sweep
from polytrain.lr_finder.curve import LRCurve
from polytrain.metrics.adoption import as_metrics
from polytrain.metrics.base import Metric
from polytrain.metrics.readings import reading_as
from polytrain.native.loading import LoadReport
from polytrain.native.models import NativeModel, adopt, saved_weights
from polytrain.native.optimizers import as_optimizer
from polytrain.runs.record import recorded
from polytrain.scheduling.optimizer_settings import GivenSettings
from polytrain.state import Due, Result, RunState, Status
from polytrain.step import precision_choice
from polytrain.step.capabilities import FullStrategy
from polytrain.step.defaults import choose_strategy, require, set_up
from polytrain.step.model_scope import ModelScope
from polytrain.step.options import Device, Precision
from polytrain.step.program import Program
from polytrain.step.splitting import AUTO, AutoAccumulate
from polytrain.step.strategy import Strategy
from polytrain.storage.paths import Location
from polytrain.trackers.base import Tracker
from polytrain.utils.durations import Duration
from polytrain.utils.tree import Tree
from polytrain.weights import loading
from polytrain_keras.compiled import Compiled


def _train(fit: Fit, strategy: FullStrategy, state: RunState) -> None:
    """The loop."""
    fit.hooks.on_start(state)
    tick()
    _synchronise(fit, state, fit.triggers.at_start())
    while not state.should_stop:
        if (batch := fit.next_batch()) is None:
            if due := fit.without_batch():
                _synchronise(fit, state, due)
            continue
        state.phase = fit.schedule.phase(state.step)
        take_step(strategy, fit.program, batch, fit.schedule.rates(state.step), state.phase)
        fit.feed.advance(batch)
        was_read = fit.hooks.after_step(state, fit.read_device)
        if due := fit.triggers.after_step(was_read):
            _synchronise(fit, state, fit.with_epochs_end(due))
    fit.hooks.on_end(state)


def _synchronise(fit: Fit, state: RunState, due: Due) -> None:
    """A sync point. All replicas reach it at the same step, with the same things due."""
    fit.read_device()
    due = fit.evaluations.collect_scores(due)
    evaluating = due.evaluate and bool(fit.validation)
    if evaluating:
        fit.evaluations.evaluate(due)
        due = fit.triggers.agree(due)
    if evaluating or due.log:
        fit.write_log()
    state.due = fit.evaluations.collect_scores(due) if state.should_stop else due
    fit.hooks.after_sync(state)


class Trainer:
    """Trains, evaluates and runs a model on PyTorch or TensorFlow.

    Args:
        model: A `polytrain.nn` model, a `torch.nn.Module`, a Keras model or a `tf.Module`. With `step`, a dict of them.
        loss: One of `polytrain.losses`, a loss of the model's framework, or a function of `(outputs, targets)` that
            returns a mean over the rows. It may also be a function of `(model, batch)`. Leave it out for a model that
            computes its own loss, or for prediction.
        optimizer: One of `polytrain.optim`, an optimizer of the model's framework, or a `NativeOptimizer`. With
            `step`, a dict with one for each model. It may be left out if you do not call `fit`.
        step: Manual optimization, in place of `loss`. It is a generator of `(models, inputs, targets)`, and each
            `yield name, loss` updates the model of that name.
        metrics: The metrics to evaluate, each under the name that it is logged by. A compiled Keras model supplies its
            own if you give none, and so it does for `loss` and `optimizer`.
        backend: "torch" or "tf". By default it is a native model's own framework, else the variable
            `POLYTRAIN_BACKEND`, else the only framework that is installed, else torch. A torch model is translated for
            "tf", and holds the trained weights afterwards.
        out: The run's folder, or an `s3://` or `gs://` address. It receives the log and the checkpoints. Without it,
            the Trainer writes no files.
        checkpoint: A store of your own for the checkpoints, as `protocols.Checkpoint` describes. It takes the place of
            the folder `checkpoints` in `out`, and also works without `out`.
        seed: Fixes a portable model's initial weights, the order of the data, its augmentation and dropout.
        precision: "fp32", "fp16", "bf16" or "fp64", or a `Precision` with more options. "auto" is "bf16" where that is
            faster, and else "fp32".
        accumulate: The number of micro-batches that each batch is split into, to save memory. The batch size stays.
            "auto" splits it only once memory runs out, and as far as is needed.
        clip_norm: The gradient is scaled down whenever its norm over all parameters is above this.
        strategy: How the work is spread over devices, as a name or a strategy object. "auto" takes the one that fits
            how the process was started.
        device: A name such as "cpu" or "cuda:0", or a `Device` with more options. "auto" prefers an accelerator.
        compile: True uses `torch.compile`, or XLA on TensorFlow. "cuda-graphs" captures torch's steps. False runs
            eagerly on TensorFlow too, which helps in debugging.
        phases: The name and start of each phase of the run, such as `{"classify": 0, "masks": "5ep"}`. A portable
            model reads the current one as `self.phase`.
        hooks: Hooks and trackers. The hooks run in this order, except that `NaNGuard` is first and `Checkpoints` last.
        progress: Whether to show the run's progress, in the terminal or the notebook.

    Examples:
        >>> import numpy as np
        >>> from polytrain import Trainer, losses, nn, optim
        >>> x = np.linspace(-1, 1, 64).reshape(-1, 1)
        >>> trainer = Trainer(nn.Linear(1, 1), loss=losses.MSE(), optimizer=optim.SGD(lr=0.5), progress=False)
        >>> trainer.fit((x, 3 * x), epochs=20).step
        40
        >>> round(trainer.weights()["weight"].item(), 3)
        3.0
    """

    def __init__(
        self,
        model: Any,
        *,
        loss: Loss | Callable[[Tree, Tree], Any] | None = None,
        optimizer: Any = None,
        step: Callable[[Any, Tree, Tree], Any] | None = None,
        metrics: Mapping[str, Metric] | Any = None,
        backend: str | None = None,
        out: Location | None = None,
        checkpoint: Checkpoint | None = None,
        seed: int = 0,
        precision: str | Precision = "fp32",
        accumulate: int | str = 1,
        clip_norm: float | None = None,
        strategy: str | Strategy = "auto",
        device: str | Device = "auto",
        compile: bool | str | None = None,
        phases: Mapping[str, Duration] | None = None,
        hooks: Iterable[Hook | Tracker] = (),
        progress: bool = True,
    ) -> None:
        precision, device = Precision.of(precision), device if isinstance(device, Device) else Device(device)
        model, several = adopt(model), optimizer if isinstance(optimizer, Mapping) else {}
        if precision.name == "auto":
            strategy = choose_strategy(strategy, backend, model)
            precision = precision_choice.resolved(precision, getattr(strategy, "backend", ""), device, model)
        given = Compiled(model, as_loss(loss), optimizer, metrics, precision, compile, step is not None)
        self._compiled, precision, compile = given, given.precision, given.compile
        loss, metrics, optimizer = given.loss, given.metrics, None if several else as_optimizer(given.optimizer)
        self.program = Program(
            model,
            for_model(as_loss(loss), model, optimizer, bool(metrics), step is not None),
            optimizer,
            reading_as(as_loss(loss), as_metrics(metrics)),
            seed,
            precision,
            1 if accumulate == AUTO else accumulate,  # type: ignore[arg-type]
            clip_norm,
            device,
            compile,
            step,
            {name: as_optimizer(own) for name, own in several.items()},
            auto_accumulate=AutoAccumulate() if accumulate == AUTO else None,
        )
        self.out = None if out is None else os.fspath(out)
        self.checkpoint = None if checkpoint is None else CheckedStore(checkpoint).store
        self.phases, self.progress = dict(phases or {}), progress
        self.hooks, self.trackers = _sort_hooks(hooks)
        self.config: dict[str, Any] = {}
        """Written to the run's `config.yaml` and checkpoints, without secrets. If empty, the Trainer's settings are."""
        self.strategy: Any = choose_strategy(strategy, backend, model)
        self._strategy = set_up(self.strategy, self.program, backend)
        watchdog.start(self._strategy)
        if self.program.is_built:
            share_start(self._strategy, self.program)
        self._state = RunState(self, self._strategy, phase=next(iter(self.phases), None))
        self._state.logger = logger = Logger(self._state)
        self._run = Run(
            self._state, logger, StepStatistics(self._strategy, self.program), GivenSettings(self.program)
        )
        self._model_scope = ModelScope(self._strategy, self.program)
        self._last_fit: Fit | None = None
        self._fingerprints: dict[str, Any] | None = None
        """A recipe's, of its samples before any transform, in place of those of the data that `fit` is given."""
        self._example: Tree = None
        self._predicted: preflight.Passed = set()
        self.describe_inputs: Callable[[], tuple[Tree, dict[str, Any]]] = lambda: (self._example, {})
        """Gives `export` a batch of inputs, and facts to record."""
        self._unstable_outputs: Sequence[str] = ()
        self._pipeline: Callable[[Trainer], Any] | None = None

    @classmethod
    def from_run(
        cls, folder: Location, *, backend: str | None = None, recipe: Location | None = None
    ) -> Trainer:
        """Open a run that `polytrain train` made, with its last weights, to evaluate, predict or export.

        Args:
            folder: The run's folder, or one of its checkpoints.
            backend: "torch" or "tf". By default it is the run's own, if that is installed.
            recipe: The file of a Python recipe. You must name it yourself, because opening a run never runs code.
        """
        from polytrain.families.loading import open_run

        script = None if recipe is None else os.fspath(recipe)
        return open_run(os.fspath(folder), recipe=script, overrides={"backend": backend} if backend else {})[1]

    @property
    def backend(self) -> str:
        """The name of the backend in use, such as "torch" or "tf"."""
        return self._strategy.backend

    @property
    def native(self) -> Any:
        """The model as its framework's own object. Reading this puts the model in evaluation mode."""
        model = self.program.model
        return model.root if isinstance(model, NativeModel) and not model.is_built else self._strategy.native

    def fit(
        self,
        data: Any,
        *,
        val: Any = None,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        class_weight: Mapping[int, float] | None = None,
        eval_every: Duration | None = "1ep",
        log_every: Duration = 50,
        checkpoint_every: Duration | None = "1ep",
        resume: bool | Location = False,
        overwrite: bool = False,
    ) -> Result:
        """Train until `epochs` or `steps`, whichever comes first, then evaluate and save.

        Both count from the start of the run, so a second call with a larger number goes on from the first.

        Args:
            data: A tuple `(inputs, targets)` of arrays, a data set with `__len__` and `__getitem__`, or a loader of
                ready batches. A third part is taken for sample weights.
            val: Validation data in any of those forms, or a dict of named data sets.
            epochs: The number of epochs after which to stop.
            steps: The number of updates after which to stop.
            batch_size: The samples in one update, over all replicas and micro-batches. It is 32 by default. A loader
                of ready batches has its own.
            shuffle: Whether each epoch takes the samples in a new order.
            drop_last: Whether to leave out an epoch's last batch if it is short.
            class_weight: By class index, the sample weight that its training labels get. Other classes get 1.
            eval_every: How often to evaluate, in steps or in epochs such as "2ep". None evaluates only at the end.
            log_every: How often to write a line of the log, in steps or epochs.
            checkpoint_every: How often to save, in steps, epochs or a time such as "10min". None saves only at the end.
            resume: True goes on from the run's last checkpoint, or starts afresh if there is none. A path goes on from
                the run or the checkpoint there.
            overwrite: Whether to delete the run that `out` or the checkpoint store already holds. Without this or
                `resume`, such a run is refused.

        Returns:
            The last step, the latest metrics, the log and how the run ended.

        Raises:
            PolytrainError: If the settings or the data cannot be used, or the run fails.
            SystemExit: After a signal such as Ctrl-C or SIGTERM, once the run is saved.
            KeyboardInterrupt: After Ctrl-C in a notebook or with nowhere to save, once the step is whole. Another
                `fit` goes on from there.
        """
        if (ray := self._ray_report()) is not None:
            start = Start(self.out, resume, overwrite)
            self.out, resume, overwrite = ray._start(self._strategy, start, self.checkpoint is not None)
        options = FitOptions(
            epochs, steps, batch_size, eval_every, log_every, checkpoint_every, resume, overwrite, class_weight
        )
        self._compiled.require("fit", self._shards)
        if val is not None:
            self._compiled.require("evaluate")
        drop_last = drop_last or self._strategy.static_shapes
        with (
            CtrlC(self._strategy.processes) as ctrl_c,
            self._watching(self._record_failure),
            self._model_scope.call(training=True),
            self._run.given_settings.fitting(),
        ):
            order = {"shuffle": shuffle, "drop_last": drop_last, "epoch": self._state.epoch}
            paused = self._last_fit and self._last_fit.paused_source(data, options)
            train = paused or self._open(data, "The training data", batch_size, **order)
            named = val if _is_named(val) else {} if val is None else {"val": val}
            validation = {
                name: self._open(part, f"The {name} data", batch_size) for name, part in named.items()
            }
            fit = Fit(self, self._run, train, validation, options, self._last_fit)
            self._example = train.example
            with fit.running(self._last_fit, ctrl_c):
                self._last_fit = fit
                _train(fit, self._strategy, self._state)
        return fit.result()

    def find_lr(
        self,
        data: Any,
        *,
        min_lr: float = 1e-7,
        max_lr: float = 10.0,
        steps: int = 100,
        batch_size: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        class_weight: Mapping[int, float] | None = None,
    ) -> LRCurve:
        """Train at a rising learning rate until the loss explodes, suggest a rate, and undo the training.

        No hook or scheduler runs, and nothing is written. A later `fit` is the same as if this had not been called.

        Args:
            data: The training data, as for `fit`.
            min_lr: The rate of the first step.
            max_lr: The rate of the last step.
            steps: The most steps to take. The rate grows by the same factor at each.
            batch_size: As for `fit`. The best rate depends on it.
            shuffle: As for `fit`.
            drop_last: As for `fit`.
            class_weight: As for `fit`.

        Returns:
            The `rates` and `losses`, and the `suggestion`, which is None if the loss did not fall. Its `save(path)`
            writes a picture of them.

        Raises:
            PolytrainError: If the settings or the data cannot be used, or the optimizer's rate cannot be set.
        """
        if self._last_fit is not None and self._state.status is Status.RUNNING:
            raise PolytrainError(
                "find_lr cannot run in the middle of a fit. Call it before fit, or between two."
            )
        self._compiled.require("fit", self._shards)
        options = sweep.SweepOptions(min_lr, max_lr, steps, batch_size, class_weight)
        order = {"shuffle": shuffle, "drop_last": drop_last or self._strategy.static_shapes}
        opening = partial(self._open, sweep.without_its_pass(data), "The training data", batch_size, **order)
        with CtrlC(self._strategy.processes) as ctrl_c, self._watching():
            return sweep.find(self._state, self._model_scope, opening, options, ctrl_c)

    def _ray_report(self) -> RayReport | None:
        if session.in_train_worker() and not any(isinstance(hook, RayReport) for hook in self.hooks):
            self.hooks.append(RayReport())
        return next((hook for hook in self.hooks if isinstance(hook, RayReport) and hook.enabled), None)

    @property
    def _shards(self) -> int:
        """The micro-batches of a step, over all replicas."""
        return self.program.micro_batches * self._strategy.processes * self._strategy.local_replicas

    def _watching(self, last_words: Callable[[str], None] | None = None) -> AbstractContextManager[None]:
        guard = next((hook for hook in self.hooks if isinstance(hook, HangGuard)), HangGuard())
        return watchdog.watching(self._strategy, last_words, guard._seconds(self.strategy))

    def _record_failure(self, cause: str) -> None:
        if self._last_fit is not None:
            self._last_fit.write_summary(Status.FAILED, error=cause)

    def evaluate(self, data: Any, *, batch_size: int | None = None) -> dict[str, float]:
        """Compute the loss and the metrics, counting each sample once.

        Args:
            data: Inputs and targets, in any form that `fit` takes.
            batch_size: The samples in one batch.

        Returns:
            The numbers by name, such as `{"loss": 0.3, "accuracy": 0.9}`.
        """
        self._compiled.require("evaluate", self._strategy.processes * self._strategy.local_replicas)
        if self.program.loss is None and not self.program.metrics:
            raise PolytrainError(
                "There is nothing to evaluate. Give the Trainer a loss or metrics. For a model that computes its "
                "own loss, pass loss=losses.OwnLoss()."
            )
        with self._watching(), self._model_scope.call():
            require_weights(self._strategy)
            source, phase = self._open(data, "The evaluation data", batch_size), self._state.phase
            check = preflight.try_source(self._strategy, self.program, source, phase, training=False)
            values = scoring.evaluate(self._strategy, self.program, source, phase, check)
        return {key: value for key, value in values.items() if isinstance(value, float)}

    def predict(self, data: Any, *, batch_size: int | None = None) -> Tree:
        """Run the model in evaluation mode.

        Args:
            data: An array, a tuple or dict of several inputs, or a data set or a loader, whose targets are ignored.
            batch_size: The samples in one batch.

        Returns:
            The outputs for all rows as NumPy arrays, in the order of the data. If the samples' outputs differ in
            shape, this is a list with one item for each.
        """
        with self._watching(), self._model_scope.call():
            require(self._strategy, "predict_step")
            self._compiled.require("predict")
            require_weights(self._strategy)
            source = self._open(data, "The data to predict", batch_size, needs_targets=False)
            preflight.try_source(
                self._strategy, self.program, source, self._state.phase, False, self._predicted
            )
            self._example = source.example
            return scoring.predict(self._strategy, self.program, source, self._state.phase)

    def weights(self) -> dict[str, np.ndarray]:
        """Return copies of the parameters and buffers, by name.

        A portable model's have torch's names and axis order on both backends. A native model's are its own.
        """
        with self._model_scope.call():
            require_weights(self._strategy)
            self.program.entries  # noqa: B018  (refuses a model that has no weights yet)
            return saved_weights(self.program.model, self._strategy.weights)

    def load(
        self,
        source: Location | Mapping[str, Any] | Checkpoint,
        strict: bool = True,
        *,
        strip_prefix: str = "",
        add_prefix: str = "",
        best: bool = False,
    ) -> LoadReport:
        """Load weights alone, in the model's own way if it has one. The optimizer and the step stay as they are.

        Args:
            source: A run's folder, one checkpoint, a checkpoint store, a safetensors or torch file, a name on the
                Hugging Face hub, a folder that Transformers' or PEFT's `save_pretrained` wrote, or a dict of arrays.
            strict: Whether it is an error if a weight is missing, unexpected or of another shape. Otherwise such
                weights are left out.
            strip_prefix: Removed from the start of each name in the source.
            add_prefix: Then put in front of each name.
            best: Whether to take a run's best checkpoint in place of its last.

        Returns:
            The names of the weights, as `loaded`, `missing`, `unexpected` and `mismatched`.

        Raises:
            PolytrainError: If no weight fits, or under `strict` if any does not. The model is then unchanged.
        """
        with self._watching(), self._model_scope.call():
            matched, report, phase = loading.load(
                self._strategy, self.program, source, strict, best, strip_prefix, add_prefix
            )
        if phase in self.phases:
            self._state.phase = phase
        if self._last_fit is not None:
            self._last_fit.note_loaded(matched)
        return report

    def export(
        self,
        format: str,
        out: Location,
        *,
        example: Tree = None,
        classes: Sequence[str] | None = None,
        end_to_end: bool = False,
        **facts: Any,
    ) -> None:
        """Write the model as a file that runs without polytrain, for any batch size.

        The file is run and compared with the model before it is put in place.

        Args:
            format: "safetensors", "onnx", "savedmodel" or "tflite".
            out: The path of the file, or of a SavedModel's folder. Only an earlier export is ever replaced.
            example: A batch of inputs, which fixes their other dimensions. By default it is taken from the data that
                `fit` or `predict` last had.
            classes: The names of the classes, for the file's metadata.
            end_to_end: For a Trainer from `from_run`, whether the file takes one image of any size and gives the final
                results. It needs an image recipe, and "onnx" or "savedmodel".
            **facts: More values for the metadata, such as `preprocessing`.
        """
        usual, known = self.describe_inputs()
        example, _ = as_pair(
            (usual if example is None else example, None), self.program.dtype, False, "example"
        )
        facts = recorded(known | facts | {"classes": classes or known.get("classes") or self.program.classes})
        if end_to_end and self._pipeline is None:
            raise PolytrainError(
                "Only a recipe knows how its images are resized. Open its run with Trainer.from_run."
            )
        pipeline = self._pipeline(self) if end_to_end and self._pipeline else None
        job = Export(
            self._strategy,
            self.program,
            self._state.phase,
            format,
            example,
            facts,
            self._unstable_outputs,
            pipeline,
        )
        require_weights(self._strategy)
        with self._model_scope.call(), self.program.preserving_buffers():
            on_chief(self._strategy, lambda: job.write(Path(out).expanduser()))

    def _open(self, data: Any, name: str, batch_size: int | None, **options: Any) -> Source:
        with self._model_scope.building():
            return open_data(self._strategy, self.program, self._state.phase, data, name, batch_size, **options)


def _is_named(val: Any) -> bool:
    """A dict of arrays is one data set, as a model that computes its own loss takes it."""
    return isinstance(val, Mapping) and not (val and all(hasattr(own, "ndim") for own in val.values()))


def _sort_hooks(given: Iterable[Hook | Tracker]) -> tuple[list[Hook], list[Tracker]]:
    items = [given] if isinstance(given, (Hook, Tracker)) else list(given)
    for item in items:
        if not isinstance(item, (Hook, Tracker)):
            raise PolytrainError(f"hooks holds {item!r}. Give instances of polytrain.Hook or trackers.Tracker.")
    hooks = [item for item in items if isinstance(item, Hook)]
    return hooks, [item for item in items if isinstance(item, Tracker)]
