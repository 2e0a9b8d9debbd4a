"""Runs a call of the model part by part, and joins its outputs (Gao et al., 2021, GradCache).

A part keeps no activations, and is run again in the backward pass with the same random draws. A call that cannot be
split so, as it couples rows or leaves something behind, runs on the whole batch, and the calls that it makes are split.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import compress
from typing import NamedTuple

from polytrain import ops
from polytrain.data.loading import generators
from polytrain.data.loading.batch import Shard
from polytrain.errors import PolytrainError
from polytrain.losses.base import Joined
from polytrain.native.calling import call_style
from polytrain.step.program import Program
from polytrain.step.whole_batch import pieces
from polytrain.step.whole_batch.intercepting import handled_by
from polytrain.step.whole_batch.pieces import Joiner, PieceLengths, Pieces
from polytrain.step.whole_batch.plan import Split
from polytrain.step.whole_batch.replica import AnyLayer, Replay, Replica
from polytrain.step.whole_batch.rows import MOST_ROWS, Dependence
from polytrain.step.whole_batch.trials import CallTrial
from polytrain.utils import seeding, tree
from polytrain.utils.tree import Tree, WholeBatch

Verdicts = dict[str, bool]
"""For each module and form of its arguments, whether the call is split."""

Cuts = list[PieceLengths | None]
"""For each leaf of a call's arguments, where it is cut, if it is."""

_CONSTANT_TYPES = ("dtype", "DType", "device")


class _Call(NamedTuple):
    path: str
    module: AnyLayer
    method: Callable[..., Tree]
    arguments: tuple[Tree, dict[str, Tree]]

    def run(self, leaves: list[Tree], evaluating: bool = False) -> Tree:
        """With other leaves in its arguments. The calls that it makes are left alone."""
        positional, keywords = tree.with_leaves(self.arguments, leaves)
        if evaluating and "training" in keywords:
            keywords["training"] = False
        with handled_by(None):
            return self.method(*positional, **keywords)

    def cannot_join(self, cause: str) -> PolytrainError:
        return PolytrainError(
            f"The loss must see the whole batch, but {f'the module {self.path}' if self.path else 'the model'} can be "
            f"run neither on your micro-batches one by one, nor on all at once. {cause}. {pieces.BY_PARTS}"
        )


