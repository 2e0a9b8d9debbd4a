"""Recipes and a network that find the objects in an image, each with a box and a class."""

from polytrain.families.detection.network import RetinaNet
from polytrain.families.detection.recipe import Detection, OpenImagesRetinaNet

__all__ = ["Detection", "OpenImagesRetinaNet", "RetinaNet"]
