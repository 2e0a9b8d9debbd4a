"""Joins tensors over micro-batches and replicas, with their gradients, and cuts them apart again."""

from collections.abc import Sequence
from itertools import chain, compress
from operator import itemgetter
from typing import NoReturn

from polytrain import ops
from polytrain.errors import PolytrainError
from polytrain.ops import Tensor
from polytrain.step.whole_batch.replica import Form, Replica
from polytrain.utils import tree
from polytrain.utils.tree import Items, Tree

PieceLengths = tuple[tuple[int, ...], ...]
"""Lengths by micro-batch and then by replica, which is the order of the rows."""

BY_PARTS = (
    "If the loss couples no rows, say so, and it is called on each micro-batch: with losses.OwnLoss(mean_over=...) "
    "where it takes the whole batch, and else with losses.Separable(function)."
)
DIFFERENTIATES = (
    "The loss takes a gradient in this step and took none in its trial, so the replicas have split a batch that each "
    f"would need whole. Take it in the first step too. {BY_PARTS}"
)
PLAIN = (bool, int, float, str)


class Unjoinable(PolytrainError, AttributeError):
    """`hasattr` must be able to look at `Pieces`."""


class Pieces:
    """A part of the batch as this replica's micro-batches hold it. Only the model's calls can take it."""

    def __init__(self, pieces: list[Tree], joiner: "Joiner") -> None:
        self.pieces, self._joiner = pieces, joiner

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise Unjoinable(
            f"The loss must see the whole batch, and reads a part of it, such as {tree.describe(self.pieces[0])}, that "
            f"cannot be joined over micro-batches and replicas. Pad all batches to one shape. {BY_PARTS}"
        )

    __getitem__ = __len__ = __iter__ = __bool__ = __int__ = __index__ = __float__ = __call__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __invert__ = __pow__ = refuse
    __matmul__ = __rmatmul__ = __array__ = __tf_tensor__ = refuse
    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, args: Tree = (), kwargs: Tree = None
    ) -> NoReturn:
        next(leaf for leaf in tree.leaves((args, kwargs)) if type(leaf) is cls).refuse()

    def __getattr__(self, name: str) -> Tree:
        """A batch of graphs is an object that holds tensors."""
        if name.startswith("_") or name in ("shape", "dtype") or is_tensor(self.pieces[0]):
            self.refuse()
        return self._joiner.join([getattr(piece, name) for piece in self.pieces])

    def to(self, *arguments: object, **keywords: object) -> "Pieces":
        return Pieces([piece.to(*arguments, **keywords) for piece in self.pieces], self._joiner)


class _Samples:
    """A list with one item for each sample, which is no branch of the batch's tree."""

    def __init__(self, items: Tree) -> None:
        self.items = items


