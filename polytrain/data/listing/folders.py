"""Finds the files below a folder, without hidden ones, backups and what polytrain wrote."""

import filecmp
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from polytrain.data.io.documents import same_spelling
from polytrain.data.io.images import IMAGE_SUFFIXES, UNREAD_SUFFIXES
from polytrain.data.listing.context import DataContext
from polytrain.errors import PolytrainError
from polytrain.runs.folder import CHECKPOINTS, ENVIRONMENT
from polytrain.storage.contents import RUN, is_output, is_run
from polytrain.storage.paths import AnyPath, Location, starts_with

LIST_SUFFIXES = (".csv", ".tsv", ".json", ".xml", ".yaml", ".yml")
SHEET_ENDING, SHEET_MAKER = "-samples.png", "polytrain sheet"

_COPY_MARK = re.compile(
    r"(?i)(?:[-_. ]+(?:copy|kopie|copie|copia|копия|副本|old|backup|bak|orig)(?: ?\(?\d+\)?)?| ?\(\d+\))+$|^copy of "
)
_SUFFIX = re.compile(r"\.(?:nii\.)?\w+\Z")
_LAYOUT_FOLDER = re.compile(
    r"(?i)(train|training|val|valid|validation|test|images|labels|masks|annotations|jpegimages|segmentationclass)(tr|ts)?"
)


def require_folder(path: Location) -> Path:
    if not (folder := Path(path).expanduser()).is_dir():
        cause = "is a file" if folder.exists() else "does not exist"
        raise PolytrainError(f"The data folder {folder} {cause}. Give the folder that holds the data set.")
    return folder


def data_folder(path: Location) -> Path:
    """A file of labels stands for the folder that it is in, or for the one above a folder of annotations."""
    given = Path(path).expanduser()
    if not (given.is_file() and (suffix := given.suffix.lower()) in LIST_SUFFIXES):
        return require_folder(given)
    is_apart = suffix in (".json", ".xml") and given.parent.name.lower() in ("annotations", "labels")
    return given.parent.parent if is_apart else given.parent


def base_folders(data: Mapping[str, object]) -> list[str]:
    """By a recipe's `data` keys, the folders that samples are named within, so that the data can be moved."""
    given = [Path(str(data[key])) for key in ("root", "images", "sbd") if data.get(key)]
    unmoved = [data_folder(path) if path.is_file() else path for path in given]
    return [str(path.parent if path.suffix.lower() in LIST_SUFFIXES else path) for path in unmoved]


def name_within(path: object, folders: Sequence[str]) -> str:
    """The same in every locale."""
    name = str(path)
    inner = next((name[len(folder) + 1 :] for folder in folders if name.startswith(f"{folder}/")), name)
    return inner.encode(errors="surrogateescape").decode(errors="surrogateescape")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_sheet(path: Path) -> bool:
    """Whether it is a picture of samples that `data check` or a dry run drew."""
    return starts_with(path, b".{0,256}" + SHEET_MAKER.encode())


def are_identical(a: object, b: object) -> bool:
    with suppress(OSError):
        return filecmp.cmp(str(a), str(b), shallow=False)
    return False


def _is_copied_file(folder: str, name: str, siblings: set[str]) -> bool:
    """Whether it is an unchanged copy of a file beside it, by its name and its content."""
    stem = _SUFFIX.sub("", name, count=1)
    plain = _COPY_MARK.sub("", stem) + name[len(stem) :]
    return plain != name and plain in siblings and are_identical(Path(folder, name), Path(folder, plain))


def _is_backup(folder: Path, context: DataContext) -> bool:
    """A class may be called `man_old`, so only a folder of the layout itself is a backup by its name alone."""
    is_bare = folder.name.lower() in ("backup", "backups", "copy", "old")
    original = folder.parent / (plain := "" if is_bare else _COPY_MARK.sub("", folder.name))
    if context.keep_copies or plain == folder.name or not original.is_dir():
        return False
    if not _LAYOUT_FOLDER.fullmatch(plain):
        paths = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names if name[0] != "."]
        # One of the two may have been worked on since.
        if 2 * sum(are_identical(path, original / path.relative_to(folder)) for path in paths) <= len(paths):
            return False
    context.usage.leave_out([folder], "that folder is a copy or a backup")
    return True


