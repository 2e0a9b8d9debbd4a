"""Ends a run by adding its best checkpoint's scores to a CSV file, which several runs may share."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from polytrain import hooks
from polytrain.errors import warn
from polytrain.families.common.data import evaluation_loader
from polytrain.families.common.lifecycle import Lifecycle
from polytrain.families.volume.config import VolumeConfig
from polytrain.state import Result
from polytrain.storage import contents, writing
from polytrain.storage.paths import AnyPath
from polytrain.trainer import Trainer
from polytrain.utils.csv_rows import csv_text


class ScoringLifecycle(Lifecycle):
    config: VolumeConfig

    def finish(self, trainer: Trainer, result: Result, out: str) -> None:
        if not self.config.eval.enabled:
            return
        best = next(hook.best_step for hook in trainer.hooks if isinstance(hook, hooks.Checkpoints))
        step = result.step if best is None else best
        scores = {key: value for key, value in result.metrics.items() if key.startswith("val/")}
        if step != result.step:
            trainer.load(out, best=True)
        if step != result.step or self.config.eval.max_batches is not None:
            whole = trainer.evaluate(evaluation_loader(self.data, self.data.split("val")))
            scores = {f"val/{key}": value for key, value in whole.items()}
        if trainer.strategy.rank == 0:
            run, named = AnyPath.of(out), self.config.eval.results
            row = {"run": out, "recipe": trainer.config["recipe"], "backend": trainer.backend, "step": step}
            _append_row(AnyPath.of(named) if named else run / "results.csv", row | scores, run)


def _append_row(file: AnyPath, values: Mapping[str, object], run: AnyPath) -> None:
    """Under a new header, if the columns are others than the first line's. A file inside `run` joins its inventory."""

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

    try:
        if file.path != (run / file.name).path:
            writing.with_retries(add)
            return
        inventory = contents.Inventory(run, contents.RUN)
        name = contents.free_name(
            file.name, lambda name: (run / name).exists() and not inventory.owns(name), run
        )
        file = run / name
        inventory.add(name, contents.checksum_of(writing.with_retries(add)))
        writing.with_retries(inventory.save)
    except OSError as error:
        warn(
            f"The scores were not added to {file}: {error.strerror}. `polytrain eval --best` gives them again."
        )
