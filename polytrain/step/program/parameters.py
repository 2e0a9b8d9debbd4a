"""Which of a model's parameters each optimizer trains."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from polytrain.errors import PolytrainError, listing
from polytrain.native.models import ModelInterface
from polytrain.native.optimizers import NativeOptimizer
from polytrain.native.weights import WeightEntry
from polytrain.ops import Tensor
from polytrain.optim.base import Optimizer, ResolvedGroup


class Structure(NamedTuple):
    """What a strategy's step was built for. The user may change a native model between two calls of its Trainer."""

    identities: dict[str, int]
    trained: list[list[str]]

    def carried(self, state: Mapping[str, np.ndarray], earlier: "Structure") -> dict[str, np.ndarray]:
        """An optimizer's state, without that of the parameters that were replaced since `earlier`."""
        replaced = {name for name, old in earlier.identities.items() if self.identities.get(name) != old}
        return {
            key: array
            for key, array in state.items()
            if key.rpartition("|")[2].rpartition("/")[0] not in replaced
        }


class ParameterGroups:
    """Those of one optimizer, whose names start with `prefix`, or else those of all `parts` together."""

    def __init__(
        self,
        model: ModelInterface,
        optimizer: Optimizer | NativeOptimizer | None,
        prefix: str,
        parts: Mapping[str, "ParameterGroups"],
    ) -> None:
        self._model, self._optimizer, self._prefix, self._parts = model, optimizer, prefix, parts

    @cached_property
    def entries(self) -> dict[str, WeightEntry]:
        if not self._model.is_built:
            raise PolytrainError(
                "The model has no weights yet. Call it on a batch, or start with fit or predict."
            )
        return self._model.entries()

    @cached_property
    def groups(self) -> list[ResolvedGroup]:
        if self._optimizer is None:
            return [group for part in self._parts.values() for group in part.groups]
        entries, names = self.entries, self._candidates()
        frozen = {name for name in names if not entries[name].trainable}
        rule = self._optimizer if isinstance(self._optimizer, Optimizer) else Optimizer()
        groups = rule.resolve([name for name in names if self._model.is_native or name not in frozen], frozen)
        if self._prefix and len(frozen) == len(names):
            parts = {name.partition(".")[0]: None for name, entry in entries.items() if entry.trainable}
            raise PolytrainError(
                f"The optimizer {self._prefix[:-1]!r} has no parameter to train. Name it after a part of the model: "
                f"{listing(parts)}."
            )
        return groups

    def _candidates(self) -> list[str]:
        """The parameters that are the optimizer's, frozen or not. A shared one comes once."""
        optimizer = self._optimizer
        held = self._model.held_by(optimizer.optimizer) if isinstance(optimizer, NativeOptimizer) else None
        found: dict[str, None] = {}
        for name in self._model.parameter_names():
            aliases = self.entries[name].aliases
            is_in_part = any(alias.startswith(self._prefix) for alias in (name, *aliases))
            if (is_in_part if held is None else name in held) and found.keys().isdisjoint(aliases):
                found[name] = None
        return list(found)

    @property
    def trained(self) -> list[str]:
        return [name for group in self.groups for name in group.parameters]

    @property
    def frozen(self) -> list[str]:
        trained, buffers = set(self.trained), set(self._model.buffer_names())
        return [
            name
            for name, entry in self.entries.items()
            if name not in buffers and trained.isdisjoint((name, *entry.aliases))
        ]

    @property
    def has_buffers(self) -> bool:
        """Such a model may mix rows in training by design, as batch norm and a codebook do."""
        return any(entry.is_buffer for entry in self.entries.values())

    def refresh(self) -> None:
        """Look at a native model again, as the user may have frozen, unfrozen or replaced parts of it."""
        for part in (self, *self._parts.values()):
            for cached in ("entries", "groups"):
                vars(part).pop(cached, None)

    def structure(self) -> Structure:
        return Structure(self._model.identities(), [group.parameters for group in self.groups])

    def constraints(self) -> dict[str, Callable[[Tensor], Tensor]]:
        """By a trained weight's name, what the step must apply to it after each update."""
        if self._parts:
            return {name: rule for part in self._parts.values() for name, rule in part.constraints().items()}
        if isinstance(self._optimizer, NativeOptimizer) and self._optimizer.controls.applies_constraints:
            return {}
        constraints = self._model.constraints()
        return {name: constraints[name] for name in self.trained if name in constraints}
