"""Tells masks from images by their paths, and pairs them."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from polytrain.data.io.files import same_spelling
from polytrain.data.listing import account, choices, faults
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


def stem_of(path: str) -> str:
    return same_spelling(PurePosixPath(re.sub(r"(?i)\.gz$", "", path)).stem)


def is_decathlon_test(path: str) -> bool:
    return bool(re.search(r"(?:^|/)(?:images|labels)Ts/", path)) and not choices.current().keeps_repeats


def split_of(pair: Pair) -> str | None:
    return "test" if is_decathlon_test(pair.mask) else split_named_in(PurePosixPath(pair.mask).parent)


def pair_up(paths: Iterable[str], root: object) -> list[Pair]:
    """`paths` are relative to `root`. A mask is in a folder such as `masks`, or its name ends like `_mask`.

    A folder of images of which none has a mask, as Decathlon's `imagesTs`, is passed over.
    """
    images: dict[tuple[str, str], list[str]] = {}
    masks: dict[tuple[str, str], str] = {}
    rivals: dict[tuple[str, str], str] = {}
    chosen = choices.current()
    for path in paths:
        folder, stem = PurePosixPath(path).parent.as_posix(), stem_of(path)
        parent = "".join(re.findall(r"[^\W_]", _IMAGE_FOLDER.sub("", _MASK_FOLDER.sub("", folder)))).lower()
        parent += "/test" * is_decathlon_test(path)
        if _MASK_FOLDER.search(folder) or _MASK_ENDING.search(stem):
            if not chosen.allowed([Path(str(root), path)]):
                continue
            if (key := (parent, _MASK_ENDING.sub("", stem))) in masks and not chosen.keeps_repeats:
                rivals[key] = masks[key]
            masks[key] = path
        else:
            images.setdefault((parent, _IMAGE_ENDING.sub("", stem)), []).append(path)
    for parent, stem in sorted(images.keys() - masks.keys()):
        if (joined := (parent, _MODALITY.sub("", stem))) in masks:
            images.setdefault(joined, []).extend(images.pop((parent, stem)))
    for key in rivals.keys() & images.keys():
        raise PolytrainError(
            f"{root}/{rivals[key]} and {root}/{masks[key]} are both masks of {key[1]}. Take one out, or name the right "
            "folder with data.labels."
        )
    paired = {PurePosixPath(mask).parent for key, mask in masks.items() if key in images}
    used = {PurePosixPath(images[key][0]).parent for key in masks if key in images}
    for key, own in images.items():
        if key not in masks and PurePosixPath(own[0]).parent in used:
            faults.report(
                faults.MissingFile(
                    f"{root}/{own[0]} has no mask. Add one of the same name, or take the image out."
                )
            )
    for key, mask in masks.items():
        if key not in images and PurePosixPath(mask).parent not in paired:
            account.leave_out([f"{root}/{mask}"], "no image goes with them")
        elif key not in images:
            faults.report(
                faults.MissingFile(
                    f"{root}/{mask} has no image. Add one of the same name, or take the mask out."
                )
            )
    return [Pair(key[1], own, masks[key]) for key, own in sorted(images.items()) if key in masks]
