"""Labelled videos."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from polytrain.data.datasets.base import FileReader
from polytrain.data.datasets.decoding import VIDEO_SUFFIXES, FrameCache, first_frame
from polytrain.data.formats.sample_tables import require_distinct
from polytrain.data.io.documents import class_name, read_lines, same_spelling
from polytrain.data.listing import splits
from polytrain.data.listing.context import DataContext, recipe_context
from polytrain.data.listing.fingerprints import digest
from polytrain.data.listing.folders import find_files, require_folder
from polytrain.data.listing.selection import Listed, select
from polytrain.data.samples import Sample
from polytrain.errors import PolytrainError
from polytrain.storage.paths import Location


def find_videos(folder: Path, context: DataContext | None = None) -> list[Path]:
    """The video files in and below `folder`, or else its folders of frames."""
    videos = find_files(folder, VIDEO_SUFFIXES, context)
    return videos or list(dict.fromkeys(path.parent for path in find_files(folder, context=context)))


class Videos(FileReader):
    """Reads labelled videos, as a sequence of `Sample`s whose `image` holds all frames of one.

    The attribute `classes` holds the names of the classes.

    Args:
        root: A folder in UCF101's layout, or one with a folder for each class that holds video files or folders
            of frames.
        split: `"train"`, `"val"` or `"test"`.
        classes: The names of the classes, in the order of their labels. By default they come from
            `classInd.txt`, or are the folders' names, sorted.
        side: The length of the shorter side at which frames are decoded, in pixels.
        fold: Which of UCF101's pairs of training and test lists is used.
        val_share: The share of the videos that is held out if the files make no split.
        cache: The cache of decoded frames, which the video recipes supply. Without it, no frames are written to
            disk.
    """

    def __init__(
        self,
        root: Location,
        split: str = "train",
        *,
        classes: Sequence[str] | None = None,
        side: int = 128,
        fold: int = 1,
        val_share: float = 0.2,
        cache: FrameCache | None = None,
    ) -> None:
        super().__init__(context := recipe_context())
        root, listed = require_folder(root), []
        for path in (path for path in find_videos(root, context) if root not in (path, path.parent)):
            inner = path.relative_to(root)
            part, group = splits.split_named_in(inner.parent.parent), splits.source_of(inner.as_posix())
            listed.append(Listed(path, class_name(path.parent.name), part, group, path))
        if not listed:
            raise PolytrainError(f"{root} holds no videos in class folders. Lay it out as CLASS/VIDEO.mp4.")
        if index := min([*root.glob("classInd.txt"), *root.glob("*/classInd.txt")], default=None):
            found = [line.split(None, 1)[-1] for line in read_lines(index) if not line.startswith("#")]
            lists = {name: index.with_name(f"{name}list{fold:02d}.txt") for name in ("train", "test")}
            # UCF101's protocol has one held-out list, and every published score is measured on it.
            context = replace(context, test_validates=True)
            context.usage.use("classes", [index])
        else:
            found = sorted({sample.label for sample in listed})
            is_split = splits.has_both_sides([sample.split for sample in listed])
            lists = {} if is_split else splits.split_lists(root, context)
        if lists:
            known = {_key(sample.file.as_posix()): number for number, sample in enumerate(listed)}
            lines = splits.look_up_lines(lists, known, lambda line: _key(re.sub(r"\s+\d+$", "", line)), context)
            listed = [listed[at]._replace(split=part, source=source) for at, part, source in lines]
        self.classes = list(classes or (found if index else require_distinct(found, "Join their folders")))
        label_of = {name: label for label, name in enumerate(self.classes)}
        for folder in dict.fromkeys(sample.file.parent for sample in listed if sample.label not in label_of):
            context.report_class(folder, self.classes)
        listed = [sample for sample in listed if sample.label in label_of]
        context.usage.layout = "UCF101's lists" if index else "a folder for each class"
        context.usage.use("videos", (sample.file for sample in listed))
        strata = [sample.label for sample in listed]
        chosen, self.is_split_made = select(listed, split, val_share, context, lambda: strata)
        self.paths = [sample.file for sample in chosen]
        self.labels = [label_of[sample.label] for sample in chosen]
        self.names = [path.relative_to(root).as_posix() for path in self.paths]
        self.side, self.cache = side, cache or FrameCache(None, 0)

    def __getitem__(self, index: int) -> Sample:
        return Sample(self.cache.read(self.paths[index], self.side), self.labels[index])

    def _label_digest(self, index: int) -> str:
        return digest(str(self.labels[index]))

    def video_file(self, index: int) -> Path:
        """Returns the file, or the folder of frames, of the video at `index`."""
        return self.paths[index]

    def preview(self, index: int) -> bytes:
        """Returns a small part of the sample at `index`, in which most samples differ already."""
        return b"" if (frame := first_frame(self.paths[index], 16)) is None else frame.tobytes()


def _key(path: str) -> str:
    """CLASS/NAME. UCF101's own lists and folders differ in case."""
    name = "/".join(same_spelling(path).replace("\\", "/").lower().split("/")[-2:])
    return name.rpartition(".")[0] if name.endswith(VIDEO_SUFFIXES) else name
