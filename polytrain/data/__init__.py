"""Samples, readers of common file layouts, and wrappers that say how a Trainer reads its data."""

from typing import TYPE_CHECKING

from polytrain.utils.lazy import names_of

if TYPE_CHECKING:
    from polytrain.data import transforms
    from polytrain.data.datasets.annotated_images import BoxedImages, OutlinedImages
    from polytrain.data.datasets.class_folders import ClassFolders
    from polytrain.data.datasets.listed_images import ListedImages
    from polytrain.data.datasets.masked_images import MaskedImages
    from polytrain.data.datasets.videos import Videos
    from polytrain.data.datasets.voc import TaggedImages, VOCSegmentation
    from polytrain.data.datasets.volumes import Volumes
    from polytrain.data.io.images import read_image, read_mask
    from polytrain.data.loading.loader import Loader, Subset
    from polytrain.data.loading.windows import Windows
    from polytrain.data.samples import Sample, Transformed

__all__ = [
    "BoxedImages",
    "ClassFolders",
    "ListedImages",
    "Loader",
    "MaskedImages",
    "OutlinedImages",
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
    "BoxedImages": "datasets.annotated_images",
    "ClassFolders": "datasets.class_folders",
    "Loader": "loading.loader",
    "Subset": "loading.loader",
    "read_image": "io.images",
    "read_mask": "io.images",
    "ListedImages": "datasets.listed_images",
    "MaskedImages": "datasets.masked_images",
    "OutlinedImages": "datasets.annotated_images",
    "Sample": "samples",
    "Transformed": "samples",
    "TaggedImages": "datasets.voc",
    "Videos": "datasets.videos",
    "VOCSegmentation": "datasets.voc",
    "Volumes": "datasets.volumes",
    "Windows": "loading.windows",
}
__getattr__ = names_of(__name__, __all__, _DEFINED_IN)
