"""Makes a Trainer and its data from a recipe."""

import hashlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from polytrain import backends, hooks, nn
from polytrain.data import Loader, Subset, Transformed
from polytrain.data.indexed.plan import BatchPlan
from polytrain.data.loading import fingerprints
from polytrain.data.samples import SampleSet
from polytrain.distributed.replicas import on_chief, require_same
from polytrain.errors import PolytrainError, warn
from polytrain.families import deployment, run_hooks
from polytrain.families.common import drawing, outputs
from polytrain.families.common.data import RecipeData, evaluation_loader
from polytrain.families.common.optimizers import make_optimizer
from polytrain.families.common.recipe import Recipe
from polytrain.hooks.base import Hook
from polytrain.nn.layers import BatchNorm
from polytrain.nn.module import walk
from polytrain.nn.translated import Translated
from polytrain.runs.folder import RunFolder
from polytrain.state import Result
from polytrain.step.options import Device, Precision
from polytrain.trackers.base import Tracker
from polytrain.trainer import DataDescription, Trainer
from polytrain.utils.tree import Tree

_SHEET_SAMPLES = 12


def portable_network(recipe: Recipe) -> nn.Module:
    return network if isinstance(network := recipe.network(), nn.Module) else nn.from_torch(network)


def make_trainer(recipe: Recipe, network: nn.Module, **options: Any) -> Trainer:
    """A Trainer that can evaluate and predict. `options` go to its constructor."""
    config = recipe.config
    arguments = {
        **config.model_dump(include={"backend", "seed", "accumulate", "clip_norm", "strategy", "compile"}),
        "precision": Precision.of(config.precision, config.loss_scale),
        "phases": recipe.lifecycle.phases(),
        "device": Device(config.device, **config.model_dump(include={"tf32", "deterministic", "threads"})),
        **options,
    }
    if sharding := config.fsdp.model_dump(exclude_defaults=True):
        if arguments["strategy"] == "fsdp":
            backend = backends.adapters()[backends.choose(arguments["backend"])]
            arguments["strategy"] = type(backend.strategy("fsdp"))(**sharding)
        elif "optimizer" in options:
            warn(f"fsdp.{next(iter(sharding))} has no effect without strategy=fsdp.")
    trainer = Trainer(network, loss=recipe.loss(), metrics=recipe.metrics(), **arguments)
    config.backend = trainer.backend
    if config.precision == "auto":
        config.precision = trainer.program.precision.name
    trainer.config = {"recipe": recipe.name, **({"script": recipe.script} if recipe.script else {})}
    trainer.config |= config.model_dump(mode="json")
    trainer.description = DataDescription(
        inputs=partial(deployment.example_and_facts, recipe),
        pipeline=partial(deployment.tried_pipeline, recipe),
        unstable_outputs=recipe.predictor.unstable_outputs,
    )
    return trainer


def validation_data(data: RecipeData) -> Loader:
    samples, options = data.split("val"), data.config.eval
    if not len(samples):
        raise PolytrainError("There are no validation samples. Add some, or set eval.enabled=false.")
    if options.max_batches is not None:
        count = options.max_batches * (options.batch_size or data.config.batch_size)
        return evaluation_loader(data, Subset(data.for_scoring(samples), count))
    data.scan(samples)
    return evaluation_loader(data, data.for_scoring(samples))


