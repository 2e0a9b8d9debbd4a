"""TensorFlow beside GPUs. Its real context is told of GPUs that are not there, and is never started."""

import os
from unittest import mock

import numpy as np
import pytest

from polytrain import Device, PolytrainError, Trainer, backends
from polytrain.distributed import cluster
from polytrain.distributed.environments import JobEnvironment
from tests.support.models import assert_close
from tests.support.places import python

tf = pytest.importorskip("tensorflow")
from tensorflow.python.eager import context  # noqa: E402

from polytrain_tf import devices, quiet, speed  # noqa: E402
from polytrain_tf.devices import GROWTH_VARIABLE  # noqa: E402
from polytrain_tf.strategies import mirrored, multi_worker  # noqa: E402

TORCHRUN = {
    "TORCHELASTIC_RUN_ID": "job",
    "RANK": "2",
    "LOCAL_RANK": "2",
    "WORLD_SIZE": "4",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "1",
}


@pytest.fixture
def gpus(monkeypatch):
    names = [b"/physical_device:CPU:0", *(b"/physical_device:GPU:%d" % index for index in range(4))]
    monkeypatch.setattr(context.pywrap_tfe, "TF_ListPhysicalDevices", lambda: names)
    monkeypatch.setattr(context, "_context", unstarted := context.Context())
    monkeypatch.setattr(unstarted, "ensure_initialized", lambda: pytest.fail("TensorFlow was started"))
    with mock.patch.dict(os.environ, {GROWTH_VARIABLE: "true"}):
        yield tf.config.list_physical_devices("GPU")


def gpu_options():
    return context.context()._compute_gpu_options()


@pytest.mark.parametrize("given", [None, "false"])
def test_importing_polytrain_makes_memory_grow_unless_the_user_has_chosen(given, monkeypatch):
    monkeypatch.delenv(GROWTH_VARIABLE, raising=False)
    code = f"import os, polytrain; print(os.environ['{GROWTH_VARIABLE}'])"
    assert python("-c", code, **{GROWTH_VARIABLE: given} if given else {}).stdout.strip() == (given or "true")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_memory_grows_on_every_gpu_whatever_the_device(gpus, device):
    devices.configure(Device(device))
    assert gpu_options().allow_growth and os.environ[GROWTH_VARIABLE] == "true"


def test_users_memory_limit_stands(gpus):
    tf.config.set_visible_devices(gpus[0], "GPU")
    tf.config.set_logical_device_configuration(gpus[0], [tf.config.LogicalDeviceConfiguration(512)])
    devices.configure(Device())
    assert gpu_options().experimental.virtual_devices[0].memory_limit_mb == [512]


def test_users_refusal_of_growth_stands(gpus):
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, False)
    devices.configure(Device())
    assert not gpu_options().allow_growth and GROWTH_VARIABLE not in os.environ


def test_diagnosis_neither_starts_tensorflow_nor_sets_anything(gpus):
    before = dict(os.environ), gpu_options()
    found = {finding.what: finding for finding in backends.adapters()["tf"].diagnose()}
    assert found["device cuda"].detail == "4 GPUs" and found["compile true"].works
    assert (dict(os.environ), gpu_options()) == before


@pytest.mark.parametrize("users", [False, True])
@pytest.mark.parametrize("asked", [None, False, True])
def test_tf32_and_tuning_change_only_when_asked(monkeypatch, users, asked):
    monkeypatch.setenv("TF_CUDNN_USE_AUTOTUNE", str(int(users)))
    with devices.without_tf32():
        tf.config.experimental.enable_tensor_float_32_execution(users)
        devices.configure(Device(tf32=asked, tune=asked))
        expected = users if asked is None else asked
        assert tf.config.experimental.tensor_float_32_execution_enabled() == expected
        assert os.environ["TF_CUDNN_USE_AUTOTUNE"] == str(int(expected))


@pytest.mark.parametrize(("name", "index"), [("auto", 2), ("cuda", 2), ("cuda:1", 1)])
def test_single_strategy_takes_the_gpu_of_the_local_rank(gpus, name, index):
    os.environ.update(TORCHRUN)
    assert devices.choose(Device(name)) == f"/device:GPU:{index}"


def test_single_strategy_inside_a_multi_worker_job_takes_that_workers_gpu(gpus):
    os.environ.update(TORCHRUN)
    multi_worker._take_gpus(cluster.detect(), Device())
    assert gpu_options().visible_device_list == "2"
    assert devices.choose(Device()) == "/device:GPU:0"


