"""Tells which names can be drawn in a picture. The others are drawn as their class's number."""

import unicodedata
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from polytrain.errors import listing


def font_file() -> Path:
    """DejaVu Sans comes with matplotlib, and has the Latin, Greek and Cyrillic letters."""
    spec = find_spec("matplotlib")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).with_name("mpl-data") / "fonts/ttf/DejaVuSans.ttf"


@cache
def _drawable() -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    return frozenset(FT2Font(str(font_file())).get_charmap())


def _is_legible(name: str) -> bool:
    """Scripts that run from right to left need shaping, which Pillow may lack."""
    letters = (letter for letter in name if not letter.isascii() and letter.isprintable())
    return all(ord(own) in _drawable() and unicodedata.bidirectional(own) not in ("R", "AL") for own in letters)


def legible(classes: Sequence[str]) -> list[str]:
    return [name if _is_legible(name) else f"#{label}" for label, name in enumerate(classes)]


def legend(classes: Sequence[str]) -> list[str]:
    """A line that says what the numbers stand for, if any are drawn."""
    numbered = [
        f"{shown} {name}" for shown, name in zip(legible(classes), classes, strict=True) if shown != name
    ]
    return [f"Pictures show these classes by number: {listing(numbered, 100)}."] if numbered else []
