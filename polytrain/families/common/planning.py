"""A plan: the keys that a recipe fits to its data, each with its reason.

A plan follows from the data and the keys alone. Nothing in it may depend on the machine, the backend or the clock.
"""

import math
import re
from collections.abc import Iterable
from functools import reduce
from typing import ClassVar, TypeVar

from polytrain.errors import PolytrainError, warn
from polytrain.families.common.config import Config
from polytrain.families.common.data import RecipeData
from polytrain.families.common.settings import Settings, implications

T = TypeVar("T")
SHARED_KEYS = (
    *("epochs", "batch_size", "lr", "sync_batch_norm"),
    *("data.epoch_parts", "eval.every", "checkpoint_every", "schedule.warmup"),
)
_FEWEST_EPOCHS, _FEWEST_BATCHES = 4, 4


class Planner:
    """Sets the keys of `config` that are not among the dotted ones in `given`."""

    keys: ClassVar[tuple[str, ...]] = ()
    """All that `fill` may choose."""

    def __init__(self, config: Config, data: RecipeData, given: Settings) -> None:
        self.config, self.data, self.given = config, data, given
        self.facts: list[str] = []
        self.choices: dict[str, tuple[object, str]] = {}
        """Each planned key's value, and the reason for it."""
        self.seconds = 0.0
        """An estimate for two cores of a laptop."""

    def fill(self) -> None:
        """Measure the training data, and make the choices."""
        raise PolytrainError("This recipe makes no plan. Leave effort out, and set epochs.")

    def check(self) -> None:
        """With or without a plan, refuse data that cannot be trained on, and fill in the keys that it dictates."""
        self.data.require_labels()

    def plan(self) -> None:
        """Fit the keys that were left out to the training data, once."""
        if self.config.effort is None or self.choices:
            return
        if not len(self.data.split("train")):
            self.data.require_labels()
        self.fill()
        self.data.remake_synthetic()

    @property
    def open_keys(self) -> set[str]:
        """Those that have no value before the data is known, and those whose value would choose a network."""
        planned = self.keys if self.config.effort else ()
        choosing = (key for key, rule in implications(type(self.config)).items() if rule.key in planned)
        return {*planned, *choosing} - self.given.keys()

    def choose(self, key: str, value: T, reason: str) -> T:
        """Returns the value that the key now has, which is the given one if there is one."""
        *sections, name = key.split(".")
        section = reduce(getattr, sections, self.config)
        if key in self.given:
            value, reason = getattr(section, name), "It was given."
        setattr(section, name, value)
        self.choices[key] = value, reason
        return value

    def by_effort(self, quick: T, default: T, thorough: T) -> T:
        return {"quick": quick, "thorough": thorough}.get(self.config.effort or "", default)

    def choose_batch(self, batch_size: int, lr: float, reason: str) -> None:
        """`lr` suits `batch_size`. Adam's best rate goes with the root of the batch size."""
        samples, optimizer = len(self.data.split("train")), self.config.optimizer
        fitting = min(batch_size * self.by_effort(1, 1, 2), max(samples // _FEWEST_BATCHES, min(samples, 2)))
        why = "There are few samples." if fitting < batch_size else "Small batches give the most updates."
        size = self.choose("batch_size", fitting, why)
        factor = 1 if optimizer.base_batch_size else math.sqrt(min(size, samples) / batch_size)
        if optimizer.name not in ("adamw", "adam") and "lr" not in self.given:
            warn(
                f"The planned lr is for AdamW, and may not suit optimizer.name={optimizer.name}. Set lr, or try "
                "`polytrain find-lr`."
            )
        self.choose("lr", float(f"{lr * factor:.2g}"), reason)

    def choose_synchronised_norm(self) -> None:
        """For a network that trains batch norm."""
        self.choose("sync_batch_norm", True, "Several replicas then train as one device does.")

    def choose_length(self, budget: float, most_epochs: int, evaluations: int = 3) -> int:
        """`budget` is the number of samples that the default effort has time for. Returns the steps of the schedule."""
        config, samples = self.config, len(self.data.split("train"))
        passes = budget * self.by_effort(0.25, 1.0, 30.0) / samples
        most = math.ceil(most_epochs * self.by_effort(0.35, 1.0, 3.0))
        if not config.data.synthetic:
            if passes < _FEWEST_EPOCHS and not {"epochs", "steps"} & self.given.keys():
                parts = min(round(_FEWEST_EPOCHS / passes), max(samples // config.batch_size, 1))
                self.choose("data.epoch_parts", parts, f"There is time for {passes:.2g} passes over the data.")
            why = "So few samples have no more to teach." if passes > most else "There is time for so many."
            self.choose("epochs", max(1, round(min(passes, most) * config.data.epoch_parts)), why)

        every = f"{math.ceil(config.epochs / (evaluations * self.by_effort(1, 1, 5)))}ep"
        self.choose("eval.every", every, "A few evaluations show whether the score still rises.")
        self.choose("checkpoint_every", every, "A checkpoint is saved with each evaluation.")
        steps = config.epochs * max(samples // config.data.epoch_parts // config.batch_size, 1)
        self.choose("schedule.warmup", min(steps // 20, 500), "The rate rises for a twentieth of the run.")
        return steps

    def samples_seen(self, steps: int) -> int:
        """In a run whose schedule has so many steps."""
        return self.config.batch_size * (steps if self.config.steps is None else self.config.steps)

    def describe_classes(self, unit: str) -> None:
        counts = self.data.label_counts.by_class()
        seen = counts[counts > 0]
        span = f"{seen.min():,} to " * bool(seen.min() < seen.max()) + counted(seen.max(), unit)
        self.facts.append(f"{counted(len(seen), 'class')}, with {span}{' each' * (len(seen) > 1)}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def spread(count: int, most: int) -> list[int]:
    """Up to `most` indices, spread evenly."""
    return [at * count // min(count, most) for at in range(min(count, most))]


def multiple(value: float, of: int) -> int:
    return max(1, round(value / of)) * of


def names_a_side(classes: Iterable[str]) -> bool:
    """Whether a flip would turn one of the classes into another."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", " ".join(classes))
    return any(word.lower() in ("left", "right") for word in words)
