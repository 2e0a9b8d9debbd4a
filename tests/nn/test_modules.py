"""A user's own modules, and what the frameworks' tools make of their twins."""

import copy
import pickle

import numpy as np
import pytest

from polytrain import PolytrainError, nn, ops
from tests.support.models import assert_close, assert_identical, images, make


class Block(nn.Module):
    def __init__(self, width):
        self.name = "block"
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.gain, self.shift = nn.Parameter((width,), nn.init.Normal(0.5)), nn.Buffer(np.arange(width) / 10)
        self.finish = self.activate

    def activate(self, x):
        return ops.relu(x) * self.gain + self.shift

    def forward(self, x):
        return x + self.finish(self.norm(self.conv(x)))


class Net(nn.Module):
    def __init__(self):
        shared = Block(4)
        self.stem = nn.Sequential(
            nn.Conv2d(2, 4, 3, 2, 1), nn.GroupNorm(2, 4), nn.MaxPool2d(3, 1, 1), nn.Dropout(0.1)
        )
        self.blocks = nn.ModuleList([shared, Block(4), shared])
        self.heads = nn.ModuleDict({"main": nn.Sequential(nn.Flatten(), nn.Linear(256, 3))})

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        x = ops.reshape(ops.resize(x, (8, 8)), (x.shape[0], 8, 8, -1))
        return self.heads["main"](x)


X = images(5)[0].astype(np.float32)


@pytest.fixture(scope="module")
def on_torch(torch):
    trainer = make("torch", Net())
    trainer.fit(images(), steps=2)
    return trainer


def test_names_are_attribute_paths_and_shared_modules_come_once(backend):
    names = list(make(backend, Net()).weights())
    assert {"stem.0.weight", "blocks.0.gain", "blocks.1.norm.running_var", "heads.main.1.bias"} <= set(names)
    assert not any(name.startswith("blocks.2") for name in names)


def test_building_and_training_leave_the_description_unchanged(backend):
    model = Net()
    before = pickle.dumps(model)
    first = make(backend, model)
    start = first.weights()
    first.fit(images(), steps=1)
    assert pickle.dumps(model) == before
    assert_identical(make(backend, model).weights(), start)
    assert not np.array_equal(make(backend, model, seed=1).weights()["stem.0.weight"], start["stem.0.weight"])


def test_a_convolutions_weight_has_torchs_axes_inside_forward(backend):
    class Peek(nn.Module):
        def __init__(self):
            self.conv = nn.Conv2d(2, 5, (3, 4))

        def forward(self, x):
            return self.conv.weight

    trainer = make(backend, Peek())
    np.testing.assert_array_equal(trainer.predict(X), trainer.weights()["conv.weight"])


def test_torch_twin_is_made_of_torchs_own_layers(torch, on_torch):
    native = on_torch.native
    assert isinstance(native, Net) and isinstance(native, torch.nn.Module)
    assert isinstance(native.blocks[0].conv, torch.nn.Conv2d) and isinstance(
        native.blocks[0].norm, torch.nn.BatchNorm2d
    )
    assert native.blocks[0] is native.blocks[2]
    assert native.stem[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert "Conv2d(2, 4" in repr(native)
    for clone in (copy.deepcopy(native), pickle.loads(pickle.dumps(native))):
        np.testing.assert_array_equal(clone(torch.tensor(X)).detach(), on_torch.predict(X))


@pytest.mark.slow
def test_torch_twin_compiles_as_one_graph(torch, on_torch):
    native = copy.deepcopy(on_torch.native)
    compiled = torch.compile(native, fullgraph=True, backend="aot_eager")
    np.testing.assert_allclose(compiled(torch.tensor(X)).detach(), on_torch.predict(X), atol=1e-5)
    native.train().zero_grad()
    compiled(torch.tensor(X)).sum().backward()
    assert all(parameter.grad is not None for parameter in native.parameters())


def test_torch_twin_trains_under_torchs_own_ddp(torch, on_torch):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        plain, wrapped = (copy.deepcopy(on_torch.native) for _ in range(2))
        for model in (plain, torch.nn.parallel.DistributedDataParallel(wrapped)):
            model.zero_grad()
            model(torch.tensor(X)).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close(
        *({name: p.grad.numpy() for name, p in model.named_parameters()} for model in (plain, wrapped)), 1e-6
    )


def test_torch_twin_exports_to_onnx_with_a_free_batch_size(torch, on_torch, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    free = [{0: torch.export.Dim("batch")}]
    torch.onnx.export(
        on_torch.native, (torch.tensor(X[:2]),), tmp_path / "net.onnx", input_names=["x"], dynamic_shapes=free
    )
    [found] = runtime.InferenceSession(tmp_path / "net.onnx", providers=["CPUExecutionProvider"]).run(
        None, {"x": X}
    )
    np.testing.assert_allclose(found, on_torch.predict(X), atol=1e-4)


def test_tf_twin_saves_as_a_savedmodel_with_a_free_batch_size(tmp_path):
    tf = pytest.importorskip("tensorflow")
    trainer = make("tf", Net())
    trainer.fit(images(), steps=2)
    native = trainer.native
    assert isinstance(native, tf.Module)
    assert len(native.variables) == len(trainer.weights())
    native.serve = tf.function(
        lambda x: native(x), input_signature=[tf.TensorSpec((None, 8, 8, 2))], autograph=False
    )
    tf.saved_model.save(native, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.serve(X), trainer.predict(X), atol=1e-5)


def test_layers_in_a_plain_list_are_refused(backend):
    model = Net()
    model.extra = [nn.ReLU()]
    with pytest.raises(PolytrainError, match=r"list self\.extra.*nn\.ModuleList"):
        make(backend, model)


def test_assigning_a_buffer_in_forward_is_refused(backend):
    class Drifting(Net):
        def forward(self, x):
            if self.training:
                self.blocks[0].shift = self.blocks[0].shift + 1
            return super().forward(x)

    with pytest.raises(PolytrainError, match=r"assigns to its buffer self\.shift"):
        make(backend, Drifting()).fit(images(), steps=1)


def test_name_that_the_framework_uses_is_refused(backend):
    model = Net()
    model.type = model.variables = nn.ReLU()
    with pytest.raises(PolytrainError, match=r"sets self\.(type|variables), a name"):
        make(backend, model)


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(3), nn.LayerNorm(3), nn.PReLU(3), nn.Conv2d(3, 3, 1)])
def test_wrong_number_of_channels_is_not_broadcast(backend, layer):
    with pytest.raises(PolytrainError, match="cannot take"):
        make(backend, layer).predict(np.zeros((2, 4, 4, 1)))


def test_calling_a_description_says_what_to_do():
    with pytest.raises(PolytrainError, match=r"Trainer\(model\)\.predict"):
        Net()(X)
