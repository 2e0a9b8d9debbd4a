"""The files that say what a run is: its configuration, its environment and its summary."""

import hashlib
import json
import math
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from polytrain.runs import redaction
from polytrain.runs.folder import CONFIG, ENVIRONMENT, SUMMARY, RunFolder
from polytrain.storage.paths import AnyPath
from polytrain.storage.writing import patiently
from polytrain.version import __version__


def plain(value: Any) -> Any:
    """`value` as strict JSON holds it: null for NaN and infinity, and text for what it has no type for."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, (np.generic, np.ndarray)):
        return plain(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, (bool, int, str)) else str(value)


def recorded(config: Mapping[str, Any]) -> dict[str, Any]:
    """What a run's folder, its exports and its trackers may hold of the user's values."""
    return redaction.redacted(plain(config))


def config_text(config: Mapping[str, Any]) -> str:
    import yaml

    return yaml.safe_dump(plain(config), sort_keys=False, allow_unicode=True)


@contextmanager
def adopting(run: RunFolder, folder: Path) -> Iterator[None]:
    """The files that appear in `folder` meanwhile are the run's own."""
    inner = AnyPath(str(folder))
    before = set(inner.files())
    try:
        yield
    finally:
        new = (folder / name for name in set(inner.files()) - before)
        run.list_files({path.relative_to(run.path).as_posix(): None for path in new})


def write(folder: RunFolder, name: str, text: str) -> None:
    """Write a file of the run's own, on the chief."""
    folder.write(name, text.encode(errors="backslashreplace"))


def write_start(
    folder: RunFolder, step: int, run_id: str, config: Mapping[str, Any], devices: Mapping[str, Any]
) -> str:
    """Returns the run's id, which is `run_id` unless an earlier start has recorded one."""
    program, starts = script(), []
    with suppress(OSError, ValueError):
        starts = list(json.loads((folder.path / ENVIRONMENT).read_text(encoding="utf-8")))
    run_id = next((own["run_id"] for own in starts if isinstance(own, dict) and "run_id" in own), run_id)
    start = {
        # This fine, as it is what tells the folders of two runs of one command apart.
        "started": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "run_id": run_id,
        "step": step,
        "command": redaction.command(),
        "program": program and {"path": program, "sha256": hashlib.sha256(program.read_bytes()).hexdigest()},
        "git": _git_state(program.parent if program else Path.cwd()),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "polytrain": __version__,
        "numpy": np.__version__,
        **devices,
    }
    with folder.reaching():
        write(folder, ENVIRONMENT, json.dumps(plain([*starts, start]), indent=1))
        write(folder, CONFIG, config_text(config))
        patiently(folder.writer.catch_up)
    return run_id


def write_summary(folder: RunFolder, summary: Mapping[str, Any]) -> None:
    write(folder, SUMMARY, json.dumps(plain(summary), indent=1, ensure_ascii=False) + "\n")


def read_summary(run: AnyPath) -> dict[str, Any]:
    """Empty if the run has none that can be read."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((run / SUMMARY).read()))
    return {}


def script() -> Path | None:
    """The user's own program, if one started the run."""
    main = sys.modules.get("__main__")
    file = Path(getattr(main, "__file__", None) or "").resolve()
    installed = [Path(sysconfig.get_path("purelib")).resolve(), Path(__file__).resolve().parents[1]]
    is_own = file.suffix == ".py" and file.is_file() and not any(map(file.is_relative_to, installed))
    return file if is_own else None


def _git_state(folder: Path) -> dict[str, Any] | None:
    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=5).stdout.decode(
            errors="replace"
        )

    try:
        return {"commit": git("rev-parse", "HEAD").strip(), "dirty": bool(git("status", "--porcelain", "-uno"))}
    except (OSError, subprocess.SubprocessError):
        return None
