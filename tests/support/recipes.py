"""Settings that shrink each family's recipe to a test's size."""

_SMALL = {"pretrained": False, "model": {"width": 4, "stages": 2}}
SMALL_RECIPES = {
    "digits": {},
    "classification": _SMALL | {"data": {"size": 16}},
    "segmentation": _SMALL | {"augment": {"crop": 32}},
}
