"""Data that is on the GPU already trains as the same numbers do from the host."""

import numpy as np
import pytest

from polytrain import PolytrainError, data, losses
from tests.support.models import Batches, assert_close, assert_identical, make, rows

torch = pytest.importorskip("torch")
DataLoader, TensorDataset = torch.utils.data.DataLoader, torch.utils.data.TensorDataset

pytestmark = pytest.mark.gpu


def tensors(device, dtype=torch.float32, count=24):
    """The values are those that bfloat16 has."""
    x, y = map(torch.tensor, rows(count))
    weights = torch.linspace(0, 2, count).bfloat16()
    return x.bfloat16().to(device, dtype).requires_grad_(), y.to(device), weights.to(device, dtype)


class Refilling:
    """Gives each batch in the same memory."""

    def __init__(self, *parts):
        self.parts = [part.detach() for part in parts]

    def __iter__(self):
        buffers = [torch.empty_like(part[:4]) for part in self.parts]
        for batch in zip(*(part.split(4) for part in self.parts), strict=True):
            yield [buffer.copy_(part) for buffer, part in zip(buffers, batch, strict=True)]


WHOLE = {
    "pair": lambda x, y, w: (x, y),
    "weighted": lambda x, y, w: (x, y, w),
    "rows": lambda x, y, w: (list(x), list(y)),
}
IN_BATCHES = {
    "data set": lambda x, y, w: TensorDataset(x, y, w),
    "samples": lambda x, y, w: list(zip(x, y, strict=True)),
    "dicts": lambda x, y, w: data.Loader(
        [{"x": a, "y": b} for a, b in zip(x, y, strict=True)], inputs="x", targets="y"
    ),
    "collated": lambda x, y, w: data.Loader(TensorDataset(x, y), collate=torch.utils.data.default_collate),
    "stream": lambda x, y, w: data.Loader(Batches(zip(x, y, strict=True)), batched=False),
    "loader": lambda x, y, w: DataLoader(TensorDataset(x, y, w), 4),
    "refilling": lambda x, y, w: Refilling(x, y),
    "labels on the host": lambda x, y, w: Refilling(x, y.cpu()),
}


def run(form, parts, backend, device, **options):
    trainer, given = make(backend, device=device, accumulate=2), (WHOLE | IN_BATCHES)[form](*parts)
    is_loader = isinstance(given, (DataLoader, Refilling))
    trainer.fit(given, val=given, epochs=1, **({} if is_loader else {"batch_size": 8}), **options)
    return trainer.weights() | trainer.evaluate(given)


@pytest.mark.parametrize(
    ("form", "device"),
    [(form, "cpu") for form in (*WHOLE, "data set", "stream", "refilling")]
    + [(form, "cuda") for form in ("pair", *IN_BATCHES)],
)
def test_each_form_gives_the_hosts_numbers(gpu, form, device):
    on_host = [part.detach() for part in tensors("cpu")]
    assert_identical(
        run(form, tensors(gpu, torch.bfloat16), "torch", device), run(form, on_host, "torch", device)
    )


@pytest.mark.parametrize("form", ["weighted", "refilling"])
def test_tensorflow_takes_them(gpu, form):
    pytest.importorskip("tensorflow")
    assert_close(run(form, tensors(gpu), "tf", "cpu"), run(form, tensors(gpu), "torch", "cpu"), 1e-5)


def test_class_weights_are_found_on_the_device(gpu):
    found = [run("refilling", tensors(at), "torch", gpu, class_weight={0: 3.0}) for at in (gpu, "cpu")]
    assert_identical(*found)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        *((form, {}) for form in ("collated", "stream", "loader", "labels on the host")),
        ("data set", {"compile": "cuda-graphs"}),
        ("refilling", {"accumulate": "auto"}),
    ],
    ids=str,
)
def test_steps_do_not_wait(simulator, form, options):
    def waits(epochs):
        trainer, given = make("torch", device="cuda", **options), IN_BATCHES[form](*parts)
        simulator.clear_counts()
        is_loader = isinstance(given, (DataLoader, Refilling))
        trainer.fit(given, epochs=epochs, log_every=1000, **({} if is_loader else {"batch_size": 4}))
        return simulator.waits.copy()

    parts = tensors("cuda")
    waits(1)  # constants are sent once
    assert waits(3) == waits(2)


@pytest.mark.parametrize(("place", "message"), [(1, "the label 7"), (2, "sample weights hold -7")])
def test_later_batches_are_checked(gpu, place, message):
    parts = [part.detach() for part in tensors(gpu)]
    parts[place][13] = 7 if place == 1 else -7
    # This loss has no kernel that would assert on the device first.
    with pytest.raises(PolytrainError, match=message):
        make("torch", device=gpu, loss=Lenient()).fit(Refilling(*parts), epochs=3, log_every=1)


class Lenient(losses.CrossEntropy):
    def sums(self, outputs, targets, sample_weight=None):
        return super().sums(outputs, targets % 3, sample_weight)


class Shuffling:
    def __init__(self, x, y):
        self.x, self.y, self.order = x.detach(), y, torch.arange(len(x), device=x.device)

    def __iter__(self):
        self.order = self.order.roll(5)
        return ((self.x[rows], self.y[rows]) for rows in self.order.split(4))


@pytest.mark.parametrize("stop", [6, 8])
def test_resume_finds_its_place(gpu, tmp_path, stop):
    def fit(steps, out):
        trainer, loader = make("torch", device=gpu, out=out), Shuffling(*tensors(gpu)[:2])
        trainer.fit(loader, steps=steps, resume=out is not None)
        assert loader.order.is_cuda
        return trainer.weights()

    fit(stop, tmp_path)
    assert_identical(fit(15, tmp_path), fit(15, None))


def test_batches_are_cut_when_memory_runs_out(gpu):
    def fit(device):
        trainer = make("torch", device=gpu, accumulate="auto")
        trainer.program.auto_accumulate.size = 3
        trainer.fit(Refilling(*tensors(device)), epochs=1)
        return trainer.weights()

    assert_identical(fit(gpu), fit("cpu"))


def test_model_that_changes_its_inputs_leaves_the_users_alone(gpu):
    x, y, _ = (part.detach() for part in tensors(gpu))
    model = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Linear(6, 3))
    make("torch", model, device=gpu).fit(data.Loader([(x, y)], batched=True), epochs=2)
    assert (x < 0).any()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_predict_export_and_load_take_them(gpu, device, tmp_path):
    trainer, x = make("torch", device=device), tensors(gpu, torch.bfloat16)[0]
    expected = trainer.predict(x.detach().float().cpu().numpy(), batch_size=8)
    for given in (x, list(x), TensorDataset(x), DataLoader(x, 8), iter(x.split(8))):
        is_loader = not isinstance(given, (torch.Tensor, list, TensorDataset))
        np.testing.assert_allclose(
            trainer.predict(given, batch_size=None if is_loader else 8), expected, atol=1e-3
        )
    trainer.export("safetensors", tmp_path / "model.safetensors", example=x)
    ones = {name: torch.ones(array.shape, device=gpu).bfloat16() for name, array in trainer.weights().items()}
    trainer.load({name: tensor.requires_grad_() for name, tensor in ones.items()})
    assert all((array == 1).all() for array in trainer.weights().values())
