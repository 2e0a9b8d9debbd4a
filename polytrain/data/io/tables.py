"""Reads CSV files, whose columns may go by many headings."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from polytrain.data.io.documents import read_text
from polytrain.errors import PolytrainError

Headings = Mapping[str, str | Sequence[str]]
"""The user's headings, by their meaning."""

_USUAL_HEADINGS = {
    "image": "image images img file filename filepath path imagepath imagename imagefile imageid id",
    "label": "label class category classname labelname labels target tags",
    "mask": "mask masks maskpath maskfile maskname segmentation",
    "split": "split set subset",
    "group": "group patient patientid subject subjectid video lesionid",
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
_NUMBER = re.compile(r"[-+]?(\d{1,9}(\.\d*)?|\.\d+)([eE][-+]?0?\d)?", re.ASCII)


class TableRow(NamedTuple):
    cells: dict[str, str]
    """By what the column means, or else by its heading."""
    file: Path
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"

    def fault(self, cause: str) -> PolytrainError:
        return PolytrainError(f"{self}: {cause}. Mend it there.")

    def text(self, column: str) -> str:
        if not (text := self.cells.get(column, "")):
            raise self.fault(f"it has no {column}")
        return text

    def number(self, column: str) -> float:
        if not _NUMBER.fullmatch(text := self.text(column)):
            raise self.fault(f"its {column} is {text!r:.40}, which is no number such as 12.5")
        return float(text)


def read_table(path: Path, needed: Sequence[str], optional: Sequence[str], given: Headings) -> list[TableRow]:
    """Nothing, if no line near the top has the `needed` headings. Commas, semicolons or tabs part the cells."""
    text = read_text(path)
    for delimiter in ",;\t":
        lines = _lines(text, delimiter, path)
        for _, headings in islice(lines, _MOST_TITLE_LINES):
            if set(needed) <= set(columns := _columns(headings, [*needed, *optional], given)):
                return [_row(columns, cells, path, line) for line, cells in lines if cells != headings]
    return []


def _lines(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise TableRow({}, path, reader.line_num).fault(str(error)) from None


def _row(columns: Sequence[str], cells: Sequence[str], path: Path, line: int) -> TableRow:
    row = TableRow(dict(zip(columns, cells, strict=False)), path, line)
    if any(cells[len(columns) :]):
        raise row.fault(f"it has {len(cells)} cells under {len(columns)} headings; quote a name with a comma")
    return row


def _bare(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _columns(headings: Sequence[str], meanings: Sequence[str], given: Headings) -> list[str]:
    plain, columns = list(map(_bare, headings)), list(headings)
    for meaning in meanings:
        named = given.get(meaning)
        words = [_bare(named)] if isinstance(named, str) else [] if named else _USUAL_HEADINGS[meaning].split()
        word = next((word for word in words if word in plain), None)
        if word is not None or named is not None:
            # Another column may have the meaning as its heading.
            columns = [f"{column} " if column == meaning else column for column in columns]
        if word is not None:
            columns[plain.index(word)] = meaning
    return columns
