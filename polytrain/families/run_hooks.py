"""The hooks and trackers that a recipe's keys ask for."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from polytrain import hooks, trackers
from polytrain.data import Subset
from polytrain.errors import PolytrainError, require_choice
from polytrain.evaluation.tally import flat_values
from polytrain.families.common import drawing
from polytrain.families.common.predicting import Predictor
from polytrain.families.common.recipe import Recipe
from polytrain.hooks.base import Hook
from polytrain.runs.folder import SPLIT
from polytrain.state import RunState
from polytrain.trackers.base import Tracker


@dataclass(eq=False)
class RecipeStart(Hook):
    """Records the run's split and the files that were skipped, and asks for a first evaluation."""

    recipe: Recipe
    split: bytes | None

    def on_start(self, state: RunState) -> None:
        config = self.recipe.config
        if config.eval.enabled and config.eval.at_start and state.step == 0:
            state.request_evaluation()
        if config.data.damaged == "skip":
            state.log({"data/skipped_files": self.recipe.data.skipped_files})
        if self.split is not None and state.folder is not None:
            state.folder.write(SPLIT, self.split)


class Gallery(Hook):
    """Draws the same samples at every `pictures.every`th evaluation and at the last."""

    def __init__(self, predictor: Predictor) -> None:
        data, options = predictor.data, predictor.config.pictures
        self._samples = Subset(data.for_scoring(data.split("val")), options.count)
        self._predictor, self._every, self._evaluations = predictor, options.every, 0

    def after_eval(self, state: RunState, metrics: Mapping[str, float]) -> None:
        self._evaluations += 1
        if self._evaluations % self._every and not state.should_stop:
            return
        rows = list(self._predictor.outputs(state.trainer.predict, self._samples))
        if state.is_chief:
            state.log_image("val/predictions", drawing.sheet([self._predictor.draw(*row) for row in rows]))

    def state_dict(self) -> dict[str, int]:
        return {"evaluations": self._evaluations}

    def load_state_dict(self, saved: dict[str, int]) -> None:
        self._evaluations = saved["evaluations"]


def score_watchers(recipe: Recipe) -> Iterator[Hook]:
    config, stop = recipe.config, recipe.config.stop
    if not config.eval.enabled and (stop.patience is not None or stop.target is not None):
        raise PolytrainError("stop.patience and stop.target watch a metric. Set eval.enabled=true.")
    if config.eval.enabled and config.pictures.count:
        yield Gallery(recipe.predictor)
    if stop.patience is not None:
        yield hooks.EarlyStopping(recipe.headline, patience=stop.patience)
    if stop.target is not None:
        yield hooks.StopAtTarget(recipe.headline, stop.target)


def guards_and_trackers(recipe: Recipe) -> Iterator[Hook | Tracker]:
    config, names = recipe.config, recipe.config.trackers
    if config.stop.time is not None:
        yield hooks.TimeLimit(config.stop.time)
    if config.hang_timeout is not None:
        yield hooks.HangGuard(config.hang_timeout)
    if config.profile_at is not None:
        yield hooks.Profiler(start=config.profile_at)
    if names.csv:
        yield trackers.CSV()
    for service, project in {"ClearML": names.clearml, "WandB": names.wandb, "MLflow": names.mlflow}.items():
        if project is not None:
            yield getattr(trackers, service)(project)


def checkpoints(recipe: Recipe, scored_splits: Collection[str]) -> hooks.Checkpoints:
    keys = recipe.config.checkpoints
    best = (keys.best or recipe.lifecycle.best or recipe.headline) if keys.keep_best and scored_splits else None
    # A user's hook may log any metric.
    if best is not None and best == keys.best and "/loss/" not in best and not recipe.hooks():
        empty = {name: metric.compute(metric.empty()) for name, metric in recipe.metrics().items()}
        names = ["loss", *flat_values("", empty)]
        require_choice("metric", best, [f"{split}/{name}" for split in scored_splits for name in names])
    kept, phase = keys.model_dump(include={"keep", "keep_every"}), recipe.lifecycle.best_phase
    return hooks.Checkpoints(best=best, phase=phase, keep_best=keys.keep_best or 1, **kept)
