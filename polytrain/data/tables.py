"""Lists of samples in CSV files."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from polytrain.data import files, splits
from polytrain.errors import PolytrainError

_HEADINGS = {
    "image": "image images img file filename filepath path imagepath imagename imagefile imageid id",
    "label": "label class category classname labelname labels target",
    "mask": "mask masks maskpath maskfile maskname segmentation",
    "split": "split set subset",
    "group": "group patient patientid subject subjectid video",
    "xmin": "xmin x1 left",
    "ymin": "ymin y1 top",
    "xmax": "xmax x2 right",
    "ymax": "ymax y2 bottom",
    "value": "pixelvalue value index",
    "name": "name class classname label",
    "r": "r red",
    "g": "g green",
    "b": "b blue",
}
_MOST_TITLE_LINES = 8


class Row(NamedTuple):
    cells: dict[str, str]
    """By what the column means, or else by its heading."""
    file: Path
    line: int

    def fault(self, cause: str) -> PolytrainError:
        return PolytrainError(f"{self.file}, line {self.line}: {cause}. Mend it there.")

    def text(self, column: str) -> str:
        if not (text := self.cells.get(column, "")):
            raise self.fault(f"it has no {column}")
        return text

    def number(self, column: str) -> float:
        if not re.fullmatch(
            r"[-+]?(\d{1,9}(\.\d*)?|\.\d+)([eE][-+]?0?\d)?", text := self.text(column), re.ASCII
        ):
            raise self.fault(f"its {column} is {text!r:.40}, which is no number such as 12.5")
        return float(text)

    def split(self, root: Path) -> str | None:
        if not (word := self.cells.get("split")):
            return splits.split_named_in(self.file.relative_to(root))
        if (split := splits.split_named_in(Path(word))) is None:
            raise self.fault(f"its split is {word!r:.40}, and not train, val or test")
        return split


def read_table(
    path: Path, needed: Sequence[str], optional: Sequence[str] = ("split", "group")
) -> list[Row] | None:
    """None if no line near the top has the `needed` headings. Commas, semicolons or tabs part the cells."""
    text = files.read_text(path)
    for delimiter in ",;\t":
        lines = _lines(text, delimiter, path)
        for _, headings in islice(lines, _MOST_TITLE_LINES):
            if (columns := _columns(headings, [*needed, *optional])) and set(needed) <= set(columns):
                return [_row(columns, cells, path, line) for line, cells in lines if cells != headings]
    return None


def _lines(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise PolytrainError(f"{path}, line {reader.line_num}: {error}. Mend it there.") from None


def _row(columns: Sequence[str], cells: Sequence[str], path: Path, line: int) -> Row:
    row = Row(dict(zip(columns, cells, strict=False)), path, line)
    if any(cells[len(columns) :]):
        raise row.fault(
            f"it has {len(cells)} cells under {len(columns)} headings; quote a name that holds a comma"
        )
    return row


def _columns(headings: Sequence[str], meanings: Sequence[str]) -> list[str]:
    plain, columns = [re.sub(r"[\W_]", "", heading.lower()) for heading in headings], list(headings)
    for meaning in meanings:
        if (word := next((word for word in _HEADINGS[meaning].split() if word in plain), None)) is not None:
            columns = [f"{column} " if column == meaning else column for column in columns]
            columns[plain.index(word)] = meaning
    return columns


def find_rows(given: Path, needed: Sequence[str]) -> list[Row]:
    """Those of the file `given`, or of each fitting CSV file in that folder and the folders just below it."""
    paths = [given] if given.is_file() else files.near_the_top(given, (".csv", ".tsv"))
    optional = [own for own in ("label", "split", "group") if own not in needed]
    rows = [
        row
        for path in paths
        if "submission" not in path.name
        for row in read_table(path, needed, optional) or ()
    ]
    if not rows and given.is_file():
        raise PolytrainError(
            f"{given} lists nothing under the headings {', '.join(needed)}. Start it with those."
        )
    require_one_spelling(rows)
    return rows


def require_one_spelling(rows: Sequence[Row]) -> None:
    """Labels are typed by hand, and "Cat" beside "cat" would become a class of its own."""
    first: dict[str, str] = {}
    for row in rows:
        label = row.cells.get("label", "")
        if label and (other := first.setdefault(_plain(label), label)) != label:
            raise row.fault(f"its label {label!r} is spelled {other!r} earlier")


def _plain(label: str) -> str:
    # A single letter may be the very thing to tell apart, as in a set of characters.
    return label if len(label) == 1 else unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def choose(rows: Sequence[Row], root: Path, strata: Sequence[str], split: str, share: float) -> splits.Choice:
    groups = [row.cells.get("group") or splits.source_of(row.text("image")) for row in rows]
    return splits.pick([row.split(root) for row in rows], groups, strata, split, share)
