"""Predicts, and joins the outputs of batches into those of all rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polytrain.data.loading.collation import empty_error
from polytrain.data.loading.source import BatchSource, ModelProbe
from polytrain.distributed.replicas import share_buffers
from polytrain.evaluation.passes import SourcePass
from polytrain.step.program import Program
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.utils import tree
from polytrain.utils.tree import Tree


class _RowLayout(NamedTuple):
    """Where a model's outputs have their rows."""

    are_items: bool = False
    """The outputs are a list with one item for each row, as a detector's are."""
    axes: Sequence[int] | None = None
    """For each leaf, if any has them on another axis than the first, as an RNN's last state does."""


def predict(strategy: FullStrategy, program: Program, source: BatchSource, phase: str | None) -> Tree:
    """The outputs for all rows in the data's order; a list with each sample's, where their shapes differ."""
    share_buffers(strategy, program)
    runner, local = SourcePass(strategy, program, source, phase), []
    rows = None if source.windows is None else _RowLayout()
    for group in runner.rounds():
        for number, shard, outputs in runner.run(group, runner.outputs):
            rows = rows or _find_rows(shard.inputs, outputs, source.reading.trial)
            local.append((number, outputs))
    is_counted = strategy.rank < source.counted_processes()
    gathered = [part for part in strategy.gather((rows, local if is_counted else [])) if part[1]]
    if not gathered:
        raise empty_error(source.reading.name)
    numbered = sorted((pair for _, part in gathered for pair in part), key=lambda pair: pair[0])
    return _concatenate([outputs for _, outputs in numbered], gathered[0][0], source.row_indices)


def _find_rows(inputs: Tree, outputs: Tree, trial: ModelProbe) -> _RowLayout:
    """Shapes may fit by chance, so where there is any doubt the model is shown another number of rows."""
    rows, length = tree.count_rows(inputs), len(outputs) if isinstance(outputs, (list, tuple)) else None
    if isinstance(inputs, tree.Items):
        return _RowLayout(are_items=length == rows)
    if isinstance(inputs, tuple) and length == len(inputs):
        # The inputs may be a list of images, and not several inputs.
        longer = trial((*inputs, inputs[0]))
        if isinstance(longer, (list, tuple)) and len(longer) > len(inputs):
            return _RowLayout(are_items=True)
    shapes = [getattr(leaf, "shape", ()) for leaf in tree.leaves(outputs)]
    if length != rows and all(shape[:1] == (rows,) and rows not in shape[1:2] for shape in shapes):
        return _RowLayout()
    if not all(isinstance(leaf, np.ndarray) for leaf in tree.leaves(inputs)):
        return _RowLayout()
    others = 3 if rows == 2 else 2
    second = trial(tree.map_leaves(lambda array: array[:1].repeat(others, 0), inputs))
    if second is None:
        return _RowLayout()
    if length is not None and length != len(second):
        return _RowLayout(are_items=True)
    pairs = [
        list(zip(shape, getattr(leaf, "shape", ()), strict=False))
        for shape, leaf in zip(shapes, tree.leaves(second), strict=False)
    ]
    axes = [sizes.index((rows, others)) if (rows, others) in sizes else 0 for sizes in pairs]
    return _RowLayout(axes=axes if any(axes) else None)


def _concatenate(parts: Sequence[Tree], rows: _RowLayout, indices: np.ndarray | None) -> Tree:
    """In the form of one batch's outputs, or a list with each row's where their shapes differ. `indices` sort the rows."""
    order = None if indices is None else np.argsort(indices, kind="stable")
    if rows.are_items:
        return _sorted([sample for part in parts for sample in part], order)
    axes = rows.axes or [0] * len(tree.leaves(parts[0]))
    batches = [_rows_first(part, axes) for part in parts]
    if len({tuple(leaf.shape[1:] for leaf in leaves) for leaves in batches}) == 1:
        whole = [_sorted(np.concatenate(leaves), order) for leaves in zip(*batches, strict=True)]
        return tree.with_leaves(
            parts[0], [np.moveaxis(leaf, 0, axis) for leaf, axis in zip(whole, axes, strict=True)]
        )
    samples = []
    for part, leaves in zip(parts, batches, strict=True):
        # What a batch has once, such as its loss, goes to each of its rows.
        count = max(map(len, leaves))
        columns = [leaf.repeat(count, 0) if len(leaf) == 1 else leaf for leaf in leaves]
        samples += [tree.with_leaves(part, row) for row in zip(*columns, strict=True)]
    return _sorted(samples, order)


def _rows_first(outputs: Tree, axes: Sequence[int]) -> list[np.ndarray]:
    """A number, or an object such as a cache, is one row."""
    arrays = []
    for leaf, axis in zip(tree.leaves(outputs), axes, strict=True):
        if not isinstance(leaf, (np.ndarray, np.generic, int, float)):
            leaf = np.fromiter([leaf], object)
        arrays.append(np.moveaxis(np.atleast_1d(leaf), axis, 0))
    return arrays


def _sorted(rows: Tree, order: np.ndarray | None) -> Tree:
    if order is None or len(rows) != len(order):
        return rows
    return [rows[at] for at in order] if isinstance(rows, list) else rows[order]