class Training:
    """All that one run of a recipe needs. Making it plans the run and checks the data, and loads no framework."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, config, data = recipe, recipe.config, recipe.data
        recipe.planner.plan()
        recipe.planner.check()
        samples = data.split("train")
        if config.data.on_device and not config.data.synthetic:
            raise PolytrainError("data.on_device repeats one batch, for timing. Use it with data.synthetic=64.")
        # Schedules and phases count epochs, so a resumed run's stay as long as they were.
        length = data.kept_split.epoch_length or len(samples)
        if length != len(samples):
            warn(f"An epoch stays {length} samples long, drawn from the {len(samples)} that there are now.")
        weights = data.label_counts.balanced_weights() if config.data.balanced else None
        augmented = Transformed(data.training_samples, recipe.transform(True), data.targets, weights, length)
        options = config.data.model_dump(include={"processes", "on_device", "epoch_parts"})
        self.data = Loader(augmented, workers=data.workers, **options)
        self.validation = {"val": validation_data(data)} if config.eval.enabled else {}
        if config.eval.enabled and config.eval.train_samples:
            some = Subset(data.for_scoring(samples), config.eval.train_samples)
            self.validation["train_eval"] = evaluation_loader(data, some)
        network = portable_network(recipe)
        self.network = nn.sync_batch_norm(network) if config.sync_batch_norm else network
        self.drop_last = any(
            not part.frozen if isinstance(part, BatchNorm) else part.has_batch_norm
            for _, part in walk(self.network)
            if isinstance(part, (BatchNorm, Translated))
        )
        if config.batch_size > length:
            warn(f"batch_size is lowered from {config.batch_size} to the {length} training samples.")
            config.batch_size = length
        parts = config.data.epoch_parts
        self.plan = BatchPlan(length, config.batch_size, config.seed, drop_last=self.drop_last, parts=parts)

    @property
    def batching(self) -> dict[str, Any]:
        """The arguments of `fit` that say how `data` is batched."""
        return {"batch_size": self.plan.batch_size, "drop_last": self.drop_last}

    def trainer(self, *, load_start: bool = True, **options: Any) -> Trainer:
        config = self.recipe.config
        # `steps` can end a run before its schedule does, and lengthens the schedule only to go past it.
        schedule = self.recipe.schedule(max(config.epochs * self.plan.steps_per_epoch, config.steps or 0))
        optimizer = make_optimizer(config.optimizer, self.network, schedule)
        trainer = make_trainer(self.recipe, self.network, optimizer=optimizer, **options)
        trainer.description.sample_names = self.recipe.data.split("train").names
        if load_start:
            self._load_start(trainer)
        return trainer

    def run(self, out: str, *, resume: bool = False, overwrite: bool = False) -> Result:
        config, data = self.recipe.config, self.recipe.data
        record = None if config.data.synthetic else data.kept_split.record(self.plan.length)
        chosen = list(self._hooks(None if record is None else record.to_bytes()))
        trainer = self.trainer(out=out, hooks=chosen, load_start=False)
        if trainer.strategy.processes > 1:
            # A machine that cannot see the run's folder would split changed data in its own way.
            listed = "".join(f"{entry.side} {entry.content}\n" for entry in (record.entries if record else ()))
            digest = hashlib.sha256(listed.encode()).hexdigest()[:16]
            require_same(trainer.strategy, {"the data's files and split": digest})
        if not (resume and on_chief(trainer.strategy, lambda: RunFolder(out).store.steps())):
            self._load_start(trainer)
            self.recipe.lifecycle.start(trainer)
        # A run with a record of its split knows its files by that.
        splits = {} if record is not None or config.data.synthetic else {"": "train", "val": "val"}
        trainer.description.fingerprints = {
            name: _fingerprint(data.split(split))
            for name, split in splits.items()
            if split == "train" or self.validation
        }
        result = trainer.fit(
            self.data,
            val=self.validation,
            epochs=config.epochs if config.steps is None else None,
            eval_every=config.eval.every,
            resume=resume,
            overwrite=overwrite,
            **config.model_dump(include={"steps", "log_every", "checkpoint_every"}),
            **self.batching,
        )
        if not result.was_idle:
            self.recipe.lifecycle.finish(trainer, result, out)
        return result

    def save_sheet(self, path: Path) -> None:
        """Augmented samples, as training will see them."""
        dataset, rng = self.data.data, np.random.default_rng(self.recipe.config.seed)
        indices = np.resize(dataset.order(rng), _SHEET_SAMPLES).tolist()
        tiles = [self.recipe.predictor.draw(*dataset.sample(index, rng)) for index in indices]
        outputs.save_sheet(path, drawing.sheet(tiles))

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
            self.recipe.lifecycle.load_pretrained(trainer, self.network, config.pretrained)

    def _hooks(self, split: bytes | None) -> Iterator[Hook | Tracker]:
        recipe, options = self.recipe, self.recipe.config.eval
        yield from (hooks.Throughput(), run_hooks.RecipeStart(recipe, split))
        if options.average_decay is not None:
            yield hooks.MovingAverage(options.average_decay)
        if options.enabled and self.drop_last and (batches := options.precise_batch_norm):
            yield hooks.PreciseBatchNorm(self.data, batch_size=self.plan.batch_size, batches=batches)
        yield from run_hooks.score_watchers(recipe)
        yield from (*recipe.lifecycle.hooks(self.plan.steps_per_epoch), *recipe.hooks())
        yield from (*run_hooks.guards_and_trackers(recipe), run_hooks.checkpoints(recipe, self.validation))


def _fingerprint(samples: SampleSet) -> fingerprints.Fingerprint | None:
    """Of the samples as they are read, since a resume may change their size and augmentation."""

    def read(index: int, seed: int) -> Tree:
        sample = samples[index]
        parts = sample.image, sample.label, sample.mask, sample.boxes, sample.box_labels
        return tuple(np.asarray(part) for part in parts if part is not None)

    return fingerprints.of_samples(read, range(len(samples)))
