"""Moves an export to its path, where it replaces nothing but an earlier export."""

import mmap
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from polytrain.checkpoint import format, tensors
from polytrain.checkpoint.folders import is_checkpoint
from polytrain.errors import PolytrainError
from polytrain.storage.contents import EXPORT, Inventory, checksum_of
from polytrain.storage.paths import AnyPath, starts_with

FACTS_KEY = "polytrain"
"""In a file's metadata, where it also marks the file as an export."""
_ONNX_FACTS = b"\x0a%c%b\x12" % (len(FACTS_KEY), FACTS_KEY.encode())
_LITERT_FACTS = b"%c\0\0\0%b\0" % (len(FACTS_KEY), FACTS_KEY.encode())


def require_replaceable(out: Path) -> None:
    """Refuses what can be seen before the export is made."""
    out = out.resolve()
    if out.name in format.FILES and is_checkpoint(AnyPath(str(out.parent))):
        raise PolytrainError(f"{out} is a part of a checkpoint. Give another path.")
    if out.is_dir():
        if any(out.iterdir()) and not Inventory(out, EXPORT).checksums:
            raise _holds_other_files(out)
    elif out.exists() and not _is_export(out):
        raise _no_export(out)


def put(out: Path, write: Callable[[Path], None]) -> None:
    """An earlier export stays until the new one is whole. A link is followed, and kept."""
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
        write(made := Path(scratch, out.name))
        _put_folder(made, out) if made.is_dir() else _put_files(Path(scratch), out)


def _put_files(scratch: Path, out: Path) -> None:
    # A large ONNX model has its weights in a second file, which the first names.
    beside = [out.with_name(path.name) for path in scratch.iterdir() if path.name != out.name]
    for file in beside:
        if os.path.lexists(file) and (file.is_symlink() or not _holds(out, file.name.encode())):
            raise _no_export(file)
    if out.is_dir():
        _remove_folder(out)
    for file in [*beside, out]:
        (scratch / file.name).replace(file)


def _remove_folder(out: Path) -> None:
    earlier = Inventory(out, EXPORT)
    found = [path for path in out.rglob("*") if path.is_symlink() or not path.is_dir()]
    if not all(path.name == EXPORT or earlier.owns(path.relative_to(out).as_posix()) for path in found):
        raise _holds_other_files(out)
    earlier.remove_files()
    earlier.file.remove()
    for folder, _, _ in os.walk(out, topdown=False):
        Path(folder).rmdir()


def _put_folder(made: Path, out: Path) -> None:
    earlier, new = Inventory(out, EXPORT), Inventory(made, EXPORT)
    for name in new.folder.files():
        new.add(name, checksum_of(made / name))
        target = out / name
        if (os.path.lexists(target) and not earlier.owns(name)) or target.parent.resolve() != target.parent:
            raise _no_export(target)
    new.save()
    if not out.is_dir():
        out.unlink(missing_ok=True)
        made.rename(out)
        return
    # Listed first, so that the next export can replace whatever a kill leaves of these two.
    earlier.checksums = {name: None for name in earlier.checksums if earlier.owns(name)}
    stale = earlier.checksums.keys() - new.checksums.keys()
    earlier.checksums |= dict.fromkeys(new.checksums)
    earlier.save()
    for name in stale:
        if (out / name).resolve() == out / name:
            (out / name).unlink()
    for name in [*new.checksums, EXPORT]:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (made / name).replace(out / name)


def _is_export(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream, suppress(ValueError, TypeError):
        if stream.read(8).endswith(b"TFL3"):
            return _holds(file, _LITERT_FACTS)
        stream.seek(0)
        # `tempfile` hands out a name as an empty file.
        return not (size := file.stat().st_size) or FACTS_KEY in tensors.read_metadata(stream, size)
    return starts_with(file, rb"\x08") and _holds(file, _ONNX_FACTS)


def _holds(file: Path, part: bytes) -> bool:
    with suppress(OSError, ValueError), file.open("rb") as stream:  # noqa: SIM117
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.rfind(part) >= 0
    return False


def _holds_other_files(out: Path) -> PolytrainError:
    return PolytrainError(
        f"{out} is a folder that holds other files. Give a path of its own, such as {out}/model."
    )


def _no_export(file: Path) -> PolytrainError:
    return PolytrainError(
        f"The export would replace {file}, which is not as polytrain exported it. Move it away, or give another path."
    )
