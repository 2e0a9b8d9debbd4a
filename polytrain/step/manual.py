"""Manual optimization: the user's step is a generator, and each `yield name, loss` makes that optimizer update."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import count
from typing import NamedTuple

from polytrain.data.loading.batch import Shard
from polytrain.errors import PolytrainError, require_choice
from polytrain.losses.base import Joined, Weights
from polytrain.nn import sizes
from polytrain.ops import Tensor
from polytrain.step.program import Program
from polytrain.step.weighing import normalise
from polytrain.utils.tree import Tree


class Share(NamedTuple):
    """One micro-batch's part of the loss for one update."""

    optimizer: str
    loss: Tensor
    is_first: bool
    is_last: bool
    """The optimizer updates after this one."""


def manual_losses(
    program: Program,
    model: object,
    shards: Sequence[Shard],
    totals: Weights,
    forward_scope: Callable[[Shard], AbstractContextManager[object]],
    note_update: Callable[[str], None] | None = None,
) -> Iterator[Share]:
    """Runs the step once for each micro-batch, side by side, so that all reach an update before any goes past it.

    The user's code runs inside `forward_scope`. A joined batch is one shard.
    """
    runs = [_started(program, model, inputs, targets) for inputs, targets, _ in shards]
    for turn in count():
        names = []
        for number, (shard, run) in enumerate(zip(shards, runs, strict=True)):
            with forward_scope(shard):
                name, mean = _next_loss(run, program, may_end=turn > 0)
            names.append(name)
            if name != names[0]:
                first, other = ("no more" if found is None else repr(found) for found in (names[0], name))
                raise PolytrainError(
                    f"The step yields {first} for one micro-batch and {other} for another. With accumulate, it must "
                    "yield the same names in the same order for all of them."
                )
            if name is not None:
                total = mean * sizes.factor(sizes.rows(shard.targets), mean)
                loss = normalise({name: total}, totals, shard.valid)[name]
                del mean, total  # they would keep this micro-batch's activations through the next one's pass
                yield Share(name, loss, number == 0, number == len(shards) - 1)
                del loss
        if names[0] is None:
            return
        if note_update is not None:
            note_update(names[0])


def rehearse(program: Program, model: object, inputs: Tree, targets: Tree) -> None:
    """Runs the step to its end, without any update."""
    run, may_end = _started(program, model, inputs, targets), False
    while _next_loss(run, program, may_end)[0] is not None:
        may_end = True


def _started(program: Program, model: object, inputs: Tree, targets: Tree) -> object:
    assert program.step is not None
    return program.step(model, inputs, targets.targets if type(targets) is Joined else targets)


def _next_loss(run: object, program: Program, may_end: bool) -> tuple[str | None, Tensor]:
    """Two Nones at the step's end."""
    yielded = next(run, None) if isinstance(run, Iterator) else run
    if yielded is None and may_end:
        return None, None
    if not (isinstance(run, Iterator) and isinstance(yielded, tuple) and len(yielded) == 2):
        raise PolytrainError(
            f'The step must yield an optimizer\'s name and its loss: yield "{next(iter(program.parts))}", loss.'
        )
    require_choice("optimizer in the step", yielded[0], program.parts)
    return yielded


def no_gradient(name: str) -> PolytrainError:
    return PolytrainError(
        f"The loss for {name!r} depends on none of its parameters. Check what the step yields."
    )
