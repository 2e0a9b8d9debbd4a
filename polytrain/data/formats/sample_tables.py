"""Lists of samples in CSV files, and the spelling of their labels."""

import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from polytrain.data.io.tables import TableRow, read_table
from polytrain.data.listing import folders, splits
from polytrain.data.listing.context import DataContext, recipe_context
from polytrain.errors import PolytrainError

SUFFIXES = (".csv", ".tsv")


def split_of(row: TableRow, root: Path) -> str | None:
    if (word := row.cells.get("split")) and not splits.split_named_in(word):
        raise row.fault(f"its split is {word!r:.40}, and not train, val or test")
    return splits.split_named_in(word or row.file.relative_to(root))


def group_of(row: TableRow) -> str:
    return row.cells.get("group") or splits.source_of(row.text("image"))


def tables_in(given: Path, context: DataContext | None = None) -> list[Path]:
    """A competition's sample submission has made-up labels."""
    if given.is_file():
        return [given]
    found = folders.near_the_top(given, SUFFIXES, context := context or recipe_context())
    return [path for path in found if context.gives_labels(path) and "submission" not in path.name]


def find_rows(given: Path, needed: Sequence[str], context: DataContext) -> list[TableRow]:
    """Those of the file `given`, or of each fitting CSV file in that folder and the folders just below it."""
    optional = [meaning for meaning in ("label", "split", "group") if meaning not in needed]
    paths = tables_in(given, context)
    rows = [row for path in paths for row in read_table(path, needed, optional, context.columns)]
    if not rows and given.is_file():
        raise PolytrainError(
            f"{given} lists nothing under the headings {', '.join(needed)}. Start it with those, or name its "
            "columns, as in 'data.columns={image: id}'."
        )
    for meaning, heading in context.columns.items() if rows else ():
        if meaning in optional and isinstance(heading, str) and all(meaning not in row.cells for row in rows):
            raise PolytrainError(f"{rows[0].file} has no column {heading!r}. Mend {meaning} in data.columns.")
    require_one_spelling((row, row.cells.get("label", "")) for row in rows)
    require_each_split(given, rows, context)
    return rows


def require_each_split(given: Path, rows: Sequence[TableRow], context: DataContext) -> None:
    """Were `train.csv` passed over for a fault, `val.csv` would be taken for all the data."""
    used = {row.file for row in rows}
    if given.is_file() or not used or any(row.cells.get("split") for row in rows):
        return
    covered = {splits.split_named_in(path.relative_to(given)) or "train" for path in used}
    for path in tables_in(given, context):
        if splits.split_named_in(path.relative_to(given)) in {"train", "val"} - covered:
            raise PolytrainError(
                f"{path} gives no labels, as {min(used)} does. Give both the same columns, name those with data.columns, "
                "or name the files that count with data.labels=[...]."
            )


def require_one_spelling(labels: Iterable[tuple[TableRow, str]]) -> None:
    """Labels are typed by hand, and "Cat" beside "cat" would become a class of its own."""
    first: dict[str, str] = {}
    for row, label in labels:
        if label and (other := first.setdefault(_plain(label), label)) != label:
            raise row.fault(f"its label {label!r} is spelled {other!r} earlier")


def require_distinct(classes: Iterable[str], way_out: str) -> list[str]:
    """The classes, unless two are one name in two spellings. `way_out` may mention `{name}` and `{other}`."""
    first: dict[str, str] = {}
    for name in classes:
        if (other := first.setdefault(_plain(name), name)) != name:
            raise PolytrainError(
                f"{other!r} and {name!r} may be one class in two spellings. {way_out.format(name=name, other=other)}. "
                "If they are two, list all classes in data.classes."
            )
    return list(first.values())


def _plain(label: str) -> str:
    # A single letter may be the very thing to tell apart, as in a set of characters.
    return label if len(label) == 1 else unicodedata.normalize("NFKC", label).casefold().rstrip(".")
