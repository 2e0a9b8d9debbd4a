"""Names and writes the files that `predict` makes."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from polytrain.data.io import nifti
from polytrain.errors import PolytrainError, warn
from polytrain.families.common import drawing
from polytrain.storage import contents, legacy, writing
from polytrain.storage.contents import PREDICTIONS, Inventory, checksum_of
from polytrain.storage.paths import AnyPath
from polytrain.utils.csv_rows import csv_text

CLASSES, DETECTIONS = "predictions.csv", "detections.json"
_MAKER = "polytrain predict"
_FIRST_BYTES = (
    rb'(\x89PNG|\xff\xd8).*%b|file,class,probability\r\n|\[(\]|\{"image_id": \d+, "file_name": )'
    % _MAKER.encode()
)
_MOST_STEM_BYTES = 224


def stems(paths: Sequence[Path], out: Path, endings: Sequence[str], others: Sequence[Path] = ()) -> list[str]:
    """One for each input, so that files of one name from two folders do not replace each other.

    `others` are the files that are read, where those are not `paths`.
    """
    chosen: dict[str, str] = {}
    for path in paths:
        whole = Path(path.name.removesuffix(".gz")).stem
        stem = first = whole if len(os.fsencode(whole)) <= _MOST_STEM_BYTES else whole[: _MOST_STEM_BYTES // 4]
        number = 1
        while stem.lower() in chosen:
            number += 1
            stem = f"{first}-{number}"
        chosen[stem.lower()] = stem
    inputs = {path.resolve() for path in others or paths}
    targets = [out / f"{stem}{ending}" for stem in chosen.values() for ending in endings]
    if clash := inputs & {target.resolve() for target in targets}:
        raise PolytrainError(f"A result would replace the input {min(clash)}. Choose another --out folder.")
    require_replaceable(out, *(target.name for target in targets))
    return list(chosen.values())


def require_replaceable(out: Path, *names: str) -> None:
    """Only an earlier result is replaced, and not once the user has corrected it."""
    earlier = Inventory(out, PREDICTIONS)
    for name in names:
        if os.path.lexists(file := out / name) and not (
            earlier.owns(name) if name in earlier.checksums else _looks_like_a_result(file, earlier.exists)
        ):
            raise PolytrainError(
                f"A result would replace {file}, which is no earlier result, or was edited since. Choose another --out "
                "folder."
            )


def _looks_like_a_result(file: Path, has_inventory: bool) -> bool:
    """For a file that no inventory lists: 0.1.0 kept none, and a kill leaves none."""
    if file.is_symlink() or not file.is_file():
        return False
    if file.name.endswith(".nii.gz"):
        return nifti.is_prediction(file)
    if legacy.starts_with(AnyPath(str(file)), _FIRST_BYTES):
        return True
    # 0.1.0 did not mark its JPEG files, so the result that one belongs to speaks for it.
    stem, _, kind = file.name.rpartition("-")
    main = {"overlay.jpg": f"{stem}.png", "slices.jpg": f"{stem}.nii.gz", "boxes.jpg": DETECTIONS}.get(kind)
    return not has_inventory and main is not None and _looks_like_a_result(file.with_name(main), False)


@contextmanager
def listing_results(out: Path) -> Iterator[None]:
    """The files that are written to `out` meanwhile go into its inventory."""

    def stamps() -> set[tuple[str, int]]:
        with os.scandir(out) as entries:
            return {(own.name, own.stat().st_mtime_ns) for own in entries if own.is_file(follow_symlinks=False)}

    before = stamps()
    try:
        yield
    finally:
        inventory = Inventory(out, PREDICTIONS)
        if written := {name for name, _ in stamps() - before if not name.startswith(".")}:
            for name in written:
                inventory.add(name, checksum_of(out / name))
            inventory.save()


def save_picture(path: Path, image: np.ndarray) -> None:
    # JPEG holds no longer side.
    step = max(image.shape) // 65_500 + 1
    Image.fromarray(image[::step, ::step]).save(path, quality=90, comment=_MAKER)


def save_mask(path: Path, mask: np.ndarray, maker: str = _MAKER) -> None:
    picture = Image.fromarray(mask.astype(np.uint16 if mask.max() > 255 else np.uint8))
    if picture.mode == "L":
        picture.putpalette(drawing.palette().tobytes())
    notes = PngInfo()
    notes.add_text("Software", maker)
    picture.save(path, pnginfo=notes)


def save_table(path: Path, first_heading: str, rows: Sequence[Sequence[str]]) -> None:
    path.write_bytes(csv_text([(first_heading, "class", "probability"), *rows]).encode())


def append_row(file: AnyPath, values: Mapping[str, object]) -> None:
    """Adds a line to a CSV file, under a new header if its columns are others than the first line's.

    A file in the folder that `values` names as the `run` is that run's own.
    """

    def line(cells: Iterable[object]) -> bytes:
        return csv_text([cells]).encode()

    def add() -> bytes:
        before = file.read() if file.exists() else b""
        added = (b"" if before.startswith(line(values)) else line(values)) + line(values.values())
        if file.is_local and before:
            writing.append(Path(file.path), added)
        else:
            with file.writing() as stream:
                stream.write(before + added)
        return before + added

    run = AnyPath.of(str(values.get("run")))
    try:
        if file.path != (run / file.name).path:
            writing.patiently(add)
            return
        inventory = contents.run_inventory(run)
        name = contents.free_name(
            file.name, lambda name: (run / name).exists() and not inventory.owns(name), run
        )
        file = run / name
        inventory.add(name, checksum_of(writing.patiently(add)))
        writing.patiently(inventory.save)
    except OSError as error:
        warn(
            f"The scores were not added to {file}: {error.strerror}. `polytrain eval --best` gives them again."
        )
