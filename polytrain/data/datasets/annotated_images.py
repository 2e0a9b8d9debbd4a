"""What the readers of images with annotated objects share: the classes, the split and the images' files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polytrain.data.formats.annotations import AnnotatedImage, Annotations, Objects
from polytrain.data.formats.finding import Parts
from polytrain.data.io import files
from polytrain.data.listing import account, faults, splits
from polytrain.data.listing.fingerprints import digest
from polytrain.errors import PolytrainError, require_choice


class Chosen(NamedTuple):
    annotations: list[AnnotatedImage]
    paths: list[Path]
    is_split_made: bool


def choose(found: Parts, classes: Sequence[str], index: files.FileIndex, split: str, share: float) -> Chosen:
    """An image that is missing is a fault only in the split that is asked for."""
    known = []
    is_test_apart = split != "test" and _is_test_apart(found, share)
    for part, annotations in found:
        with faults.collecting([]) if part == "test" and is_test_apart else nullcontext():
            known += [(part, image) for image in _relabelled(annotations, classes)]
    parts, every = [part for part, _ in known], [image for _, image in known]
    located: list[Path | PolytrainError] = []
    for image in every:
        try:
            located.append(index.find(image.name, image.source or index.folder))
        except PolytrainError as error:
            located.append(error)
    paths = [
        own if isinstance(own, Path) else index.folder / "missing" / str(at) for at, own in enumerate(located)
    ]
    account.use("images", paths)
    mentions = splits.Mentions(paths, [image.source for image in every], lambda at: label_digest(every[at]))
    strata = splits.rarest_labels([image.objects.labels for image in every])
    groups = [splits.source_of(image.name) for image in every]
    chosen, is_made = splits.pick(parts, groups, strata, split, share, mentions)
    for own in (located[at] for at in chosen):
        if not isinstance(own, Path):
            faults.report(own)
    chosen = [at for at in chosen if isinstance(located[at], Path)]
    return Chosen([every[at] for at in chosen], [paths[at] for at in chosen], is_made)


def _is_test_apart(found: Parts, share: float) -> bool:
    parts = {part for part, _ in found}
    return "val" in parts or (parts != {"test"} and not splits.does_test_validate(share))


def label_digest(image: AnnotatedImage) -> str:
    return digest(*(column.tobytes() for column in image.objects))


def checked_size(image: AnnotatedImage, path: Path) -> tuple[int, int]:
    if image.size not in (None, size := files.image_size(path)):
        assert image.size is not None
        raise PolytrainError(
            f"{path} is {size[1]}x{size[0]} pixels once it is upright, but {image.source} says "
            f"{image.size[1]}x{image.size[0]}. Use the image that was labelled, or mend the size and the boxes there."
        )
    return size


def renamed(found: Parts, remap: Mapping[str, str | None]) -> Parts:
    for name in remap:
        require_choice(
            "class in data.remap", name, {own for _, annotations in found for own in annotations.classes}
        )

    def rename(annotations: Annotations) -> Annotations:
        names = [remap.get(name, name) for name in annotations.classes]
        classes = [name for name in dict.fromkeys(names) if name is not None]
        table = np.array([-1 if name is None else classes.index(name) for name in names], np.int64)
        images = []
        for image in annotations.images:
            objects = image.objects._replace(labels=table[image.objects.labels])
            kept = objects.labels >= 0
            outlines = [own for own, is_kept in zip(image.outlines, kept, strict=False) if is_kept]
            images.append(
                image._replace(objects=Objects(*(column[kept] for column in objects)), outlines=outlines)
            )
        return Annotations(images, classes)

    return [(part, rename(annotations)) for part, annotations in found] if remap else found


def category_ids(found: Parts, share: float) -> dict[str, int]:
    """By class, with -1 where the format has none. Roboflow's unused category 0 names the project, and is left out."""
    ids: dict[str, int] = {}
    is_test_apart = _is_test_apart(found, share)
    # The test split must not change the network, unless it stands in for validation.
    for images, classes, own in (own for part, own in found if part != "test" or not is_test_apart):
        used = {label for image in images for label in image.objects.labels.tolist()}
        is_roboflows = any(".rf." in image.name for image in images[:1])
        for label, (name, key) in enumerate(zip(classes, own or [-1] * len(classes), strict=True)):
            if label in used or not (name in classes[label + 1 :] or (key == 0 and is_roboflows)):
                ids.setdefault(name, key)
    return ids


def _relabelled(annotations: Annotations, classes: Sequence[str]) -> Iterator[AnnotatedImage]:
    label_of = {name: label for label, name in enumerate(classes)}
    table = np.array([label_of.get(name, -1) for name in annotations.classes], np.int64)
    for image in annotations.images:
        labels = table[image.objects.labels]
        if (labels < 0).any():
            name = annotations.classes[image.objects.labels[labels.argmin()]]
            faults.report_class(f"{name!r} in {image.source}", classes)
        else:
            yield image._replace(objects=image.objects._replace(labels=labels))
