"""Times one way to run, in a process of its own, which may crash or hang without harm."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from polytrain import backends
from polytrain.data.loading import generators
from polytrain.data.loading.prefetch import usable_cores
from polytrain.errors import PolytrainError
from polytrain.hooks.base import Hook
from polytrain.state import RunState
from polytrain.trainer import Trainer

Options = Mapping[str, Any]

DEVICE_OPTIONS = ("threads", "channels_last", "onednn_linear")
COPY_ADVICE = (
    "Make the model inside make_trainer. Give the data as a function that makes it, or some of it as arrays or as a "
    "list of batches."
)
_CHECKED_STEPS, _ROUNDS, _ROUND_SECONDS = 4, 3, 0.6


class TrialJob(NamedTuple):
    trainer: Trainer
    data: Any
    fit: Options
    """Further arguments of `fit`."""
    steps: int | None = None
    """The length of the real run, if the job knows it."""
    changes: tuple[Options, ...] = ()
    """Further ways to run that the job knows of."""


@dataclass
class Trial:
    """One way to run, and what came of it."""

    options: dict[str, Any]
    """What differs from the plain way."""
    step_seconds: float | None = None
    """The time of a step, or None if the trial failed."""
    start_seconds: float = 0.0
    """What the first steps took beyond that, as they were traced or compiled."""
    problem: str | None = None
    """Why this way cannot be chosen."""
    losses: list[float] = field(default_factory=list, repr=False)
    """The losses of the first steps."""
    steps: int | None = field(default=None, repr=False)
    changes: list[Options] = field(default_factory=list, repr=False)
    may_stay: bool = field(default=False, repr=False)
    """Whether its process leaves room for that of another trial."""

    def seconds(self, steps: int) -> float:
        """Returns the time of a run of so many `steps`, with its start. It is infinite for a trial with a problem."""
        return inf if self.problem or not self.step_seconds else self.start_seconds + steps * self.step_seconds


class Stopwatch(Hook):
    waits = False

    def on_start(self, state: RunState) -> None:
        self._started, self._first = time.perf_counter(), state.step

    def on_end(self, state: RunState) -> None:
        self.step_seconds = (time.perf_counter() - self._started) / max(state.step - self._first, 1)


class TrialProcess:
    """The process of one trial. It stays until `close`, so that it can be timed again beside another.

    `folder` holds the pickled function that makes a `TrialJob` of options.
    """

    def __init__(self, folder: Path, options: Options, timeout: float) -> None:
        self._folder = folder = Path(tempfile.mkdtemp(dir=folder))
        (folder / "options").write_bytes(pickle.dumps(dict(options)))
        with (folder / "output").open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import main; main()", str(folder)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                bufsize=0,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        try:
            self.trial: Trial = self._answer(timeout) or Trial(dict(options), problem=self._failure(timeout))
        except BaseException:
            self.close()
            raise

    def _answer(self, timeout: float) -> Any:
        file, deadline = self._folder / "answer", time.monotonic() + timeout
        while not file.exists() and self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.02)
        if not file.exists():
            return None
        content = file.read_bytes()
        file.unlink()
        return pickle.loads(content)

    def _failure(self, timeout: float) -> str:
        if (status := self._process.poll()) is None:
            return f"It had not finished after {timeout:.0f} s."
        last_words = (self._folder / "output").read_text(errors="replace").strip().rpartition("\n")[2][:200]
        return f"It crashed with status {status}. {last_words}".strip()

    def time_again(self, timeout: float) -> float | None:
        """The seconds of a step in one more round. None if that failed, after which the process is gone."""
        assert self._process.stdin is not None
        with suppress(OSError, ValueError):
            self._process.stdin.write(b"\n")
            if (seconds := self._answer(timeout)) is not None:
                return seconds
        self.close()
        return None

    def close(self) -> None:
        """With it go its compilers and its loader's workers."""
        if self._process.stdin is None or self._process.stdin.closed:
            return
        self._process.stdin.close()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL) if hasattr(os, "killpg") else self._process.kill()
        self._process.wait()


