"""Modules that hold other modules."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from polytrain.errors import PolytrainError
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
    def __init__(self, modules: Iterable[Module] = ()) -> None:
        super().__init__((str(index), module) for index, module in enumerate(modules))

    def append(self, module: Module) -> None:
        self._add(str(len(self)), module)

    def __iter__(self) -> Iterator[Module]:
        return iter([getattr(self, key) for key in self._keys])

    def __getitem__(self, index: int | slice) -> Any:
        """A module, or for a slice a list of them."""
        return list(self)[index]


class Sequential(ModuleList):
    def __init__(self, *modules: Module) -> None:
        super().__init__(modules)

    def forward(self, x: Tensor) -> Tensor:
        for key in self._keys:
            x = getattr(self, key)(x)
        return x


class ModuleDict(_Container):
    def __init__(self, modules: Mapping[str, Module]) -> None:
        super().__init__(modules.items())

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __getitem__(self, key: str) -> Module:
        return getattr(self, key)

    def keys(self) -> list[str]:
        return list(self._keys)

    def values(self) -> list[Module]:
        return [self[key] for key in self._keys]

    def items(self) -> list[tuple[str, Module]]:
        return [(key, self[key]) for key in self._keys]
