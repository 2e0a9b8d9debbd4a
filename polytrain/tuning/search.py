"""Tries the ways to run one after the other, and keeps each change that pays."""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from polytrain import backends
from polytrain.distributed import cluster
from polytrain.errors import PolytrainError, require_count, require_number
from polytrain.step.options import Device
from polytrain.trainer import Trainer
from polytrain.tuning import trial
from polytrain.tuning.trial import DEVICE_OPTIONS, Options, Trial, TrialJob

TIME_LIMIT = 280.0
# A smaller gain is within the noise of a short timing.
_LEAST_GAIN = 0.97
# A backend that is further behind gets only the changes that can close such a gap.
_MOST_LAG, _LARGE_CHANGES = 1.25, ("precision", "compile", "onednn_linear")
_SHORTEST_TRIAL = 10.0
_MOST_TURNS, _CLEAR_RATIO = 5, 1.1
_VARIED_ARGUMENTS = ("backend", "precision", "compile", "device")


@dataclass
class Tuning:
    """What `tune` returns. As text, it is a table of the trials."""

    trials: list[Trial]
    """Each way that was tried, with its `options`, `step_seconds`, `start_seconds` and any `problem`."""
    steps: int
    """The length of the run that the choice is for."""
    options: dict[str, Any]
    """The Trainer's arguments for the fastest way."""

    def __str__(self) -> str:
        best, plain = _fastest(self.trials, self.steps), _working(self.trials)[0].seconds(self.steps)
        rows = [("Way to run", "Step", "Start", f"{self.steps:,} steps", "Ratio", "")]
        for way in self.trials:
            times = "", "", "", ""
            if (step := way.step_seconds) is not None:
                total = way.start_seconds + self.steps * step
                times = (
                    f"{1000 * step:.3g} ms",
                    f"{way.start_seconds:.0f} s",
                    f"{total:,.0f} s",
                    f"{total / plain:.2f}",
                )
            rows.append((_label(way.options), *times, way.problem or "chosen" * (way is best)))
        widths = [max(len(row[at]) for row in rows) for at in range(5)]
        aligned = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:5], widths[1:]), row[5]] for row in rows)
        return "\n".join("  ".join(row).rstrip() for row in aligned)


def tune(
    make_trainer: Callable[..., Trainer],
    data: object,
    *,
    steps: int = 10_000,
    batch_size: int | None = None,
    drop_last: bool = False,
    time_limit: float = TIME_LIMIT,
    progress: bool = True,
    **fixed: Any,
) -> Tuning:
    """Time the training step under each way to run it on this machine, and choose the fastest.

    The ways differ in backend, compilation, precision, memory format, kernels and threads. Each runs in a process of its
    own, on a copy of the model, and writes no run. One that fails, or whose loss differs from the plain step's, is not
    chosen.

    Args:
        make_trainer: A function that passes its keywords on to `Trainer`, such as `partial(Trainer, model, loss=...)`.
        data: The training data, as for `fit`. It is copied to the other processes. For data that cannot be, such as a
            generator or a `tf.data.Dataset`, give a function that makes it.
        steps: The length of the real run, against which the time to compile is counted.
        batch_size: As for `fit`.
        drop_last: As for `fit`.
        time_limit: The seconds after which no more is tried.
        progress: Whether to say what is being tried.
        **fixed: Arguments of the Trainer that are not to vary, such as `precision="fp32"`. Nor do those that a
            `partial` holds.

    Returns:
        The trials, and in `options` the arguments to give `make_trainer`.

    Raises:
        PolytrainError: If the Trainer does not run on any backend.
    """
    if not callable(make_trainer):
        raise PolytrainError(
            "tune takes a function that makes a Trainer, such as partial(Trainer, model, loss=...)."
        )
    held = make_trainer.keywords if isinstance(make_trainer, partial) else {}
    fixed = {key: held[key] for key in _VARIED_ARGUMENTS if held.get(key) is not None} | fixed
    if isinstance(device := fixed.get("device"), Device):
        fixed = {key: getattr(device, key) for key in DEVICE_OPTIONS if getattr(device, key)} | fixed

    def job(options: Options) -> TrialJob:
        trainer = make_trainer(**_arguments(fixed, options))
        batches = data() if isinstance(data, (FunctionType, MethodType, partial)) else data
        return TrialJob(trainer, batches, {"batch_size": batch_size, "drop_last": drop_last})

    found = search(job, fixed, require_count("steps", steps), time_limit, progress)
    return replace(found, options=_arguments(fixed, found.options))


def _arguments(fixed: Options, options: Options) -> dict[str, Any]:
    arguments = {**fixed, **options}
    if settings := {key: arguments.pop(key) for key in DEVICE_OPTIONS if key in arguments}:
        device = arguments.get("device", "auto")
        arguments["device"] = replace(device if isinstance(device, Device) else Device(device), **settings)
    return arguments


