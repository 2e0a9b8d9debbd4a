"""Lists of samples in CSV files."""

import csv
import io
import re
import unicodedata
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from polytrain.data.io import files
from polytrain.data.listing import choices, splits
from polytrain.errors import PolytrainError

_HEADINGS = {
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


def _bare(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _columns(headings: Sequence[str], meanings: Sequence[str]) -> list[str]:
    plain, columns = list(map(_bare, headings)), list(headings)
    for meaning in meanings:
        given = choices.current().columns.get(meaning)
        words = (
            _HEADINGS[meaning].split() if given is None else [_bare(given)] if isinstance(given, str) else []
        )
        if (word := next((word for word in words if word in plain), None)) is None and given is not None:
            columns = [f"{column} " if column == meaning else column for column in columns]
        elif word is not None:
            columns = [f"{column} " if column == meaning else column for column in columns]
            columns[plain.index(word)] = meaning
    return columns


def tables_in(given: Path) -> list[Path]:
    """A competition's sample submission has made-up labels."""
    if given.is_file():
        return [given]
    found = choices.current().allowed(files.near_the_top(given, (".csv", ".tsv")))
    return [path for path in found if "submission" not in path.name]


def require_each_split(given: Path, rows: Sequence[Row]) -> None:
    """Were `train.csv` passed over for a fault, `val.csv` would be taken for all the data."""
    used = {row.file for row in rows}
    if given.is_file() or choices.current().keeps_repeats or any(row.cells.get("split") for row in rows):
        return
    covered = {splits.split_named_in(path.relative_to(given)) or "train" for path in used}
    for path in tables_in(given) if used else ():
        if splits.split_named_in(path.relative_to(given)) in {"train", "val"} - covered:
            raise PolytrainError(
                f"{path} gives no labels, as {min(used)} does. Give both the same columns, name those with data.columns, "
                "or name the files that count with data.labels=[...]."
            )


def find_rows(given: Path, needed: Sequence[str]) -> list[Row]:
    """Those of the file `given`, or of each fitting CSV file in that folder and the folders just below it."""
    paths = tables_in(given)
    optional = [own for own in ("label", "split", "group") if own not in needed]
    rows = [row for path in paths for row in read_table(path, needed, optional) or ()]
    if not rows and given.is_file():
        raise PolytrainError(
            f"{given} lists nothing under the headings {', '.join(needed)}. Start it with those, or name its "
            "columns, as in 'data.columns={image: id}'."
        )
    for meaning, heading in choices.current().columns.items():
        if (
            isinstance(heading, str)
            and meaning in optional
            and rows
            and not any(meaning in row.cells for row in rows)
        ):
            raise PolytrainError(f"{rows[0].file} has no column {heading!r}. Mend {meaning} in data.columns.")
    require_one_spelling((row, row.cells.get("label", "")) for row in rows)
    require_each_split(given, rows)
    return rows


def require_one_spelling(labels: Iterable[tuple[Row, str]]) -> None:
    """Labels are typed by hand, and "Cat" beside "cat" would become a class of its own."""
    first: dict[str, str] = {}
    for row, label in labels:
        if label and (other := first.setdefault(plain_label(label), label)) != label:
            raise row.fault(f"its label {label!r} is spelled {other!r} earlier")


def require_distinct(classes: Iterable[str], way_out: str) -> list[str]:
    """The classes, unless two are one name in two spellings. `way_out` may mention `{name}` and `{other}`."""
    first: dict[str, str] = {}
    for name in classes:
        if (other := first.setdefault(plain_label(name), name)) != name:
            raise PolytrainError(
                f"{other!r} and {name!r} may be one class in two spellings. {way_out.format(name=name, other=other)}. "
                "If they are two, list all classes in data.classes."
            )
    return list(first.values())


def plain_label(label: str) -> str:
    # A single letter may be the very thing to tell apart, as in a set of characters.
    return label if len(label) == 1 else unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def choose(
    rows: Sequence[Row],
    root: Path,
    strata: Sequence[Hashable],
    split: str,
    share: float,
    mentions: splits.Mentions,
) -> splits.Choice:
    groups = [row.cells.get("group") or splits.source_of(row.text("image")) for row in rows]
    return splits.pick([row.split(root) for row in rows], groups, strata, split, share, mentions)
