"""The files in which labelling tools say what a mask's values or colours mean."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from polytrain.data.io.documents import read_class_names, read_lines, read_text
from polytrain.data.io.images import Colours
from polytrain.data.io.tables import TableRow, read_table
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.folders import near_the_top
from polytrain.errors import PolytrainError

_COLOUR = r"(?P<r>\d{1,3})[ ,\t]+(?P<g>\d{1,3})[ ,\t]+(?P<b>\d{1,3})"
_LINES = {
    "labelmap.txt": re.compile(rf"(?P<name>[^:]+): *{_COLOUR}(?::.*)?", re.ASCII),
    "label_colors.txt": re.compile(rf"{_COLOUR}\s+(?P<name>.+)", re.ASCII),
}
ADE20K = "objectInfo150.txt"
_UNLABELLED = ("void", "ignore", "ignored", "_ignore_", "__ignore__")


class Legend(NamedTuple):
    file: Path
    classes: list[str]
    colours: Colours | None = None
    values: dict[int, int] | None = None


def find_legend(root: Path, ignore_index: int, context: DataContext) -> Legend | None:
    """`class_names.txt` names the classes. CVAT's, CamVid's and Roboflow's tables say how masks hold them, too."""
    for path in [] if (root / "class_names.txt").is_file() else near_the_top(root, (".txt", ".csv"), context):
        name = path.name.lower()
        if name in _LINES:
            return _coloured(path, _colour_lines(path, _LINES[name]), ignore_index)
        if path.name == ADE20K:
            return _ade20k(path, ignore_index)
        if name.endswith(".csv") and re.search("class|colou?r|label", name):
            if rows := read_table(path, ["name", "r", "g", "b"], (), context.columns):
                return _coloured(path, rows, ignore_index)
            if rows := read_table(path, ["value", "name"], (), context.columns):
                names = {int(row.number("value")): row.text("name") for row in rows}
                values = {value: label for label, value in enumerate(sorted(names))}
                return Legend(path, [names[value] for value in values], values=values)
    found = (root / name for name in ("class_names.txt", "classes.txt", "labels.txt"))
    return next((Legend(path, read_class_names(path)) for path in found if path.is_file()), None)


def _ade20k(path: Path, ignore_index: int) -> Legend:
    """A line has a value first and the class's synonyms last. The value 0 is not scored."""
    lines = [line.split("\t") for line in read_lines(path)]
    synonyms = {int(cells[0]): cells[-1].strip() for cells in lines if cells[0].isdecimal() and len(cells) > 1}
    if not synonyms:
        raise PolytrainError(f"{path} names no class. Restore ADE20K's own file.")
    firsts = [names.partition(",")[0] for names in synonyms.values()]
    names = [
        first if firsts.count(first) == 1 else full
        for first, full in zip(firsts, synonyms.values(), strict=True)
    ]
    values = {0: ignore_index} | {value: label for label, value in enumerate(synonyms)}
    return Legend(path, names, values=values)


def shifted_classes(before: Sequence[str], now: Sequence[str]) -> list[str]:
    """The classes that both lists hold, under different labels."""
    labels = {name: label for label, name in enumerate(before)}
    return [name for label, name in enumerate(now) if labels.get(name, label) != label]


def _colour_lines(path: Path, pattern: re.Pattern[str]) -> list[TableRow]:
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            found = pattern.fullmatch(line.strip())
            rows.append(TableRow(found.groupdict() if found else {}, path, number))
            if found is None:
                raise rows[-1].fault("it is not a class's name with its red, green and blue")
    return rows


def _coloured(path: Path, rows: list[TableRow], ignore_index: int) -> Legend:
    labels: dict[str, int] = {}
    colours: Colours = {}
    for row in rows:
        name, (red, green, blue) = row.text("name").strip(), (int(row.number(channel)) for channel in "rgb")
        if not 0 <= min(red, green, blue) <= max(red, green, blue) <= 255:
            raise row.fault("a colour's parts run from 0 to 255")
        if (red, green, blue) in colours:
            raise row.fault("another class has the same colour")
        is_ignored = name.lower() in _UNLABELLED
        colours[red, green, blue] = ignore_index if is_ignored else labels.setdefault(name, len(labels))
    if not labels:
        raise PolytrainError(f"{path} names no class. Write each with its colour, or take the file out.")
    return Legend(path, list(labels), colours)
