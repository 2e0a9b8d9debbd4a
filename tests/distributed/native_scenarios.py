"""Runs of native models whose replicas do unequal things, and which must still give one device's numbers."""

import numpy as np

from polytrain import optim
from tests.support.models import make, rows


def _sorted_rows():
    """In some batches the replicas take different branches, and in others one branch is taken by none."""
    x, y = rows(18)
    x[:, 0] = np.repeat([1, 1, 1, 1, -1, 1, -1, -1, -1], 2)
    return x, y


def branches_that_depend_on_the_data(backend, strategy, folder):
    start = np.random.default_rng(0).normal(size=(2, 6, 3))
    if backend == "torch":
        import torch

        class Experts(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.experts = torch.nn.ParameterList(map(torch.tensor, start))

            def forward(self, x):
                return torch.stack([row @ self.experts[int(row[0] > 0)] for row in x])

        model, options = Experts(), {}
    else:
        import tensorflow as tf

        class Module(tf.Module):
            def __init__(self):
                self.experts = list(map(tf.Variable, start))

            def __call__(self, x):
                return tf.stack([tf.tensordot(row, self.experts[int(row[0] > 0)], 1) for row in x])

        model, options = Module(), {"compile": False}
    trainer = make(backend, model, strategy=strategy, precision="fp64", optimizer=optim.AdamW(0.05), **options)
    trainer.fit(_sorted_rows(), epochs=1, batch_size=6, shuffle=False)
    return trainer.weights()


def own_parameters_of_a_loss_or_masks_and_a_second_fit_with_more_to_train(backend, strategy, folder):
    if backend == "torch":
        import torch

        from tests.native.test_random_torch_runs import Uncertain

        torch.manual_seed(0)
        model, loss = torch.nn.Sequential(torch.nn.Linear(6, 4), torch.nn.Linear(4, 3)), Uncertain()
        optimizer = torch.optim.Adam([*model.parameters(), *loss.parameters()], 0.05)
        data, set_trainable = (rows(13)[0], rows(13)[0][:, :3]), model[1].requires_grad_
    else:
        import keras

        from tests.native.test_keras_state import padded

        keras.utils.set_random_seed(0)
        head = keras.layers.Dense(3, dtype="float64")
        embedding = keras.layers.Embedding(7, 4, mask_zero=True, dtype="float64")
        model = keras.Sequential([keras.Input((5,), dtype="int64"), embedding, head])
        loss, optimizer = keras.losses.SparseCategoricalCrossentropy(True), keras.optimizers.Adam(0.05)
        data, set_trainable = padded(13), lambda trainable: setattr(head, "trainable", trainable)
    trainer = make(
        backend, model, strategy=strategy, precision="fp64", loss=loss, optimizer=optimizer, metrics={}
    )
    for epochs in (1, 2):
        set_trainable(epochs == 2)
        result = trainer.fit(data, val=data, epochs=epochs, batch_size=7)
    return trainer.weights() | {"val/loss": result.metrics["val/loss"]}


SCENARIOS = [
    branches_that_depend_on_the_data,
    own_parameters_of_a_loss_or_masks_and_a_second_fit_with_more_to_train,
]
