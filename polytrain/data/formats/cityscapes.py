"""The layout and the labels of Cityscapes (Cordts et al., 2016)."""

from pathlib import Path

import numpy as np

from polytrain.data.io.images import read_mask
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.selection import Listed
from polytrain.data.listing.splits import split_named_in

# The classes that its benchmark scores, by their ids in the `labelIds` masks.
CLASSES = {
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light",
    20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car", 27: "truck",
    28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle",
}  # fmt: skip
_IMAGE, _TRAIN_IDS, _IDS = "_leftImg8bit", "_gtFine_labelTrainIds", "_gtFine_labelIds"


def find_pairs(
    root: Path, paths: list[Path], ignore_index: int, context: DataContext
) -> tuple[list[Listed[Path, Path]], dict[int, int]]:
    """Each image with its mask, and what the masks' values become. Nothing, for another layout."""

    def split_of(path: Path) -> str | None:
        return split_named_in(Path(*path.relative_to(root).parts[-3:-1]))

    def ending_in(ending: str, paths: list[Path]) -> list[tuple[tuple[str | None, str], Path]]:
        found = (path for path in paths if path.stem.endswith(ending))
        return [((split_of(path), path.stem.removesuffix(ending)), path) for path in found]

    allowed = list(filter(context.gives_labels, paths))
    kinds = {ending: dict(ending_in(ending, allowed)) for ending in (_TRAIN_IDS, _IDS)}
    ending, images = max(kinds, key=lambda ending: len(kinds[ending])), ending_in(_IMAGE, paths)
    masks, labels = kinds[ending] if images else {}, {value: label for label, value in enumerate(CLASSES)}
    values = {value: labels.get(value, ignore_index) for value in (*range(34), 255)} if ending == _IDS else {}
    tests = [path for (split, _), path in masks.items() if split == "test"]
    if tests and all(values.get(value, value) == ignore_index for value in np.unique(read_mask(tests[0]))):
        masks = {key: path for key, path in masks.items() if key[0] != "test"}
        context.usage.leave_out(tests, "the test split's labels are withheld")
    folders, found = {path.parent for key, path in images if key in masks}, []
    for key, path in images:
        if mask := masks.get(key):
            # The frames of one drive share the city and the number after it.
            found.append(Listed(path, mask, key[0], path.stem.rsplit("_", 2)[0], mask))
            context.usage.layout = "Cityscapes"
        elif path.parent in folders:
            context.report_missing(f"{path} has no mask that ends in {ending}. Add it, or take the image out.")
    return found, values
