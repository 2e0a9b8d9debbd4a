"""Which parts of a `torch.nn.Module` train in evaluation mode. docs/guides/native.md states the rule."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from torch.nn import Module
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from polytrain.errors import listing, warn

Flags = dict[int, bool]
"""Each module's `training`, by its id."""

# `Trainer.native` hands a model out in evaluation mode, which must not wipe out the user's choices.
_before_handing_out: WeakKeyDictionary[Module, Flags] = WeakKeyDictionary()


class Modes:
    """`networks` are the whole models in `root`, whose own evaluation mode is not taken as a choice."""

    def __init__(self, root: Module, networks: Collection[Module]) -> None:
        self._root, self._networks = root, set(map(id, networks))
        self._given: Flags | None = None

    @contextmanager
    def scope(self, trained: Collection[int]) -> Iterator[None]:
        """`trained` has the ids of the parameters that the optimizer updates."""
        given = self._given = _flags(self._root)
        self._trained, self._is_training = trained, False
        self._in_training: Flags | None = None
        try:
            yield
        finally:
            self._given = None
            _apply(self._root, given)

    def set(self, training: bool) -> None:
        if self._given is None:
            if any((flags := _flags(self._root)).values()):
                _before_handing_out[self._root] = flags
            self._root.train(training)
            return
        if self._is_training:
            # A hook may have switched a part.
            self._in_training = _flags(self._root)
        self._is_training = training
        self._root.train(training)
        if training and self._in_training is not None:
            _apply(self._root, self._in_training)
        elif training:
            self._keep_chosen_parts(self._given)

    def _keep_chosen_parts(self, given: Flags) -> None:
        earlier = {} if any(given.values()) else _before_handing_out.get(self._root, {})
        odd = []
        for flags in (given, given | earlier) if earlier else (given,):
            for name, part in self._kept("", self._root, flags):
                _apply(part, flags)
                has_modes = any(
                    isinstance(module, (_NormBase, _DropoutNd)) for module in list(part.modules())[1:]
                )
                odd += [name] if has_modes and self._learns(part) else []
        if odd:
            warn(
                f"{listing(odd)} will be trained in evaluation mode, without dropout and with fixed batch norm "
                "statistics, as it was given so. Call model.train() before fit if you did not mean that."
            )

    def _learns(self, part: Module) -> bool:
        return any(id(parameter) in self._trained for parameter in part.parameters())

    def _kept(
        self, name: str, part: Module, flags: Flags, is_switched: bool = False, in_pretrained: bool = False
    ) -> Iterator[tuple[str, Module]]:
        """`is_switched` holds inside a whole network that came in evaluation mode and has something to learn."""
        is_pretrained = hasattr(type(part), "from_pretrained")
        if flags.get(id(part), True):
            is_switched = in_pretrained = False
        elif self._learns(part) and (is_switched or is_pretrained or id(part) in self._networks):
            is_switched, in_pretrained = True, in_pretrained or is_pretrained
        elif not is_switched or (
            # Between a pretrained model's adapters, frozen blocks keep their dropout.
            any(True for _ in part.parameters())
            and (not in_pretrained or is_pretrained or isinstance(part, _NormBase))
        ):
            yield name, part
            return
        for key, child in part.named_children():
            yield from self._kept(f"{name}.{key}".lstrip("."), child, flags, is_switched, in_pretrained)


def _flags(root: Module) -> Flags:
    return {id(module): module.training for module in root.modules()}


def _apply(root: Module, flags: Flags) -> None:
    """Through `train`, which some modules override to do more, and from the top, as it passes the mode down."""
    for module in root.modules():
        if module.training != (wanted := flags.get(id(module), module.training)):
            module.train(wanted)
