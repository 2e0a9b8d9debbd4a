"""Makes a Trainer and its data from a recipe."""

import hashlib
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from polytrain import backends, hooks, nn, trackers
from polytrain.data import Loader, Sample, Subset, Transformed
from polytrain.data.io import files
from polytrain.data.loading import fingerprints
from polytrain.data.loading.collation import Reader
from polytrain.data.loading.plan import BatchPlan
from polytrain.data.transforms.images import resize
from polytrain.distributed import cluster
from polytrain.distributed.replicas import on_chief, require_same
from polytrain.errors import PolytrainError, require_choice, warn
from polytrain.evaluation.scoring import flat_values
from polytrain.families.common import drawing, outputs, settings
from polytrain.families.common.end_to_end import ImagePipeline
from polytrain.families.common.recipe import Recipe
from polytrain.families.splits import opening
from polytrain.hooks.base import Hook
from polytrain.nn.layers import BatchNorm
from polytrain.nn.module import walk
from polytrain.nn.translated import Translated
from polytrain.runs.folder import SPLIT, RunFolder
from polytrain.state import Result, RunState
from polytrain.step.options import Device, Precision
from polytrain.trackers.base import Tracker
from polytrain.trainer import Trainer
from polytrain.utils.tree import Tree

_SHEET_SAMPLES = 12
_NETWORK_KEYS = (
    *(
        "effort",
        "model.",
        "augment.crop",
        "augment.flips",
        "eval.window",
        "loss.box_weight",
        "loss.softmax_weight",
    ),
    *(f"data.{key}" for key in ("size", "stretch", "side", "frames", "interval", "spacing", "window")),
    *(f"data.{key}" for key in ("pixels", "dtype", "mean", "std")),
)
_TRIED_SIZES = (150, 211), (701, 530)


class _EvaluateFirst(Hook):
    def on_start(self, state: RunState) -> None:
        if state.step == 0:
            state.request_evaluation()


class _Note(Hook):
    def __init__(self, values: dict[str, float]) -> None:
        self.values = values

    def on_start(self, state: RunState) -> None:
        state.log(self.values)


class _RecordSplit(Hook):
    def __init__(self, content: bytes) -> None:
        self.content = content

    def on_start(self, state: RunState) -> None:
        if state.out is not None:
            state.logger.folder.write(SPLIT, self.content)


class _Unchanged(Reader):
    def __init__(self, samples: Any) -> None:
        self._samples, self.length = samples, len(samples)

    def probe(self, index: int, seed: int) -> Tree:
        sample = self._samples[index]
        parts = sample.image, sample.label, sample.mask, sample.boxes, sample.box_labels
        return tuple(np.asarray(part) for part in parts if part is not None)


def make_trainer(recipe: Recipe, network: nn.Module, **options: Any) -> Trainer:
    """A Trainer that can evaluate and predict. `options` go to its constructor."""
    config = recipe.config
    arguments = {
        **{
            key: getattr(config, key)
            for key in ("backend", "seed", "accumulate", "clip_norm", "strategy", "compile")
        },
        "precision": Precision.of(config.precision, config.loss_scale),
        "phases": recipe.phases(),
        "device": Device(
            config.device, tf32=config.tf32, deterministic=config.deterministic, threads=config.threads
        ),
        **options,
    }
    if sharding := config.fsdp.model_dump(exclude_defaults=True):
        if arguments["strategy"] == "fsdp":
            adapter: Any = backends.adapters()[backends.choose(arguments["backend"])]
            arguments["strategy"] = type(adapter.strategy("fsdp"))(**sharding)
        elif "optimizer" in options:
            warn(f"fsdp.{next(iter(sharding))} has no effect without strategy=fsdp.")
    trainer = Trainer(network, loss=recipe.loss(), metrics=recipe.metrics(), **arguments)
    config.backend = trainer.backend
    if config.precision == "auto":
        config.precision = trainer.program.precision.name
    trainer.config = {"recipe": recipe.name, **({"script": recipe.script} if recipe.script else {})}
    trainer.config |= config.model_dump(mode="json")
    trainer.describe_inputs = partial(deployment, recipe)
    trainer._unstable_outputs, trainer._pipeline = recipe.unstable_outputs, partial(_tried_pipeline, recipe)
    return trainer


