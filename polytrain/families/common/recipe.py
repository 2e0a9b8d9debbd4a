"""A recipe: a family's data set, network, loss and metrics, under a configuration."""

from typing import Any, ClassVar

from polytrain import losses, nn
from polytrain.data.samples import SampleSet, Transform
from polytrain.families.common import settings
from polytrain.families.common.config import Config
from polytrain.families.common.data import RecipeData
from polytrain.families.common.lifecycle import Lifecycle
from polytrain.families.common.optimizers import make_schedule
from polytrain.families.common.planning import Planner
from polytrain.families.common.predicting import Predictor
from polytrain.families.common.settings import Settings
from polytrain.hooks.base import Hook
from polytrain.metrics.base import Metric
from polytrain.schedules import LRSchedule
from polytrain.trackers.base import Tracker
from polytrain.utils.origins import is_polytrains


class Recipe:
    """What all recipes share. To write your own, derive from a built-in recipe and override what should differ.

    Args:
        values: Keys that override the recipe's defaults, dotted or nested. The methods read the result as
            `self.config`.
    """

    name: ClassVar[str]
    headline: str
    """The metric that `stop` watches, and that picks the best checkpoint unless `checkpoints.best` names another."""
    defaults: ClassVar[dict[str, Any]] = {}
    """Values for keys, dotted or nested. They win over the base classes' and over the plan."""
    splits: ClassVar[tuple[str, ...]] = ("train", "val")
    """The splits that `dataset` knows. A class that overrides `dataset` has a test split only if it says so here."""
    script: str | None = None
    """The file of a Python recipe."""

    # A family's keys, and its four parts, none of which knows the recipe.
    config: Config
    Config: ClassVar[type[Config]] = Config
    Data: ClassVar[type[RecipeData]] = RecipeData
    Planner: ClassVar[type[Planner]] = Planner
    Predictor: ClassVar[type[Predictor]] = Predictor
    Lifecycle: ClassVar[type[Lifecycle]] = Lifecycle

    def __init__(self, values: Settings | None = None) -> None:
        kind = type(self)
        defaults, given = _defaults_and_given(kind, values or {})
        self.config = settings.validate(self.Config, settings.merged(defaults, given))
        methods = {"dataset": kind.dataset, "transform": kind.transform, "network": kind.network}
        overridden = {name for name, method in methods.items() if not is_polytrains(method)}
        has_test = "test" in self.splits and issubclass(_definer(kind, "splits"), _definer(kind, "dataset"))
        self.data = self.Data(self.config, self.dataset, self.transform, overridden, has_test)
        self.planner = self.Planner(self.config, self.data, settings.flat(given))
        self.predictor = self.Predictor(self.config, self.data)
        self.lifecycle = self.Lifecycle(self.config, self.data)

    @property
    def classes(self) -> list[str]:
        """The names of the classes, in the order of their labels."""
        return self.data.classes

    def dataset(self, split: str) -> SampleSet:
        """Returns a sequence of `data.Sample`s, with the names of their classes in the attribute `classes`.

        Args:
            split: `"train"` or `"val"`, or `"test"` if `splits` has it.
        """
        raise NotImplementedError

    def transform(self, training: bool) -> Transform:
        """Returns the function of a sample and a NumPy generator that prepares the sample for the network.

        Args:
            training: Whether the samples are for training, and so should be augmented.
        """
        raise NotImplementedError

    def network(self) -> nn.Module:
        """Returns the portable model, or a torch model, which then takes its images channels-last.

        Pretrained weights and `optimizer.backbone_lr_scale` apply to its attribute `backbone`.
        """
        raise NotImplementedError

    def loss(self) -> losses.Loss:
        """Returns the loss. By default it is the cross-entropy, with the keys under `loss`."""
        return losses.CrossEntropy(
            ignore_index=self.data.ignore_index,
            class_weights=self.data.class_weights,
            label_smoothing=self.config.loss.label_smoothing,
            class_axis=-1,
        )

    def metrics(self) -> dict[str, Metric]:
        """Returns the metrics by name. One of them must give the recipe's headline metric."""
        raise NotImplementedError

    def schedule(self, length: int) -> LRSchedule:
        """Returns the learning-rate schedule. By default the keys under `schedule` describe it.

        Args:
            length: The length of the run, in steps.
        """
        return make_schedule(self.config.schedule, self.config.lr, length)

    def hooks(self) -> list[Hook | Tracker]:
        """Returns hooks and trackers of your own, which are added to those that the keys ask for."""
        return []


def _definer(kind: type, member: str) -> type:
    return next(base for base in kind.__mro__ if member in vars(base))


def _defaults_and_given(kind: type[Recipe], values: Settings) -> tuple[Settings, Settings]:
    """A plan may change only the family's defaults. A class that derives from its recipe gives keys as a user does."""
    defaults: Settings = {}
    given: Settings = {}
    for base in reversed(kind.__mro__):
        layer = settings.nested(vars(base).get("defaults", {}))
        if issubclass(_definer(kind, "Planner"), base):
            defaults = settings.merged(defaults, layer)
        else:
            given = settings.merged(given, settings.without_auto(layer, kind.Planner.keys))
    given = settings.merged(given, settings.without_auto(settings.nested(values), kind.Planner.keys))
    rules = (rule for key, rule in settings.implications(kind.Config).items() if key in settings.flat(given))
    return defaults, settings.merged(settings.nested({rule.key: rule.value for rule in rules}), given)
