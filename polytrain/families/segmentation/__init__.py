"""Recipes and a network that give each pixel of an image a class."""

from polytrain.families.segmentation.network import DeepLabV3
from polytrain.families.segmentation.recipe import Segmentation, VOCDeepLabV3

__all__ = ["DeepLabV3", "Segmentation", "VOCDeepLabV3"]
