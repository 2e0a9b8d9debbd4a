"""Tells masks from images by their paths, and pairs them."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from posixpath import dirname
from typing import NamedTuple

from polytrain.data.io.documents import same_spelling
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.splits import split_named_in
from polytrain.errors import PolytrainError

_MASK_WORDS = (
    "masks?|labels?|annot|annotations?|ann|gt|groundtruth|seg|segs|segmentations?|targets?"
    "|segmentationclass(?:png|aug)?"
)
_MASK_FOLDER = re.compile(rf"(?:{_MASK_WORDS})(?:tr|ts)?(?![a-z])", re.IGNORECASE)
_IMAGE_FOLDER = re.compile(r"(?:images?|imgs?|jpegimages|volumes?|scans?)(?:tr|ts)?(?![a-z])", re.IGNORECASE)
_MASK_ENDING = re.compile(rf"[-_. ](?:{_MASK_WORDS}|l|labelids)$", re.IGNORECASE)
_IMAGE_ENDING = re.compile(r"[-_. ](?:image|img)$", re.IGNORECASE)
# nnU-Net keeps each modality in a file of its own.
_MODALITY = re.compile(r"_000\d$")


class Pair(NamedTuple):
    name: str
    images: list[str]
    """One file, or one for each modality."""
    mask: str

    @property
    def split(self) -> str | None:
        return "test" if is_decathlon_test(self.mask) else split_named_in(dirname(self.mask))


def stem_of(path: str) -> str:
    return same_spelling(PurePosixPath(re.sub(r"(?i)\.gz$", "", path)).stem)


def is_decathlon_test(path: str) -> bool:
    return bool(re.search(r"(?:^|/)(?:images|labels)Ts/", path))


def pair_up(paths: Iterable[str], root: object, context: DataContext) -> list[Pair]:
    """`paths` are relative to `root`. A mask is in a folder such as `masks`, or its name ends like `_mask`.

    A folder of images of which none has a mask, as Decathlon's `imagesTs`, is passed over.
    """
    images: dict[tuple[str, str], list[str]] = {}
    masks: dict[tuple[str, str], list[str]] = {}
    for path in paths:
        folder, stem = dirname(path), stem_of(path)
        place = "".join(re.findall(r"[^\W_]", _IMAGE_FOLDER.sub("", _MASK_FOLDER.sub("", folder)))).lower()
        place += "/test" * is_decathlon_test(path)
        if not (_MASK_FOLDER.search(folder) or _MASK_ENDING.search(stem)):
            images.setdefault((place, _IMAGE_ENDING.sub("", stem)), []).append(path)
        elif context.gives_labels(Path(str(root), path)):
            masks.setdefault((place, _MASK_ENDING.sub("", stem)), []).append(path)
    for place, stem in sorted(images.keys() - masks.keys()):
        if (joined := (place, _MODALITY.sub("", stem))) in masks:
            images.setdefault(joined, []).extend(images.pop((place, stem)))
    pairs = []
    for key in sorted(images.keys() & masks.keys()):
        if len(masks[key]) > 1:
            raise PolytrainError(
                f"{root}/{masks[key][-2]} and {root}/{masks[key][-1]} are both masks of {key[1]}. Take one out, or name "
                "the right folder with data.labels."
            )
        pairs.append(Pair(key[1], images.pop(key), masks.pop(key)[0]))
    with_images = {dirname(pair.images[0]) for pair in pairs}
    with_masks = {dirname(pair.mask) for pair in pairs}
    for image, *_ in images.values():
        if dirname(image) in with_images:
            context.report_missing(f"{root}/{image} has no mask. Add one of the same name, or take it out.")
    for *_, mask in masks.values():
        if dirname(mask) in with_masks:
            context.report_missing(f"{root}/{mask} has no image. Add one of the same name, or take it out.")
        else:
            context.usage.leave_out([f"{root}/{mask}"], "no image goes with them")
    return pairs
