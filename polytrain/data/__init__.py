"""Data sets, readers of file formats, and augmentation."""

from typing import TYPE_CHECKING

from polytrain.lazy import names_of

if TYPE_CHECKING:
    from polytrain.data import transforms
    from polytrain.data.boxed_images import BoxedImages
    from polytrain.data.class_folders import ClassFolders
    from polytrain.data.datasets import Loader, Subset
    from polytrain.data.files import read_image, read_mask
    from polytrain.data.listed_images import ListedImages
    from polytrain.data.masked_images import MaskedImages
    from polytrain.data.samples import Sample, Transformed
    from polytrain.data.tagged_images import TaggedImages
    from polytrain.data.videos import Videos
    from polytrain.data.voc import VOCSegmentation
    from polytrain.data.volumes import Volumes
    from polytrain.data.windows import Windows

__all__ = [
    "BoxedImages",
    "ClassFolders",
    "ListedImages",
    "Loader",
    "MaskedImages",
    "Sample",
    "Subset",
    "TaggedImages",
    "Transformed",
    "VOCSegmentation",
    "Videos",
    "Volumes",
    "Windows",
    "read_image",
    "read_mask",
    "transforms",
]

_DEFINED_IN = {
    "BoxedImages": "boxed_images",
    "ClassFolders": "class_folders",
    "Loader": "datasets",
    "Subset": "datasets",
    "read_image": "files",
    "read_mask": "files",
    "ListedImages": "listed_images",
    "MaskedImages": "masked_images",
    "Sample": "samples",
    "Transformed": "samples",
    "TaggedImages": "tagged_images",
    "Videos": "videos",
    "VOCSegmentation": "voc",
    "Volumes": "volumes",
    "Windows": "windows",
}
__getattr__ = names_of(__name__, __all__, _DEFINED_IN)
