"""Stands in for OpenCV where that is missing, as it is too large to carry along. It only prepares made-up images."""

import numpy as np

INTER_AREA = INTER_LINEAR = None


def setNumThreads(count):
    pass


def resize(image, size, interpolation):
    rows, columns = (np.arange(new) * old // new for new, old in zip(size[::-1], image.shape, strict=False))
    return image[rows][:, columns]


def flip(image, axis):
    return np.flip(image, axis).copy()


def mean(image):
    return tuple(image.mean((0, 1)))


def transform(image, matrix):
    mixed = image @ matrix[:, :-1].T + matrix[:, -1]
    return (mixed.round().clip(0, 255) if image.dtype == np.uint8 else mixed).astype(image.dtype)
