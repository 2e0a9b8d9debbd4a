"""A step of 3×3 convolutions as wide as RetinaNet's heads, with Winograd's gradients and with torch's.

They serve only CPUs with AVX2 and without AVX-512. To imitate one, set ATEN_CPU_CAPABILITY=avx2, ONEDNN_MAX_CPU_ISA=AVX2
and MKL_ENABLE_INSTRUCTIONS=AVX2.
"""

from unittest import mock

import pytest

from benchmarks import workloads
from benchmarks.timing import fit_rounds, interleave
from polytrain import nn

winograd = pytest.importorskip("polytrain_torch.kernels.winograd")
STEPS, BATCH_SIZE = 2, 4


def test_winograds_gradients_beside_torchs(record):
    if not winograd._CPU_GAINS:
        pytest.skip("needs a CPU with AVX2 alone")
    head = [layer for width in (3, 256, 256) for layer in (nn.Conv2d(width, 256, 3, padding=1), nn.ReLU())]
    trainer = workloads.trainer(nn.Sequential(*head, nn.AdaptiveAvgPool2d(1), nn.Flatten()), "torch")
    steps = fit_rounds(trainer, workloads.data(STEPS, BATCH_SIZE, 32, 40, 3), BATCH_SIZE, STEPS)
    without = mock.patch.object(winograd, "_CPU_GAINS", False)(steps)
    record(
        "256-wide convolutions with Winograd's gradients",
        "torch's gradients",
        interleave(steps, without, 15),
        1.0,
    )
