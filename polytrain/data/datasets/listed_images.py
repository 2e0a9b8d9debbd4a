"""Images whose classes a CSV file lists."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from polytrain.data.datasets.class_folders import LabelledImages
from polytrain.data.io import files, tables
from polytrain.data.listing import account, choices, faults, splits
from polytrain.data.listing.context import DataContext
from polytrain.errors import PolytrainError, warn
from polytrain.storage.paths import Location

_NO_CLASSES = ("image", "split", "group")
_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "": False}
_FOLDERS_OF_IMAGES = re.compile(
    r"(?i)([-_ ]*(train(ing)?|val(id(ation)?)?|test(ing)?|images?|imgs?|jpe?g|png|data|photos))+"
)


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
        context: DataContext | None = None,
    ) -> None:
        folder, rows = files.data_folder(root), _rows(root)
        if multi_label is not False and separator is None:
            separator = _separator(rows, is_certain=bool(multi_label))
        self.separator = None if multi_label is False else separator
        tagged = faults.each(lambda row: (row, _classes_of(row, self.separator, multi_label)), rows)
        tables.require_one_spelling((row, name) for row, names in tagged for name in sorted(names))
        self.multi_label = bool(multi_label or self.separator or any(len(names) > 1 for _, names in tagged))
        if self.multi_label and multi_label is None and split == "train":
            warn(
                f"{rows[0].file} gives images several classes, so each class is learnt by itself (data.multi_label)."
            )
        for row, names in tagged if not self.multi_label else ():
            if not names:
                faults.report(
                    row.fault(
                        "it flags 0 classes, and an image has one; if it may have none, set data.multi_label=true"
                    )
                )
        index = files.FileIndex(folder)
        found = faults.each(
            lambda own: (own[0], index.find(own[0].text("image"), own[0].file), own[1]),
            [own for own in tagged if own[1] or self.multi_label],
        )
        if not found:
            raise PolytrainError(
                f"{root} lists no images. Give it a CSV file with the headings image and label."
            )
        self.classes = list(classes or sorted({name for _, _, names in found for name in names}, key=_in_order))
        label_of = {name: label for label, name in enumerate(self.classes)}
        for row, _, names in found:
            for name in names - label_of.keys():
                faults.report_class(f"{row.file}, line {row.line}: {name!r}", self.classes)
        found = [own for own in found if own[2] <= label_of.keys()]
        if self.multi_label:
            found = _merged(found)
        rows, paths = [row for row, _, _ in found], [path for _, path, _ in found]
        labels = [np.array(sorted(map(label_of.__getitem__, names)), np.int64) for _, _, names in found]
        account.layout(
            f"a CSV file with {'several classes' if self.multi_label else 'one class'} for each image"
        )
        account.use("labels", {row.file for row in rows})
        account.use("images", paths)
        self._groups = {path: row.cells.get("group") for row, path, _ in found}
        strata = splits.rarest_labels(labels) if self.multi_label else [self.classes[own[0]] for own in labels]
        mentions = splits.Mentions(
            paths, [f"{row.file}, line {row.line}" for row in rows], lambda at: found[at][2]
        )
        chosen, self.is_split_made = tables.choose(rows, folder, strata, split, val_share, mentions)
        self.paths = [paths[at] for at in chosen]
        self.labels = [labels[at] if self.multi_label else int(labels[at][0]) for at in chosen]

    @staticmethod
    def lists(root: Location, context: DataContext | None = None) -> bool:
        """Returns whether CSV files give the classes of `root`. One that only repeats class folders does not count."""
        given, chosen = Path(root).expanduser(), choices.current()
        if chosen.format is not None:
            return chosen.format == "csv"
        if given.is_file() or chosen.columns or chosen.labels:
            return True
        if not files.near_the_top(files.data_folder(given), (".csv", ".tsv")):
            return False
        names = files.find_names(given)
        if sum(not is_folder_of_images(name) for name in {Path(own).parent.name for own in names} - {""}) < 2:
            return bool(_rows(root))
        return not chosen.keeps_repeats and _overrules_folders(given, len(names))


def _overrules_folders(root: Path, images: int) -> bool:
    """Whether CSV files give the classes, although several folders may be classes."""
    rows: list[tables.Row] = []
    with suppress(PolytrainError):
        rows = _rows(root)
    if 2 * len(rows) <= images:
        return False
    index, homes = files.FileIndex(root), {}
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


def is_folder_of_images(name: str) -> bool:
    """Whether a folder is called as `train_images` is, and so is no class."""
    return bool(_FOLDERS_OF_IMAGES.fullmatch(name))


def _in_order(name: str) -> tuple[bool, int, str]:
    return not name.isdecimal(), len(name) * name.isdecimal(), name


def _rows(root: Location) -> list[tables.Row]:
    given = Path(root).expanduser()
    files.data_folder(given)
    by_file: dict[Path, list[tables.Row]] = {}
    for row in tables.find_rows(given, ["image"]):
        by_file.setdefault(row.file, []).append(row)
    rows = [row for own in by_file.values() if "label" in own[0].cells or _has_flags(own) for row in own]
    if not rows and (given.is_file() or choices.current().columns):
        raise PolytrainError(
            f"{next(iter(by_file), given)} lists nothing under the headings image, label. Name the right columns, as in "
            "'data.columns={image: id, label: breed}', or for columns of 0 and 1, 'data.columns={label: [cat, dog]}'."
        )
    tables.require_each_split(given, rows)
    return rows


def _flag_columns(row: tables.Row) -> Sequence[str]:
    named = choices.current().columns.get("label")
    return (
        [name for name in row.cells if name and name not in _NO_CLASSES]
        if not named or isinstance(named, str)
        else named
    )


def _has_flags(rows: Sequence[tables.Row]) -> bool:
    if "label" in choices.current().columns or rows[0].file.name == "_classes.csv":
        return not isinstance(choices.current().columns.get("label"), str)
    columns = [[_FLAGS.get(row.cells.get(name, "").lower()) for row in rows] for name in _flag_columns(rows[0])]
    # A few other values are faults, and are reported as such.
    return (
        len(columns) > 1 and any(map(any, columns)) and all(2 * own.count(None) < len(own) for own in columns)
    )


def _classes_of(row: tables.Row, separator: str | None, multi_label: bool | None) -> set[str]:
    if "label" in row.cells:
        return _tags(row.cells["label"], separator) if separator or multi_label else {row.text("label")}
    flags = {name: _FLAGS.get(row.cells.get(name, "?").lower()) for name in _flag_columns(row)}
    if odd := [
        name
        for name, flag in flags.items()
        if flag is None and (name in row.cells or choices.current().columns)
    ]:
        raise row.fault(f"its {odd[0]} is {row.cells.get(odd[0])!r}, and not 0 or 1")
    flagged = {name.strip() for name, flag in flags.items() if flag}
    if multi_label is False and len(flagged) != 1:
        raise row.fault(f"it flags {len(flagged)} classes, and an image has one")
    return flagged


def _tags(cell: str, separator: str | None) -> set[str]:
    """pandas writes a list with its brackets and quotes."""
    is_list = cell.startswith("[") and cell.endswith("]")
    parts = (cell[1:-1] if is_list else cell).split(separator) if separator else [cell]
    return {part.strip().strip("'\"" * is_list) for part in parts} - {""}


def _separator(rows: Sequence[tables.Row], is_certain: bool) -> str | None:
    """Tags come in many combinations, where the words of classes' names are mostly each one's own."""
    cells = {row.cells.get("label", ""): row for row in rows}
    for separator in ";|, ":
        tags = {cell: _tags(cell, separator) for cell in cells}
        if not (joined := [cell for cell, own in tags.items() if len(own) > 1]):
            continue
        alone = {tag for own in tags.values() if len(own) == 1 for tag in own}
        are_tags = any(tags[cell] <= alone for cell in joined) or len(set().union(*tags.values())) < len(cells)
        if is_certain or (are_tags and separator in ";|") or all(cell.startswith("[") for cell in joined):
            return separator
        words = {frozenset(tags[cell]) for cell in joined}
        # A name such as "great white shark" beside "white shark" is ordinary, where a comma in it is not.
        are_nested = separator == "," and any(own - {tag} in words for own in words for tag in own)
        if are_tags or are_nested or separator in ";|":
            row = cells[joined[0]]
            raise PolytrainError(
                f"{row.file}, line {row.line}: {joined[0]!r} may be one class or several. Say which, with "
                "data.multi_label=true or data.multi_label=false."
            )
        if any(own - {tag} in words for own in words for tag in own):
            warn(
                f"A label such as {joined[0]!r} is one class. For a class for each word, set data.multi_label=true."
            )
    return None


def _merged(found: list[tuple[tables.Row, Path, set[str]]]) -> list[tuple[tables.Row, Path, set[str]]]:
    """A file may have a row for each class of an image."""
    by_image: dict[object, tuple[tables.Row, Path, set[str]]] = {}
    for row, path, names in found:
        by_image.setdefault((row.file, row.cells.get("split"), path), (row, path, set()))[2].update(names)
    return list(by_image.values())
