"""Joins the files of one patient, where each modality has a file of its own."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from polytrain.data.formats.pairing import Pair, stem_of
from polytrain.data.listing import account, faults
from polytrain.errors import PolytrainError, listing

_MASK = re.compile(r"(?:^|[-_. ])(?:seg|segmentation|mask|label|labels|gt|truth)$", re.IGNORECASE)


def in_folders(paths: Iterable[str], root: object) -> list[Pair]:
    """One folder for each patient, as BraTS and KiTS have it. `paths` are relative to `root`."""
    folders: dict[str, list[str]] = {}
    for path in sorted(paths):
        folders.setdefault(PurePosixPath(path).parent.as_posix(), []).append(path)
    pairs = []
    for folder, own in folders.items():
        masks = [path for path in own if _MASK.search(stem_of(path))]
        if len(masks) > 1 and folder != "." and len(masks) < len(own):
            raise PolytrainError(
                f"{root}/{masks[0]} and {root}/{masks[1]} are both masks of one patient. Keep one of them."
            )
        if len(masks) == 1 < len(own) and folder != ".":
            images = sorted(
                (path for path in own if path not in masks), key=lambda path: modality_of(path).lower()
            )
            pairs.append(Pair(PurePosixPath(folder).name, images, masks[0]))
        elif not masks:
            account.leave_out([f"{root}/{folder}"], "that patient has no mask")
    return pairs


def modality_of(path: str) -> str:
    """`flair` for `P_001_flair.nii.gz`, and `0000` for `case_0000.nii.gz`."""
    return re.split(r"[-_. ]", stem_of(path))[-1]


def with_all_modalities(pairs: Sequence[Pair], root: object) -> tuple[list[Pair], list[str] | None]:
    """The pairs that have the usual modalities, and their names if there are several. Any other pair is a fault."""
    kinds = [
        tuple(modality_of(path).lower() for path in own.images) if len(own.images) > 1 else () for own in pairs
    ]
    usual = max(sorted(set(kinds)), key=lambda kind: (kinds.count(kind), len(kind)), default=())
    for pair, kind in zip(pairs, kinds, strict=True):
        if len(set(kind)) < len(kind):
            twins = [path for path, own in zip(pair.images, kind, strict=True) if kind.count(own) > 1]
            raise PolytrainError(
                f"{root}/{twins[0]} and {root}/{twins[1]} are the same scan of {pair.name}. Keep one of them."
            )
        if kind != usual:
            faults.report(
                faults.MissingFile(
                    f"{pair.name} has {listing((f'{root}/{own}' for own in pair.images), 6)}, and the other cases have "
                    f"{listing(usual, 6) or 'one file'}. Give each the same modalities."
                )
            )
    return [pair for pair, kind in zip(pairs, kinds, strict=True) if kind == usual], list(usual) or None


def to_predict(paths: Sequence[os.PathLike[str]], modalities: Sequence[str]) -> list[tuple[str, list[int]]]:
    """Each case's name, and the indices of its files in the order of `modalities`. A file of no modality is alone."""
    cases: dict[tuple[str, str], dict[str, int]] = {}
    for number, path in enumerate(map(os.fspath, paths)):
        folder, stem, modality = os.path.dirname(path), stem_of(path), modality_of(path)  # noqa: PTH120
        if modality.lower() in modalities:
            name = stem[: -len(modality) - 1] or os.path.basename(folder)  # noqa: PTH119
            cases.setdefault((folder, name), {})[modality.lower()] = number
        elif not (modalities and _MASK.search(stem)):
            cases[path, stem] = {"": number}
    for (_, name), own in cases.items():
        if "" not in own and (lacking := [modality for modality in modalities if modality not in own]):
            raise PolytrainError(
                f"{paths[min(own.values())]} is one modality of {name}, whose {listing(lacking)} is not among the files. "
                "Give all of them, or their folder."
            )
    return [
        (name, [own[""]] if "" in own else [own[at] for at in modalities]) for (_, name), own in cases.items()
    ]
