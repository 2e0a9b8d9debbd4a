"""Images whose classes a CSV file lists."""

from collections.abc import Sequence
from pathlib import Path

from polytrain.data import faults, files, tables
from polytrain.data.class_folders import LabelledImages
from polytrain.errors import PolytrainError, listing
from polytrain.runs.places import Location

_NO_CLASSES = ("image", "split", "group")


class ListedImages(LabelledImages):
    """One split of a CSV file, or of a folder of them. Each names an image and its label, or flags one class."""

    def __init__(
        self,
        root: Location,
        split: str = "train",
        *,
        classes: Sequence[str] | None = None,
        val_share: float = 0.2,
    ) -> None:
        folder = files.data_folder(root)
        index = files.FileIndex(folder)
        found = faults.each(
            lambda row: (row, index.find(row.text("image"), row.file), _class_of(row)), _rows(root)
        )
        if not found:
            raise PolytrainError(
                f"{root} lists no images. Give it a CSV file with the headings image and label."
            )
        names = [name for _, _, name in found]
        self.classes = list(
            classes
            or sorted(set(names), key=lambda name: (not name.isdecimal(), len(name) * name.isdecimal(), name))
        )
        places = {name: label for label, name in enumerate(self.classes)}
        for row, _, name in found:
            if name not in places:
                raise row.fault(f"{name!r} is not one of the run's classes ({listing(self.classes)})")
        chosen, self.is_split_made = tables.choose(
            [row for row, _, _ in found], folder, names, split, val_share
        )
        self.paths, self.labels = [found[own][1] for own in chosen], [places[names[own]] for own in chosen]

    @staticmethod
    def lists(root: Location) -> bool:
        """Whether CSV files give the classes. One that lies beside class folders only repeats them."""
        if not Path(root).is_file():
            folders = {path.parent.name.lower() for path in files.find_files(files.data_folder(root))}
            if len(folders - {"train", "val", "valid", "validation", "test", "images"}) > 1:
                return False
        return bool(_rows(root))


def _rows(root: Location) -> list[tables.Row]:
    given = Path(root).expanduser()
    files.data_folder(given)
    return tables.find_rows(given, ["image", "label"]) if given.is_file() else _in_folder(given)


def _in_folder(folder: Path) -> list[tables.Row]:
    rows = tables.find_rows(folder, ["image"])
    return [row for row in rows if "label" in row.cells or row.file.name == "_classes.csv"]


def _class_of(row: tables.Row) -> str:
    if "label" in row.cells:
        return row.text("label")
    flagged = [name for name, flag in row.cells.items() if name not in _NO_CLASSES and flag == "1"]
    if len(flagged) != 1:
        raise row.fault(f"it flags {len(flagged)} classes, and an image has one")
    return flagged[0].strip()
