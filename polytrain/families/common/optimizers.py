"""The optimizer and the schedule that a recipe's keys describe."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from polytrain import nn, optim, schedules
from polytrain.errors import PolytrainError
from polytrain.families.backbones import ResNet
from polytrain.families.common import config
from polytrain.families.convnext import ConvNeXt
from polytrain.nn.module import named_weights
from polytrain.schedules import LRSchedule

_STEMS = ("backbone.stem.*", "backbone.conv1.*", "backbone.bn1.*")
# Each with the keys that it takes beside those that all take.
_OPTIMIZERS: dict[str, tuple[type[optim.Optimizer], tuple[str, ...]]] = {
    "adamw": (optim.AdamW, ()),
    "adam": (optim.Adam, ()),
    "sgd": (optim.SGD, ("momentum", "nesterov")),
    "rmsprop": (optim.RMSprop, ("momentum",)),
    "lamb": (optim.LAMB, ()),
    "lion": (optim.Lion, ()),
    "muon": (optim.Muon, ("momentum", "nesterov")),
}


def make_schedule(options: config.ScheduleKeys, lr: float, length: int) -> LRSchedule:
    decays: dict[str, LRSchedule] = {
        "cosine": schedules.Cosine(lr, length),
        "polynomial": schedules.Polynomial(lr, length, power=options.power),
        "multistep": schedules.MultiStep(lr, options.milestones, gamma=options.gamma),
        "constant": schedules.Constant(lr),
    }
    return schedules.Warmup(
        schedules.Floor(decays[options.name], options.floor), options.warmup, start=options.warmup_start
    )


def make_optimizer(options: config.OptimizerKeys, network: nn.Module, schedule: LRSchedule) -> optim.Optimizer:
    weights = named_weights(network)
    trained = [name for name, weight in weights.items() if weight.trainable]
    # A plan may have frozen already all that a pattern names.
    groups = [
        optim.Group(pattern, frozen=True)
        for pattern in options.freeze
        if _matches(pattern, trained) or not _matches(pattern, weights)
    ]
    for group in options.groups:
        scale = schedules.MultiStep(group.lr_scale, group.milestones, gamma=group.gamma)
        groups.append(optim.Group(group.pattern, lr_scale=scale, weight_decay=group.weight_decay))
    resolved = optim.SGD(groups=groups).resolve(trained)
    rest = [name for group in resolved if group.log_key == "lr" for name in group.parameters]
    groups += _backbone_groups(options, network, rest)
    if options.head_lr_scale != 1 and not all(name.startswith("backbone.") for name in rest):
        groups.append(optim.Group("*", lr_scale=options.head_lr_scale, name="head"))
    kind, keys = _OPTIMIZERS[options.name]
    return kind(
        schedule, groups=groups, **options.model_dump(include={"weight_decay", "base_batch_size", *keys})
    )


def _matches(pattern: str, names: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names)


def _backbone_groups(options: config.OptimizerKeys, network: nn.Module, names: list[str]) -> list[optim.Group]:
    """For those of `names` that are the backbone's."""
    scales = {"backbone.*": 1.0}
    if options.layer_decay != 1:
        if not isinstance(backbone := getattr(network, "backbone", None), (ResNet, ConvNeXt)):
            raise PolytrainError(
                "optimizer.layer_decay needs a built-in backbone. Set it to 1, and use optimizer.groups."
            )
        # The last stage goes with what follows it, and the stem with the first.
        stages = [f"backbone.{pattern}" for pattern in backbone.stage_patterns()[-2::-1]]
        earlier = {stage: options.layer_decay**depth for depth, stage in enumerate(stages, 1)}
        scales = earlier | dict.fromkeys(_STEMS, options.layer_decay ** len(stages)) | scales
    groups = []
    for pattern, scale in scales.items():
        if len(left := [name for name in names if not fnmatchcase(name, pattern)]) < len(names):
            groups.append(optim.Group(pattern, lr_scale=options.backbone_lr_scale * scale))
        names = left
    return groups
