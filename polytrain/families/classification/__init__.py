"""Image classification."""

from polytrain.families.classification.digits import Digits
from polytrain.families.classification.network import Classifier
from polytrain.families.classification.recipe import Classification

__all__ = ["Classification", "Classifier", "Digits"]
