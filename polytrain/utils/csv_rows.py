"""Writes every CSV file, so that a name in the data is only ever text."""

import csv
import io
from collections.abc import Iterable

from polytrain.errors import printable


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Control characters are written as Python escapes them, and no cell starts like a spreadsheet's formula."""
    csv.writer(text := io.StringIO()).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if value is None or isinstance(value, (int, float)):
        return value
    text = printable(str(value))
    return f"'{text}" if isinstance(value, str) and text.startswith(("=", "+", "-", "@")) else text
