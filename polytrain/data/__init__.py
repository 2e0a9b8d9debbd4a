"""Data sets, readers of file formats, and augmentation."""

from polytrain.data import transforms
from polytrain.data.boxed_images import BoxedImages
from polytrain.data.class_folders import ClassFolders
from polytrain.data.datasets import Loader, Subset
from polytrain.data.files import read_image, read_mask
from polytrain.data.samples import Sample, Transformed
from polytrain.data.voc import VOCSegmentation

__all__ = [
    "BoxedImages",
    "ClassFolders",
    "Loader",
    "Sample",
    "Subset",
    "Transformed",
    "VOCSegmentation",
    "read_image",
    "read_mask",
    "transforms",
]
