"""`polytrain data check` and `polytrain data download`."""

import json
from pathlib import Path
from typing import Any

from polytrain.cli.messages import say
from polytrain.data.io import downloads
from polytrain.data.io.files import SHEET_ENDING
from polytrain.data.listing import account
from polytrain.errors import PolytrainError, printable, require_choice
from polytrain.families.checking import DataCheck
from polytrain.families.common.outputs import require_free_for_sheet
from polytrain.families.common.settings import Settings
from polytrain.families.loading import load_recipe

_MOST_LISTED_CLASSES = 40


def check(recipe: str, values: Settings, sheet: str | None, as_json: bool) -> int:
    chosen = load_recipe(recipe, values, {"data": {"damaged": "stop"}})
    path = Path(sheet or chosen.name + SHEET_ENDING)
    require_free_for_sheet(path, "Give another path as --sheet.")
    report = (checking := DataCheck(chosen)).run()
    try:
        report["sheet"] = str(path) if checking.save_sheet(path) else None
    except PolytrainError as error:
        if sheet is not None:
            raise
        # The working folder may be read-only, and the report needs no picture.
        report["sheet"] = None
        report["notes"].append(f"No samples are drawn. {error}".replace("another path", "a path with --sheet"))
    say(*([json.dumps(report)] if as_json else _as_lines(report)))
    return 2 if checking.problems else 0


def _as_lines(report: dict[str, Any]) -> list[str]:
    splits, classes = report["splits"], report["classes"]
    rows = {"": list(splits), "samples": [f"{own['samples']:,}" for own in splits.values()]}
    for name in classes[:_MOST_LISTED_CLASSES]:
        counts = [(own["labels"][name], max(sum(own["labels"].values()), 1)) for own in splits.values()]
        rows[f"  {printable(name)}"] = [f"{count:,} {count / total:>4.0%}" for count, total in counts]
    width = max(map(len, rows))
    lines = (
        [name.ljust(width) + "".join(f"{cell:>19}" for cell in cells) for name, cells in rows.items()]
        if splits
        else []
    )
    if len(classes) > _MOST_LISTED_CLASSES:
        lines.append(f"  and {len(classes) - _MOST_LISTED_CLASSES} more classes, which --json lists")
    lines += [f"note: {note}" for note in report["notes"]] + [f"problem: {own}" for own in report["problems"]]
    verdict = f"Problems: {len(report['problems'])}." if report["problems"] else "No problems."
    return [
        *account.as_lines(report),
        *lines,
        verdict + (f" Samples with their labels: {report['sheet']}" if report["sheet"] else ""),
    ]


def download(name: str, folder: str, url: str | None, md5: str | None) -> None:
    from rich.progress import DownloadColumn, Progress

    require_choice("data set", name, downloads.ARCHIVES)
    archive = downloads.ARCHIVES[name]
    archive = archive._replace(url=url or archive.url, md5=md5 or archive.md5)
    with Progress(*Progress.get_default_columns(), DownloadColumn(), transient=True) as progress:
        task = progress.add_task(name, total=None)
        target = downloads.download(
            archive,
            Path(folder).expanduser(),
            lambda done, total: progress.update(task, completed=done, total=total),
        )
    say(f"{name} is in {target}")