class Joiner:
    """One replica's view of one step. With `is_alone`, it joins only its own micro-batches.

    Where the batch's parts differ in length, only those of the lengths `samples` are joined. Any other may hold indices
    into its micro-batch, as the nodes of graphs and a flat table of boxes do.
    """

    def __init__(
        self, replica: Replica, rows: PieceLengths, is_alone: bool = False, samples: PieceLengths | None = None
    ) -> None:
        self._replica = replica
        is_kept_apart = is_alone and len(rows[0]) > 1

        def share(sizes: PieceLengths) -> PieceLengths:
            return tuple((micro_batch[replica.index],) for micro_batch in sizes) if is_kept_apart else sizes

        self.rows, self._samples = share(rows), samples and share(samples)
        self.replicas = len(self.rows[0])
        self.index = replica.index if self.replicas > 1 else 0
        # The tensors are held, so that no id is used again.
        self._joined: dict[int, tuple[Tensor, PieceLengths, bool]] = {}
        self._by_length: dict[int, PieceLengths] = {}

    def alone_with(self, batch: Tree) -> "Joiner":
        """For a replica that runs the micro-batches of all, once their `batch` is joined."""

        def flat(sizes: PieceLengths) -> PieceLengths:
            return tuple((size,) for size in compress(chain(*sizes), chain(*self.rows)))

        for leaf in tree.leaves(batch):
            if type(leaf) is Pieces:
                leaf.refuse()
        alone = Joiner(self._replica, flat(self.rows))
        for whole, lengths, is_batch in self._joined.values():
            alone._note(whole, flat(lengths), is_batch)
        return alone

    def _note(self, whole: Tensor, lengths: PieceLengths, is_batch: bool) -> None:
        self._joined[id(whole)] = whole, lengths, is_batch
        self._by_length.setdefault(sum(map(sum, lengths)), lengths)

    def has_samples(self, outputs: Tree) -> bool:
        """Whether some of them line up with the parts of the batch that were joined."""
        return self._samples is None or self._samples in map(self.sizes_of, tree.leaves(outputs))

    def are_valid(self, sizes: PieceLengths) -> list[bool]:
        return [bool(micro_batch[self.index]) for micro_batch in sizes]

    def is_of_batch(self, leaf: Tree) -> bool:
        return type(leaf) is Pieces or self._joined.get(id(leaf), (None, None, False))[2]

    def sizes_of(self, leaf: Tree) -> PieceLengths | None:
        """Where the pieces of the batch or of a call's outputs meet, for anything of their length."""
        if type(leaf) is Pieces:
            return self.rows
        if id(leaf) in self._joined:
            return self._joined[id(leaf)][1]
        return self._by_length.get(form[0]) if (form := form_of(leaf)) else None

    def even_sizes(self, length: int) -> PieceLengths:
        size, extra = divmod(length, len(self.rows) * self.replicas)
        starts = range(0, len(self.rows) * self.replicas, self.replicas)
        return tuple(tuple(size + (start + at < extra) for at in range(self.replicas)) for start in starts)

    def lazily(self, trees: Sequence[Tree]) -> Tree:
        """Inputs that only the model takes need not leave their replica."""
        first, columns = _columns(trees)
        return tree.with_leaves(first, [Pieces(list(map(_unmarked, column)), self) for column in columns])

    def resolved(self, leaf: Tree) -> Tree:
        return self.join(leaf.pieces) if type(leaf) is Pieces else leaf

    def join(self, trees: Sequence[Tree], sizes: PieceLengths | None = None, rows: int | None = None) -> Tree:
        """Joins this replica's parts of the batch, or its outputs for inputs of `sizes`, of which its first had `rows`.

        What cannot be joined becomes `Pieces`.
        """
        is_batch, sizes = sizes is None, sizes or self.rows
        first, columns = _columns(trees)
        masks = [list(map(self._replica.mask_of, column)) for column in columns]
        every = columns + [column for column in masks if column[0] is not None]
        local = [[form_of(column[number]) for column in every] for number in range(len(trees))]
        known = [local] if self.replicas == 1 else self._replica.exchange(local, sizes, rows)
        if any(len(forms) != len(every) for replica in known for forms in replica):
            Pieces(list(trees), self).refuse()
        joined = [
            self._join_column(column, [[forms[at] for forms in replica] for replica in known], sizes, is_batch)
            for at, column in enumerate(every)
        ]
        joined_masks = iter(joined[len(columns) :])
        for leaf, column in zip(joined, masks, strict=False):
            if column[0] is not None:
                self._replica.set_mask(leaf, next(joined_masks))
        return tree.with_leaves(first, joined)

    def _join_column(
        self, column: list[Tree], known: list[list[Form]], sizes: PieceLengths, is_batch: bool
    ) -> Tree:
        """`known` has its forms by replica and then by micro-batch."""
        places = [(number, at) for number, row in enumerate(sizes) for at, size in enumerate(row) if size]
        if not can_join([[known[at][number]] for number, at in places or [(0, self.index)]]):
            return self._kept_apart(column, sizes, is_batch)
        lengths = tuple(
            tuple((known[at][number] or (0,))[0] if size else 0 for at, size in enumerate(row))
            for number, row in enumerate(sizes)
        )
        if not places:  # a replica that is alone, and has only padding
            return column[0]
        if is_batch and self._samples not in (None, lengths):
            return self._kept_apart(column, sizes, is_batch)
        placed = [
            _padded(piece[: row[self.index]], sum(row[: self.index]), sum(row[self.index + 1 :]))
            for piece, row in zip(column, lengths, strict=True)
        ]
        whole = self._summed(ops.concat(placed))
        self._note(whole, lengths, is_batch)
        return whole

    def _kept_apart(self, column: list[Tree], sizes: PieceLengths, is_batch: bool) -> Tree:
        if type(column[0]) is _Samples and self.replicas == 1:
            counted = (samples for samples, size in zip(column, sizes, strict=True) if size[0])
            return type(column[0].items)(sample for samples in counted for sample in samples.items)
        if not is_batch and isinstance(column[0], PLAIN):
            return column[0]
        return Pieces(list(map(_unmarked, column)), self)

    def _summed(self, x: Tensor) -> Tensor:
        if self.replicas == 1:
            return x
        if any(name in str(x.dtype) for name in ("bool", "int8", "int16")):
            return ops.astype(self._replica.summed(ops.astype(x, "int32")), x.dtype)
        return self._replica.summed(x)

    def chiefs(self, leaf: Tree) -> Tree:
        """Only the chief's loss counts, so what it hands the model is what all replicas work on."""
        if self.replicas == 1 or not is_tensor(leaf) or id(leaf) in self._joined:
            return leaf
        return leaf if self._replica.is_variable(leaf) else self._replica.with_mask(self._from_chief, leaf)

    def _from_chief(self, x: Tensor) -> Tensor:
        if id(x) in self._joined:
            return x
        return self._summed(_padded(x[None][:0], 1, 0) if self.index else x[None])[0]

    def cut(self, leaf: Tree, sizes: PieceLengths) -> list[Tree]:
        """This replica's pieces. In place of an empty one come the first rows, as all must make the same calls."""
        if type(leaf) is Pieces:
            return leaf.pieces
        flat = [size for row in sizes for size in row]
        spans = [(sum(flat[:at]), flat[at]) for at in range(self.index, len(flat), self.replicas)]
        padding = slice(next(filter(None, flat), 0))
        slices = [slice(start, start + size) if size else padding for start, size in spans]
        return [self._replica.with_mask(itemgetter(rows), leaf) for rows in slices]


