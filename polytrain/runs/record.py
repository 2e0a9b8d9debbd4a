"""The files that say what a run is: its configuration, its environment and its summary."""

import json
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from polytrain.runs import redaction
from polytrain.runs.folder import CONFIG, ENVIRONMENT, SUMMARY, RunFolder
from polytrain.storage.contents import checksum_of
from polytrain.storage.paths import AnyPath, as_any_path, read_json
from polytrain.storage.values import Json, plain
from polytrain.storage.writing import with_retries
from polytrain.version import __version__


def recorded(config: Mapping[str, object]) -> dict[str, Json]:
    """What a run's folder, its exports and its trackers may hold of the user's values."""
    return redaction.redacted(plain(config))


def config_text(config: Mapping[str, object]) -> str:
    import yaml

    return yaml.safe_dump(plain(config), sort_keys=False, allow_unicode=True)


@contextmanager
def adopting(run: RunFolder, folder: Path) -> Iterator[None]:
    """The files that appear in `folder` meanwhile are the run's own."""
    inner = as_any_path(folder)
    before = set(inner.files())
    try:
        yield
    finally:
        new = (folder / name for name in set(inner.files()) - before)
        run.list_files({path.relative_to(run.path).as_posix(): None for path in new})


def _write(folder: RunFolder, name: str, text: str) -> None:
    folder.write(name, text.encode(errors="backslashreplace"))


def write_start(
    folder: RunFolder, step: int, run_id: str, config: Mapping[str, object], devices: Mapping[str, object]
) -> str:
    """Returns the run's id, which is `run_id` unless an earlier start has recorded one."""
    program, starts = script(), folder.environments()
    run_id = next((str(start["run_id"]) for start in starts if "run_id" in start), run_id)
    start = {
        # This fine, as it is what tells the folders of two runs of one command apart.
        "started": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "run_id": run_id,
        "step": step,
        "command": redaction.command(),
        "program": program and {"path": program, "sha256": checksum_of(program)},
        "git": _git_state(program.parent if program else Path.cwd()),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "polytrain": __version__,
        "numpy": np.__version__,
        **devices,
    }
    with folder.reaching():
        _write(folder, ENVIRONMENT, json.dumps(plain([*starts, start]), indent=1))
        _write(folder, CONFIG, config_text(config))
        with_retries(folder.writer.catch_up)
    return run_id


def write_summary(folder: RunFolder, summary: Mapping[str, object]) -> None:
    _write(folder, SUMMARY, json.dumps(plain(summary), indent=1, ensure_ascii=False) + "\n")


def read_summary(run: AnyPath) -> dict[str, Json]:
    """Empty if the run has none that can be read."""
    return summary if isinstance(summary := read_json(run / SUMMARY), dict) else {}


def script() -> Path | None:
    """The user's own program, if one started the run."""
    main = sys.modules.get("__main__")
    file = Path(getattr(main, "__file__", None) or "").resolve()
    installed = [Path(sysconfig.get_path("purelib")).resolve(), Path(__file__).resolve().parents[1]]
    is_users = file.suffix == ".py" and file.is_file() and not any(map(file.is_relative_to, installed))
    return file if is_users else None


def _git_state(folder: Path) -> dict[str, object] | None:
    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, errors="replace", timeout=5)

    try:
        return {"commit": git("rev-parse", "HEAD").strip(), "dirty": bool(git("status", "--porcelain", "-uno"))}
    except (OSError, subprocess.SubprocessError):
        return None