def search(
    make: Callable[[Options], TrialJob], fixed: Options, steps: int | None, time_limit: float, progress: bool
) -> Tuning:
    """`make` gives the job for some options. None of the keys in `fixed` is varied."""
    import cloudpickle

    if cluster.detect().size > 1:
        raise PolytrainError("tune times one process. Run it by itself, before you start the job.")
    deadline = time.monotonic() + require_number("time_limit", time_limit, _SHORTEST_TRIAL)
    try:
        job = cloudpickle.dumps(make)
    # Each framework has an error of its own for what it cannot copy.
    except Exception as error:
        raise PolytrainError(
            f"tune cannot copy the model or the data to another process ({error}). {trial.COPY_ADVICE}"
        ) from None
    with tempfile.TemporaryDirectory(prefix="polytrain-tune-") as folder:
        Path(folder, "job").write_bytes(job)
        with closing(_Search(Path(folder), deadline, progress, steps)) as searching:
            return searching.run(fixed)


class _Search:
    def __init__(self, folder: Path, deadline: float, progress: bool, steps: int | None) -> None:
        self._folder, self._deadline, self._progress, self._steps = folder, deadline, progress, steps
        self._trials: list[Trial] = []
        self._kept: trial.TrialProcess | None = None
        """That of the fastest way so far."""

    def close(self) -> None:
        if self._kept is not None:
            self._kept.close()

    def _length(self) -> int:
        return self._steps or next((way.steps for way in self._trials if way.steps), 1)

    def run(self, fixed: Options) -> Tuning:
        first = backends.choose(fixed.get("backend"))
        for name in dict.fromkeys([first, *(() if fixed.get("backend") else backends.installed())]):
            self._try({"backend": name})
        length = self._length()
        if not (leaders := sorted(_working(self._trials), key=lambda way: way.seconds(length))):
            causes = " ".join(f"On {way.options['backend']}: {way.problem}" for way in self._trials)
            raise PolytrainError(f"The plain step does not run, so there is nothing to tune. {causes}")
        changes = [(at, new) for at, way in enumerate(leaders) for new in way.changes if not new.keys() & fixed]
        # Compiling takes longest, so it comes last, on top of the changes that have paid.
        changes.sort(key=lambda pair: pair[1].get("compile") is True)
        for number, (at, change) in enumerate(changes):
            lags = leaders[at].seconds(length) > _MOST_LAG * _fastest(self._trials, length).seconds(length)
            if not lags or change.keys() & _LARGE_CHANGES:
                compiles_later = any(later.get("compile") is True for _, later in changes[number + 1 :])
                tried = self._try(leaders[at].options | dict(change), share=0.7 if compiles_later else 1.0)
                leaders[at] = _fastest([leaders[at], tried], length)
        return Tuning(self._trials, length, _fastest(self._trials, length).options)

    def _try(self, options: dict[str, Any], share: float = 1.0) -> Trial:
        """It may take this `share` of the time that is left."""
        left = self._deadline - time.monotonic()
        left *= share if share * left >= _SHORTEST_TRIAL else 1
        if left < _SHORTEST_TRIAL and self._trials:
            self._trials.append(Trial(options, problem="There was no time left to try it."))
            return self._trials[-1]
        if self._progress:
            print("Timing", _label(options), file=sys.stderr, flush=True)
        process = trial.TrialProcess(self._folder, options, left)
        try:
            self._trials.append(tried := process.trial)
            if not tried.problem:
                tried.problem = _loss_problem(tried, _working(self._trials)[0])
            if not tried.problem:
                self._time_in_turns(process)
                if tried.may_stay and _fastest(self._trials, self._length()) is tried:
                    self.close()
                    self._kept = process
        finally:
            if process is not self._kept:
                process.close()
        return tried

    def _time_in_turns(self, process: trial.TrialProcess) -> None:
        """A machine's speed drifts, so a step's time is taken as a ratio to that of the kept way, at the same moment."""
        if self._kept is None or (known := self._kept.trial.step_seconds) is None:
            return
        ratios: list[float] = []
        while len(ratios) < _MOST_TURNS and (left := self._deadline - time.monotonic()) > _SHORTEST_TRIAL:
            theirs, ours = self._kept.time_again(left / 2), process.time_again(left / 2)
            if theirs is None or ours is None:
                return
            ratios.append(ours / theirs)
            if len(ratios) > 1 and (min(ratios) > _CLEAR_RATIO or max(ratios) < 1 / _CLEAR_RATIO):
                break
        if len(ratios) > 1:
            process.trial.step_seconds = known * float(np.median(ratios))


def _label(options: Options) -> str:
    return " ".join(f"{key}={value}" for key, value in options.items())


def _working(trials: list[Trial]) -> list[Trial]:
    return [way for way in trials if not way.problem]


def _fastest(trials: list[Trial], steps: int) -> Trial:
    """A later one must be clearly faster."""
    return reduce(
        lambda best, way: way if way.seconds(steps) < _LEAST_GAIN * best.seconds(steps) else best, trials
    )


def _loss_problem(tried: Trial, plain: Trial) -> str | None:
    found, wanted = np.array(tried.losses), np.array(plain.losses)
    if not len(found) or len(found) != len(wanted) or not np.isfinite(found).all():
        return "Its loss is not finite."
    # Dropout draws other masks on another backend or when compiled, which moves a loss less than another batch does.
    allowed = max((0.05 if "precision" in tried.options else 0.02) * np.abs(wanted).mean(), wanted.std() / 2)
    if abs(found.mean() - wanted.mean()) > allowed:
        return f"Its loss is {found.mean():.4g}, and the plain step's is {wanted.mean():.4g}."
    return None
