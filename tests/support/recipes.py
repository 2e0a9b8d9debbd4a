"""Settings that shrink each family's recipe to a test's size."""

from polytrain.families.common.settings import flat, nested
from polytrain.families.loading import load_recipe

_SMALL = {"effort": None, "pretrained": False, "eval.every": "4ep"}
_RESNET = _SMALL | {"model.width": 4, "model.stages": 2}
_KEYS = {
    "digits": {},
    "classification": _RESNET | {"data.size": 16, "eval.every": "1ep"},
    "segmentation": _RESNET | {"model.decoder": "aspp", "augment.crop": 32},
    "detection": {
        **_RESNET,
        "data.size": [32, 48],
        "model": {"anchor_sizes": [10, 20], "pyramid_width": 8, "head_depth": 1, "head_groups": 2},
        "model.trainable_stages": 2,
        "eval": {"candidates": 20, "threshold": 0.0, "average_decay": 0.98},
    },
    "weak-segmentation": {
        **_RESNET,
        "data.size": 32,
        "model": {"decoder_width": 4, "skip_width": 4, "gate": 0},
        "masks": {"start": 0, "dilations": [1, 2], "iterations": 2},
    },
    "video": {
        **_SMALL,
        "data": {"frames": 4, "interval": 2, "size": 16, "side": 24},
        "model": {"width": 4, "depths": [1, 1]},
        "eval": {"clips": 2, "precise_batch_norm": 2},
    },
    "volume": _SMALL | {"model": {"width": 2, "depths": [1, 1]}, "augment.crop": [8, 8, 8]},
}
SMALL_RECIPES = {name: nested(keys) for name, keys in _KEYS.items()}

# For a few steps whose graph is not the subject: TensorFlow takes far longer to trace them than to run them.
EAGER = "compile=false"


def small_recipe(name, **keys):
    """Keys are dotted with two underscores."""
    dotted = {key.replace("__", "."): value for key, value in keys.items()}
    return load_recipe(name, SMALL_RECIPES[name], nested(dotted))


def flags(name):
    """The same settings, for the command line."""
    return [f"{key}={value}" for key, value in flat(SMALL_RECIPES[name]).items()]
