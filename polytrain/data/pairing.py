"""Tells masks from images by their paths, and pairs them."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from polytrain.data import faults
from polytrain.data.files import same_spelling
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


def stem_of(path: str) -> str:
    return same_spelling(PurePosixPath(re.sub(r"(?i)\.gz$", "", path)).stem)


def pair_up(paths: Iterable[str], root: object) -> list[Pair]:
    """`paths` are relative to `root`. A mask is in a folder such as `masks`, or its name ends like `_mask`.

    A folder of images of which none has a mask, as Decathlon's `imagesTs`, is passed over.
    """
    images: dict[tuple[str, str], list[str]] = {}
    masks: dict[tuple[str, str], str] = {}
    for path in paths:
        folder, stem = PurePosixPath(path).parent.as_posix(), stem_of(path)
        place = "".join(re.findall(r"[^\W_]", _IMAGE_FOLDER.sub("", _MASK_FOLDER.sub("", folder)))).lower()
        if _MASK_FOLDER.search(folder) or _MASK_ENDING.search(stem):
            masks[place, _MASK_ENDING.sub("", stem)] = path
        else:
            images.setdefault((place, _IMAGE_ENDING.sub("", stem)), []).append(path)
    for place, stem in sorted(images.keys() - masks.keys()):
        if (joined := (place, _MODALITY.sub("", stem))) in masks:
            images.setdefault(joined, []).extend(images.pop((place, stem)))
    used = {PurePosixPath(images[key][0]).parent for key in masks if key in images}
    for key, own in images.items():
        if key not in masks and PurePosixPath(own[0]).parent in used:
            faults.report(
                PolytrainError(f"{root}/{own[0]} has no mask. Add one of the same name, or take the image out.")
            )
    for key, mask in masks.items():
        if key not in images and used:
            faults.report(
                PolytrainError(f"{root}/{mask} has no image. Add one of the same name, or take the mask out.")
            )
    return [Pair(key[1], own, masks[key]) for key, own in sorted(images.items()) if key in masks]
