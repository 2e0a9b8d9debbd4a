"""Picks the samples of a split from all that a layout lists, and makes a split where the data has none."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from polytrain.data.io.documents import DataFile
from polytrain.data.listing import duplicates
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.splits import NAMES
from polytrain.errors import PolytrainError, listing, require_choice, warn

File = TypeVar("File", bound=DataFile)
Label = TypeVar("Label")
# Of the splits that name one sample, the first here has it.
_PRECEDENCE = ("val", "test", "train", None)


class Listed(NamedTuple, Generic[File, Label]):
    """One mention of a sample. Every layout is read into a list of these."""

    file: File
    label: Label
    """Its class, its mask's file or its objects."""
    split: str | None
    """The one that the files give it, if any."""
    group: str
    """The patient, video or original, whose samples stay on one side of a split that is made."""
    source: object
    """The file, folder or line that names it."""


def select(
    samples: Sequence[Listed[File, Label]],
    split: str,
    share: float,
    context: DataContext,
    strata: Callable[[], Sequence[Hashable]],
    label_key: Callable[[Label], object] = lambda label: label,
) -> tuple[list[Listed[File, Label]], bool]:
    """The samples of `split`, and whether that was made.

    Where the files do not give both sides, `share` is held out of the training samples, or else of all that is there.
    Only then is `strata` asked for the stratum of each sample. Two mentions of a file must agree in `label_key`.
    """
    require_choice("split", split, NAMES)
    if context.trained_on:
        samples = [_as_trained(sample, context) for sample in samples]
    counted = range(len(samples)) if context.keep_copies else _once_each(samples, label_key, context)
    train, val, test = ([at for at in counted if (samples[at].split or "train") == name] for name in NAMES)
    if train and (val or (test and does_test_validate(share, context))):
        return [samples[at] for at in {"train": train, "val": val or test, "test": test}[split]], False
    pool = train or val or test
    if split == "test":
        return [samples[at] for at in ([] if pool is test else test)], False
    groups: Sequence[str] = [samples[at].group for at in pool]
    pool_strata = list(map(strata().__getitem__, pool))
    if 0 < share < 1 and not context.keep_copies:
        groups = duplicates.joined(groups, pool_strata, [samples[at].file for at in pool], context.cache)
    is_held = hold_out(groups, pool_strata, share)
    return [samples[at] for at, held in zip(pool, is_held, strict=True) if held == (split == "val")], True


def _as_trained(sample: Listed[File, Label], context: DataContext) -> Listed[File, Label]:
    is_trained_on = any(str(path) in context.trained_on for path in (sample.file, sample.source))
    return sample._replace(split="train") if is_trained_on and sample.split == "test" else sample


def does_test_validate(share: float, context: DataContext) -> bool:
    return not share if context.test_validates is None else context.test_validates


def hold_out(groups: Sequence[str], strata: Sequence[Hashable], share: float) -> np.ndarray:
    """Marks about `share` of each stratum's samples for validation, and keeps each group on one side.

    The choice follows from the groups' names alone. A stratum of two groups or more is on both sides.
    """
    sizes, members, held = Counter(groups), defaultdict(list), set()
    for group, stratum in dict(zip(groups, strata, strict=True)).items():
        members[stratum].append(group)
    for names in members.values() if len(members) < len(sizes) else [list(sizes)]:
        wanted, taken = share * sum(sizes[group] for group in names), 0
        names.sort(key=lambda name: hashlib.sha256(name.encode(errors="replace")).digest())
        for group in names[share < 1 :]:
            if share and (not taken or taken + sizes[group] / 2 <= wanted):
                held.add(group)
                taken += sizes[group]
    return np.array([group in held for group in groups], bool)


def rarest_labels(labels: Iterable[Iterable[int]]) -> list[int]:
    """A stratum for samples with several labels each: the one that fewest samples have, or -1."""
    sets = [set(map(int, present)) for present in labels]
    counts = Counter(label for present in sets for label in present)
    return [min(present, key=lambda label: (counts[label], label), default=-1) for present in sets]


def _once_each(
    samples: Sequence[Listed[File, Label]], label_key: Callable[[Label], object], context: DataContext
) -> list[int]:
    firsts: dict[DataFile, int] = {}
    repeated: list[Listed[File, Label]] = []
    held: list[DataFile] = []
    for at in sorted(range(len(samples)), key=lambda at: _PRECEDENCE.index(samples[at].split)):
        if firsts.setdefault((sample := samples[at]).file, at) == at:
            continue
        first, cause = samples[firsts[sample.file]], None
        is_leak = sample.split == "train" != first.split
        # Plain lists are called by their split. Of two files of labels, either may be a stray.
        if is_leak and first.source != sample.source and not str(first.source).endswith(".txt"):
            cause = f"is in the train split by {sample.source}, and in {first.split} by {first.source}"
        elif label_key(first.label) != label_key(sample.label):
            cause = f"has other labels in {first.source} than in {sample.source}"
        elif is_leak:
            held.append(sample.file)
        else:
            repeated.append(sample)
        if cause:
            way_out = "Take it out of one, or name the files that count with data.labels=[...]."
            context.report(PolytrainError(f"{sample.file} {cause}. {way_out}"))
    if held and all(samples[at].split != "train" for at in firsts.values()):
        message = f"Every training sample, such as {held[0]}, is in another split too. Mend the lists."
        context.report(PolytrainError(message))
    warn_of_held_out(held)
    if repeated:
        example = f"{repeated[0].file} in {repeated[0].source}"
        warn(f"{len(repeated)} samples are named twice, and count once, such as {example}.")
    named = {sample.split for sample in samples} - {None}
    spare = {at for at in firsts.values() if samples[at].split is None and named > {"train"}}
    context.usage.leave_out((samples[at].file for at in spare), "no split takes them")
    return sorted(set(firsts.values()) - spare)


def warn_of_held_out(paths: Sequence[object]) -> None:
    if paths:
        count = f"{len(paths)} ({listing(map(str, paths), 3)})"
        warn(f"Samples that are listed for validation or the test too are left out of training: {count}.")