def _padded(x: Tensor, before: int, after: int) -> Tensor:
    return ops.pad(x, [(before, after)] + [(0, 0)] * (len(x.shape) - 1)) if before or after else x


def is_tensor(leaf: Tree) -> bool:
    """A dense array of numbers."""
    if type(leaf) is Pieces or not hasattr(leaf, "ndim") or getattr(leaf, "is_nested", False):
        return False
    return "strided" in str(getattr(leaf, "layout", "strided")) and "string" not in str(leaf.dtype)


def form_of(leaf: Tree) -> Form:
    return tuple(leaf.shape) or None if is_tensor(leaf) else None


def forms(batch: Tree) -> list[Form]:
    return list(map(form_of, tree.leaves(_marked(batch))))


def can_join(parts: Sequence[Sequence[Form]]) -> bool:
    """Whether trees with these forms differ in nothing but their rows."""
    widths = [[form and tuple(form[1:]) for form in part] for part in parts]
    return all(width == widths[0] for width in widths) and None not in widths[0]


def _marked(batch: Tree) -> Tree:
    """A tuple of arrays that is as long as the batch, and whose arrays are not, holds samples."""
    lengths = {form[0] for leaf in tree.leaves(batch) if (form := form_of(leaf))}
    rows = tree.count_rows(batch) if len(lengths) > 1 and None not in lengths else None

    def visit(branch: Tree, is_root: bool) -> Tree:
        if isinstance(branch, Items):
            return _Samples(branch)
        if type(branch) in (tuple, list) and len(branch) == rows and not is_root:
            kinds = {
                tuple(form and form[1:] for form in map(form_of, tree.leaves(sample))) for sample in branch
            }
            if len(kinds) == 1:
                return _Samples(branch)
        if isinstance(branch, (tuple, list)):
            parts = [visit(part, False) for part in branch]
            return type(branch)(*parts) if hasattr(branch, "_fields") else type(branch)(parts)
        return {key: visit(part, False) for key, part in branch.items()} if type(branch) is dict else branch

    return visit(batch, True)


def _unmarked(leaf: Tree) -> Tree:
    return leaf.items if type(leaf) is _Samples else leaf


def _columns(trees: Sequence[Tree]) -> tuple[Tree, list[list[Tree]]]:
    """The form of the trees, and for each of its leaves, that leaf of each."""
    marked = list(map(_marked, trees))
    if len({tuple(tree.names(part, "")) for part in marked}) > 1:
        return 0, [list(map(_Samples, trees))]
    return marked[0], list(map(list, zip(*map(tree.leaves, marked), strict=True)))
