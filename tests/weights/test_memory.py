"""Loading a checkpoint takes little more memory than its tensors, by the kernel's own count."""

import gc
import re
from pathlib import Path

import numpy as np
import pytest

from polytrain import losses, nn, ops, optim
from tests.support.models import assert_identical, make

pytestmark = pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's /proc")


def peak_extra_bytes(work):
    def read(key):
        return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = read("VmRSS")
    work()
    return read("VmHWM") - before


class OneMatrix(nn.Module):
    def __init__(self):
        self.weight = nn.Parameter(np.broadcast_to(np.float32(0.001), (4096, 4096)))

    def forward(self, x):
        return ops.matmul(x, self.weight)


def test_load_and_resume_take_at_most_1_3_times_the_tensors(backend, tmp_path):
    """One tensor is the worst case, as any copy of it doubles the memory. It is too large for malloc to keep."""
    data = np.ones((2, 4096)), np.ones((2, 4096))

    def trainer(**options):
        return make(backend, OneMatrix(), loss=losses.MSE(), optimizer=optim.SGD(0.1), metrics={}, **options)

    first = trainer(out=tmp_path)
    first.fit(data, steps=1)
    trained = first.weights()
    assert trained["weight"][0, 0] < 0.0009
    size = sum(file.stat().st_size for file in tmp_path.glob("checkpoints/*/*.safetensors"))
    loaded, resumed = trainer(), trainer(out=tmp_path)
    assert peak_extra_bytes(lambda: loaded.load(tmp_path)) < 1.3 * size
    assert peak_extra_bytes(lambda: resumed.fit(data, steps=1, resume=True)) < 1.3 * size
    assert_identical(loaded.weights(), trained)
    assert_identical(resumed.weights(), trained)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_large_tensors_of_every_rank_load_whole(backend, dtype):
    class Large(nn.Module):
        def __init__(self):
            self.row, self.conv = nn.Parameter(np.zeros(1_100_001)), nn.Conv2d(301, 457, 3)

        def forward(self, x):
            return x

    trainer, rng = make(backend, Large()), np.random.default_rng(0)
    given = {
        name: rng.integers(999, size=weight.shape).astype(dtype) for name, weight in trainer.weights().items()
    }
    trainer.load(given)
    assert_identical(trainer.weights(), given)


def test_a_variable_that_was_written_in_pieces_changes_no_earlier_value_and_is_read_without_a_copy():
    tf = pytest.importorskip("tensorflow")
    from polytrain_tf import variables

    first_value = tf.zeros((1024, 1024))
    variable = tf.Variable(first_value)
    variables.write({"w": variable}, {"w": np.ones((1024, 1024))})
    reads = [np.asarray(memoryview(variable.read_value())) for _ in range(2)]
    assert np.shares_memory(*reads) and reads[0].all() and not first_value.numpy().any()
