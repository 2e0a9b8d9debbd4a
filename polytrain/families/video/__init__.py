"""Recipes and a network that give each video one class."""

from polytrain.families.video.network import C3D
from polytrain.families.video.recipe import UCF101C3D, Video

__all__ = ["C3D", "UCF101C3D", "Video"]