def subfolders(folder: Path, context: DataContext) -> list[Path]:
    """Those that may hold data."""

    def leads_up(path: Path) -> bool:
        return path.is_symlink() and folder.resolve().is_relative_to(path.resolve())

    with os.scandir(folder) as entries:
        found = sorted(folder / entry.name for entry in entries if entry.is_dir() and not is_hidden(entry.name))
    return [path for path in found if not (is_output(path) or _is_backup(path, context) or leads_up(path))]


def near_the_top(folder: Path, suffixes: tuple[str, ...], context: DataContext) -> list[Path]:
    """The files in `folder`, and then those one level down."""
    found = (
        parent / name
        for parent in (folder, *subfolders(folder, context))
        for name in sorted(os.listdir(parent))  # noqa: PTH208
        if name.lower().endswith(suffixes) and not is_hidden(name)
    )
    return [path for path in found if path.is_file()]


def data_files(root: AnyPath) -> list[str]:
    """The paths below a folder on a disk or an object store, but for hidden files and those of runs."""
    paths = root.files()
    # Only likely folders are asked, as each question to an object store takes a while.
    marks = (f"/{RUN}", f"/{ENVIRONMENT}", f"/{CHECKPOINTS}/")
    folders = {path.rpartition(mark)[0] for path in paths for mark in marks if mark in path}
    runs = tuple(f"{folder}/" for folder in folders if is_run(root / folder))
    return [path for path in paths if not path.startswith(runs) and not any(map(is_hidden, path.split("/")))]


def walk(folder: Path, context: DataContext, with_predictions: bool = False) -> Iterator[tuple[str, list[str]]]:
    """Each folder with its files' names. Links are followed, but not to a folder that is reached without them.

    Runs below it are passed over, and so are the folders of `predict`, unless its masks may serve as labels.
    """
    is_skipped, entered = is_run if with_predictions else is_output, [folder.resolve()]

    def is_wanted(path: Path) -> bool:
        if path.is_symlink():
            if entered[0].is_relative_to(target := path.resolve()) or any(map(target.is_relative_to, entered)):
                context.usage.leave_out([path], "that link leads to a folder which is read already")
                return False
            entered.append(target)
        return not is_skipped(path) and not _is_backup(path, context)

    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in sorted(folders) if not is_hidden(name) and is_wanted(Path(parent, name))]
        sheets = {name for name in names if name.endswith(SHEET_ENDING) and is_sheet(Path(parent, name))}
        yield parent, [name for name in names if not is_hidden(name) and name not in sheets]


def find_names(
    folder: Path,
    suffixes: tuple[str, ...] = IMAGE_SUFFIXES,
    *,
    context: DataContext | None = None,
    with_predictions: bool = False,
    with_copies: bool = False,
) -> list[str]:
    """The paths within `folder` of the files in and below it, in an order that is the same on every system.

    An unchanged copy such as `a (1).jpg` is left out, unless `with_copies` asks for it. An image that polytrain cannot
    read counts too, so that it is refused if it is a sample, unless a converted one has its name.
    """
    context, found = context or DataContext(), []
    unusual = (".jfif", ".jpe", *UNREAD_SUFFIXES) if suffixes is IMAGE_SUFFIXES else ()
    for parent, names in walk(folder, context, with_predictions):
        wanted = {name for name in names if name.lower().endswith(suffixes + unusual)}
        if not with_copies and not context.keep_copies:
            copies = {name for name in wanted if _is_copied_file(parent, name, wanted)}
            context.usage.leave_out((Path(parent, name) for name in copies), "an unchanged copy adds nothing")
            wanted -= copies
        inner = Path(parent).relative_to(folder).as_posix()
        found += [name if inner == "." else f"{inner}/{name}" for name in sorted(wanted)]
    if odd := {name for name in found if name.lower().endswith(unusual)}:
        converted = {PurePosixPath(name).stem for name in found if name not in odd}
        found = [name for name in found if name not in odd or PurePosixPath(name).stem not in converted]
    return sorted(found, key=same_spelling)


def find_files(
    folder: Path,
    suffixes: tuple[str, ...] = IMAGE_SUFFIXES,
    context: DataContext | None = None,
    **options: bool,
) -> list[Path]:
    return [folder / name for name in find_names(folder, suffixes, context=context, **options)]
