"""A torch model is its user's: its freezing, modes, buffers and shared tensors."""

import copy

import numpy as np
import pytest

from polytrain import Hook, PolytrainError, hooks, optim
from tests.support.models import At, assert_close, assert_identical, rows

torch = pytest.importorskip("torch")
from safetensors.torch import save_model  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.utils import parametrizations  # noqa: E402

from tests.native.test_torch_models import loader, make, small, state  # noqa: E402


def backbone_and_head():
    return nn.Sequential(small(0.5), nn.BatchNorm1d(3))


class Modes(Hook):
    """The names of the modules that were in training mode during the steps."""

    def __init__(self, model):
        self.model, self.seen = model, set()

    def after_step(self, state, report):
        self.seen |= {name for name, module in self.model.named_modules() if module.training}


def training_modules(model, **options):
    make(model, hooks=[modes := Modes(model)], **options).fit(loader(), val=rows(8), epochs=2)
    return modes.seen


@pytest.mark.parametrize("is_whole_in_eval", [False, True])
def test_frozen_backbone_keeps_its_statistics_and_its_mode(is_whole_in_eval):
    model = backbone_and_head().train(not is_whole_in_eval)
    model[0].requires_grad_(False).eval()
    before, modes = state(model[0]), [module.training for module in model.modules()]
    assert training_modules(model) == {"", "1"}
    assert_identical(state(model[0]), before)
    assert model[1].num_batches_tracked == 8 and [module.training for module in model.modules()] == modes


def test_pretrained_model_as_its_library_hands_it_over_trains_with_dropout(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "num_hidden_layers": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes)).save_pretrained(tmp_path)

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert, self.head = transformers.BertModel.from_pretrained(tmp_path), nn.Linear(8, 3)

        def forward(self, x):
            return self.head(self.bert(x.abs().long()).pooler_output)

    model = Classifier()
    assert not model.bert.training
    assert training_modules(model) == dict(model.named_modules()).keys()
    model.bert.requires_grad_(False)
    assert training_modules(model) == {"", "head"}


def test_part_that_is_trained_in_evaluation_mode_stays_so_with_a_warning():
    model = backbone_and_head()
    model[0].eval()
    with pytest.warns(UserWarning, match="0 will be trained in evaluation mode"):
        assert training_modules(model) == {"", "1"}


def test_reading_native_between_two_fits_does_not_wipe_out_a_chosen_mode():
    model = backbone_and_head()
    model[0][1].eval()
    trainer = make(model)
    trainer.fit(loader(), epochs=1)
    assert not any(module.training for module in trainer.native.modules())
    trainer.fit(loader(), epochs=2)
    assert (model[0][1].num_batches_tracked, model[1].num_batches_tracked) == (0, 8)


def test_frozen_group_ends_with_its_trainer():
    model = small()
    before = state(model)["0.weight"]
    make(model, optimizer=optim.SGD(0.1, groups=[optim.Group("0.*", frozen=True)])).fit(loader(), epochs=1)
    assert (state(model)["0.weight"] == before).all()
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    make(model).fit(loader(), epochs=1)
    assert (state(model)["0.weight"] != before).all()


@pytest.mark.parametrize("is_native", [False, True])
def test_hook_may_unfreeze_in_the_middle_of_a_fit(is_native):
    model, twin = small(), small()
    for net in (model, twin):
        net[0].requires_grad_(False)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1, 0.9)
    for step, (x, y) in enumerate(loader()):
        twin[0].requires_grad_(step >= 2)
        optimizer.zero_grad()
        nn.functional.cross_entropy(twin(x), y).backward()
        optimizer.step()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9) if is_native else optim.SGD(0.1, momentum=0.9)
    make(model, optimizer=optimizer, hooks=[At(2, lambda _: model.requires_grad_())]).fit(loader(), epochs=1)
    assert_close(state(model), state(twin), 1e-6)


def test_head_that_is_replaced_between_two_fits_is_trained():
    trainer = make(model := small(), optimizer=optim.Adam(0.01))
    trainer.fit(loader(), epochs=1)
    model[3] = nn.Linear(8, 5)
    before = state(model)["3.weight"]
    trainer.fit(loader(), epochs=2)
    assert_identical(trainer.weights(), state(model))
    assert (state(model)["3.weight"] != before).all()


class Oddities(nn.Module):
    """Keeps count of its calls in every kind of buffer."""

    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(6, 3), 0
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf, torch.nan]))
        self.register_buffer("sparse", torch.eye(2).to_sparse())
        self.register_buffer("grown", torch.zeros(1, dtype=torch.bool))
        for dtype in (torch.bfloat16, torch.complex64, torch.uint8, torch.float16, torch.float64):
            self.register_buffer(str(dtype)[6:] + "_count", torch.zeros(2, dtype=dtype))

    def forward(self, x):
        self.calls, self.sparse, self.grown = self.calls + 1, self.sparse * 2, ~self.grown
        for name, buffer in self.named_buffers():
            if name.endswith("_count"):
                buffer += 1
        return self.linear(x)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, saved):
        self.calls = saved["calls"]