def deployment(recipe: Recipe, size: Sequence[int] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
    """A batch that shows an exported network its input, and the facts that go with it."""
    facts: dict[str, Any] = {
        "recipe": recipe.name,
        "classes": recipe.classes,
        "preprocessing": recipe.preprocessing(),
    }
    if recipe.config.effort is not None:
        # Without its run, a file of weights says nothing else of the network that a plan chose.
        facts["settings"] = network_settings(settings.flat(recipe.config.model_dump(mode="json")))
    if summary := recipe.kept_split.summary():
        facts["split"] = summary
    return recipe.example(size)[None], facts


def network_settings(values: settings.Settings) -> settings.Settings:
    """Those of the dotted keys that describe the network and its input."""
    return {key: own for key, own in values.items() if key.startswith(_NETWORK_KEYS)}


def _tried_pipeline(recipe: Recipe, trainer: Trainer) -> ImagePipeline:
    """With what the run finds in a few pictures, by which the export is checked."""
    pipeline, bands, rng = recipe.pipeline(), recipe.bands, np.random.default_rng(0)
    pictures = [rng.integers(256, size=(6, 8, pipeline.bands)).astype(np.float32)]
    if bands is not None:
        pictures = [(pictures[0] / 64 - 2) * np.array(bands.std) + np.array(bands.mean)]
    if recipe.config.data.root is not None and Path(recipe.config.data.root).exists():
        with suppress(PolytrainError, IndexError, AttributeError), warnings.catch_warnings(action="ignore"):
            pictures.append(
                (files.read_bands if bands else files.read_image)(recipe.split("val").image_file(0))
            )
    for size in _TRIED_SIZES:
        image = resize(Sample(pictures[-1].astype(np.float32)), *size).image.astype(pipeline.dtype)
        found = recipe.predict_images(trainer, [bands.standardised(image) if bands else image])
        pipeline.trials.append((image, found[0]))
    return pipeline


def _loader(recipe: Recipe, dataset: Any, **options: Any) -> Loader:
    return Loader(dataset, workers=recipe.workers, processes=recipe.config.data.processes, **options)


def _plain(recipe: Recipe, samples: Any) -> Transformed:
    return Transformed(samples, recipe.transform(training=False), recipe.targets)


def _scored(recipe: Recipe, samples: Any) -> Loader:
    batch_size = recipe.config.eval.batch_size or recipe.config.batch_size
    return _loader(recipe, _plain(recipe, samples), batch_size=batch_size, windows=recipe.windows)


def validation_data(recipe: Recipe) -> Loader:
    samples = recipe.split("val")
    options = recipe.config.eval
    if not len(samples):
        raise PolytrainError("There are no validation samples. Add some, or set eval.enabled=false.")
    if options.max_batches is not None:
        count = options.max_batches * (options.batch_size or recipe.config.batch_size)
        return _scored(recipe, Subset(recipe.for_scoring(samples), count))
    recipe.scan(samples)
    return _scored(recipe, recipe.for_scoring(samples))


def score_best(recipe: Recipe, trainer: Trainer, result: Result, out: str) -> tuple[int, dict[str, float]]:
    """The step of a run's best checkpoint, and its scores on all of the validation data."""
    step = next(hook.best_step for hook in trainer.hooks if isinstance(hook, hooks.Checkpoints))
    if step not in (None, result.step):
        trainer.load(out, best=True)
    elif recipe.config.eval.max_batches is None:
        return result.step, {key: value for key, value in result.metrics.items() if key.startswith("val/")}
    scores = trainer.evaluate(_scored(recipe, recipe.for_scoring(recipe.split("val"))))
    return result.step if step is None else step, {f"val/{key}": value for key, value in scores.items()}


class Training:
    """All that one run of a recipe needs. Making it checks the data, and loads no framework."""

    was_idle = False
    """Whether `run` resumed a run, took no step, and so left it as it was."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, config = recipe, recipe.config
        recipe._make_plan()
        recipe.check_training_data()
        samples = recipe.split("train")
        weights = recipe.label_counts.balanced_weights() if config.data.balanced else None
        if config.data.on_device and not config.data.synthetic:
            raise PolytrainError("data.on_device repeats one batch, for timing. Use it with data.synthetic=64.")
        # Schedules and phases count epochs, so a resumed run's stay as long as they were.
        length = recipe.kept_split.epoch_length or len(samples)
        if length != len(samples):
            warn(f"An epoch stays {length} samples long, drawn from the {len(samples)} that there are now.")
        augmented = Transformed(
            recipe._training_samples, recipe.transform(training=True), recipe.targets, weights, length
        )
        self.data = _loader(
            recipe, augmented, on_device=config.data.on_device, epoch_parts=config.data.epoch_parts
        )
        self.validation = {}
        if config.eval.enabled:
            self.validation["val"] = validation_data(recipe)
            if config.eval.train_samples:
                self.validation["train_eval"] = _scored(
                    recipe, Subset(recipe.for_scoring(samples), config.eval.train_samples)
                )
        network = recipe.portable_network()
        self.network = nn.sync_batch_norm(network) if config.sync_batch_norm else network
        self.drop_last = any(
            (isinstance(part, BatchNorm) and not part.frozen)
            or (isinstance(part, Translated) and part.has_batch_norm)
            for _, part in walk(self.network)
        )
        if config.batch_size > length:
            warn(f"batch_size is lowered from {config.batch_size} to the {length} training samples.")
            config.batch_size = length
        self.plan = BatchPlan(
            length,
            config.batch_size,
            config.seed,
            drop_last=self.drop_last,
            parts=config.data.epoch_parts,
        )

    def trainer(self, *, load_start: bool = True, **options: Any) -> Trainer:
        config = self.recipe.config
        # `steps` can end a run before its schedule does, and lengthens the schedule only to go past it.
        length = max(config.epochs * self.plan.steps_per_epoch, config.steps or 0)
        optimizer = self.recipe.optimizer(self.network, length)
        trainer = make_trainer(self.recipe, self.network, optimizer=optimizer, **options)
        if load_start:
            self._load_start(trainer)
        return trainer

    def run(self, out: str, *, resume: bool = False, overwrite: bool = False) -> Result:
        config = self.recipe.config
        record, samples = self._record()
        trainer = self.trainer(out=out, hooks=self._hooks(record), load_start=False)
        if trainer.strategy.processes > 1:
            # A machine that cannot see the run's folder would split changed data in its own way.
            require_same(trainer.strategy, {"the data's files and split": samples})
        if not (resume and on_chief(trainer.strategy, lambda: RunFolder(out).store.steps())):
            self._load_start(trainer)
            self.recipe._start_head(trainer, partial(_scored, self.recipe))
        # A run with a record of its split knows its files by that.
        trainer._fingerprints = {} if record is not None or config.data.synthetic else self._fingerprints()
        result = trainer.fit(
            self.data,
            val=self.validation,
            epochs=config.epochs if config.steps is None else None,
            steps=config.steps,
            batch_size=config.batch_size,
            drop_last=self.drop_last,
            eval_every=config.eval.every,
            log_every=config.log_every,
            checkpoint_every=config.checkpoint_every,
            resume=resume,
            overwrite=overwrite,
        )
        fit = trainer._last_fit
        self.was_idle = on_chief(trainer.strategy, lambda: bool(fit and fit.is_provisional))
        if not self.was_idle:
            self.recipe.finish(trainer, result, out)
        return result

    def _fingerprints(self) -> dict[str, Any]:
        """Of the samples as they are read, since a resume may change their size and augmentation."""
        splits = {"": "train"} | ({"val": "val"} if self.validation else {})
        return {name: fingerprints.of(_Unchanged(self.recipe.split(split))) for name, split in splits.items()}

    def _record(self) -> tuple[bytes | None, str]:
        """The run's `split.json`, and a digest of its samples."""
        recipe, samples = self.recipe, hashlib.sha256()
        with opening.reading(recipe.config.data, recipe.account):
            record = None if recipe.config.data.synthetic else recipe.kept_split.record(self.plan.length)
        for entry in record.entries if record and cluster.detect().size > 1 else ():
            samples.update(f"{entry.side} {entry.content}\n".encode())
        return None if record is None else record.to_bytes(), samples.hexdigest()[:16]

    def save_sheet(self, path: Path) -> None:
        """Augmented samples, as training will see them."""
        dataset, rng = self.data.data, np.random.default_rng(self.recipe.config.seed)
        indices = np.resize(dataset.order(rng), _SHEET_SAMPLES).tolist()
        outputs.save_sheet(path, drawing.sheet([self.recipe.draw(*dataset.sample(i, rng)) for i in indices]))

    def _load_start(self, trainer: Trainer) -> None:
        config = self.recipe.config
        if config.weights is not None:
            report = trainer.load(config.weights, strict=False)
            # A new head, or a backbone alone, is usual.
            if len(report.loaded) < len(report.mismatched) + min(len(report.missing), len(report.unexpected)):
                raise PolytrainError(
                    f"Most of the weights in {config.weights} do not fit this network ({report}). Give the model keys "
                    "that they were trained with, or leave weights out."
                )
            if report.missing or report.unexpected or report.mismatched:
                warn(f"Of the weights in {config.weights}: {report}.")
        elif config.pretrained:
            self.recipe.load_pretrained(trainer)

    def _hooks(self, record: bytes | None = None) -> list[Hook | Tracker]:
        recipe, config = self.recipe, self.recipe.config
        chosen: list[Hook | Tracker] = [hooks.Throughput(), *self._evaluation_hooks()]
        chosen += [*recipe.own_hooks(self.plan.steps_per_epoch), *recipe.hooks()]
        if config.data.damaged == "skip":
            chosen.append(_Note({"data/skipped_files": recipe.skipped_files}))
        if record is not None:
            chosen.append(_RecordSplit(record))
        if config.stop.time is not None:
            chosen.append(hooks.TimeLimit(config.stop.time))
        if config.hang_timeout is not None:
            chosen.append(hooks.HangGuard(config.hang_timeout))
        if config.profile_at is not None:
            chosen.append(hooks.Profiler(start=config.profile_at))
        if config.trackers.csv:
            chosen.append(trackers.CSV())
        if config.trackers.clearml is not None:
            chosen.append(trackers.ClearML(config.trackers.clearml))
        if config.trackers.wandb is not None:
            chosen.append(trackers.WandB(config.trackers.wandb))
        if config.trackers.mlflow is not None:
            chosen.append(trackers.MLflow(config.trackers.mlflow))
        kept = config.checkpoints
        best = (kept.best or recipe.best or recipe.headline) if kept.keep_best and self.validation else None
        if best is not None and kept.best is not None and not recipe.hooks():
            self._require_metric(best)
        options = {"keep": kept.keep, "keep_best": kept.keep_best or 1, "keep_every": kept.keep_every}
        return [*chosen, hooks.Checkpoints(best=best, phase=recipe.best_phase, **options)]

    def _require_metric(self, key: str) -> None:
        empty = {name: metric.compute(metric.empty()) for name, metric in self.recipe.metrics().items()}
        known = [f"{split}/{name}" for split in self.validation for name in ["loss", *flat_values("", empty)]]
        if "/loss/" not in key:
            require_choice("metric", key, known)

    def _evaluation_hooks(self) -> list[Hook]:
        recipe, config = self.recipe, self.recipe.config
        chosen: list[Hook] = []
        if config.eval.average_decay is not None:
            chosen.append(hooks.MovingAverage(config.eval.average_decay))
        if not self.validation:
            if config.stop.patience is not None or config.stop.target is not None:
                raise PolytrainError("stop.patience and stop.target watch a metric. Set eval.enabled=true.")
            return chosen
        if self.drop_last and (batches := config.eval.precise_batch_norm):
            chosen.append(hooks.PreciseBatchNorm(self.data, batch_size=config.batch_size, batches=batches))
        if config.eval.at_start:
            chosen.append(_EvaluateFirst())
        if config.pictures.count:
            shown = _plain(recipe, Subset(recipe.for_scoring(recipe.split("val")), config.pictures.count))
            chosen.append(drawing.Gallery(recipe, shown, config.pictures.every))
        if config.stop.patience is not None:
            chosen.append(hooks.EarlyStopping(recipe.headline, patience=config.stop.patience))
        if config.stop.target is not None:
            chosen.append(hooks.StopAtTarget(recipe.headline, config.stop.target))
        return chosen
