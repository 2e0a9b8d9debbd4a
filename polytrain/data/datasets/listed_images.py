"""Images whose classes a CSV file lists."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from polytrain.data.datasets.class_folders import LabelledImages
from polytrain.data.formats import sample_tables
from polytrain.data.io.tables import TableRow
from polytrain.data.listing.context import DataContext, recipe_context
from polytrain.data.listing.file_index import FileIndex
from polytrain.data.listing.folders import data_folder, find_names, near_the_top
from polytrain.data.listing.selection import Listed, rarest_labels, select
from polytrain.errors import PolytrainError, warn
from polytrain.storage.paths import Location

_NO_CLASSES = ("image", "split", "group")
_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "": False}
_FOLDERS_OF_IMAGES = re.compile(
    r"(?i)([-_ ]*(train(ing)?|val(id(ation)?)?|test(ing)?|images?|imgs?|jpe?g|png|data|photos))+"
)


_Tagged = tuple[TableRow, set[str]]


class ListedImages(LabelledImages):
    """Reads images whose classes a CSV file lists, as a sequence of `Sample`s with a `label`.

    Each row names an `image`, and either gives its `label` or has a 1 in the column of each of its classes. The
    attribute `classes` holds the names of the classes. If an image may have several, the attribute `multi_label` is
    true, and each `label` is an array of indices.

    Args:
        root: A CSV file, or a folder of them.
        split: `"train"`, `"val"` or `"test"`.
        classes: The names of the classes, in the order of their labels. By default they are the listed ones,
            sorted.
        val_share: The share of the images that is held out if the files make no split.
        multi_label: Whether an image may have any number of classes. By default the file shows that.
        separator: What parts the classes in one cell. By default it is a semicolon or a bar.
    """

    def __init__(
        self,
        root: Location,
        split: str = "train",
        *,
        classes: Sequence[str] | None = None,
        val_share: float = 0.2,
        multi_label: bool | None = None,
        separator: str | None = None,
    ) -> None:
        super().__init__(context := recipe_context())
        rows = _rows(root, context)
        if multi_label is not False and separator is None:
            separator = _separator(rows, is_certain=bool(multi_label))
        self.separator = None if multi_label is False else separator
        tagged = context.read_all(partial(_with_classes, self.separator, multi_label, context), rows)
        sample_tables.require_one_spelling((row, name) for row, names in tagged for name in sorted(names))
        self.multi_label = bool(multi_label or self.separator or any(len(names) > 1 for _, names in tagged))
        if self.multi_label and multi_label is None and split == "train":
            warn(f"{rows[0].file} gives images several classes, so each is learnt alone (data.multi_label).")
        listed = self._list(root, tagged, classes, context)
        label_of = {name: label for label, name in enumerate(self.classes)}

        def labels(samples: list[Listed[Path, set[str]]]) -> list[np.ndarray]:
            return [np.array(sorted(map(label_of.__getitem__, sample.label)), np.int64) for sample in samples]

        strata = partial(rarest_labels, labels(listed))
        chosen, self.is_split_made = select(listed, split, val_share, context, strata)
        self.paths = [sample.file for sample in chosen]
        self.labels = labels(chosen) if self.multi_label else [int(label[0]) for label in labels(chosen)]

    def _list(
        self, root: Location, tagged: list[_Tagged], classes: Sequence[str] | None, context: DataContext
    ) -> list[Listed[Path, set[str]]]:
        """Sets the classes, and gives the images that have no others."""
        index = FileIndex(data_folder(root), context)

        def locate(row: TableRow, names: set[str]) -> tuple[TableRow, Path, set[str]]:
            if not names and not self.multi_label:
                raise row.fault("it flags 0 classes; if an image may have none, set data.multi_label=true")
            return row, index.find(row.text("image"), row.file), names

        if not (found := context.read_all(lambda pair: locate(*pair), tagged)):
            raise PolytrainError(f"{root} lists no images. Give a CSV file with the headings image and label.")
        self.classes = list(classes or sorted({name for _, _, names in found for name in names}, key=_in_order))
        self._groups, known = {path: row.cells.get("group") for row, path, _ in found}, set(self.classes)
        listed: dict[object, Listed[Path, set[str]]] = {}
        for row, path, names in found:
            for name in names - known:
                context.report_class(f"{row}: {name!r}", self.classes)
            if names <= known:
                # A file may have a row for each class of an image.
                key = row.file, (row.cells.get("split"), path) if self.multi_label else row.line
                split, group = sample_tables.split_of(row, index.folder), sample_tables.group_of(row)
                listed.setdefault(key, Listed(path, set(), split, group, str(row))).label.update(names)
        kind = "several classes" if self.multi_label else "one class"
        context.usage.layout = f"a CSV file with {kind} for each image"
        context.usage.use("labels", {row.file for row, _, _ in found})
        context.usage.use("images", (sample.file for sample in listed.values()))
        return list(listed.values())

    @staticmethod
    def lists(root: Location) -> bool:
        """Returns whether CSV files give the classes of `root`. One that only repeats class folders does not count."""
        given, context = Path(root).expanduser(), recipe_context()
        if context.format is not None:
            return context.format == "csv"
        if given.is_file() or context.columns or context.labels:
            return True
        if not near_the_top(data_folder(given), sample_tables.SUFFIXES, context):
            return False
        if has_class_folders(names := find_names(given, context=context)):
            return _overrules_folders(given, len(names), context)
        return bool(_rows(root, context))


def has_class_folders(images: Sequence[str]) -> bool:
    return sum(not is_folder_of_images(name) for name in {Path(name).parent.name for name in images} - {""}) > 1


def is_folder_of_images(name: str) -> bool:
    """Whether a folder is called as `train_images` is, and so is no class."""
    return bool(_FOLDERS_OF_IMAGES.fullmatch(name))


def _overrules_folders(root: Path, images: int, context: DataContext) -> bool:
    """Whether CSV files give the classes, although several folders may be classes."""
    rows: list[TableRow] = []
    with suppress(PolytrainError):
        rows = _rows(root, context)
    if 2 * len(rows) <= images:
        return False
    index, homes = FileIndex(root, context), {}
    for row in rows:
        with suppress(PolytrainError):
            homes[index.find(row.text("image"), row.file).parent, row.cells.get("label")] = row
    if homes and all(folder == root or is_folder_of_images(folder.name) for folder, _ in homes):
        return True
    labels: dict[str, str | None] = {}
    for (folder, label), row in homes.items():
        if labels.setdefault(folder.name, label) != label:
            raise PolytrainError(
                f"{row.file} gives the images in {folder} several classes. Say whether the folders are the classes, with "
                "data.format=folders, or those in the file, with data.format=csv."
            )
    return False


def _in_order(name: str) -> tuple[bool, int, str]:
    return not name.isdecimal(), len(name) * name.isdecimal(), name


def _rows(root: Location, context: DataContext) -> list[TableRow]:
    data_folder(given := Path(root).expanduser())
    every = sample_tables.find_rows(given, ["image"], context)
    tables = (list(rows) for _, rows in groupby(every, lambda row: row.file))
    rows = [row for table in tables if "label" in table[0].cells or _has_flags(table, context) for row in table]
    if not rows and (given.is_file() or context.columns):
        raise PolytrainError(
            f"{every[0].file if every else given} lists nothing under the headings image, label. Name the right columns, "
            "as in 'data.columns={image: id, label: breed}', or for columns of 0 and 1, 'data.columns={label: [cat, dog]}'."
        )
    sample_tables.require_each_split(given, rows, context)
    return rows


def _flag_columns(row: TableRow, context: DataContext) -> Sequence[str]:
    if (named := context.columns.get("label")) and not isinstance(named, str):
        return named
    return [name for name in row.cells if name and name not in _NO_CLASSES]


def _has_flags(rows: Sequence[TableRow], context: DataContext) -> bool:
    if "label" in context.columns or rows[0].file.name == "_classes.csv":
        return not isinstance(context.columns.get("label"), str)
    names = _flag_columns(rows[0], context)
    columns = [[_FLAGS.get(row.cells.get(name, "").lower()) for row in rows] for name in names]
    # A few other values are faults, and are reported as such.
    are_flags = all(2 * column.count(None) < len(rows) for column in columns)
    return are_flags and len(names) > 1 and any(map(any, columns))


def _with_classes(
    separator: str | None, multi_label: bool | None, context: DataContext, row: TableRow
) -> _Tagged:
    if "label" in row.cells:
        return row, _tags(row.cells["label"], separator) if separator or multi_label else {row.text("label")}
    flags = {name: _FLAGS.get(row.cells.get(name, "?").lower()) for name in _flag_columns(row, context)}
    if odd := [name for name, flag in flags.items() if flag is None]:
        raise row.fault(f"its {odd[0]} is {row.cells.get(odd[0])!r}, and not 0 or 1")
    flagged = {name.strip() for name, flag in flags.items() if flag}
    if multi_label is False and len(flagged) != 1:
        raise row.fault(f"it flags {len(flagged)} classes, and an image has one")
    return row, flagged


def _tags(cell: str, separator: str | None) -> set[str]:
    """pandas writes a list with its brackets and quotes."""
    is_list = cell.startswith("[") and cell.endswith("]")
    parts = (cell[1:-1] if is_list else cell).split(separator) if separator else [cell]
    return {part.strip().strip("'\"" * is_list) for part in parts} - {""}


def _separator(rows: Sequence[TableRow], is_certain: bool) -> str | None:
    """Tags come in many combinations, where the words of classes' names are mostly each one's own."""
    cells = {row.cells.get("label", ""): row for row in rows}
    for separator in ";|, ":
        tags = {cell: frozenset(_tags(cell, separator)) for cell in cells}
        if not (joined := [cell for cell in cells if len(tags[cell]) > 1]):
            continue
        alone = {tag for words in tags.values() if len(words) == 1 for tag in words}
        are_tags = any(tags[cell] <= alone for cell in joined) or len(set().union(*tags.values())) < len(cells)
        if is_certain or (are_tags and separator in ";|") or all(cell.startswith("[") for cell in joined):
            return separator
        combinations = {tags[cell] for cell in joined}
        are_nested = any(words - {tag} in combinations for words in combinations for tag in words)
        # A name such as "great white shark" beside "white shark" is ordinary, where a comma in it is not.
        if are_tags or separator in ";|" or (are_nested and separator == ","):
            raise PolytrainError(
                f"{cells[joined[0]]}: {joined[0]!r} may be one class or several. Say which, with "
                "data.multi_label=true or data.multi_label=false."
            )
        if are_nested:
            warn(f"A label such as {joined[0]!r} is one class. To part its words, set data.multi_label=true.")
    return None
