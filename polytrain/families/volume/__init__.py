"""Segmentation of volumes."""

from polytrain.families.volume.network import VNet
from polytrain.families.volume.recipe import KneeVNet, Volume

__all__ = ["KneeVNet", "VNet", "Volume"]
