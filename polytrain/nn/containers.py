"""Modules that hold other modules."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from polytrain.errors import PolytrainError
from polytrain.nn import fusion
from polytrain.nn.module import Module
from polytrain.ops import Tensor


class _Container(Module):
    def __init__(self, children: Iterable[tuple[str, Module]]) -> None:
        self._keys: tuple[str, ...] = ()
        for key, child in children:
            self._add(key, child)

    def _add(self, key: str, child: Module) -> None:
        if not isinstance(child, Module):
            raise PolytrainError(
                f"Item {key} of this {type(self).__name__} is {child!r}. Give an instance of a polytrain.nn "
                "module, such as nn.ReLU()."
            )
        if hasattr(self, key) or "." in key:
            raise PolytrainError(f"{key!r} cannot name a module: it is taken, or holds a dot. Choose another.")
        setattr(self, key, child)
        self._keys += (key,)

    def __len__(self) -> int:
        return len(self._keys)


class ModuleList(_Container):
    """Holds modules in a list, which can be indexed, sliced and looped over.

    Their weights are named by position, as in `blocks.0.weight`.

    Args:
        modules: The first modules of the list.
    """

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        super().__init__((str(index), module) for index, module in enumerate(modules))

    def append(self, module: Module) -> None:
        """Adds `module` to the end of the list."""
        self._add(str(len(self)), module)

    def __iter__(self) -> Iterator[Module]:
        return iter([getattr(self, key) for key in self._keys])

    def __getitem__(self, index: int | slice) -> Any:
        """Returns a module, or for a slice a list of them."""
        return list(self)[index]


class Sequential(ModuleList):
    """Runs modules one after the other, each on the output of the one before.

    Args:
        *modules: The modules, in the order in which they run.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> model[0].weight.shape
        (8, 4)
    """

    def __init__(self, *modules: Module) -> None:
        super().__init__(modules)

    def forward(self, x: Tensor) -> Tensor:
        return fusion.in_turn([getattr(self, key) for key in self._keys], x)


class ModuleDict(_Container):
    """Holds modules by name. Their weights are named by key, as in `heads.depth.weight`.

    Args:
        modules: The modules by their names. A name cannot hold a dot, or be that of an attribute such as
            `keys`.
    """

    def __init__(self, modules: Mapping[str, Module]) -> None:
        super().__init__(modules.items())

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __getitem__(self, key: str) -> Module:
        return getattr(self, key)

    def keys(self) -> list[str]:
        """Returns the names of the modules, in the order in which they were given."""
        return list(self._keys)

    def values(self) -> list[Module]:
        """Returns the modules, in the order in which they were given."""
        return [self[key] for key in self._keys]

    def items(self) -> list[tuple[str, Module]]:
        """Returns a pair of name and module for each module."""
        return [(key, self[key]) for key in self._keys]
