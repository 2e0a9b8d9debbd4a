"""Keras's losses, its `add_loss` and a model's `compute_loss` see the whole batch."""

import subprocess
import sys

import pytest

from tests.distributed.engines import run_on
from tests.support.places import REPOSITORY, environment

tf = pytest.importorskip("tensorflow")

from tensorflow.python.ops import gen_random_ops, random_ops  # noqa: E402

from tests.native import coupled_keras  # noqa: E402


@pytest.mark.parametrize("name", coupled_keras.MODELS)
def test_a_split_step_is_that_of_kerass_fit(name):
    coupled_keras.check(name)


def test_a_loss_may_read_what_an_unsplit_pass_left_in_an_attribute():
    coupled_keras.check("attribute", accumulate=1)


def test_the_second_pass_drops_what_the_first_did():
    class Dropping(tf.Module):
        def __init__(self):
            self.weight = tf.Variable(tf.random.normal((16, 1)))

        def __call__(self, x):
            return tf.nn.dropout(x, 0.5) @ self.weight

    coupled_keras.check_keras_dropout()
    coupled_keras.check_dropout(module := Dropping(), lambda: module.weight)


def _on_replicas(backend, strategy, folder):
    from polytrain import Device
    from polytrain_tf.strategies.mirrored import _first_devices

    _first_devices(Device("cpu"), 2)
    for name in ("attribute", "loss object", "masked"):
        coupled_keras.check(name, strategy=strategy, accumulate=2)
    # The replicas have entered and left polytrain's stand-ins in turns.
    assert random_ops.gen_random_ops is gen_random_ops


@pytest.mark.slow
def test_so_is_one_on_replicas(tmp_path):
    run_on("mirrored", 2, _on_replicas, tmp_path)


@pytest.mark.slow
def test_so_is_one_on_torch(torch):
    command = [sys.executable, "-m", "tests.native.coupled_keras"]
    subprocess.run(command, check=True, cwd=REPOSITORY, env=environment() | {"KERAS_BACKEND": "torch"})
