"""Joins the files of one patient, where each modality has a file of its own."""

import os
import re
from collections.abc import Iterable, Sequence
from posixpath import basename, dirname

from polytrain.data.formats.pairing import Pair, stem_of
from polytrain.data.listing.context import DataContext
from polytrain.errors import PolytrainError, listing

_MASK = re.compile(r"(?:^|[-_. ])(?:seg|segmentation|mask|label|labels|gt|truth)$", re.IGNORECASE)


def in_folders(paths: Iterable[str], root: object, context: DataContext) -> list[Pair]:
    """One folder for each patient, as BraTS and KiTS have it. `paths` are relative to `root`."""
    folders: dict[str, list[str]] = {}
    for path in sorted(paths):
        folders.setdefault(dirname(path), []).append(path)
    pairs = []
    for folder, scans in folders.items():
        masks = [path for path in scans if _MASK.search(stem_of(path))]
        images = sorted((path for path in scans if path not in masks), key=modality_of)
        if not masks:
            context.usage.leave_out([f"{root}/{folder}"], "that patient has no mask")
        elif folder and images and len(masks) > 1:
            raise PolytrainError(f"{root}/{masks[0]} and {masks[1]} are both masks of one patient. Keep one.")
        elif folder and images:
            pairs.append(Pair(basename(folder), images, masks[0]))
    return pairs


def modality_of(path: str) -> str:
    """`flair` for `P_001_flair.nii.gz`, and `0000` for `case_0000.nii.gz`."""
    return re.split(r"[-_. ]", stem_of(path))[-1].lower()


def with_all_modalities(pairs: list[Pair], root: object, context: DataContext) -> tuple[list[Pair], list[str]]:
    """The pairs that have the usual modalities, and their names if there are several. Any other pair is a fault."""
    kinds = [tuple(map(modality_of, pair.images)) if len(pair.images) > 1 else () for pair in pairs]
    usual = max(sorted(set(kinds)), key=lambda kind: (kinds.count(kind), len(kind)), default=())
    for pair, kind in zip(pairs, kinds, strict=True):
        paths = [f"{root}/{path}" for path in pair.images]
        if twins := [path for path in paths if kind.count(modality_of(path)) > 1]:
            raise PolytrainError(f"{twins[0]} and {twins[1]} are the same scan of {pair.name}. Keep one.")
        if kind != usual:
            context.report_missing(
                f"{pair.name} has {listing(paths, 6)}, and the other cases have {listing(usual, 6) or 'one file'}. "
                "Give each the same modalities."
            )
    return [pair for pair, kind in zip(pairs, kinds, strict=True) if kind == usual], list(usual)


def to_predict(paths: Sequence[os.PathLike[str]], modalities: Sequence[str]) -> list[tuple[str, list[int]]]:
    """Each case's name, and the indices of its files in the order of `modalities`. A file of no modality is alone."""
    cases: dict[tuple[str, str], dict[str, int]] = {}
    for number, path in enumerate(map(os.fspath, paths)):
        folder, stem, modality = dirname(path), stem_of(path), modality_of(path)
        if modality in modalities:
            cases.setdefault((folder, stem[: -len(modality) - 1] or basename(folder)), {})[modality] = number
        elif not (modalities and _MASK.search(stem)):
            cases[path, stem] = {"": number}
    found = []
    for (_, name), files in cases.items():
        wanted = [""] if "" in files else modalities
        if lacking := [modality for modality in wanted if modality not in files]:
            raise PolytrainError(
                f"{paths[min(files.values())]} is one modality of {name}, whose {listing(lacking)} is not among the "
                "files. Give all of them, or their folder."
            )
        found.append((name, [files[modality] for modality in wanted]))
    return found
