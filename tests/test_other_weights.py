"""Starting from weights that came from elsewhere."""

import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from polytrain import PolytrainError, nn
from tests.support.models import assert_close, assert_identical, convnet, images, make


@pytest.fixture
def source(backend):
    return {
        name: np.array(array, order="C") for name, array in make(backend, convnet(), seed=7).weights().items()
    }


def test_run_checkpoint_file_and_dict_load_alike(backend, tmp_path):
    trained = make(backend, convnet(), out=tmp_path)
    trained.fit(images(), steps=2)
    checkpoint = tmp_path / "checkpoints/step-00000002"
    for place in (tmp_path, str(checkpoint), checkpoint / "weights.safetensors", trained.weights()):
        trainer = make(backend, convnet())
        assert str(trainer.load(place)) == "8 loaded"
        assert_identical(trainer.weights(), trained.weights())


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_checkpoint_of_a_wrapped_model_loads(backend, torch, source, tmp_path, zipped):
    weights = {f"module.{name}": torch.tensor(array) for name, array in source.items()}
    torch.save({"epoch": 3, "state_dict": weights}, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    trainer = make(backend, convnet())
    with pytest.raises(PolytrainError, match=r"No weight of .* fits.*module\.0\.weight.*strip_prefix"):
        trainer.load(tmp_path / "a.pth", strict=False)
    trainer.load(tmp_path / "a.pth", strip_prefix="module.")
    assert_identical(trainer.weights(), source)


def test_bfloat16_file_loads(backend, torch, source, tmp_path):
    from safetensors.torch import save_file as save_torch

    halved = {name: torch.tensor(array).bfloat16() for name, array in source.items()}
    save_torch(halved, tmp_path / "a.safetensors")
    trainer = make(backend, convnet())
    trainer.load(tmp_path / "a.safetensors")
    assert_close(trainer.weights(), {name: tensor.float().numpy() for name, tensor in halved.items()}, 0)


def test_loading_never_runs_code(backend, torch, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"0.weight": Payload()}, tmp_path / "a.pt")
    with pytest.raises(PolytrainError, match="could run code"):
        make(backend).load(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_partial_load_reports_each_kind_and_a_strict_one_changes_nothing(backend, source, tmp_path):
    save_file(source | {"6.bias": np.zeros(5), "extra": np.zeros(1)}, tmp_path / "a.safetensors")
    trainer = make(backend, nn.ModuleDict({"body": convnet(), "head": nn.Linear(3, 1, bias=False)}))
    start = trainer.weights()
    with pytest.raises(PolytrainError, match=r"body\.6\.bias \(\(5,\) for \(3,\)\).*strict=False"):
        trainer.load(tmp_path / "a.safetensors", add_prefix="body.")
    assert_identical(trainer.weights(), start)
    report = trainer.load(tmp_path / "a.safetensors", strict=False, add_prefix="body.")
    assert (report.missing, report.unexpected, report.mismatched) == (
        ["head.weight"],
        ["body.extra"],
        {"body.6.bias": ((5,), (3,))},
    )
    assert_identical(
        trainer.weights(), start | {f"body.{name}": source[name] for name in source if name != "6.bias"}
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [("none.safetensors", "does not exist"), ("text.safetensors", "neither"), ("", "holds no checkpoint")],
)
def test_bad_source_is_named(backend, tmp_path, name, message):
    (tmp_path / "text.safetensors").write_text("version https://git-lfs")
    with pytest.raises(PolytrainError, match=message):
        make(backend).load(tmp_path / name)
