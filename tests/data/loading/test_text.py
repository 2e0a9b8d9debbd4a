"""A column of text is used, or refused by its name, unless nothing reads it."""

import numpy as np
import pytest

from polytrain import PolytrainError, Trainer, losses, optim
from tests.support.models import Batches

COLOURS = ["red", "blue", "blue", "red"]
SIZES = np.float32([[0.1], [0.2], [0.3], [0.4]])
TARGETS = np.float32([[1], [0], [0], [1]])
FORMS = {
    "arrays": lambda: ({"colour": np.array(COLOURS), "size": SIZES}, TARGETS),
    "samples": lambda: [({"colour": c, "size": s}, t) for c, s, t in zip(COLOURS, SIZES, TARGETS, strict=True)],
    "batches": lambda: Batches([({"colour": COLOURS, "size": SIZES}, TARGETS)]),
}


@pytest.fixture
def table():
    tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")
    if keras.backend.backend() != "tensorflow":
        pytest.skip("Keras runs on torch")

    class Table(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = keras.layers.Dense(1, kernel_initializer="zeros")
            self.compile(keras.optimizers.SGD(0.2), "mse")

        def call(self, row):
            parts = [
                tf.cast(v == "red", "float32")[:, None] if v.dtype == tf.string else v
                for _, v in sorted(row.items())
            ]
            return self.head(tf.concat(parts, 1))

    return Table


@pytest.mark.parametrize("form", FORMS)
def test_keras_model_trains_on_text_as_in_keras(table, form, tmp_path):
    theirs, ours = table(), table()
    for _ in range(3):
        theirs.train_on_batch(
            {"colour": pytest.importorskip("tensorflow").constant(COLOURS), "size": SIZES}, TARGETS
        )
    for epochs in (1, 3):
        trainer = Trainer(ours, out=tmp_path, progress=False)
        trainer.fit(FORMS[form](), val=FORMS[form](), epochs=epochs, resume=True)
    np.testing.assert_allclose(ours.head.kernel, theirs.head.kernel, atol=1e-6)
    assert trainer.predict(FORMS[form]()[0] if form == "arrays" else FORMS[form]()).shape == (4, 1)


def test_xla_refuses_text(table):
    with pytest.raises(PolytrainError, match="'colour'"):
        Trainer(table(), compile=True).fit(FORMS["batches"](), epochs=1)


def fit(torch, forward, form="batches", **options):
    model = type("Model", (torch.nn.Module,), {"forward": forward})()
    model.head = torch.nn.Linear(1, 1)
    return Trainer(model, loss=losses.MSE(), optimizer=optim.SGD(0.1), progress=False, **options).fit(
        FORMS[form](), epochs=1
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, row: self.head(row["size"]) * len(row["colour"]),
        lambda self, row: self.head(row["size"]) * len(row.get("colour", "?")),
        lambda self, row: self.head(row["size"]) * ("colour" in row),
        lambda self, row: self.head(row["size"]) * len([*row.values()]),
        lambda self, size, colour=None: self.head(size),
        lambda self, **row: self.head(row["size"]),
    ],
)
def test_torch_model_that_looks_for_text_is_refused(torch, forward, form):
    with pytest.raises(PolytrainError, match="text under 'colour'"):
        fit(torch, forward, form)


def test_text_that_nothing_reads_is_no_obstacle(torch, backend):
    for form in FORMS if backend == "torch" else ["batches"]:
        assert fit(torch, lambda self, row: self.head(row["size"]), form, backend=backend).step == 1
