"""NIfTI volumes, read in one orientation whatever their files' own, and written back in that."""

import gzip
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from polytrain.data.io.libraries import library
from polytrain.errors import DamagedFile, PolytrainError
from polytrain.storage.paths import AnyPath

SUFFIXES = (".nii", ".nii.gz")
MOST_VOXELS = 2**30

_RAS = np.array([[0, 1], [1, 1], [2, 1]])
_DESCRIPTION = b"polytrain predict"


class NiftiVolume(NamedTuple):
    voxels: np.ndarray
    """float32, with the axes right, anterior, superior and channel."""
    spacing: np.ndarray
    affine: np.ndarray
    """The file's own, as is `shape`."""
    shape: tuple[int, ...]


@contextmanager
def _opened(file: AnyPath) -> Iterator[Any]:
    """Only the header is read, until the voxels are asked for."""
    nibabel = library("nibabel")
    nibabel.imageglobals.logger.setLevel("CRITICAL")
    faults = (OSError, EOFError, ValueError, TypeError, OverflowError, zlib.error, nibabel.OrientationError)
    try:
        with file.streaming() as stored:
            is_packed = stored.read(2) == b"\x1f\x8b"
            stored.seek(0)
            stream = gzip.GzipFile(fileobj=stored) if is_packed else stored
            kind = nibabel.Nifti2Image if stream.read(8)[4:7] == b"n+2" else nibabel.Nifti1Image
            stream.seek(0)
            image = kind.from_file_map(kind.make_file_map({"image": stream}), mmap=False)
            if math.prod(image.shape) > MOST_VOXELS:
                raise PolytrainError(f"{file} is over {MOST_VOXELS:,} voxels, the limit for a volume. Crop it.")
            yield image
    except (*faults, nibabel.spatialimages.HeaderDataError, nibabel.wrapstruct.WrapStructError) as error:
        raise DamagedFile(file, getattr(error, "strerror", None) or "it is damaged, or is not NIfTI") from None


def first_slice(file: AnyPath) -> bytes:
    """The first slice that the file stores, in which most volumes differ already."""
    with _opened(file) as image:
        return np.asarray(image.dataobj[:, :, :1] if image.ndim > 2 else image.dataobj, np.float32).tobytes()


def read_volume(file: AnyPath) -> NiftiVolume:
    nibabel = library("nibabel")
    with _opened(file) as image:
        shape, orientation = (*image.shape, 1, 1)[:3], nibabel.io_orientation(image.affine)
        voxels = nibabel.apply_orientation(image.get_fdata(dtype=np.float32).reshape(*shape, -1), orientation)
    spacing = np.linalg.norm(image.affine[:3, :3], axis=0)[np.argsort(orientation[:, 0])]
    voxels = np.nan_to_num(np.ascontiguousarray(voxels), posinf=0, neginf=0)
    return NiftiVolume(voxels, spacing, image.affine, shape)


def read_modalities(files: Sequence[AnyPath]) -> NiftiVolume:
    """As the channels of one volume."""
    first, *others = map(read_volume, files)
    for volume, file in zip(others, files[1:], strict=True):
        require_same_grid(first, volume, (files[0], file))
    return first._replace(voxels=np.concatenate([part.voxels for part in (first, *others)], -1))


def require_same_grid(a: NiftiVolume, b: NiftiVolume, files: tuple[AnyPath, AnyPath]) -> None:
    advice = "Resample it onto the image's grid (labels by nearest neighbour), or export both again."
    if a.shape != b.shape:
        raise PolytrainError(f"{files[1]} has the shape {b.shape}, but {files[0]} has {a.shape}. {advice}")
    if not np.allclose(a.affine, b.affine, atol=1e-3, rtol=1e-5):
        raise PolytrainError(f"{files[1]} has another affine than {files[0]}, so it lies elsewhere. {advice}")


def write_volume(path: Path, voxels: np.ndarray, affine: np.ndarray, description: bytes = _DESCRIPTION) -> None:
    """`voxels` are in the orientation that `read_volume` gives."""
    nibabel = library("nibabel")
    orientation = nibabel.orientations.ornt_transform(_RAS, nibabel.io_orientation(affine))
    image = nibabel.Nifti1Image(nibabel.apply_orientation(voxels, orientation), affine)
    image.header["descrip"] = description
    nibabel.save(image, path)


def is_prediction(path: Path) -> bool:
    try:
        with _opened(AnyPath.of(path)) as image:
            return image.header["descrip"] == _DESCRIPTION
    except Exception:  # whatever it is, it is not ours
        return False