def main() -> None:
    folder = Path(sys.argv[1])
    options = pickle.loads((folder / "options").read_bytes())

    def answer(value: Trial | float) -> None:
        (folder / "partial").write_bytes(pickle.dumps(value))
        (folder / "partial").replace(folder / "answer")

    try:
        trial, time_round = _measure(_read_job(folder.parent / "job"), options, folder.parent / "weights")
    except Exception as error:
        cause = str(error) if isinstance(error, PolytrainError) else f"{type(error).__name__}: {error}"
        return answer(Trial(options, problem=" ".join(cause.split())[:500]))
    answer(trial)
    for _ in sys.stdin:
        answer(time_round())
    return None


def _read_job(file: Path) -> Callable[[Options], TrialJob]:
    try:
        return pickle.loads(file.read_bytes())
    except Exception as error:
        raise PolytrainError(
            f"The model or the data did not survive the copy to another process. {COPY_ADVICE} The cause: {error}"
        ) from None


def _measure(
    make: Callable[[Options], TrialJob], options: dict[str, Any], weights: Path
) -> tuple[Trial, Callable[[], float]]:
    """The trial, and a function that times one more round."""
    trainer, data, arguments, steps, changes = make(options)
    _require_options(trainer, options)
    trainer.out = trainer.checkpoint = None
    trainer.progress, trainer.hooks, trainer.trackers = False, [watch := Stopwatch()], []
    # A framework's own model may start from other weights each time that it is made.
    if weights.exists():
        trainer.load(pickle.loads(weights.read_bytes()))
    elif trainer.program.is_built:
        weights.write_bytes(pickle.dumps(trainer.weights()))

    # The losses are compared, so a loader that shuffles must give each trial the same batches. The seeds of
    # `seed_all` depend on which frameworks are loaded, and that differs between trials.
    for source in generators.in_use(data).values():
        source.seed(0)
    started = time.perf_counter()
    history = trainer.fit(data, steps=_CHECKED_STEPS, log_every=1, **arguments).history
    start, step, rounds = time.perf_counter() - started, _CHECKED_STEPS, list[float]()
    losses = [line["train/loss"] for line in history if "train/loss" in line]

    def time_round() -> float:
        nonlocal step
        step += min(max(round(_ROUND_SECONDS / rounds[-1]), 2), 2000) if rounds else 2
        trainer.fit(data, steps=step, **arguments)
        rounds.append(watch.step_seconds)
        return watch.step_seconds

    for _ in range(_ROUNDS + 1):
        time_round()
    # Other work on the machine only ever adds time.
    best = min(rounds[1:])

    ways = [*backends.adapters()[trainer.backend].ways_to_run(trainer.program), *changes]
    if is_on_cpu := not trainer.state.strategy.peak_memory():
        cores = usable_cores()
        ways += [{"threads": count} for count in dict.fromkeys([cores // 2, 1]) if 0 < count < cores]
    options, start = {"backend": trainer.backend} | options, max(start - _CHECKED_STEPS * best, 0)
    may_stay = is_on_cpu and _takes_little_memory()
    return Trial(options, best, start, None, losses, steps, ways, may_stay), time_round


def _require_options(trainer: Trainer, options: Options) -> None:
    program = trainer.program
    taken = {"backend": trainer.backend, "precision": program.precision.name, "compile": program.compile}
    taken |= {key: getattr(program.device, key) for key in DEVICE_OPTIONS}
    for key in sorted(options.keys() & taken):
        if taken[key] != options[key]:
            raise PolytrainError(f"The Trainer has {key}={taken[key]}. Pass make_trainer's keywords on to it.")


def _takes_little_memory() -> bool:
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) < os.sysconf("SC_PHYS_PAGES") / 6
    return False
