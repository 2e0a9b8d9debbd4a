"""Finds out in which format a folder's objects are annotated, and reads them."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from polytrain.data.formats import shapes
from polytrain.data.formats.annotations import AnnotatedImage, Annotations
from polytrain.data.formats.boxes import read_box_tables, read_voc_xml
from polytrain.data.formats.coco import is_results_file, read_coco
from polytrain.data.formats.yolo import read_yolo
from polytrain.data.io.documents import read_lines
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.file_index import FileIndex
from polytrain.data.listing.folders import data_folder, find_files
from polytrain.data.listing.splits import split_named_in
from polytrain.data.listing.usage import FileUsage
from polytrain.errors import PolytrainError, require_choice

NAMES = {
    "coco": "COCO JSON",
    "voc": "Pascal VOC XML",
    "yolo": "YOLO text",
    "csv": "a CSV file of boxes",
    "cvat": "CVAT XML",
    "labelme": "labelme JSON",
    "ade20k": "ADE20K's JSON",
}
_DOCUMENTS = (".json", ".xml")
_FILE_FOR_EACH_IMAGE = {"voc": read_voc_xml, "labelme": shapes.read_labelme, "ade20k": shapes.read_ade20k}


def find_annotations(
    given: Path, images: FileIndex, with_outlines: bool, context: DataContext
) -> list[Annotations]:
    """What each file of annotations, or group of them, holds. `given` is a folder, or a file that stands for it."""
    root, suffix = data_folder(given), given.suffix.lower() if given.is_file() else None
    documents = defaultdict(list)
    for path in [given] if suffix else filter(context.gives_labels, find_files(root, _DOCUMENTS, context)):
        documents[kind_of(path) or ("coco" if suffix == ".json" else None)].append(path)

    def read(name: str, context: DataContext) -> list[Annotations]:
        if with_outlines and name in ("voc", "csv"):
            return []
        if name == "yolo":
            return read_yolo(given, root, images, context) if suffix in (None, ".yaml", ".yml") else []
        if name == "csv":
            return read_box_tables(given, root, images, context) if suffix in (None, ".csv", ".tsv") else []
        return _read_documents(name, documents[name], root, with_outlines, context) if documents[name] else []

    if context.format is not None:
        require_choice("data.format", context.format, ["masks", *NAMES] if with_outlines else NAMES)
    untried = [context.format] if context.format else list(NAMES)
    while untried:
        if found := read(name := untried.pop(0), context):
            context.usage.layout = NAMES[name]
            context.usage.use("labels", {image.source for part in found for image in part.images})
            for other in untried:
                rival: list[Annotations] = []
                with suppress(PolytrainError):
                    rival = read(other, replace(context.lenient(), usage=FileUsage()))
                _require_agreement(root, name, found, other, rival, context.usage)
            return found
    return []


def has_ade20k_objects(root: Path) -> bool:
    """Its full release has pictures that are named as masks are, and hold no labels of classes."""
    first = next(root.rglob("ADE_*.json"), None) if root.is_dir() else None
    return first is not None and kind_of(first) == "ade20k"


def kind_of(path: Path) -> str | None:
    """By its name or a look at its start, as folders hold other documents too, which may be large."""
    try:
        with path.open("rb") as stream:
            start = stream.read(2**16).replace(b"\0", b"")
    except OSError as error:
        raise PolytrainError(f"Cannot read {path}: {error.strerror}.") from None
    if path.suffix.lower() == ".xml":
        # Another tool's settings are no annotation. A damaged file is reported as one.
        is_other = b"<annotation" not in start and start.rstrip().endswith(b">") and b"<object" not in start
        return "cvat" if b"<annotations" in start else None if is_other else "voc"
    if path.suffix.lower() != ".json":
        return None
    if b'"shapes"' in start or b'"imageData"' in start:
        return "labelme"
    if b'"imsize"' in start and b'"annotation"' in start:
        return "ade20k"
    if any(word in path.name.lower() for word in ("instances", "annotations", "coco")):
        return None if is_results_file(path) else "coco"
    return "coco" if any(key in start for key in (b'"images"', b'"annotations"', b'"categories"')) else None


def _require_agreement(
    root: Path, name: str, found: list[Annotations], other: str, rival: list[Annotations], usage: FileUsage
) -> None:
    """A folder often holds its labels in two formats. If one was converted from the other, either will do."""

    def by_stem(parts: list[Annotations]) -> dict[str, AnnotatedImage]:
        return {Path(image.name.replace("\\", "/")).stem: image for part in parts for image in part.images}

    counts = {stem: len(image.objects.labels) for stem, image in by_stem(found if rival else []).items()}
    for stem, image in by_stem(rival).items():
        if len(image.objects.labels) not in (0, counts.get(stem)):
            raise PolytrainError(
                f"{root} holds labels as {NAMES[name]} and as {NAMES[other]}, which differ: {image.source} has other "
                f"objects for {stem}. Say which count, with data.format={name} or data.format={other}."
            )
    sources = {image.source for part in rival for image in part.images if len(image.objects.labels)}
    usage.leave_out(sources, f"the same objects are read as {NAMES[name]}")


def _read_documents(
    name: str, paths: list[Path], root: Path, with_outlines: bool, context: DataContext
) -> list[Annotations]:
    def split_of(path: Path) -> str | None:
        return split_named_in(path.relative_to(root))

    if name == "coco":
        # COCO's own folder holds captions and keypoints too.
        paths = [path for path in paths if path.name.startswith("instances")] or paths
        return [read_coco(path, with_outlines)._replace(split=split_of(path)) for path in paths]
    if name == "cvat":
        parts = ((path, part) for path in paths for part in shapes.read_cvat(path, context))
        return [part._replace(split=part.split or split_of(path)) for path, part in parts]
    if name == "voc" and (listed := _read_voc_lists(root, paths, context)):
        return listed
    groups = defaultdict(list)
    for path in paths:
        groups[split_of(path.parent)].append(path)
    return [_FILE_FOR_EACH_IMAGE[name](group, context)._replace(split=split) for split, group in groups.items()]


def _read_voc_lists(root: Path, paths: list[Path], context: DataContext) -> list[Annotations]:
    lists = {path.stem: path for path in find_files(root, (".txt",), context) if path.parent.name == "Main"}
    if "train" not in lists and "trainval" in lists:
        lists = {"train": lists["trainval"]} | {name: lists[name] for name in ("test",) if name in lists}
    index, found = FileIndex(root, context, paths), []
    for split in (split for split in ("train", "val", "test") if {"train", split} <= lists.keys()):
        # VOC's own test list names images whose labels are withheld.
        finding = context.lenient() if split == "test" else context
        listed = finding.read_all(partial(index.find, named_in=lists[split]), read_lines(lists[split]))
        context.usage.use("split", [lists[split]])
        found.append(read_voc_xml(listed, context)._replace(split=split))
    return found
