"""The Trainer. Its loop is in `loop/fit.py`.

Each method imports the parts that it uses, which keeps the import of this module quick.
"""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from polytrain.errors import PolytrainError

if TYPE_CHECKING:
    import numpy as np

    from polytrain.checkpoint.base import Checkpoint
    from polytrain.evaluation import preflight
    from polytrain.export.pipeline import Pipeline
    from polytrain.hooks.base import Hook
    from polytrain.losses.base import Loss
    from polytrain.lr_finder.curve import LRCurve
    from polytrain.metrics.base import Metric
    from polytrain.native.weights import LoadReport
    from polytrain.state import Fingerprints, Result
    from polytrain.step.options import Device, Precision
    from polytrain.step.strategies.protocol import Strategy
    from polytrain.storage.paths import Location
    from polytrain.trackers.base import Tracker
    from polytrain.utils.durations import Duration
    from polytrain.utils.tree import Tree


@dataclass
class DataDescription:
    """What a recipe knows of its data, beyond the batches that the Trainer sees."""

    inputs: Callable[[], tuple[Tree, dict[str, Any]]] | None = None
    """Gives `export` a batch of inputs, and facts to record."""
    pipeline: Callable[[Trainer], Pipeline] | None = None
    """Gives the steps round the network, for an export from end to end."""
    unstable_outputs: Sequence[str] = ()
    """Those that rounding may reorder, which an export's check leaves out."""
    fingerprints: Fingerprints | None = None
    """Of the samples before any transform, in place of those of the data that `fit` is given."""
    sample_names: Callable[[], Sequence[str]] | None = None
    """Gives those of the training samples, such as their files, for an error that points to some."""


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
        hooks: Hooks and trackers. The hooks run in this order, and before a step's checkpoint is taken.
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

    strategy: Any
    """As it was given or chosen. `state.strategy` also has defaults for the members that it lacks."""

    def __init__(
        self,
        model: object,
        *,
        loss: Loss | Callable[[Tree, Tree], Tree] | None = None,
        optimizer: object = None,
        step: Callable[[Tree, Tree, Tree], Iterable[tuple[str, Tree]]] | None = None,
        metrics: Mapping[str, Metric] | object = None,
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
        from polytrain.checkpoint.checked import CheckedStore
        from polytrain.loop.run import Run
        from polytrain.step.program.assembly import assemble
        from polytrain.step.strategies.defaults import set_up

        self.program, self.strategy = assemble(
            model,
            loss=loss,
            optimizer=optimizer,
            step=step,
            metrics=metrics,
            backend=backend,
            seed=seed,
            precision=precision,
            accumulate=accumulate,
            clip_norm=clip_norm,
            strategy=strategy,
            device=device,
            compile=compile,
        )
        self.out = None if out is None else os.fspath(out)
        self.checkpoint = None if checkpoint is None else CheckedStore(checkpoint).store
        self.phases, self.progress = dict(phases or {}), progress
        self.hooks, self.trackers = _hooks_and_trackers(hooks)
        self.config: dict[str, Any] = {}
        """Written to the run's `config.yaml` and checkpoints, without secrets. If empty, the Trainer's settings are."""
        self.description = DataDescription()
        self._strategy = set_up(self.strategy, self.program, backend)
        self._run = Run(self, self._strategy)
        self.state = self._run.state
        """Where the run stands, as hooks see it."""
        self._predicted: preflight.Passed = set()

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
        # By name, as the recipes are built on this class.
        open_run = pkgutil.resolve_name("polytrain.families.loading:open_run")
        script = None if recipe is None else os.fspath(recipe)
        return open_run(os.fspath(folder), recipe=script, overrides={"backend": backend} if backend else {})[1]

    @property
    def backend(self) -> str:
        """The name of the backend in use, such as "torch" or "tf"."""
        return self._strategy.backend

    @property
    def native(self) -> Any:
        """The model as its framework's own object. Reading this puts the model in evaluation mode."""
        from polytrain.native.models import interface_of

        model = interface_of(self.program.model)
        return model.root if model.is_native and not model.is_built else self._strategy.native

    def fit(
        self,
        data: object,
        *,
        val: object = None,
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
        from polytrain.distributed import environments
        from polytrain.hooks.base import FitOptions
        from polytrain.loop.fit import fit

        for hook in _hooks_and_trackers(environments.current().hooks())[0]:
            if not any(isinstance(given, type(hook)) for given in self.hooks):
                self.hooks.append(hook)
        sampling = batch_size, shuffle, drop_last, class_weight
        intervals = eval_every, log_every, checkpoint_every
        options = FitOptions(epochs, steps, *sampling, *intervals, resume, overwrite, list(self.hooks))
        return fit(self._run, data, val, options, self.trackers)

    def find_lr(
        self,
        data: object,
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
        from polytrain.data.sources import unstarted
        from polytrain.loop.interrupts import CtrlC
        from polytrain.lr_finder import sweep

        run = self._run
        if run.last_plan is not None and self.state.status == "running":
            raise PolytrainError(
                "find_lr cannot run in the middle of a fit. Call it before fit, or between two."
            )
        self.program.conventions.require("fit", self.program.micro_batches * run.replicas)
        options = sweep.SweepOptions(min_lr, max_lr, steps, batch_size, class_weight)
        order = {"shuffle": shuffle, "drop_last": drop_last or self._strategy.static_shapes}
        open_data = partial(run.open_data, unstarted(data), "The training data", batch_size, **order)
        with CtrlC(self._strategy.processes) as ctrl_c, run.watching(self.hooks):
            return sweep.find(self.state, run.model_scope, open_data, options, ctrl_c)

    def evaluate(self, data: object, *, batch_size: int | None = None) -> dict[str, float]:
        """Compute the loss and the metrics, counting each sample once.

        Args:
            data: Inputs and targets, in any form that `fit` takes.
            batch_size: The samples in one batch.

        Returns:
            The numbers by name, such as `{"loss": 0.3, "accuracy": 0.9}`.
        """
        from polytrain.evaluation import preflight, scoring

        run, strategy, phase = self._run, self._strategy, self.state.phase
        self.program.conventions.require("evaluate", run.replicas)
        if self.program.loss is None and not self.program.metrics:
            raise PolytrainError(
                "There is nothing to evaluate. Give the Trainer a loss or metrics. For a model that computes its "
                "own loss, pass loss=losses.OwnLoss()."
            )
        with run.watching(self.hooks), run.model_scope.call():
            strategy.initialise()
            source = run.open_data(data, "The evaluation data", batch_size)
            check = preflight.try_source(strategy, self.program, source, phase, training=False)
            values = scoring.evaluate(strategy, self.program, source, phase, check)
        return {key: value for key, value in values.items() if isinstance(value, float)}

    def predict(self, data: object, *, batch_size: int | None = None) -> Tree:
        """Run the model in evaluation mode.

        Args:
            data: An array, a tuple or dict of several inputs, or a data set or a loader, whose targets are ignored.
            batch_size: The samples in one batch.

        Returns:
            The outputs for all rows as NumPy arrays, in the order of the data. If the samples' outputs differ in
            shape, this is a list with one item for each.
        """
        from polytrain.evaluation import predictions, preflight
        from polytrain.step.strategies.defaults import require

        run, strategy, phase = self._run, self._strategy, self.state.phase
        with run.watching(self.hooks), run.model_scope.call():
            require(strategy, "predict_step")
            self.program.conventions.require("predict")
            strategy.initialise()
            source = run.open_data(data, "The data to predict", batch_size, needs_targets=False)
            preflight.try_source(strategy, self.program, source, phase, False, self._predicted)
            run.example = source.example
            return predictions.predict(strategy, self.program, source, phase)

    def weights(self) -> dict[str, np.ndarray]:
        """Return copies of the parameters and buffers, by name.

        A portable model's have torch's names and axis order on both backends. A native model's are its own.
        """
        from polytrain.native.models import interface_of

        with self._run.model_scope.call():
            self._strategy.initialise()
            self.program.entries  # noqa: B018  (refuses a model that has no weights yet)
            return interface_of(self.program.model).saved_weights(self._strategy.weights)

    def load(
        self,
        source: Location | Mapping[str, Tree] | Checkpoint,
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
        from polytrain.weights import loading

        with self._run.watching(self.hooks), self._run.model_scope.call():
            matched, report, phase = loading.load(
                self._strategy, self.program, source, strict, best, strip_prefix, add_prefix
            )
        if phase in self.phases:
            self.state.phase = phase
        self._run.note_loaded(matched)
        return report

    def export(
        self,
        format: str,
        out: Location,
        *,
        example: Tree = None,
        classes: Sequence[str] | None = None,
        end_to_end: bool = False,
        **facts: object,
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
        from polytrain.data.loading.collation import as_pair
        from polytrain.distributed.replicas import on_chief
        from polytrain.export.writing import Export
        from polytrain.runs.record import recorded

        strategy, program, described = self._strategy, self.program, self.description
        usual, known = described.inputs() if described.inputs else (self._run.example, {})
        example, _ = as_pair((usual if example is None else example, None), program.dtype, False, "example")
        facts = recorded(known | facts | {"classes": classes or known.get("classes") or program.classes})
        if end_to_end and described.pipeline is None:
            raise PolytrainError(
                "Only a recipe knows how its images are resized. Open its run with Trainer.from_run."
            )
        pipeline = described.pipeline(self) if end_to_end and described.pipeline else None
        job = Export(
            strategy, program, self.state.phase, format, example, facts, described.unstable_outputs, pipeline
        )
        strategy.initialise()
        with self._run.model_scope.call(), program.preserving_buffers():
            on_chief(strategy, lambda: job.write(Path(out).expanduser()))


def _hooks_and_trackers(given: Iterable[object]) -> tuple[list[Hook], list[Tracker]]:
    from polytrain.hooks.base import Hook
    from polytrain.trackers.base import Tracker

    listed = [given] if isinstance(given, (Hook, Tracker)) else list(given)
    for hook in listed:
        if not isinstance(hook, (Hook, Tracker)):
            raise PolytrainError(f"hooks holds {hook!r}. Give instances of polytrain.Hook or trackers.Tracker.")
    hooks = [hook for hook in listed if isinstance(hook, Hook)]
    return hooks, [tracker for tracker in listed if isinstance(tracker, Tracker)]
