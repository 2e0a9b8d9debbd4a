"""Turns the settings that earlier releases stored into explicit keys of today.

0.2.0 wrote every key that matters into a run's `config.yaml`, also where it resumed a run of 0.1.0.
"""

from collections.abc import Collection, Mapping
from typing import Any

from polytrain.migration import Steps, migrate
from polytrain.migration.versions import run_versions
from polytrain.storage.paths import AnyPath

StoredKeys = dict[str, Any]


def _name_the_network(values: StoredKeys) -> None:
    """0.1.0 had no plan, and one network for each family. A recipe may have any name, so its keys tell its family."""
    model = values.get("model") or {}
    values.setdefault("effort", None)
    if "aspp_width" in model:
        model.setdefault("decoder", "aspp")
    if "anchor_sizes" in model:
        model.setdefault("detector", "retinanet")


def _read_and_score_as_before(values: StoredKeys) -> None:
    data = values.setdefault("data", {})
    data.setdefault("repeats", "keep")
    if "backbone" in (values.get("model") or {}):
        data.setdefault("pixels", "rgb")
    if "keep_groups" in data:
        data.setdefault("multi_label", False)
    if "pad_to_multiple" in data:
        values.setdefault("eval", {}).setdefault("tile", None)


def _forget_compile(values: StoredKeys) -> None:
    """A resume in 0.1.0 did not keep it."""
    values["compile"] = None


_TO_REPEAT: Steps[StoredKeys] = {"0.1.0": [_name_the_network]}
_TO_OPEN: Steps[StoredKeys] = {"0.1.0": [_read_and_score_as_before, _forget_compile]}
_UNPLANNED_NETWORKS: dict[object, StoredKeys] = {
    "classification": {"model.backbone": "resnet18"},
    "segmentation": {"model.backbone": "resnet18", "model.decoder": "aspp", "model.stages": 3},
    "detection": {"model.backbone": "resnet18", "model.detector": "retinanet", "model.stages": 3},
    "volume": {"eval.window": [40, 56, 48]},
}


def to_repeat(values: StoredKeys, run: AnyPath) -> StoredKeys:
    """The `config.yaml` of `run`, for a new run of the same network."""
    return migrate(values, run_versions(run)[-1], _TO_REPEAT) if "recipe" in values else values


def to_open(values: StoredKeys, run: AnyPath) -> StoredKeys:
    """What `to_repeat` gave, for scoring or resuming `run` itself."""
    return migrate(values, run_versions(run)[-1], _TO_OPEN)


def assumed_by_export(facts: Mapping[str, Any], names: Collection[str] = ()) -> StoredKeys:
    """The defaults, by dotted key, that an export without settings relied on: any of 0.1.0, or of 0.2.0 without a plan.

    An export records no version. The `names` of the weights tell the network of a file that was copied out of a
    checkpoint, and that of a Python recipe with another name than its family's.
    """
    if facts.get("settings"):
        return {}
    if (recipe := str(facts.get("recipe"))) in _UNPLANNED_NETWORKS:
        return _UNPLANNED_NETWORKS[recipe]
    assumed = _UNPLANNED_NETWORKS.get(_unplanned_family(names), {})
    if "model.stages" in assumed and "backbone.layer4.0.conv1.weight" in names:
        return assumed | {"model.stages": 4}
    return assumed


def _unplanned_family(names: Collection[str]) -> str | None:
    """The family whose network on a ResNet has weights of these names."""
    if "backbone.conv1.weight" not in names:
        return None
    parts = {name.partition(".")[0] for name in names}
    if "aspp" in parts:
        return "segmentation"
    if "classify.0.weight" in names:
        return "detection"
    return "classification" if parts <= {"backbone", "head"} else None
