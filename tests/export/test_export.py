"""An exported file gives the run's own outputs, without polytrain and at another batch size."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from polytrain import PolytrainError, Trainer, metrics
from polytrain.families.assembly import Training
from polytrain.utils import tree
from tests.support.models import assert_close, assert_identical, make, rows
from tests.support.recipes import SMALL_RECIPES, small_recipe

pytestmark = pytest.mark.usefixtures("private_cache")


def run_onnx(path, inputs):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    outputs = dict(
        zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True)
    )
    return outputs, json.loads(session.get_modelmeta().custom_metadata_map["polytrain"])


def run_saved_model(path, inputs):
    loaded = pytest.importorskip("tensorflow").saved_model.load(str(path))
    outputs = {name: output.numpy() for name, output in loaded.signatures["serving_default"](**inputs).items()}
    return outputs, json.loads((path / "assets.extra/polytrain.json").read_text())


def run_litert(path, inputs):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(str(path))
    flat = pytest.importorskip("tensorflow.lite.tools.flatbuffer_utils").read_model(str(path))
    (facts,) = (flat.buffers[entry.buffer].data for entry in flat.metadata if entry.name == b"polytrain")
    return interpreter.get_signature_runner()(**inputs), json.loads(bytes(facts))


@pytest.mark.parametrize(
    ("trained_on", "format", "run"),
    [
        ("tf", "onnx", run_onnx),
        ("torch", "savedmodel", run_saved_model),
        pytest.param("torch", "tflite", run_litert, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    "name", [name if name == "digits" else pytest.param(name, marks=pytest.mark.slow) for name in SMALL_RECIPES]
)
@pytest.mark.sampled("digits-*", "detection-*", "video-torch-*")
def test_run_of_either_backend_exports_to_the_others_format(
    both_backends, cli, tmp_path, name, trained_on, format, run
):
    # Three steps take far less time than tracing them would.
    short = {"steps": 3, "batch_size": 4, "compile": False if trained_on == "tf" else None}
    recipe = small_recipe(name, backend=trained_on, data__synthetic=8, eval__enabled=False, **short)
    Training(recipe).run("run")
    cli(
        "export",
        "run",
        "--format",
        format,
        "--out",
        "model",
        *(["--size", 40, 56] if name == "segmentation" else []),
    )
    shown = recipe.predictor.example((40, 56) if name == "segmentation" else None)
    inputs = (
        np.random.default_rng(0)
        .uniform(0, 255 if shown.dtype == np.uint8 else 1, (3, *shown.shape))
        .astype(shown.dtype)
    )
    found, facts = run(tmp_path / "model", {"input": inputs})
    expected = Trainer.from_run("run").predict(inputs)
    expected = dict(zip(tree.names(expected, "output"), tree.leaves(expected), strict=True))
    if name == "detection":
        # Candidates of nearly equal score may change places.
        assert expected["boxes"].max() > 10
        found, expected = (
            outputs | {key: np.sort(outputs[key], 1) / 10 for key in ("boxes", "labels")}
            for outputs in (found, expected)
        )
    assert_close(found, expected, 1e-4)
    assert facts["classes"] == recipe.classes and facts["preprocessing"]
    assert facts["inputs"] == {"input": {"dtype": shown.dtype.name, "shape": [None, *shown.shape]}}


def test_safetensors_hold_the_weights_and_the_classes(backend, tmp_path):
    trainer = make(backend, metrics={"m": metrics.ConfusionMatrix(["a", "b", "c"])})
    trainer.fit(rows(), steps=1)
    trainer.export("safetensors", tmp_path / "model.safetensors", preprocessing="none")
    with safe_open(tmp_path / "model.safetensors", "numpy") as file:
        assert_identical(load_file(tmp_path / "model.safetensors"), trainer.weights())
        facts = json.loads(file.metadata()["polytrain"])
    assert (facts["classes"], facts["preprocessing"]) == (["a", "b", "c"], "none")


def test_native_model_exports_to_its_frameworks_format(backend, tmp_path):
    if backend == "torch":
        pytest.importorskip("onnxscript")
        model, (trained, other), run = (
            pytest.importorskip("torch").nn.Linear(6, 3),
            ("onnx", "savedmodel"),
            run_onnx,
        )
    else:
        from tests.native.keras_runs import keras_model

        model, (trained, other), run = keras_model(0.5), ("savedmodel", "onnx"), run_saved_model
    trainer, x = make(backend, model), rows(5)[0].astype(np.float32)
    trainer.fit(rows(), steps=2)
    for _ in range(2):
        trainer.export(trained, tmp_path / "model")
    assert_close(run(tmp_path / "model", {"input": x})[0], {"output": trainer.predict(x)}, 1e-5)
    if backend == "tf":
        with pytest.raises(PolytrainError, match="Choose another format"):
            trainer.export(other, tmp_path / "other")


def test_export_replaces_no_folder_of_the_users(backend, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(PolytrainError, match="holds other files"):
        make(backend).export("savedmodel", tmp_path, example=rows()[0])
    with pytest.raises(PolytrainError, match="Pass one as example"):
        make(backend).export("onnx", tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_graph_that_onnxruntime_cannot_run_is_checked_all_the_same(torch, tmp_path, monkeypatch):
    pytest.importorskip("onnx")
    trainer = make("torch", torch.nn.Conv1d(2, 2, 2), precision="fp64")
    trainer.export("onnx", tmp_path / "a.onnx", example=np.ones((2, 2, 4)))
    monkeypatch.setattr(trainer.strategy, "predict_step", lambda inputs, phase: [np.full((2, 2, 3), 9.0)])
    with pytest.raises(PolytrainError, match="not written"):
        trainer.export("onnx", tmp_path / "b.onnx", example=np.ones((2, 2, 4)))
