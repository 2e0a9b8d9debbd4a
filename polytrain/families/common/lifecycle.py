"""What a family adds to the course of a run: its first weights, its phases and hooks, and what follows its end."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from polytrain import nn
from polytrain.distributed.replicas import on_chief
from polytrain.errors import PolytrainError, listing
from polytrain.families import backbones
from polytrain.families.common.config import Config, ImageConfig
from polytrain.families.common.data import RecipeData
from polytrain.hooks.base import Hook
from polytrain.nn.translated import Translated
from polytrain.state import Result
from polytrain.trainer import Trainer
from polytrain.utils.durations import Duration
from polytrain.weights import reading


@dataclass
class Lifecycle:
    config: Config
    data: RecipeData

    best: ClassVar[str | None] = None
    """The metric that picks the best checkpoint, where that is not the recipe's headline."""
    best_phase: ClassVar[str | None] = None

    def phases(self) -> dict[str, Duration]:
        return {}

    def hooks(self, steps_per_epoch: int) -> list[Hook]:
        """Those that the family's keys ask for."""
        return []

    def load_pretrained(self, trainer: Trainer, network: nn.Module, source: bool | str) -> None:
        backbone = None if isinstance(network, Translated) else getattr(network, "backbone", None)
        if isinstance(backbone, backbones.TimmBackbone):
            trainer.load(backbone.pretrained(source), strict=False, add_prefix="backbone.")
        elif backbone is not None and isinstance(source, str):
            _load_backbone(trainer, backbone, source)
        elif backbone is not None and isinstance(self.config, ImageConfig):
            _load_backbone(trainer, backbone, backbones.hub_name(self.config.model.backbone))

    def start(self, trainer: Trainer) -> None:
        """Before the first step of a new run, once its first weights are loaded."""

    def finish(self, trainer: Trainer, result: Result, out: str) -> None:
        """After a run that did not fail, on every replica."""


def _load_backbone(trainer: Trainer, backbone: backbones.ResNet, source: str) -> None:
    def with_fitted_stem() -> dict[str, np.ndarray]:
        arrays, name = reading.read(source).arrays, backbone.stem_kernel
        is_rgb = name in arrays and arrays[name].shape[1] == 3
        return arrays | ({name: backbones.for_bands(arrays[name], bands)} if is_rgb else {})

    bands = getattr(backbone, "bands", None) or 3
    try:
        weights = source if bands == 3 else on_chief(trainer.strategy, with_fitted_stem)
        report = trainer.load(weights, strict=False, add_prefix="backbone.")
    except PolytrainError as error:
        raise PolytrainError(f"pretrained: {error} To train from scratch, set pretrained=false.") from None
    if odd := [name for name in [*report.mismatched, *report.missing] if name.startswith("backbone.")]:
        raise PolytrainError(
            f"The weights of {source} do not fit {listing(odd)}. Set model.backbone and model.width to those that they "
            "were trained with, give other weights, or set pretrained=false."
        )
