"""`polytrain data check` and `polytrain data download`."""

from functools import partial
from json import dumps
from pathlib import Path

from polytrain.cli.flags import DataFlag, JsonFlag, Keys, RecipeSource, overrides
from polytrain.cli.messages import say, table
from polytrain.data.io import downloads
from polytrain.data.listing.folders import SHEET_ENDING
from polytrain.data.listing.usage import as_lines
from polytrain.errors import PolytrainError, require_choice
from polytrain.families.checking import DataCheck
from polytrain.families.common import drawing
from polytrain.families.common.outputs import require_free_for_sheet, save_sheet
from polytrain.families.common.settings import Settings
from polytrain.families.loading import load_recipe

_MOST_LISTED_CLASSES = 40


def check_data(
    recipe: RecipeSource,
    /,
    *settings: Keys,
    data: DataFlag = None,
    sheet: str | None = None,
    json: JsonFlag = False,
) -> int:
    """Read every sample, and report the splits, the balance of classes and each problem.

    The exit status is 2 if a problem would stop a run.

    Args:
        sheet: The picture of samples with their labels. By default RECIPE-samples.png.
    """
    return check(recipe, overrides(settings, data), sheet, json)


def check(recipe: str, values: Settings, sheet: str | None, as_json: bool) -> int:
    chosen = load_recipe(recipe, values, {"data": {"damaged": "stop"}})
    path = Path(sheet or chosen.name + SHEET_ENDING)
    require_free_for_sheet(path, "Give another path as --sheet.")
    found, drawn = DataCheck(chosen), None
    try:
        if found.pictures:
            save_sheet(path, drawing.sheet(found.pictures))
            drawn = str(path)
    except PolytrainError as error:
        if sheet is not None:
            raise
        # The working folder may be read-only, and the report needs no picture.
        found.notes.append(f"No samples are drawn. {error}".replace("another path", "a path with --sheet"))
    files = chosen.data.kept_split.file_report()
    if as_json:
        facts = {key: getattr(found, key) for key in ("splits", "classes", "problems", "notes")}
        say(dumps({**facts, **files, "sheet": drawn}))
    else:
        say(*as_lines(files), *_counts(found), *(f"note: {note}" for note in found.notes))
        say(*(f"problem: {problem}" for problem in found.problems))
        verdict = f"Problems: {len(found.problems)}." if found.problems else "No problems."
        say(verdict + (f" Samples with their labels: {drawn}" if drawn else ""))
    return 2 if found.stopping else 0


def _counts(found: DataCheck) -> list[str]:
    splits = found.splits.values()
    rows = [["", *found.splits], ["samples", *(f"{split['samples']:,}" for split in splits)]]
    for name in found.classes[:_MOST_LISTED_CLASSES]:
        counts = [(split["labels"][name], max(sum(split["labels"].values()), 1)) for split in splits]
        rows.append([f"  {name}", *(f"{count:,} {count / total:>4.0%}" for count, total in counts)])
    lines, more = table(rows, numbers=True) if splits else [], len(found.classes) - _MOST_LISTED_CLASSES
    return [*lines, f"  and {more} more classes, which --json lists"] if more > 0 else lines


def download_data(name: str, folder: str, /, *, url: str | None = None, md5: str | None = None) -> None:
    """Download and unpack a data set. Run it again to go on after a break.

    Args:
        name: voc2012 or sbd.
        folder: Where it goes.
        url: A mirror's address for the archive.
        md5: The archive's checksum, if the mirror packed it anew.
    """
    from rich.progress import DownloadColumn, Progress

    require_choice("data set", name, downloads.ARCHIVES)
    archive = downloads.ARCHIVES[name]
    archive = archive._replace(url=url or archive.url, md5=md5 or archive.md5)
    with Progress(*Progress.get_default_columns(), DownloadColumn(), transient=True) as progress:
        task = progress.add_task(name, total=None)
        target = downloads.download(archive, Path(folder).expanduser(), partial(progress.update, task))
    say(f"{name} is in {target}")