def test_ray_worker_without_a_gpu_opens_none(gpus, monkeypatch):
    monkeypatch.setattr(JobEnvironment, "granted_devices", lambda self, kind: [])
    assert devices.choose(Device()) == devices.CPU and not speed.bf16_pays(Device(), None)
    devices.configure(Device())
    assert not tf.config.get_visible_devices("GPU")
    with pytest.raises(PolytrainError, match="Ray gave this worker no GPU"):
        devices.choose(Device("cuda"))


def test_each_strategy_keeps_to_the_gpus_that_ray_gave(gpus, monkeypatch):
    monkeypatch.setattr(JobEnvironment, "granted_devices", lambda self, kind: [1, 3])
    logical = [tf.config.LogicalDevice(f"GPU:{index}", "GPU") for index in range(4)]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: logical)
    assert devices.choose(Device()) == "/device:GPU:1"
    assert mirrored._first_devices(Device(), None) == ["GPU:1", "GPU:3"]
    multi_worker._take_gpus(cluster.Cluster(), Device())
    assert gpu_options().visible_device_list == "1,3"


@pytest.mark.parametrize(("version", "imports"), [("2.20.0", ["triton"]), ("2.22.0rc1", [])])
def test_triton_is_loaded_before_a_tensorflow_that_would_crash_it(monkeypatch, version, imports):
    monkeypatch.setattr(quiet, "find_spec", bool)
    monkeypatch.setattr("importlib.metadata.version", lambda build: version)
    monkeypatch.setattr(quiet, "import_module", (imported := []).append)
    quiet._import_triton_first()
    assert imported == imports


@pytest.fixture
def keras():
    keras = pytest.importorskip("keras")
    if keras.backend.backend() != "tensorflow":
        pytest.skip("Keras runs on another backend")
    return keras


def keras_sees_a_gpu(monkeypatch):
    """It then traces cuDNN's real operation, for which neither XLA nor the CPU has a kernel."""
    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)


def compiled(keras, *layers):
    for layer in layers:
        layer.supports_masking = True
    model = keras.Sequential(
        [keras.Input((3,), dtype="int32"), keras.layers.Embedding(5, 2, mask_zero=True), *layers]
    )
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


TOKENS = np.array([[1, 2, 0], [3, 4, 1]]), np.ones((2, 3, 2), np.float32)


@pytest.mark.slow
def test_recurrent_layers_do_without_cudnn_under_xla(keras, monkeypatch):
    def trained(**options):
        keras.utils.set_random_seed(0)
        model = compiled(keras, keras.layers.GRU(2, return_sequences=True))
        trainer = Trainer(model, device="cpu", accumulate=2, progress=False, **options)
        trainer.fit(TOKENS, steps=1, batch_size=2)
        assert model.layers[1].use_cudnn == "auto"
        return trainer.weights()

    expected = trained(compile=False)
    keras_sees_a_gpu(monkeypatch)
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)
    assert_close(trained(compile=True), expected, 1e-5)


def test_cudnn_serves_a_gpu_but_neither_the_cpu_beside_it_nor_an_export(keras, monkeypatch, tmp_path):
    keras_sees_a_gpu(monkeypatch)
    model = compiled(keras, keras.layers.LSTM(2, return_sequences=True))
    expected = Trainer(model, device="cpu").predict(TOKENS[0])
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)
    trainer = Trainer(model, device="cpu")
    with pytest.raises(tf.errors.OpError, match="CudnnRNN"):
        trainer.predict(TOKENS[0])
    adapter = backends.adapters()["tf"]
    adapter.export("savedmodel", trainer.strategy.built, TOKENS[0].astype(np.int32), tmp_path, {})
    np.testing.assert_allclose(
        tf.saved_model.load(str(tmp_path))(TOKENS[0].astype(np.int32)), expected, atol=1e-6
    )


def test_operation_that_xla_lacks_is_named(keras):
    model = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.RandomRotation(0.1), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(PolytrainError, match=r"XLA cannot .* ImageProjectiveTransformV3, in .*random_rotation"):
        Trainer(model, device="cpu", compile=True, progress=False).fit((np.zeros((2, 4, 4, 1)),) * 2, steps=1)


def test_tune_offers_xla_for_a_keras_model(keras):
    program = Trainer(compiled(keras), device="cpu").program
    assert {"compile": True} in backends.adapters()["tf"].ways_to_run(program)
