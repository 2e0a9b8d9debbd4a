"""The Trainer and its loop."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from polytrain import backends, evaluation
from polytrain.data.plan import Layout
from polytrain.data.sources import Reading, Source, open_source
from polytrain.distributed import watchdog
from polytrain.distributed.replicas import on_chief, share_start
from polytrain.errors import PolytrainError
from polytrain.fitting import Fit, FitOptions
from polytrain.hardware import Device, Precision
from polytrain.hooks.dispatch import sort_hooks
from polytrain.ledger import Ledger
from polytrain.logbook import Logbook
from polytrain.losses.base import Loss, as_loss
from polytrain.native.keras import KerasModel
from polytrain.native.losses import WithPenalty
from polytrain.native.models import NativeModel, adopt
from polytrain.native.optimizers import as_optimizer
from polytrain.program import Program
from polytrain.protocols import Hook, Metric, Strategy, Tracker
from polytrain.runs.places import Location
from polytrain.state import Result, RunState

if TYPE_CHECKING:
    import numpy as np

    from polytrain.checkpoint.weights import LoadReport
    from polytrain.durations import Duration
    from polytrain.tree import Tree


def _train(fit: Fit, strategy: Strategy, state: RunState) -> None:
    """The loop."""
    fit.hooks.on_start(state)
    _attend(fit, state, fit.agenda.at_start())
    while not state.should_stop:
        batch = fit.next_batch()
        state.phase = fit.timetable.phase(state.step)
        strategy.train_step(batch, fit.timetable.rates(state.step), state.phase)
        state.advance(batch)
        was_read = fit.hooks.after_step(state, fit.read_device)
        if due := fit.agenda.after_step(was_read):
            _attend(fit, state, due)
    fit.hooks.on_end(state)


def _attend(fit: Fit, state: RunState, due: dict[str, Any]) -> None:
    """A sync point. All replicas reach it at the same step, with the same things due."""
    fit.read_device()
    due = fit.collect_scores(due)
    evaluating = "evaluate" in due and bool(fit.validation)
    if evaluating:
        fit.evaluate()
        due = fit.agenda.agree(due)
    if evaluating or "log" in due:
        fit.write_log()
    fit.due = fit.collect_scores(due) if state.should_stop else due
    fit.hooks.after_sync(state)


class Trainer:
    """Trains, evaluates and runs a model on the framework that `backend` names.

    `model`, `loss` and `optimizer` are polytrain's own, or those of torch or Keras. `step` takes the place of `loss`
    where several models have an optimizer each.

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
        metrics: Mapping[str, Metric] | None = None,
        backend: str | None = None,
        out: Location | None = None,
        seed: int = 0,
        precision: str | Precision = "fp32",
        accumulate: int = 1,
        clip_norm: float | None = None,
        strategy: str | Strategy = "auto",
        device: str | Device = "auto",
        compile: bool | str | None = None,
        phases: Mapping[str, Duration] | None = None,
        hooks: Iterable[Hook | Tracker] = (),
        progress: bool = True,
    ) -> None:
        precision, device = Precision.of(precision), device if isinstance(device, Device) else Device(device)
        model, loss, several = adopt(model), as_loss(loss), optimizer if isinstance(optimizer, Mapping) else {}
        self.program = Program(
            model,
            WithPenalty(loss, model) if loss is not None and isinstance(model, KerasModel) else loss,
            None if several else as_optimizer(optimizer),
            metrics or {},
            seed,
            precision,
            accumulate,
            clip_norm,
            device,
            compile,
            step,
            {name: as_optimizer(own) for name, own in several.items()},
        )
        self.out = None if out is None else os.fspath(out)
        self.phases, self.progress = dict(phases or {}), progress
        self.hooks, self.trackers = sort_hooks(hooks)
        self.config: dict[str, Any] = {}
        """Written to the run's `config.yaml` and checkpoints. While it is empty, the Trainer's settings are."""
        self.strategy = backends.choose_strategy(strategy, backend, model)
        self.strategy.setup(self.program)
        watchdog.start(self.strategy)
        if self.program.is_built:
            share_start(self.strategy, self.program)
        self._state = RunState(self, phase=next(iter(self.phases), None))
        self._state.logbook = Logbook(self._state)
        self._ledger = Ledger(self.strategy)
        self._last_fit: Fit | None = None
        self._example: Tree = None
        self.describe_inputs: Callable[[], tuple[Tree, dict[str, Any]]] = lambda: (self._example, {})
        """Gives `export` a batch of inputs, and facts to record."""

    @classmethod
    def from_run(
        cls, folder: Location, *, backend: str | None = None, recipe: Location | None = None
    ) -> Trainer:
        """Open a recipe's run, with its last weights. A run of a Python recipe needs its file as `recipe`."""
        from polytrain.families.loading import open_run

        script = None if recipe is None else os.fspath(recipe)
        return open_run(os.fspath(folder), recipe=script, overrides={"backend": backend} if backend else {})[1]

    @property
    def backend(self) -> str:
        return self.strategy.backend

    @property
    def native(self) -> Any:
        """The built model, or the native one that was given. It is in evaluation mode outside `fit`."""
        model = self.program.model
        return model.root if isinstance(model, NativeModel) and not model.is_built else self.strategy.native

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
        eval_every: Duration | None = "1ep",
        log_every: Duration = 50,
        checkpoint_every: Duration | None = "1ep",
        resume: bool | Location = False,
        overwrite: bool = False,
    ) -> Result:
        """Train until `epochs` or `steps`, whichever comes first, both counted from the run's start.

        `batch_size` is all the samples of one update, 32 by default. `val` is data, or a dict of named data sets.
        With `eval_every` or `checkpoint_every` None, only the end of the run is evaluated or saved.
        """
        options = FitOptions(
            epochs, steps, batch_size, eval_every, log_every, checkpoint_every, resume, overwrite
        )
        drop_last = drop_last or self.strategy.static_shapes
        with watchdog.watching(self.strategy, self._record_failure):
            train = self._open(data, "The training data", batch_size, shuffle=shuffle, drop_last=drop_last)
            named = val if isinstance(val, Mapping) else {} if val is None else {"val": val}
            validation = {
                name: self._open(part, f"The {name} data", batch_size) for name, part in named.items()
            }
            fit = Fit(self, self._state, self._ledger, train, validation, options, self._last_fit)
            self._example = train.example
            with fit.running():
                self._last_fit = fit
                _train(fit, self.strategy, self._state)
        return fit.result()

    def _record_failure(self, cause: str) -> None:
        if self._last_fit is not None:
            self._last_fit.write_summary("failed", error=cause)

    def evaluate(self, data: Any, *, batch_size: int | None = None) -> dict[str, float]:
        """The loss and the metrics over `data`."""
        if self.program.loss is None and not self.program.metrics:
            raise PolytrainError("There is nothing to evaluate. Give the Trainer a loss or metrics.")
        with watchdog.watching(self.strategy):
            source, phase = self._open(data, "The evaluation data", batch_size), self._state.phase
            check = evaluation.preflight(self.strategy, self.program, source, phase, training=False)
            values = evaluation.evaluate(self.strategy, self.program, source, phase, check)
        return {key: value for key, value in values.items() if isinstance(value, float)}

    def predict(self, data: Any, *, batch_size: int | None = None) -> Tree:
        """The model's outputs in NumPy, for arrays of inputs, a data set or a loader."""
        with watchdog.watching(self.strategy):
            source = self._open(data, "The data to predict", batch_size, needs_targets=False)
            evaluation.preflight(self.strategy, self.program, source, self._state.phase, training=False)
            self._example = source.example
            return evaluation.predict(self.strategy, self.program, source, self._state.phase)

    def weights(self) -> dict[str, np.ndarray]:
        """Copies of the parameters and buffers, with torch's names and axis order unless the model is native."""
        return self.strategy.weights(list(self.program.entries))

    def load(
        self,
        source: Location | Mapping[str, Any],
        strict: bool = True,
        *,
        strip_prefix: str = "",
        add_prefix: str = "",
        best: bool = False,
    ) -> LoadReport:
        """Load weights alone: from a run, a checkpoint, a safetensors or torch file, a hub name or a dict.

        Unless `strict`, weights that are missing, unexpected or of another shape are left out and reported.
        From a run, `best` takes the best checkpoint in place of the last.
        """
        from polytrain.checkpoint import weights

        with watchdog.watching(self.strategy):
            found = on_chief(self.strategy, lambda: weights.read(source, best))
            matched, report = weights.match(found, self.program.entries, strict, strip_prefix, add_prefix)
        self.strategy.set_weights(matched)
        if found.phase in self.phases:
            self._state.phase = found.phase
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
        **facts: Any,
    ) -> None:
        """Write the model as "safetensors", "onnx" or "savedmodel", with a free batch size.

        `example` is a batch of inputs, by default the last that `fit` or `predict` had. `classes` and any other
        keywords, such as `preprocessing`, are recorded in the file.
        """
        from polytrain import exporting
        from polytrain.data.readers import as_pair
        from polytrain.runs.record import classes_of, plain

        usual, known = self.describe_inputs()
        example = as_pair((usual if example is None else example, None), self.program.dtype, False, "example")[
            0
        ]
        facts = plain(known | facts | {"classes": classes or known.get("classes") or classes_of(self.program)})
        arguments = (
            self.strategy,
            self.program,
            self._state.phase,
            format,
            Path(out).expanduser(),
            example,
            facts,
        )
        on_chief(self.strategy, lambda: exporting.export(*arguments))

    def _open(self, data: Any, name: str, batch_size: int | None, **options: Any) -> Source:
        strategy, program = self.strategy, self.program
        layout = Layout(program.accumulate, strategy.rank, strategy.processes, strategy.local_replicas)
        source = open_source(data, Reading(name, layout, program.seed, program.dtype, batch_size, **options))
        if not program.is_built and (shard := source.first_shard(training=False)):
            strategy.build_for(shard.inputs)
            share_start(strategy, program)
        return source
