"""Starting from weights that came from elsewhere."""

import io
import json
import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from polytrain import PolytrainError, nn
from polytrain.checkpoint import tensors
from polytrain.weights import reading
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
    named = {f"module.{name}": torch.tensor(array) for name, array in source.items()}
    torch.save({"epoch": 3, "state_dict": named}, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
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


def test_arrays_of_every_type_and_shape_come_back_and_the_file_is_plain_safetensors(tmp_path):
    values = np.arange(6).reshape(2, 3).T * (1 + 2j)
    arrays = {
        f"{np.dtype(kind)} {number}": np.asarray(array if np.dtype(kind).kind == "c" else array.real, kind)
        for kind in (np.complex128, np.complex64, np.float16, np.int8, bool)
        for number, array in enumerate(
            [values, values[2, 1], values[:0], values[:, :0], np.resize(values, 2**18)]
        )
    }
    content = b"".join(tensors.to_chunks(arrays))
    found = tensors.read(io.BytesIO(content), len(content))
    (tmp_path / "a").write_bytes(content)
    plain = load_file(tmp_path / "a")
    assert found.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array, strict=True)
        paired = np.stack([array.real, array.imag], -1) if array.dtype == np.complex128 else array
        np.testing.assert_array_equal(plain[name], paired, strict=True)


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"a": 1},
        {"a": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}},
        {"a": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}},
        {"a": {"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]}},
        {"a": {"dtype": "F32", "shape": [2.0], "data_offsets": [0, 8]}},
        {name: {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} for name in "ab"},
    ],
)
def test_file_whose_header_does_not_describe_it_is_refused(tmp_path, header):
    text = json.dumps(header).encode()
    (tmp_path / "a").write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    with pytest.raises(PolytrainError, match="neither a whole safetensors file"):
        reading.read(tmp_path / "a")


def test_torch_tensors_of_types_that_numpy_lacks_are_widened(torch, tmp_path):
    values = torch.tensor([0.5, -2.0])
    saved = {str(kind): values.to(kind) for kind in (torch.bfloat16, torch.float8_e4m3fn, torch.complex128)}
    saved["conjugate"] = values.to(torch.complex64).conj()
    torch.save(saved, tmp_path / "a.pt")
    for source in (tmp_path / "a.pt", saved):
        assert [array.tolist() for array in reading.read(source).arrays.values()] == [[0.5, -2.0]] * 4
