"""Settings that shrink each family's recipe to a test's size."""

from polytrain.families.common.settings import nested
from polytrain.families.loading import load_recipe

_SMALL = {"pretrained": False, "model": {"width": 4, "stages": 2}}
SMALL_RECIPES = {
    "digits": {},
    "classification": _SMALL | {"data": {"size": 16}},
    "segmentation": _SMALL | {"augment": {"crop": 32}},
    "detection": {
        "pretrained": False,
        "data": {"size": [32, 48]},
        "model": {
            "width": 4,
            "stages": 2,
            "anchor_sizes": [10, 20],
            "pyramid_width": 8,
            "head_depth": 1,
            "head_groups": 2,
        },
        "eval": {"candidates": 20, "threshold": 0.0},
    },
    "weak-segmentation": {
        "pretrained": False,
        "data": {"size": 32},
        "model": {"width": 4, "stages": 2, "decoder_width": 4, "skip_width": 4, "gate": 0},
        "masks": {"start": 0, "dilations": [1, 2], "iterations": 2},
    },
    "video": {
        "data": {"frames": 4, "interval": 2, "size": 16, "side": 24},
        "model": {"width": 4, "depths": [1, 1]},
        "eval": {"clips": 2, "precise_batch_norm": 2},
    },
    "volume": {
        "model": {"width": 2, "depths": [1, 1]},
        "augment": {"crop": [8, 8, 8]},
        "eval": {"window": None},
    },
}

# For a few steps whose graph is not the subject: TensorFlow takes far longer to trace them than to run them.
EAGER = "compile=false"


def small_recipe(name, **settings):
    """Keys are dotted with two underscores."""
    return load_recipe(
        name, SMALL_RECIPES[name], nested({key.replace("__", "."): own for key, own in settings.items()})
    )


def flags(name):
    """The same settings, for the command line."""

    def flat(values, prefix):
        for key, value in values.items():
            yield from flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [f"{prefix}{key}={value}"]

    return list(flat(SMALL_RECIPES[name], ""))
