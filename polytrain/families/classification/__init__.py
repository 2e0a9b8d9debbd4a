"""Recipes and a network that give each image one class."""

from polytrain.families.classification.digits import Digits
from polytrain.families.classification.network import Classifier
from polytrain.families.classification.recipe import Classification

__all__ = ["Classification", "Classifier", "Digits"]
