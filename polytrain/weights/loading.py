"""Puts stored weights into a model, in the model's own way if it has one."""

from collections.abc import Collection, Mapping

import numpy as np

from polytrain.distributed import sharded_runs
from polytrain.distributed.replicas import on_chief
from polytrain.errors import PolytrainError, listing
from polytrain.native.models import NativeModel, interface_of
from polytrain.native.weights import Arrays, ExtraState, LoadReport, PeftAdapter, ReportCheck, WeightEntry
from polytrain.step.program import Program
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.utils.weight_names import of_model
from polytrain.weights import matching, reading


def load(
    strategy: FullStrategy,
    program: Program,
    source: reading.WeightSource,
    strict: bool,
    best: bool,
    strip_prefix: str,
    add_prefix: str,
) -> tuple[Arrays, LoadReport, str | None]:
    """Returns the weights that were set, the report, and the phase that a run was in."""
    model, entries = interface_of(program.model), of_model(program.entries)
    adapter = model.adapter()
    of_adapter = {} if adapter is None else adapter.names

    def rename(name: str) -> str:
        return matching.renamed(add_prefix + name.removeprefix(strip_prefix), entries, of_adapter)

    if strategy.is_sharded:
        select = matching.selection(entries, strategy.shard_rows, rename)
        found = sharded_runs.read_weights(strategy, source, best, select)
    else:
        found = on_chief(strategy, lambda: reading.read(source, best))
    arrays = {rename(name): value for name, value in found.arrays.items() if hasattr(value, "shape")}
    _require_same_adapter(
        adapter, on_chief(strategy, lambda: reading.adapter_config(source)), arrays, found.source
    )
    matching.require_equal_ties(arrays, entries, found.source)
    stored = {add_prefix + name.removeprefix(strip_prefix) for name in found.arrays}

    def check(report: LoadReport) -> None:
        # PEFT saves an adapter under names of its own, and without the model that it adapts.
        if stored & (of_adapter.keys() - entries.keys()):
            report.missing[:] = [name for name in report.missing if name in of_adapter.values()]
        matching.require_fit(report, found.source, strict)

    others = {name: value for name, value in found.arrays.items() if not hasattr(value, "shape")}
    state = model.state_to_load(found.model_state, others, rename)
    return *_put(strategy, program, arrays, state, check), found.phase


def _require_same_adapter(
    adapter: PeftAdapter | None, config: Mapping[str, object], names: Collection[str], source: str
) -> None:
    """A saved PEFT adapter must mean in the model what it meant when it was trained."""
    if adapter is None and not config:
        return
    cause = adapter.difference(config, names) if adapter else "holds a PEFT adapter, and the model has none"
    if cause is not None:
        raise PolytrainError(
            f"{source} {cause}. Load it with peft.PeftModel.from_pretrained, and give the Trainer that model."
        )


def known_changes(program: Program, weights: Arrays, state: ExtraState) -> list[str]:
    """The weights in which the model differs from a checkpoint. If it loads itself, only `resume` can tell."""
    if interface_of(program.model).loads_itself(weights, state):
        return []
    return _changes(matching.compare(weights, of_model(program.entries)))


def _changes(report: LoadReport) -> list[str]:
    return [*report.mismatched, *report.missing, *report.unexpected]


def resume(strategy: FullStrategy, program: Program, weights: Arrays, state: ExtraState) -> None:
    before = program.parameters.structure().identities

    def check(report: LoadReport) -> None:
        if changed := _changes(report):
            raise PolytrainError(
                f"Cannot resume the run: the model has changed, at {listing(changed)}. Restore it, or start a new run "
                "from these weights with trainer.load."
            )
        if resized := program.parameters.structure().identities.items() - before.items():
            raise PolytrainError(
                f"Cannot resume the run: loading resizes {listing(dict(resized))}, for which the optimizer is set up "
                "already. Call trainer.load(RUN) before fit."
            )

    _put(strategy, program, weights, state, check)


def _put(
    strategy: FullStrategy, program: Program, arrays: Arrays, state: ExtraState, check: ReportCheck
) -> tuple[Arrays, LoadReport]:
    """`state` is a native model's extra state. Weights for which `check` raises leave the model as it was."""
    model = interface_of(program.model)
    if model.loads_itself(arrays, state):
        return (_put_shards if strategy.is_sharded else _put_whole)(strategy, program, arrays, state, check)
    check(report := matching.compare(arrays, entries := of_model(program.entries)))
    found = matching.by_entry(arrays, entries)
    strategy.set_weights(matched := {name: found[name] for name in report.loaded})
    # The state of layers that have other shapes now, such as a vocabulary, would not fit them.
    if model.set_extra_state({} if report.mismatched else state):
        # A layer may have stored a copy of a variable, which must not replace the average that was loaded.
        strategy.set_weights(matched)
    return matched, report


def _put_whole(
    strategy: FullStrategy, program: Program, arrays: Arrays, state: ExtraState, check: ReportCheck
) -> tuple[Arrays, LoadReport]:
    model = program.model
    assert isinstance(model, NativeModel)
    is_translated, before = strategy.backend != model.backend, _shapes(program.entries)
    # Either brings the user's object up to date.
    _ = strategy.native if is_translated else strategy.weights([])

    def check_shapes_too(report: LoadReport) -> None:
        check(report)
        if is_translated and (resized := _shapes(model.entries()).items() - before.items()):
            raise PolytrainError(
                f"Loading changes the shape of {listing(dict(resized))}, which a translated model cannot follow. Load "
                f'the weights before you make the Trainer, or use backend="{model.backend}".'
            )

    report = model.load(arrays, state, check_shapes_too)
    program.parameters.refresh()
    # A strategy may keep copies, and a hook may have changed any weight.
    strategy.set_weights(weights := model.current_weights())
    unset = {*report.missing, *report.mismatched}
    return {name: array for name, array in weights.items() if name not in unset}, report


def _put_shards(
    strategy: FullStrategy, program: Program, arrays: Arrays, state: ExtraState, check: ReportCheck
) -> tuple[Arrays, LoadReport]:
    """Each process has read only its rows, so they go in by name, and the model then loads them from itself."""
    model, entries = interface_of(program.model), of_model(program.entries)
    buffers = {
        name: array
        for name, array in arrays.items()
        if isinstance(array, np.ndarray) and (name not in entries or entries[name].is_buffer)
    }
    parameters = {name: entry for name, entry in entries.items() if not entry.is_buffer}
    rest = {name: array for name, array in arrays.items() if name not in buffers}
    check(first := matching.compare(rest, parameters))
    found = matching.by_entry(rest, parameters)
    strategy.set_weights(matched := {name: found[name] for name in first.loaded})

    def completed(report: LoadReport) -> None:
        report.unexpected.extend(first.unexpected)
        report.mismatched.update(first.mismatched)
        check(report)

    report = model.load(buffers, state, completed, matched)
    program.parameters.refresh()
    loaded = {
        name: array for name, array in buffers.items() if name in report.loaded and name in program.entries
    }
    strategy.set_weights(strategy.weights(list(loaded)))
    return matched | loaded, report


def _shapes(entries: Mapping[str, WeightEntry]) -> dict[str, tuple[int, ...]]:
    return {name: entry.shape for name, entry in entries.items()}
