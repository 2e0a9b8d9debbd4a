# UNTIL portable: import these from where they are defined, and delete this file.
from pathlib import Path

from polytrain.checkpoint.folders import is_checkpoint as is_checkpoint
from polytrain.migration import folders
from polytrain.storage.paths import as_any_path
from polytrain.storage.paths import starts_with as starts_with


def export_files(folder: Path) -> list[str]:
    return folders.export_files(as_any_path(folder)) or []
