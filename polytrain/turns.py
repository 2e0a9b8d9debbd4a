"""Runs a step of the user's own, which is a generator: at each `yield name, loss`, that optimizer takes its turn."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from polytrain import tree
from polytrain.errors import PolytrainError, require_choice
from polytrain.losses.base import Weights, normalise
from polytrain.ops import Tensor
from polytrain.program import Program
from polytrain.tree import Tree


def turns(
    program: Program,
    model: Any,
    pair: tuple[Tree, Tree],
    totals: Weights,
    live: bool,
    passing: Callable[[], AbstractContextManager[Any]],
) -> Iterator[tuple[str, Tensor]]:
    """Each optimizer's name, with this replica's share of its loss. The user's code runs inside `passing`."""
    assert program.step is not None
    running, taken = program.step(model, *pair), 0
    while isinstance(running, Iterator):
        with passing():
            turn = next(running, None)
        if turn is None and taken:
            return
        if not (isinstance(turn, tuple) and len(turn) == 2):
            break
        require_choice("optimizer in the step", turn[0], program.parts)
        taken += 1
        yield turn[0], normalise({turn[0]: turn[1] * tree.count_rows(pair[1])}, totals, live)[turn[0]]
    raise PolytrainError(
        f'The step must yield an optimizer\'s name and its loss: yield "{next(iter(program.parts))}", loss.'
    )


def no_gradient(name: str) -> PolytrainError:
    return PolytrainError(
        f"The loss for {name!r} depends on none of its parameters. Check what the step yields."
    )