class SplitCalls:
    """One replica's handler for one step, or without a `step`, for one batch of an evaluation."""

    def __init__(
        self, program: Program, replica: Replica, verdicts: Verdicts, split: Split, step: int | None
    ) -> None:
        self._program, self._replica, self._verdicts = program, replica, verdicts
        self._split, self._step = split, step
        self._joiner = Joiner(replica, split.rows, program.whole_batch.communicates, split.samples)
        self._calls = 0
        self._updated: list[str] = []

    @classmethod
    def for_evaluation(cls, program: Program, replica: Replica, verdicts: Verdicts) -> "SplitCalls":
        split = Split(((1,),) * program.whole_batch.evaluation_parts, is_ragged=False, has_rows=True)
        return cls(program, replica, verdicts, split, None)

    def active(self) -> AbstractContextManager[None]:
        return handled_by(self._handle)

    def joined(self, shards: Sequence[Shard]) -> Shard:
        """The whole batch. It is padding on all replicas but the chief, whose loss is the one that counts."""
        joiner, plan = self._joiner, self._program.whole_batch
        rows = sum(map(sum, joiner.rows))
        # A gradient that the loss takes must be whole on the chief, so each replica then makes all the calls.
        goes_alone = plan.differentiates and joiner.replicas > 1
        is_computed, is_step = type(shards[0].inputs) is WholeBatch, self._program.step is not None
        if self._split.is_whole:
            inputs, targets = shards[0][:2]
        else:
            targets = joiner.join([shard.targets for shard in shards])
            is_lazy = self._replica.takes_pieces and not (is_step or goes_alone)
            join = joiner.lazily if is_lazy else joiner.join
            inputs = WholeBatch(targets) if is_computed else join([shard.inputs for shard in shards])
        if goes_alone:
            self._joiner = joiner.alone_with((inputs, targets))
        valid = joiner.index == 0 and rows > 0
        return Shard(inputs, Joined(targets, rows) if is_computed or is_step else targets, valid)

    def note_update(self, part: str) -> None:
        """A step of the user's own has updated this part of the model."""
        self._updated.append(part)

    def _handle(
        self, path: str, module: AnyLayer, method: Callable[..., Tree], args: Tree, kwargs: dict[str, Tree]
    ) -> Tree:
        joiner = self._joiner
        call = _Call(path, module, method, (args, {**call_style(module).defaults, **kwargs}))
        leaves = tree.leaves(call.arguments)
        sizes = self._sizes_of(leaves) if self._replica.can_split() else []
        if any(sizes) and self._is_split(call, leaves, sizes):
            prepared = call._replace(method=self._replica.prepared(method))
            return self._in_parts(prepared, list(map(joiner.chiefs, leaves)), sizes)
        args, kwargs = call.arguments
        if any(type(leaf) is Pieces for leaf in leaves):
            args, kwargs = tree.with_leaves(call.arguments, map(joiner.resolved, leaves))
        return method(*args, **kwargs)

    def _sizes_of(self, leaves: list[Tree]) -> Cuts:
        """Rows that are not the batch's, such as two views of it, go evenly."""
        joiner = self._joiner
        known = list(map(joiner.sizes_of, leaves))
        lengths = [form[0] if form else 0 for form in map(pieces.form_of, leaves)]
        if any(known) or (rows := next(filter(None, lengths), 0)) < len(joiner.rows) * joiner.replicas:
            return known
        return [joiner.even_sizes(rows) if length == rows else None for length in lengths]

    def _is_split(self, call: _Call, leaves: list[Tree], sizes: Cuts) -> bool:
        is_given = self._program.whole_batch.has_given_parts and any(map(self._joiner.is_of_batch, leaves))
        kinds = [
            "rows" if cut else "whole" if pieces.is_tensor(leaf) else _constant(leaf)
            for leaf, cut in zip(leaves, sizes, strict=True)
        ]
        form = call.path, self._step is None, self._replica.mode_of(call.module), is_given, kinds
        key, for_single_rows = repr((form, 1 in _lengths(sizes))), repr((form, True))
        if key not in self._verdicts and self._replica.can_try():
            # Any other object, such as a cache, may be written to.
            self._verdicts[key] = None not in kinds and self._passes_trial(call, leaves, sizes, is_given)
        is_split = self._verdicts.get(key, self._verdicts.get(for_single_rows, False))
        if is_given and self._split.samples is not None and not is_split:
            raise call.cannot_join("The parts of a batch differ in length, as in joined graphs")
        return is_split

    def _passes_trial(self, call: _Call, leaves: list[Tree], sizes: Cuts, is_given: bool) -> bool:
        """Micro-batches that the user has made are what the model is meant to take, though it cannot take some rows."""
        program, parts, is_cut = self._program, self._parts(leaves, sizes), list(map(bool, sizes))
        trial = CallTrial(self._replica, call.module, call.run, program.precision, is_cut, _lengths(sizes))
        agree = self._replica.agree if self._joiner.replicas > 1 else bool
        if not is_given or self._split.has_rows:
            tried = _most_rows(parts, is_cut) if any(type(leaf) is Pieces for leaf in leaves) else leaves
            found = trial.dependence(tried)
            if is_given and found is Dependence.COUPLED:
                raise call.cannot_join("Its outputs for one row depend on the others, as when time is first")
            if not agree(found is Dependence.SEPARATE or (is_given and found is Dependence.UNKNOWN)):
                return False
            may_mix = not (is_given or self._step is None or program.parameters.has_buffers)
            if may_mix and not agree(not trial.mixes_in_training(tried)):
                return False
        # The gradient of one output by another would find no path between them.
        return agree(trial.is_pure(parts[0], most_outputs=1 if program.whole_batch.differentiates else None))

    def _parts(self, leaves: list[Tree], sizes: Cuts) -> list[list[Tree]]:
        count = len(self._joiner.rows)
        columns = [
            self._joiner.cut(leaf, at) if at else [leaf] * count for leaf, at in zip(leaves, sizes, strict=True)
        ]
        return list(map(list, zip(*columns, strict=True)))

    def _in_parts(self, call: _Call, leaves: list[Tree], sizes: Cuts) -> Tree:
        first, parts, outputs = next(filter(None, sizes)), self._parts(leaves, sizes), []
        self._calls += 1
        key, kept = (self._calls, call.path), 0 if self._replica.keeps_first else len(parts) - 1
        for number, (part, valid) in enumerate(zip(parts, self._joiner.are_valid(first), strict=True)):
            with self._drawing(number):
                replay = None if self._step is None or number == kept else self._replay(call.path, call.module)
                outputs.append(self._replica.run(call.module, call.run, part, key, valid, replay))
        joined = self._joiner.join(outputs, first, (pieces.form_of(next(compress(parts[0], sizes))) or [1])[0])
        if any(map(self._joiner.is_of_batch, leaves)) and not self._joiner.has_samples(joined):
            raise call.cannot_join("The parts of a batch differ in length, and its outputs are not by sample")
        return joined

    @contextmanager
    def _drawing(self, micro_batch: int) -> Iterator[None]:
        """Replicas draw alike in the loss, and each draws its own in the model."""
        if self._joiner.replicas == 1:
            yield
            return
        part = self._calls * len(self._joiner.rows) + micro_batch
        seed = seeding.model_seed(self._program.seed, self._step or 0, part, self._joiner.index)
        with generators.preserved(self._replica.random_sources()) as sources:
            generators.seed_all(sources, seed)
            yield

    def _replay(self, path: str, module: AnyLayer) -> Replay:
        state, sources = self._replica.replay(module), self._replica.random_sources()
        start, updates = generators.states(sources), len(self._updated)

        @contextmanager
        def replay() -> Iterator[None]:
            if stale := [part for part in self._updated[updates:] if path.partition(".")[0] in (part, "")]:
                raise PolytrainError(
                    f"A loss of the step uses what {stale[0]!r} computed before its update, which accumulation cannot "
                    "compute again. Call it again after the yield, or stop the gradient there."
                )
            with generators.preserved(sources), state():
                generators.set_states(sources, start)
                yield

        return replay


def _lengths(sizes: Cuts) -> list[int]:
    """Of a call's parts."""
    return [size for row in next(filter(None, sizes)) for size in row]


def _constant(leaf: object) -> str | None:
    """What tells an argument that is no tensor from others. Flags may change what a module does."""
    is_constant = isinstance(leaf, (*pieces.PLAIN, slice)) or type(leaf).__name__ in _CONSTANT_TYPES
    return (repr(leaf) if isinstance(leaf, (bool, str)) else "constant") if is_constant else None


def _most_rows(parts: list[list[Tree]], is_cut: list[bool]) -> list[Tree]:
    """As many different rows as a trial needs, as far as this replica can join them."""
    forms = [[pieces.form_of(leaf) for leaf in compress(part, is_cut)] for part in parts]
    if not pieces.can_join(forms):
        return parts[0]
    columns = zip(zip(*parts, strict=True), is_cut, strict=True)
    return [
        ops.concat([piece[:MOST_ROWS] for piece in column]) if cut else column[0] for column, cut in columns
    ]
