"""Recipes and a network that give each voxel of a volume a class."""

from polytrain.families.volume.network import VNet
from polytrain.families.volume.recipe import KneeVNet, Volume

__all__ = ["KneeVNet", "VNet", "Volume"]
