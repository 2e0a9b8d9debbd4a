"""A hook's averaged weights stand in for the trained ones."""

import numpy as np
from safetensors.numpy import load_file

from polytrain import Hook, hooks
from tests.support.models import assert_close, assert_identical, make, rows


class Mean(Hook):
    """The mean of the weights after each step."""

    def __init__(self, kind):
        self.kind, self.mean = kind, {}

    def after_step(self, state, report):
        for name, array in state.trainer.weights().items():
            self.mean[name] = (self.mean.get(name, 0) * (state.step - 1) + array) / state.step

    def state_dict(self):
        return {"mean": self.kind(self.mean)}

    def load_state_dict(self, saved):
        self.mean = dict(saved["mean"])


def test_average_is_saved_and_returned_while_training_goes_on_from_the_trained_weights(tmp_path):
    plain, seen = make(None, precision="fp64"), []
    for steps in range(1, 5):
        plain.fit(rows(), steps=steps)
        seen.append(plain.weights())
    for steps in (2, 4):
        trainer = make(None, precision="fp64", out=tmp_path, hooks=[hook := Mean(hooks.AveragedWeights)])
        trainer.fit(rows(), steps=steps, resume=True)
    assert_close(
        trainer.weights(), {name: np.mean([weights[name] for weights in seen], 0) for name in seen[0]}, 1e-12
    )
    assert_identical(load_file(tmp_path / "checkpoints/step-00000004/weights.safetensors"), trainer.weights())
    trainer.load(seen[0])
    assert_identical(hook.mean, seen[0])


def test_plain_dict_of_arrays_is_only_state():
    trainers = [make(None, hooks=chosen) for chosen in ([], [Mean(dict)])]
    for trainer in trainers:
        trainer.fit(rows(), steps=3)
    assert_identical(*(trainer.weights() for trainer in trainers))
