"""The recipes `volume` and `knee-vnet`."""

from typing import Any, ClassVar

import numpy as np

from polytrain import losses, metrics, nn
from polytrain.data import Volumes, transforms
from polytrain.data.samples import Sample, SampleSet, Transform
from polytrain.data.transforms import volumes
from polytrain.errors import PolytrainError, listing
from polytrain.families.common.recipe import Recipe
from polytrain.families.volume.config import VolumeConfig
from polytrain.families.volume.data import VolumeData
from polytrain.families.volume.network import VNet, middle_slice
from polytrain.families.volume.planning import VolumePlanner
from polytrain.families.volume.predicting import VolumePredictor
from polytrain.families.volume.results_file import ScoringLifecycle
from polytrain.metrics.base import Metric


class Volume(Recipe):
    """The recipe `volume`, which plans a V-Net that segments its volumes."""

    name = "volume"
    headline = "val/dice"
    splits = ("train", "val", "test")
    config: VolumeConfig
    data: VolumeData
    Config = VolumeConfig
    Data = VolumeData
    Planner = VolumePlanner
    Predictor = VolumePredictor
    Lifecycle = ScoringLifecycle
    defaults: ClassVar[dict[str, Any]] = {
        "effort": "default",
        "epochs": 25,
        "batch_size": 2,
        "pretrained": False,
        "log_every": 200,
        "schedule.name": "polynomial",
        "optimizer.weight_decay": 0.05,
        "eval.batch_size": 1,
    }

    def dataset(self, split: str) -> SampleSet:
        data, root = self.config.data, self.data.root
        options = data.model_dump(include={"classes", "fold", "val_share", "ignore_index"})
        found = Volumes(
            root, split, preparation=data.preparation(), cache_bytes=data.cache_gb * 2**30, **options
        )
        if found.modalities and data.modalities and data.modalities != found.modalities:
            raise PolytrainError(
                f"{root} has the modalities {listing(found.modalities, 8)}, and the run has "
                f"{listing(data.modalities, 8)}. Give the same ones."
            )
        data.modalities, data.ignore_index = data.modalities or found.modalities, found.ignore_index
        return found

    def transform(self, training: bool) -> Transform:
        augment = self.config.augment
        if not training:
            return self._checked
        block = augment.model_dump(include={"foreground", "shift", "warp", "rotate", "zoom"})
        return transforms.Compose(
            self._checked,
            volumes.RandomBlock(augment.crop, **block),
            volumes.RandomFlips(augment.flips),
            volumes.IntensityJitter(augment.brightness, augment.contrast, augment.gamma),
            self._predicted_part,
        )

    def _checked(self, sample: Sample, rng: np.random.Generator) -> Sample:
        number = sample.origin and max(sample.origin[0], ~sample.origin[0])
        self.data.require_channels(sample.image, f"Volume {number}")
        return sample

    def _predicted_part(self, sample: Sample, rng: np.random.Generator) -> Sample:
        axis = self.config.model.predicted_axis
        return sample if axis is None else sample._replace(mask=middle_slice(sample.mask, axis))

    def network(self) -> nn.Module:
        crop, axis = self.config.augment.crop, self.config.model.predicted_axis
        if axis is not None and crop[axis] % 2 == 0:
            raise PolytrainError(
                f"A slab of {crop[axis]} slices has no middle. Make augment.crop odd on axis {axis}."
            )
        options = self.config.model.model_dump(exclude={"predict_slice", "slice_axis"})
        network = VNet(self.data.channels, len(self.classes), **options, slice_axis=axis)
        network.require_fit(crop, "augment.crop")
        network.require_fit(self.data.windows.size, "eval.window")
        return network

    def loss(self) -> losses.Loss:
        options = self.config.loss
        if options.overlap == "weighted_dice" and options.class_weights is None:
            options.balance = options.balance or 0.5
        shared: dict[str, Any] = {"background": False, "class_weights": self.data.class_weights}
        shared |= {"ignore_index": self.data.ignore_index, "class_axis": -1}
        overlap = {
            "tversky": losses.Tversky(options.alpha, options.beta, **shared),
            "focal_tversky": losses.Tversky(options.alpha, options.beta, gamma=options.gamma, **shared),
            "iou": losses.IoU(**shared),
        }.get(options.overlap, losses.Dice(**shared))
        parts: dict[str, tuple[float, losses.Loss]] = {options.overlap: (options.overlap_weight, overlap)}
        if options.cross_entropy_weight:
            parts["cross_entropy"] = options.cross_entropy_weight, super().loss()
        return losses.Sum(**parts)

    def metrics(self) -> dict[str, Metric]:
        return {"": metrics.SampleOverlap(self.classes, ignore_index=self.data.ignore_index, class_axis=-1)}


class KneeVNet(Volume):
    """The recipe `knee-vnet`, which trains the published V-Net on MRI scans of knees."""

    name = "knee-vnet"
    defaults: ClassVar[dict[str, Any]] = {
        "effort": None,
        "epochs": 50,
        "batch_size": 1,
        "lr": 3e-4,
        "log_every": 50,
        "model": {
            "width": 16,
            "depths": [1, 2, 3, 3, 3],
            "kernel": 5,
            "norm": "group",
            "prelu": True,
            "concatenate": True,
        },
        "augment": {"crop": [160, 288, 288], "shift": 8, "gamma": 0.2},
        "loss": {"overlap": "tversky", "cross_entropy_weight": 0},
        "optimizer": {"name": "adam", "weight_decay": 0},
        "schedule": {
            "name": "multistep",
            "warmup": "1ep",
            "milestones": ["20ep", "30ep", "40ep"],
            "gamma": 0.3,
            "floor": 1e-5,
        },
        "eval.mirror": False,
    }
