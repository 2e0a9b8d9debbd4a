"""Every random draw of a run, as a pure function of its seed. Changing one changes users' results."""

import zlib

import numpy as np

_WEIGHTS, _ORDER, _SAMPLE, _GLOBALS, _STEP = range(5)
EVALUATION = 2**32 - 1
"""In place of an epoch, so that data that is made of random numbers is not evaluated on its training samples."""
_MASK = 2**64 - 1


def weights_rng(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, _WEIGHTS, zlib.crc32(name.encode())])


def order_rng(seed: int, epoch: int) -> np.random.Generator:
    return np.random.default_rng([seed, _ORDER, epoch])


def sample_rng(seed: int, epoch: int, position: int) -> np.random.Generator:
    return np.random.default_rng([seed, _SAMPLE, epoch, position])


def globals_seed(seed: int, epoch: int, position: int) -> int:
    """For the global generators, while one sample is read."""
    return _mixed(seed, epoch, position, _GLOBALS, _SAMPLE)


def step_seed(seed: int, step: int, rank: int) -> int:
    """For the global generators of Python and NumPy, while one step is taken."""
    return _mixed(seed, step, rank, _GLOBALS, _STEP)


def model_seed(seed: int, step: int, micro_batch: int, replica: int) -> int:
    """For random layers."""
    return _mixed(seed, step, micro_batch, replica)


def _mixed(*parts: int) -> int:
    """A 63-bit seed. Mixed by hand, as a SeedSequence costs a tenth of a small step."""
    mixed = 0
    for part in parts:
        mixed = ((mixed ^ part) + 0x9E3779B97F4A7C15) * 0xBF58476D1CE4E5B9 & _MASK
        mixed ^= mixed >> 31
    return mixed >> 1
