"""Segmentation learned from image-level labels."""

from polytrain.families.weak.network import SingleStage
from polytrain.families.weak.recipe import VOCWeak, WeakSegmentation

__all__ = ["SingleStage", "VOCWeak", "WeakSegmentation"]
