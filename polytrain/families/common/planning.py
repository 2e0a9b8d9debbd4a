"""A plan: the keys that a recipe fits to its data, each with its reason.

A plan follows from the data and the keys alone. Nothing in it may depend on the machine, the backend or the clock.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from polytrain.errors import warn
from polytrain.families.common import settings
from polytrain.families.common.settings import Settings

AUTO = "auto"
"""As the value of a planned key, this is the same as leaving the key out."""
SHARED_KEYS = (
    "epochs",
    "batch_size",
    "lr",
    "data.epoch_parts",
    "eval.every",
    "checkpoint_every",
    "schedule.warmup",
    "sync_batch_norm",
)

_WORK = {"quick": 0.25, "default": 1.0, "thorough": 30.0}
_MOST_EPOCHS = {"quick": 0.35, "default": 1.0, "thorough": 3.0}
_FEWEST_EPOCHS, _FEWEST_BATCHES = 4, 4
_OLD_NAMES = re.compile(r"layer|conv[123]|bn|aspp|skip|(head|classify|locate)\.\d")


class Choice(NamedTuple):
    key: str
    value: Any
    reason: str


@dataclass(frozen=True)
class Planner:
    """How a family is planned."""

    fill: Callable[["Plan", Any], None]
    """Measures a recipe's training data, and makes the choices."""
    keys: tuple[str, ...]
    """All that `fill` may choose."""
    old_keys: tuple[str, ...] = ()
    """Those that only the family's network of version 0.1.0 has."""

    def without_auto(self, values: Settings) -> Settings:
        given = settings.flat(values)
        return settings.without(values, {key for key in (*self.keys, *self.old_keys) if given.get(key) == AUTO})

    def old_key_in(self, given: Settings) -> str | None:
        """The first of the given keys, dotted, that was written for the network of version 0.1.0."""
        if not self.old_keys:
            return None
        found = [key for key in self.old_keys if key in given]
        found += [key for key, old in _OLD_NETWORKS.items() if given.get(key) == old]
        if isinstance(given.get("pretrained"), str) and given["pretrained"].lower() not in ("true", "false"):
            found += [] if "model.backbone" in given else ["pretrained"]
        found += [
            key for key in ("optimizer.freeze", "optimizer.groups") if _OLD_NAMES.search(str(given.get(key)))
        ]
        # A stored run has every key, and says itself which network it has.
        is_new = any(given.get(key, old) != old for key, old in _OLD_NETWORKS.items())
        return None if is_new else next(iter(found), None)


_OLD_NETWORKS = {"model.detector": "retinanet", "model.decoder": "aspp"}


class Plan:
    """Sets the keys of `config` that are not among the dotted ones in `given`."""

    def __init__(self, config: Any, given: Settings, keeps_network: bool) -> None:
        self.config, self.given, self.keeps_network = config, given, keeps_network
        self.facts: list[str] = []
        self.choices: list[Choice] = []
        self.seconds = 0.0
        """An estimate for two cores of a laptop."""

    def choose(self, key: str, value: Any, reason: str) -> Any:
        """Returns the value that the key now has, which is the given one if there is one."""
        *sections, name = key.split(".")
        section = reduce(getattr, sections, self.config)
        if key in self.given:
            value, reason = getattr(section, name), "It was given."
        setattr(section, name, value)
        self.choices.append(Choice(key, value, reason))
        return value

    def by_effort(self, quick: Any, default: Any, thorough: Any) -> Any:
        return {"quick": quick, "default": default, "thorough": thorough}[self.config.effort]

    def choose_batch(self, samples: int, batch_size: int, lr: float, reason: str) -> None:
        """`lr` suits `batch_size`. Adam's best rate goes with the root of the batch size."""
        fitting = min(batch_size * self.by_effort(1, 1, 2), max(samples // _FEWEST_BATCHES, min(samples, 2)))
        why = (
            "Small batches give the most updates for the time."
            if fitting >= batch_size
            else "There are few samples."
        )
        size = self.choose("batch_size", fitting, why)
        factor = 1 if self.config.optimizer.base_batch_size else math.sqrt(min(size, samples) / batch_size)
        if (name := self.config.optimizer.name) not in ("adamw", "adam") and "lr" not in self.given:
            warn(
                f"The planned lr is for AdamW, and may not suit optimizer.name={name}. Set lr, or try `polytrain find-lr`."
            )
        self.choose("lr", float(f"{lr * factor:.2g}"), reason)

    def choose_synchronised_norm(self) -> None:
        """For a network that trains batch norm. Group norm scored lower."""
        if all(choice.key != "sync_batch_norm" for choice in self.choices):
            self.choose("sync_batch_norm", True, "Several replicas then train as one device does.")

    def choose_length(self, samples: int, budget: float, most_epochs: int, evaluations: int = 3) -> int:
        """`budget` is the number of samples that the default effort has time for. Returns the number to be trained on."""
        config = self.config
        passes = budget * _WORK[config.effort] / samples
        most = math.ceil(most_epochs * _MOST_EPOCHS[config.effort])
        if (
            passes < _FEWEST_EPOCHS
            and not {"epochs", "steps"} & self.given.keys()
            and not config.data.synthetic
        ):
            parts = min(round(_FEWEST_EPOCHS / passes), max(samples // config.batch_size, 1))
            self.choose(
                "data.epoch_parts", parts, f"This effort has time for {passes:.2g} passes over the data."
            )
        epochs = max(1, round(min(passes, most) * config.data.epoch_parts))
        reason = (
            "So few samples have no more to teach." if passes > most else "This effort has time for so many."
        )
        epochs = config.epochs if config.data.synthetic else self.choose("epochs", epochs, reason)

        every = f"{math.ceil(epochs / (evaluations * self.by_effort(1, 1, 5)))}ep"
        self.choose("eval.every", every, "A few evaluations show whether the score still rises.")
        self.choose("checkpoint_every", every, "A checkpoint is saved with each evaluation.")
        steps = epochs * max(samples // config.data.epoch_parts // config.batch_size, 1)
        self.choose("schedule.warmup", min(steps // 20, 500), "The rate rises for a twentieth of the run.")
        return config.batch_size * (steps if config.steps is None else config.steps)

    def describe_classes(self, counts: np.ndarray, unit: str) -> None:
        seen = counts[counts > 0]
        low, high = seen.min(), seen.max()
        each = counted(high, unit) if low == high else f"{low:,} to {counted(high, unit)}"
        self.facts.append(f"{counted(len(seen), 'class')}, with {each}{' each' * (len(seen) > 1)}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def spread(count: int, most: int) -> list[int]:
    """Up to `most` indices, spread evenly."""
    return [at * count // min(count, most) for at in range(min(count, most))]


def multiple(value: float, of: int) -> int:
    return max(1, round(value / of)) * of


def quantiles(values: np.ndarray, labels: np.ndarray, shares: Sequence[float]) -> list[float]:
    """With each class weighing the same, as in the scores."""
    weights = 1 / np.bincount(labels)[labels]
    return np.quantile(values, shares, weights=weights, method="inverted_cdf").tolist()


def names_a_side(classes: Iterable[str]) -> bool:
    """Whether a flip would turn one of the classes into another."""
    words = (re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name) for name in classes)
    return any(word.lower() in ("left", "right") for own in words for word in own)
