"""Recipes and a network that learn segmentation from nothing but the classes in each image."""

from polytrain.families.weak.network import SingleStage
from polytrain.families.weak.recipe import VOCWeak, WeakSegmentation

__all__ = ["SingleStage", "VOCWeak", "WeakSegmentation"]
