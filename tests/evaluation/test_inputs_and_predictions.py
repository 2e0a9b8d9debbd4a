"""Lists as several inputs or as rows, and the grouping of what `predict` returns."""

import numpy as np
import pytest

from polytrain import Trainer, losses, nn, optim
from tests.support.models import assert_identical, make, mlp, rows


class Joining(nn.Module):
    def __init__(self):
        self.first, self.second = nn.Linear(6, 3), nn.Linear(6, 3)

    def forward(self, inputs):
        first, second = inputs
        return self.first(first) + self.second(second)


@pytest.mark.parametrize("count", [8, 2], ids=["lengths tell", "only the model tells"])
def test_list_of_arrays_is_several_inputs(backend, count):
    (a, y), (b, _) = rows(count), rows(count, 1)
    listed, paired = make(backend, Joining()), make(backend, Joining())
    listed.fit(([a, b], y), epochs=2)
    paired.fit(((a, b), y), epochs=2)
    assert_identical(listed.weights(), paired.weights())
    np.testing.assert_array_equal(listed.predict([a, b]), paired.predict((a, b)))


@pytest.mark.parametrize("count", [8, 6], ids=["lengths tell", "only the model tells"])
def test_list_of_rows_is_still_one_input(backend, count):
    x, y = rows(count)
    listed, stacked = make(backend, mlp()), make(backend, mlp())
    listed.fit((list(x), y), epochs=2)
    stacked.fit((x, y), epochs=2)
    assert_identical(listed.weights(), stacked.weights())
    np.testing.assert_array_equal(listed.predict(list(x)), stacked.predict(x))


def test_keras_model_takes_the_list_that_its_fit_takes():
    pytest.importorskip("tensorflow")
    import keras

    first, second = keras.Input((6,)), keras.Input((2,))
    model = keras.Model([first, second], keras.layers.Dense(1)(keras.layers.Concatenate()([first, second])))
    x = rows(8)[0].astype("float32")
    inputs, targets, start = [x, x[:, :2]], x[:, :1], model.get_weights()
    Trainer(model, loss=losses.MSE(), optimizer=optim.SGD(0.1), progress=False).fit((inputs, targets), epochs=1)
    found = model.get_weights()
    model.set_weights(start)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(inputs, targets, verbose=0)
    np.testing.assert_allclose(found[0], model.get_weights()[0], atol=1e-6)


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_detectors_results_stay_one_for_each_image(torch, batch_size, as_list):
    class Detector(torch.nn.Module):
        def forward(self, images):
            return [{"bright": torch.nonzero(image > 0.5), "level": image.mean()} for image in images]

    images = torch.rand(7, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    collate = (lambda samples: (samples, None)) if as_list else None
    found = Trainer(Detector()).predict(torch.utils.data.DataLoader(images, batch_size, collate_fn=collate))
    for predicted, expected in zip(found, Detector()(images), strict=True):
        assert_identical(predicted, {key: value.numpy() for key, value in expected.items()})


@pytest.mark.parametrize("batch_size", [2, 3])
def test_several_outputs_are_joined_along_their_rows(torch, batch_size):
    model, x = torch.nn.GRU(4, 5, num_layers=2, batch_first=True), torch.rand(7, 3, 4)
    for predicted, expected in zip(
        Trainer(model).predict(x, batch_size=batch_size), model.cpu()(x), strict=True
    ):
        np.testing.assert_allclose(predicted, expected.detach(), atol=1e-6)
