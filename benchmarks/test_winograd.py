"""ResNet-18's step with Winograd's gradients, beside the same step with torch's.

They serve only CPUs with AVX2 and without AVX-512. To imitate one, set ATEN_CPU_CAPABILITY=avx2, ONEDNN_MAX_CPU_ISA=AVX2
and MKL_ENABLE_INSTRUCTIONS=AVX2.
"""

from unittest import mock

import pytest

from benchmarks import workloads
from benchmarks.timing import fit_rounds, interleave

winograd = pytest.importorskip("polytrain_torch.kernels.winograd")
STEPS, BATCH_SIZE = 2, 8


def test_winograds_gradients_beside_torchs(record):
    if not winograd._CPU_GAINS:
        pytest.skip("needs a CPU with AVX2 alone")
    trainer = workloads.trainer(workloads.resnet18(), "torch")
    steps = fit_rounds(trainer, workloads.data(STEPS, BATCH_SIZE, 96, 96, 3), BATCH_SIZE, STEPS)
    without = mock.patch.object(winograd, "_CPU_GAINS", False)(steps)
    record("ResNet-18 step with Winograd's gradients", "torch's gradients", interleave(steps, without, 15), 1.0)
