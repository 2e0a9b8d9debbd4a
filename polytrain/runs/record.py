"""The files that say what a run is: its configuration, its environment and its summary."""

from __future__ import annotations

import json
import math
import platform
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from polytrain import __version__
from polytrain.errors import PolytrainError, warn
from polytrain.native.models import NativeModel
from polytrain.runs.folder import CONFIG, ENVIRONMENT, SUMMARY
from polytrain.runs.places import replace_text

if TYPE_CHECKING:
    from polytrain.fitting import FitOptions
    from polytrain.program import Program
    from polytrain.state import RunState
    from polytrain.trainer import Trainer


def settings(trainer: Trainer, options: FitOptions, identity: Mapping[str, Any]) -> dict[str, Any]:
    """The configuration of a run that no recipe made."""
    program = trainer.program
    values = {
        "model": type(program.model.root if isinstance(program.model, NativeModel) else program.model).__name__,
        "loss": type(program.loss).__name__,
        "optimizer": repr(program.optimizer or program.optimizers),
        "backend": trainer.backend,
        "precision": program.precision.name,
        **{key: getattr(program, key) for key in ("accumulate", "clip_norm", "compile")},
        **{
            key: getattr(options, key)
            for key in ("epochs", "steps", "eval_every", "log_every", "checkpoint_every")
        },
        **{key.replace(" ", "_"): value for key, value in identity.items()},
        "phases": trainer.phases,
    }
    return values | ({"classes": classes} if (classes := classes_of(program)) else {})


def classes_of(program: Program) -> list[str] | None:
    found = (getattr(metric, "classes", None) for metric in program.metrics.values())
    return next((classes for classes in found if isinstance(classes, list)), None)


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


def config_text(config: Mapping[str, Any]) -> str:
    import yaml

    return yaml.safe_dump(plain(config), sort_keys=False, allow_unicode=True)


def write_start(state: RunState) -> None:
    assert state.out is not None
    script, starts = _script(), []
    with suppress(OSError, ValueError):
        starts = list(json.loads((state.out / ENVIRONMENT).read_text(encoding="utf-8")))
    start = {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "step": state.step,
        "command": shlex.join(sys.orig_argv),
        "script": script,
        "git": _git_state(script.parent if script else Path.cwd()),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "polytrain": __version__,
        "numpy": np.__version__,
        **state.trainer.strategy.describe(),
    }
    try:
        replace_text(state.out / ENVIRONMENT, json.dumps(plain([*starts, start]), indent=1))
        replace_text(state.out / CONFIG, config_text(state.config))
        if script is not None:
            (state.out / "script.py").write_bytes(script.read_bytes())
    except OSError as error:
        raise PolytrainError(
            f"Cannot write to {state.out}: {error.strerror}. Choose another folder."
        ) from error


def write_summary(state: RunState, status: str, details: Mapping[str, Any]) -> None:
    assert state.out is not None
    summary = {"status": status, "step": state.step, "epoch": state.epoch, **details, "metrics": state.metrics}
    try:
        replace_text(state.out / SUMMARY, json.dumps(plain(summary), indent=1, ensure_ascii=False) + "\n")
    except OSError as error:
        warn(f"Could not write {state.out / SUMMARY}: {error.strerror}.")


def _script() -> Path | None:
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
