"""Finds out in which format a folder's objects are annotated, and reads them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from polytrain.data.formats.annotations import Annotations
from polytrain.data.formats.box_tables import read_box_tables
from polytrain.data.formats.coco import is_results_file, read_coco
from polytrain.data.formats.cvat import read_cvat
from polytrain.data.formats.labelme import read_ade20k, read_labelme
from polytrain.data.formats.voc_xml import read_voc_xml
from polytrain.data.formats.yolo import read_yolo
from polytrain.data.io import files
from polytrain.data.listing import account, choices, faults, splits
from polytrain.errors import PolytrainError, require_choice

Parts = list[tuple[str | None, Annotations]]
"""What each annotation file or group of them holds, with the split that it is for."""

NAMES = {
    "coco": "COCO JSON",
    "voc": "Pascal VOC XML",
    "yolo": "YOLO text",
    "csv": "a CSV file of boxes",
    "cvat": "CVAT XML",
    "labelme": "labelme JSON",
    "ade20k": "ADE20K's JSON",
}


def find_annotations(given: Path, root: Path, images: files.FileIndex, with_outlines: bool) -> Parts:
    """Nothing, if there are none. `given` is the folder `root`, or a file that stands for it."""
    chosen = choices.current()
    suffix = given.suffix.lower() if given.is_file() else None
    documents = [given] if suffix else chosen.allowed(files.find_files(root, (".json", ".xml")))
    by_kind: dict[str | None, list[Path]] = {}
    for path in documents:
        by_kind.setdefault(kind_of(path) or ("coco" if suffix == ".json" else None), []).append(path)
    readers: dict[str, Callable[[], Any]] = {
        "coco": partial(_coco, root, by_kind.get("coco", []), with_outlines),
        "voc": partial(_voc, root, [] if with_outlines else by_kind.get("voc", [])),
        "yolo": lambda: read_yolo(given, root, images) if suffix in (None, ".yaml", ".yml") else (),
        "csv": lambda: (
            read_box_tables(given, root, images)
            if suffix in (None, ".csv", ".tsv") and not with_outlines
            else ()
        ),
        "cvat": partial(_cvat, root, by_kind.get("cvat", [])),
        "labelme": partial(_by_folder, root, by_kind.get("labelme", []), read_labelme),
        "ade20k": partial(_by_folder, root, by_kind.get("ade20k", []), read_ade20k),
    }
    if chosen.format is not None:
        require_choice("data.format", chosen.format, ["masks", *NAMES] if with_outlines else NAMES)
    for name in [chosen.format] if chosen.format else list(readers):
        if found := list(readers.pop(name)()):
            account.layout(NAMES[name])
            account.use("labels", {image.source for _, own in found for image in own.images})
            if not chosen.format and not chosen.keeps_repeats:
                _require_agreement(root, name, found, readers)
            return found
    return []


def has_ade20k_objects(root: Path) -> bool:
    """Its full release has pictures that are named as masks are, and hold no labels of classes."""
    first = next(root.rglob("ADE_*.json"), None) if root.is_dir() else None
    return first is not None and kind_of(first) == "ade20k"


def kind_of(path: Path) -> str | None:
    """By its name or a glance at its start, as folders hold other documents too, which may be large."""
    try:
        with path.open("rb") as stream:
            start = stream.read(2**16).replace(b"\0", b"")
    except OSError as error:
        raise PolytrainError(f"Cannot read {path}: {error.strerror}.") from None
    if path.suffix.lower() == ".xml":
        if b"<annotations" in start:
            return "cvat"
        # Another tool's settings are no annotation. A damaged file is reported as one.
        return (
            None
            if b"<annotation" not in start and start.rstrip().endswith(b">") and b"<object" not in start
            else "voc"
        )
    if path.suffix.lower() != ".json":
        return None
    if b'"shapes"' in start or b'"imageData"' in start:
        return "labelme"
    if b'"imsize"' in start and b'"annotation"' in start:
        return "ade20k"
    if any(word in path.name.lower() for word in ("instances", "annotations", "coco")):
        return None if is_results_file(path) else "coco"
    return "coco" if any(key in start for key in (b'"images"', b'"annotations"', b'"categories"')) else None


def _require_agreement(root: Path, name: str, found: Parts, others: dict[str, Callable[[], Any]]) -> None:
    """A folder often holds its labels in two formats. If one was converted from the other, either will do."""

    def counts(parts: Parts) -> dict[str, int]:
        every = (image for _, own in parts for image in own.images)
        return {Path(image.name.replace("\\", "/")).stem: len(image.objects.labels) for image in every}

    for other, read in others.items():
        with suppress(PolytrainError), account.keeping(None), faults.collecting([]):
            parts = []
            parts = list(read())
        known = counts(found) if parts else {}
        if odd := next(
            (stem for stem, count in counts(parts).items() if count and known.get(stem) != count), None
        ):
            source = next(image.source for _, own in parts for image in own.images if odd in image.name)
            raise PolytrainError(
                f"{root} holds labels as {NAMES[name]} and as {NAMES[other]}, which differ: {source} has other objects "
                f"for {odd}. Say which count, with data.format={name} or data.format={other}."
            )
        sources = {image.source for _, own in parts for image in own.images if len(image.objects.labels)}
        account.leave_out(sources, f"the same objects are read as {NAMES[name]}")


def _coco(root: Path, documents: list[Path], with_outlines: bool) -> Parts:
    # COCO's own folder holds captions and keypoints too.
    documents = [path for path in documents if path.name.startswith("instances")] or documents
    return [(splits.split_named_in(_within(path, root)), read_coco(path, with_outlines)) for path in documents]


def _cvat(root: Path, documents: list[Path]) -> Parts:
    return [
        (part or splits.split_named_in(_within(path, root)), own)
        for path in documents
        for part, own in read_cvat(path)
    ]


def _within(path: Path, root: Path) -> Path:
    return path.relative_to(root) if path.is_relative_to(root) else Path(path.name)


def _by_folder(root: Path, paths: Sequence[Path], read: Callable[[Sequence[Path]], Annotations]) -> Parts:
    parts: dict[str | None, list[Path]] = {}
    for path in paths:
        parts.setdefault(splits.split_named_in(_within(path, root).parent), []).append(path)
    return [(part, read(own)) for part, own in parts.items()]


def _voc(root: Path, paths: Sequence[Path]) -> Parts:
    lists = (
        {path.stem: path for path in files.find_files(root, (".txt",)) if path.parent.name == "Main"}
        if paths
        else {}
    )
    if "train" not in lists and "trainval" in lists:
        lists = {"train": lists["trainval"]} | {name: lists[name] for name in ("test",) if name in lists}
    if "train" not in lists:
        return _by_folder(root, paths, read_voc_xml)
    index = files.FileIndex(root, paths=list(paths))
    found: Parts = []
    for name in (name for name in ("train", "val", "test") if name in lists):
        # VOC's own test list names images whose labels are withheld.
        with faults.collecting([]) if name == "test" else nullcontext():
            own = faults.each(partial(index.find, named_in=lists[name]), files.read_lines(lists[name]))
        account.use("split", [lists[name]])
        found.append((name, read_voc_xml(own)))
    return found
