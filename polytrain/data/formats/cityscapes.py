"""The layout and the labels of Cityscapes (Cordts et al., 2016)."""

from pathlib import Path

from polytrain.data.io import files
from polytrain.data.listing import account, choices, faults, splits

# The classes that its benchmark scores, by their ids in the `labelIds` masks.
CLASSES = {
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light",
    20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car", 27: "truck",
    28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle",
}  # fmt: skip
_IMAGE, _TRAIN_IDS, _IDS = "_leftImg8bit", "_gtFine_labelTrainIds", "_gtFine_labelIds"


def find_pairs(
    root: Path, paths: list[Path], ignore_index: int
) -> tuple[list[tuple[Path, Path]], dict[int, int]]:
    """Each image with its mask, and what the masks' values become. Nothing, for another layout."""
    images = [path for path in paths if path.stem.endswith(_IMAGE)]
    kinds = {
        ending: [path for path in choices.current().allowed(paths) if path.stem.endswith(ending)]
        for ending in (_TRAIN_IDS, _IDS)
    }
    ending = max(kinds, key=lambda ending: len(kinds[ending]))
    if not images or not kinds[ending]:
        return [], {}

    def key(path: Path, ending: str) -> tuple[str | None, str]:
        return splits.split_named_in(Path(*path.relative_to(root).parts[-3:-1])), path.stem.removesuffix(ending)

    labels = {value: label for label, value in enumerate(CLASSES)}
    values = {value: labels.get(value, ignore_index) for value in (*range(34), 255)} if ending == _IDS else {}
    masks = {key(path, ending): path for path in kinds[ending]}
    tests = [path for (part, _), path in masks.items() if part == "test"]
    if tests and all(
        values.get(own, own) == ignore_index for own in set(files.read_mask(tests[0]).ravel().tolist())
    ):
        masks = {own: path for own, path in masks.items() if own[0] != "test"}
        account.leave_out(tests, "the test split's labels are withheld")
    folders = {path.parent for path in images if key(path, _IMAGE) in masks}
    for path in images:
        if key(path, _IMAGE) not in masks and path.parent in folders:
            faults.report(
                faults.MissingFile(f"{path} has no mask that ends in {ending}. Add it, or take the image out.")
            )
    return [(path, masks[key(path, _IMAGE)]) for path in images if key(path, _IMAGE) in masks], values