def assert_called(model, calls):
    counts = [buffer.tolist() for name, buffer in model.named_buffers() if name.endswith("_count")]
    assert counts == [[calls, calls]] * 5 and model.calls == calls
    assert (model.sparse.to_dense()[0, 0], model.grown.item()) == (2**calls, calls % 2)
    assert model.bfloat16_count.dtype == torch.bfloat16 and model.mask[1] == -torch.inf


def test_buffers_of_any_type_see_only_the_passes_that_were_asked_for_and_are_resumed(tmp_path):
    for steps in (3, 5):
        make(model := Oddities(), out=tmp_path).fit(loader(), steps=steps, resume=True)
        assert_called(model, steps)
    trainer = make(model)
    trainer.predict(rows(4)[0])
    trainer.export("safetensors", tmp_path / "export")
    assert_called(model, 6)


def test_infinite_buffer_is_left_out_of_a_moving_average(tmp_path):
    model = small()
    model.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
    make(model, hooks=[hooks.MovingAverage(0.5)], out=tmp_path).fit(loader(), val=rows(8), epochs=1)
    assert model.mask.tolist() == [0, -np.inf]


def tied(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
    model[2].weight = model[0].weight
    return model


def test_shared_tensor_loads_from_a_file_that_stores_it_once_and_stays_shared(tmp_path):
    save_model(source := tied(0), tmp_path / "tied.safetensors")
    trainer = make(model := tied(1))
    trainer.load(tmp_path / "tied.safetensors")
    assert_identical(state(model), state(source))
    trainer.fit(loader(), epochs=1)
    assert model[2].weight is model[0].weight


@pytest.mark.parametrize("order", [(True, False), (False, True)])
def test_run_of_a_compiled_model_goes_on_with_the_plain_one_and_back(order, tmp_path):
    def fit(epochs, is_compiled, out):
        model = small()
        given = torch.compile(model, backend="eager") if is_compiled else model
        make(given, optimizer=optim.Adam(0.01), out=out).fit(loader(), epochs=epochs, resume=True)
        return state(model)

    fit(1, order[0], tmp_path / "parts")
    assert_identical(fit(2, order[1], tmp_path / "parts"), fit(2, False, tmp_path / "whole"))


@pytest.mark.parametrize("normalised", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_moving_average_under_spectral_norm_has_a_norm_of_one(normalised):
    torch.manual_seed(0)
    model = normalised(nn.Linear(6, 3))
    average = hooks.MovingAverage(0.9, warmup=False)
    make(model, optimizer=optim.Adam(0.3), hooks=[average]).fit(loader(), epochs=4)
    model.eval()(torch.zeros(1, 6, device=model.bias.device))
    assert torch.linalg.matrix_norm(model.weight, 2).item() == pytest.approx(1, abs=1e-3)


def test_moving_average_under_weight_norm_is_torchs():
    torch.manual_seed(0)
    model = parametrizations.weight_norm(nn.Linear(6, 3))
    twin, utilities = copy.deepcopy(model), torch.optim.swa_utils
    average = utilities.AveragedModel(twin, multi_avg_fn=utilities.get_ema_multi_avg_fn(0.8))
    average.update_parameters(twin)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for x, y in loader():
        optimizer.zero_grad()
        nn.functional.cross_entropy(twin(x), y).backward()
        optimizer.step()
        average.update_parameters(twin)
    make(model, hooks=[hooks.MovingAverage(0.8, warmup=False)]).fit(loader(), epochs=1)
    assert_close(state(model), state(average.module), 1e-6)


def test_lazy_and_scripted_models_train_and_keep_their_mode():
    lazy = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 3))
    with pytest.warns(FutureWarning, match="torch.jit.script"):
        scripted = torch.jit.script(small())
    for model in (lazy, scripted):
        make(model).fit(loader(), epochs=1)
        assert model.training and state(model)["1.num_batches_tracked"] == 4


def test_model_with_nothing_to_train_is_refused_and_left_alone():
    model = small()
    with pytest.raises(PolytrainError, match="no parameter to train"):
        make(model, optimizer=optim.SGD(0.1, groups=[optim.Group("*", frozen=True)])).fit(loader(), epochs=1)
    assert all(parameter.requires_grad for parameter in model.parameters()) and model.training


def test_skipped_step_restores_statistics_that_are_columns_of_one_table():
    model, table = torch.nn.Sequential(torch.nn.Linear(6, 3), torch.nn.BatchNorm1d(3)), torch.ones(3, 2)
    model[1].running_mean, model[1].running_var = table.unbind(1)
    x, y = rows(8)
    make(model, device="cpu", hooks=[hooks.NaNGuard(None)]).fit((x * np.nan, y), steps=1)
    assert (table == 1).all()
