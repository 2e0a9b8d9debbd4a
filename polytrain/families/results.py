"""Names and writes the files that `predict` makes."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from polytrain.errors import PolytrainError, warn
from polytrain.families import drawing
from polytrain.runs.places import Place
from polytrain.trackers.files import as_cell

_MAKER = "polytrain predict"


def stems(paths: Sequence[Path], out: Path, endings: Sequence[str]) -> list[str]:
    """One for each input, so that files of one name from two folders do not replace each other."""
    chosen: dict[str, str] = {}
    for path in paths:
        stem = first = Path(path.name.removesuffix(".gz")).stem
        number = 1
        while stem.lower() in chosen:
            number += 1
            stem = f"{first}-{number}"
        chosen[stem.lower()] = stem
    inputs = {path.resolve() for path in paths}
    for stem in chosen.values():
        if clash := inputs & {(out / f"{stem}{ending}").resolve() for ending in endings}:
            raise PolytrainError(
                f"A result would replace the input {clash.pop()}. Choose another --out folder."
            )
        mask = out / f"{stem}.png"
        if ".png" in endings and mask.exists() and _MAKER.encode() not in mask.read_bytes()[:2048]:
            raise PolytrainError(
                f"A result would replace {mask}, which is no earlier result. Choose another --out folder."
            )
    return list(chosen.values())


def save_picture(path: Path, image: np.ndarray) -> None:
    Image.fromarray(image).save(path, quality=90)


def save_mask(path: Path, mask: np.ndarray, maker: str = _MAKER) -> None:
    picture = Image.fromarray(mask.astype(np.uint16 if mask.max() > 255 else np.uint8))
    if picture.mode == "L":
        picture.putpalette(drawing.palette().tobytes())
    notes = PngInfo()
    notes.add_text("Software", maker)
    picture.save(path, pnginfo=notes)


MASK_ENDINGS = (".png", "-overlay.jpg")


def save_mask_and_overlay(out: Path, stem: str, image: np.ndarray, mask: np.ndarray) -> Path:
    save_mask(out / f"{stem}.png", mask)
    save_picture(out / f"{stem}-overlay.jpg", drawing.tinted(image, mask))
    return out / f"{stem}.png"


def best_class(logits: np.ndarray, classes: Sequence[str]) -> tuple[str, float]:
    return classes[int(logits.argmax())], float(1 / np.exp(logits - logits.max()).sum())


def save_classes(out: Path, paths: Sequence[Path], found: Sequence[tuple[str, float]]) -> list[str]:
    """Writes `predictions.csv`, and gives its rows as lines to show."""
    rows = [(str(path), name, f"{chance:.4f}") for path, (name, chance) in zip(paths, found, strict=True)]
    with (out / "predictions.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([("file", "class", "probability"), *(map(as_cell, row) for row in rows)])
    return ["  ".join(row) for row in rows]


def append_row(file: Place, values: Mapping[str, object]) -> None:
    """Adds a line to a CSV file, under a new header if its columns are others than the first line's."""

    def line(cells: Iterable[object]) -> bytes:
        csv.writer(text := io.StringIO()).writerow(
            as_cell(cell) if isinstance(cell, str) else cell for cell in cells
        )
        return text.getvalue().encode()

    try:
        before = file.read() if file.exists() else b""
        added = (b"" if before.startswith(line(values)) else line(values)) + line(values.values())
        if file.is_local and before:
            with Path(file.path).open("ab") as stream:
                stream.write(added)
        else:
            with file.writing() as remote:
                remote.write(before + added)
    except OSError as error:
        warn(
            f"The scores were not added to {file}: {error.strerror}. `polytrain eval --best` gives them again."
        )
