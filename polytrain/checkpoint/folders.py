"""The folder of one checkpoint: which of its files are the checkpoint's, and how they are read, moved and deleted."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from polytrain.checkpoint import format
from polytrain.checkpoint.format import FILES, MANIFEST, DamagedCheckpoint
from polytrain.checkpoint.snapshot import Snapshot
from polytrain.storage.paths import AnyPath, read_json

FROZEN = re.compile(r"frozen-[0-9a-f]{16}\.safetensors")
_SHARD = re.compile(r"(weights|training)-\d{5,}-of-\d{5,}\.safetensors")
_RECEIPT = re.compile(r"\.receipt-\d{5,}\.json")

CheckpointReader = Callable[[AnyPath, bool], Snapshot]
"""Reads the checkpoint in a folder, with or without the arrays that only training needs."""


def shard_name(part: str, index: int, count: int) -> str:
    return f"{part}-{index:05d}-of-{count:05d}.safetensors"


def receipt_name(index: int) -> str:
    return f".receipt-{index:05d}.json"


def is_checkpoint(folder: AnyPath) -> bool:
    manifest = read_json(folder / MANIFEST)
    return isinstance(manifest, dict) and {"format", "polytrain"} <= manifest.keys()


def read_checkpoint(
    folder: AnyPath, with_training: bool = True, select: format.PartRows | None = None
) -> Snapshot:
    def open_file(name: str) -> tuple[IO[bytes], int]:
        file = folder / name
        if FROZEN.fullmatch(name):
            if not file.is_file() and not (file := folder.resolve().parent / name).is_file():
                raise DamagedCheckpoint(
                    f"The checkpoint {folder} keeps its frozen weights in {name}, which is neither in it nor beside it. "
                    "Copy that file too, from the run's checkpoints folder."
                )
        elif name not in FILES and not _SHARD.fullmatch(name):
            raise ValueError(f"it needs {name!r}")
        elif not file.is_file():
            raise FileNotFoundError(name)
        # A shard is read in ranges that are known beforehand.
        return file.reading() if _SHARD.fullmatch(name) else file.streaming(), file.size()

    return Snapshot(*format.read(open_file, f"The checkpoint {folder}", with_training, select))


def files_needed(folder: AnyPath) -> list[AnyPath]:
    """A checkpoint's own files and those beside it. Together in one folder, they are a whole checkpoint."""
    beside = [
        folder.resolve().parent / name for name in json.loads((folder / MANIFEST).read()).get("needs", {})
    ]
    return beside + [folder / name for name in _file_names(folder)]


def _file_names(folder: AnyPath) -> list[str]:
    """The names that a checkpoint's files have there, with the manifest last."""
    return [*(name for name in folder.names() if _SHARD.fullmatch(name) or _RECEIPT.fullmatch(name)), *FILES]


def move(folder: AnyPath, target: AnyPath) -> AnyPath:
    """At one stroke where that can be done. The user's files in either folder stay where they are."""
    is_whole = folder.is_link() or set(folder.names()) <= set(_file_names(folder))
    if folder.is_local and is_whole and not target.names():
        return folder.move(target)
    for name in _file_names(folder):
        if (folder / name).is_file():
            (folder / name).move(target / name)
    folder.remove_if_empty()
    return target


def remove(folder: AnyPath) -> None:
    if not folder.is_link():
        for name in reversed(_file_names(folder)):
            if (folder / name).is_file():
                (folder / name).remove()
        folder.remove_if_empty()


def sync(folder: AnyPath) -> None:
    # Windows and some network file systems cannot sync a folder.
    with suppress(OSError):
        descriptor = os.open(folder.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
