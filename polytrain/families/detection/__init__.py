"""Object detection."""

from polytrain.families.detection.network import RetinaNet
from polytrain.families.detection.recipe import Detection, OpenImagesRetinaNet

__all__ = ["Detection", "OpenImagesRetinaNet", "RetinaNet"]
