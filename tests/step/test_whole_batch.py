"""Any loss gives the update of one big batch, however that is split."""

import copy
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polytrain import PolytrainError, Trainer, data, losses, nn, ops, optim
from polytrain.step.options import Precision
from polytrain.step.whole_batch.rows import depends_on_other_rows
from tests.support import coupled
from tests.support.models import Batches, assert_close, make, rows


@settings(max_examples=5)
@given(
    names=st.lists(st.sampled_from(coupled.ANY_SIZE), min_size=1, max_size=3, unique=True),
    form=st.sampled_from([coupled.of_outputs, coupled.of_model]),
    accumulate=st.integers(2, 5),
    batch_size=st.integers(5, 11),
    rest=st.integers(0, 4),
)
def test_any_loss_under_any_split_gives_plain_autograds_update(
    backend, torch, names, form, accumulate, batch_size, rest
):
    samples = coupled.samples(batch_size + rest, batch_size)
    before, after = coupled.trained(backend, form(names), samples, batch_size, accumulate=accumulate)
    assert_close(after, coupled.by_autograd(before, form(names), samples, batch_size), 1e-9)


def test_uneven_batches_of_a_loader_are_joined(backend, torch):
    (x, targets), loss = coupled.samples(9), coupled.of_model(["pairwise", "masked"])
    parts = [
        (x[some], {key: part[some] for key, part in targets.items()}) for some in np.split(np.arange(9), [2, 3])
    ]
    before, after = coupled.trained(backend, loss, Batches(parts), None, accumulate=3)
    assert_close(after, coupled.by_autograd(before, loss, (x, targets), 9), 1e-9)


@pytest.mark.parametrize("form", [coupled.of_outputs, coupled.of_model])
def test_a_loss_may_be_written_for_one_size_of_batch(backend, torch, form):
    (x, targets), loss = coupled.samples(8), form(["for_eight_rows"])
    parts = [
        (x[some], {key: part[some] for key, part in targets.items()}) for some in np.split(np.arange(8), 2)
    ]
    before, after = coupled.trained(backend, loss, Batches(parts), None, accumulate=2)
    assert_close(after, coupled.by_autograd(before, loss, (x, targets), 8), 1e-9)
    assert make(backend, coupled.network(), loss=loss, metrics={}, accumulate=2).evaluate(
        (x, targets), batch_size=8
    )


def test_a_step_of_your_own_sees_the_whole_batch(backend):
    def step(models, x, targets):
        made = models.maker(x)
        yield "judge", coupled.pairwise(models.judge(ops.stop_gradient(made)), targets)
        yield "maker", coupled.by_rank(models.judge(made), targets)

    def weights(accumulate):
        models = {"maker": coupled.network(), "judge": coupled.network()}
        optimizers = {name: optim.SGD(0.1) for name in models}
        options = {"backend": backend, "precision": "fp64", "accumulate": accumulate, "progress": False}
        (trainer := Trainer(models, step=step, optimizer=optimizers, **options)).fit(
            coupled.samples(7), epochs=2
        )
        return trainer.weights()

    assert_close(weights(12), weights(1), 1e-12)


def test_outputs_from_before_their_models_update_are_refused(backend):
    def step(models, x, targets):
        judged = models.judge(models.maker(x))
        yield "judge", coupled.mean(judged, targets)
        yield "maker", coupled.mean(judged, targets)

    models = {"maker": coupled.network(), "judge": coupled.network()}
    trainer = Trainer(
        models, step=step, optimizer={name: optim.SGD(0.1) for name in models}, backend=backend, accumulate=2
    )
    with pytest.raises((PolytrainError, RuntimeError), match=r"before its update|inplace"):
        trainer.fit(coupled.samples(8), steps=1, batch_size=8)


def test_dropout_and_batch_norm_act_as_in_one_pass_over_the_micro_batches(backend):
    def weights(loss):
        model = nn.Sequential(
            nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5 * (backend == "torch")), nn.Linear(8, 3)
        )
        trainer = make(
            backend, model, loss=loss, optimizer=optim.SGD(0.1), metrics={}, precision="fp64", accumulate=3
        )
        trainer.fit(coupled.samples(12), epochs=2, batch_size=12)
        return trainer.weights()

    assert_close(weights(coupled.mean), weights(losses.Separable(coupled.mean)), 1e-12)


def test_the_second_pass_drops_what_the_first_did(backend):
    """The loss is linear in the weight, so its gradient tells which inputs were kept."""
    trainer = make(
        backend,
        nn.Sequential(nn.Dropout(0.5), nn.Linear(16, 1, bias=False)),
        loss=lambda outputs, targets: ops.sum(outputs),
        optimizer=optim.SGD(1.0),
        metrics={},
        precision="fp64",
        accumulate=4,
    )
    before, x = trainer.weights()["1.weight"], np.random.default_rng(0).normal(size=(8, 16))
    loss = trainer.fit((x, x), steps=1, batch_size=8).metrics["train/loss"]
    assert np.sum(before * (before - trainer.weights()["1.weight"])) == pytest.approx(loss, abs=1e-9)


@pytest.mark.parametrize("form", [coupled.of_outputs, coupled.of_model])
def test_validation_takes_whole_batches_and_weighs_a_mean_by_what_it_is_over(backend, form):
    def score(names, batch_size, **options):
        trainer = make(backend, coupled.network(), loss=form(names), metrics={}, precision="fp64", **options)
        return trainer.evaluate(coupled.samples(21), batch_size=batch_size)

    assert score(["pairwise"], 8, accumulate=3) == pytest.approx(score(["pairwise"], 8), abs=1e-12)
    assert score(["masked", "mean"], 4) == pytest.approx(score(["masked", "mean"], 21), abs=1e-12)


def test_a_translated_model_is_split_too(both_backends, torch):
    found = []
    for options in ({"backend": "tf", "accumulate": 2}, {}):
        torch.manual_seed(0)
        loss = coupled.of_outputs(["masked", "rooted"])
        trainer = Trainer(
            torch.nn.Linear(3, 3), loss=loss, optimizer=optim.SGD(0.1), precision="fp64", **options
        )
        result = trainer.fit(coupled.samples(8), val=coupled.samples(8), epochs=1, batch_size=8)
        found.append(trainer.weights() | {"loss": result.metrics["val/loss"]})
    assert_close(*found, 1e-12)


@pytest.mark.parametrize(
    "options", [{"precision": "bf16"}, pytest.param({"compile": True}, marks=pytest.mark.slow)]
)
def test_half_precision_and_compilers_change_only_the_rounding(backend, options):
    def weights(**options):
        loss = coupled.of_model(["pairwise"])
        trainer = make(backend, coupled.network(), loss=loss, metrics={}, **options)
        trainer.fit(coupled.samples(8), epochs=2, batch_size=8)
        return trainer.weights()

    assert_close(weights(accumulate=2, **options), weights(), 3e-3)


def test_a_strategy_that_cannot_split_calls_is_given_the_whole_batch(torch):
    from polytrain_torch.strategies import SingleDevice

    class Plain(SingleDevice):
        splits_calls = False

    samples, loss = coupled.samples(8), coupled.of_outputs(["by_rank"])
    before, after = coupled.trained("torch", loss, samples, 8, accumulate=3, strategy=Plain())
    assert_close(after, coupled.by_autograd(before, loss, samples, 8), 1e-9)


def _one_step(torch, model, loss, batch, given=None, **options):
    """Fails unless the Trainer's update is that of `loss(model, batch)`. Returns the trained model."""
    model, plain = model.double(), copy.deepcopy(model).double()
    (loss or (lambda model, batch: model(**batch)))(plain, batch).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    trainer = Trainer(
        model, loss=loss, optimizer=optim.SGD(0.1), precision="fp64", **{"accumulate": 3} | options
    )
    sizes = {} if isinstance(given, Batches) else {"batch_size": 9, "shuffle": False}
    trainer.fit(batch if given is None else given, steps=1, **sizes)
    assert_close(trainer.weights(), {name: value.numpy() for name, value in plain.state_dict().items()}, 1e-12)
    return model


@pytest.fixture
def batch(torch):
    torch.manual_seed(0)
    return {"x": torch.randn(9, 3, dtype=torch.float64), "y": torch.randn(9, 3, dtype=torch.float64)}


@pytest.fixture
def towers(torch):
    class Towers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(3, 4), torch.nn.Linear(3, 4)
            self.scale = torch.nn.Parameter(torch.tensor(0.3))

        def encode(self, x):
            return torch.nn.functional.normalize(self.first(x))

        def forward(self, x, y):
            return self.scale.exp() * self.encode(x) @ self.second(y).T

    return Towers


def _contrastive(scores):
    return -scores.log_softmax(1).diagonal().mean()


def _largest_calls(module, monkeypatch):
    """Collects the rows of each call of a linear layer, below whatever splits it."""
    import torch

    rows, linear = [], torch.nn.functional.linear
    monkeypatch.setattr(
        torch.nn.functional,
        "linear",
        lambda x, weight, bias: rows.append(len(x) * (weight is module.weight)) or linear(x, weight, bias),
    )
    return rows


def test_a_model_that_couples_rows_runs_whole_and_its_parts_are_split(torch, towers, batch, monkeypatch):
    rows = _largest_calls((model := towers()).second, monkeypatch)
    _one_step(torch, model, lambda model, batch: _contrastive(model(**batch)), batch)
    assert 3 in rows
    assert 9 not in rows


def test_methods_and_parts_of_the_model_may_be_called(torch, towers, batch):
    _one_step(
        torch,
        towers(),
        lambda model, batch: _contrastive(model.encode(batch["x"]) @ model.second(batch["y"]).T),
        batch,
    )


def test_a_loss_inside_forward_is_exact_whatever_it_is(torch, towers, batch):
    class Clip(towers):
        def forward(self, x, y):
            return _contrastive(super().forward(x, y))

    class Masked(towers):
        def forward(self, x, y):
            return self.first(x).square()[y[:, 0] > 0].mean()

    class Summed(towers):
        def forward(self, x, y):
            return self.first(x).square().sum()

    class Balanced(towers):
        def forward(self, x, y):
            loss = (outputs := self.first(x)).square().mean()
            return loss + outputs.softmax(1).mean(0).square().sum() if self.training else loss

    batch["y"][:3] = batch["y"][:3].abs()
    for kind in (Clip, Masked, Summed, Balanced):
        _one_step(torch, kind(), None, batch)


def test_what_a_call_leaves_in_an_attribute_or_a_hook_is_of_the_whole_batch(torch, batch):
    class Noting(torch.nn.Sequential):
        def forward(self, x):
            self.spread = (hidden := self[0](x)).var(0).sum()
            return self[1](hidden)

    def loss(model, batch):
        features = []
        with model[1].register_forward_hook(lambda module, inputs, outputs: features.append(outputs)):
            return model(batch["x"]).mean() + model.spread + features[0].std()

    _one_step(torch, Noting(torch.nn.Linear(3, 4), torch.nn.Linear(4, 3)), loss, batch)


def test_a_model_that_squeezes_its_outputs_may_get_a_micro_batch_of_one_row(torch, batch):
    class Squeezing(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    _one_step(torch, Squeezing(3, 1), lambda model, batch: model(batch["x"]).std(), batch, accumulate=5)


def test_a_mode_that_the_loss_sets_for_one_call_holds_in_the_second_pass(torch, batch):
    class Scaled(torch.nn.Linear):
        factor = 1.0

        def forward(self, x):
            return super().forward(self.factor * x).tanh()

    def loss(model, batch):
        model.factor = 3.0
        strong = model(batch["x"])
        model.factor = 1.0
        return _contrastive(strong @ model(batch["y"]).T)

    _one_step(torch, Scaled(3, 3), loss, batch)


def test_a_tensor_that_is_no_parameter_of_the_called_module_gets_its_gradient(torch, batch):
    class Borrowing(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.scales[0]

    def loss(model, batch):
        model[0].scales = [model[1].weight.sum()]
        outputs, model[0].scales = model[0](batch["x"]), None
        return outputs.std()

    _one_step(torch, torch.nn.Sequential(Borrowing(3, 3), torch.nn.Linear(1, 1)), loss, batch)


def test_a_derivative_by_the_weights_may_be_part_of_the_loss(torch, batch):
    def loss(model, batch):
        slopes = torch.autograd.grad(model(batch["x"]).std(), list(model.parameters()), create_graph=True)
        return sum(slope.square().sum() for slope in slopes)

    _one_step(torch, torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh()), loss, batch)


def test_a_derivative_by_the_inputs_may_be_part_of_the_loss(torch, batch):
    def loss(model, batch):
        x = batch["x"].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope - batch["y"]).square().sum().sqrt()

    model = _one_step(torch, torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh()), loss, batch)
    found = Trainer(model, loss=loss, precision="fp64").evaluate(batch)["loss"]
    assert found == pytest.approx(loss(model.cpu(), batch).item())


def test_inputs_that_are_padded_batch_by_batch_reach_the_model_as_they_are(torch, batch):
    class Text(torch.nn.Embedding):
        def forward(self, ids):
            return super().forward(ids).sum(1)

    def loss(model, batch):
        return _contrastive(model(batch["ids"]) @ batch["y"].T)

    ids = torch.randint(1, 7, (9, 4)) * (torch.arange(4) < torch.arange(9)[:, None] // 3 + 2)
    parts = [
        {"ids": ids[3 * at : 3 * at + 3, : at + 2], "y": batch["y"][3 * at : 3 * at + 3]} for at in range(3)
    ]
    _one_step(torch, Text(7, 3, padding_idx=0), loss, {"ids": ids, "y": batch["y"]}, Batches(parts))

    def reading(model, batch):
        return loss(model, batch) * (batch["ids"] > 0).sum()

    with pytest.raises(PolytrainError, match=r"cannot be joined.*mean_over"):
        Trainer(Text(7, 3), loss=reading, optimizer=optim.SGD(0.1), accumulate=3).fit(Batches(parts), steps=1)


def test_a_mean_over_labels_needs_no_whole_batch(torch):
    def loss(outputs, targets):
        return torch.nn.functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())

    ids = torch.randint(0, 7, (9, 4))
    labels = ids.flip(0).masked_fill(torch.arange(4) >= torch.arange(9)[:, None] // 3 + 2, -100)
    parts = [(ids[3 * at : 3 * at + 3, : at + 2], labels[3 * at : 3 * at + 3, : at + 2]) for at in range(3)]
    weights = []
    for batches, accumulate in ((parts, 3), ([(ids, labels)], 1)):
        torch.manual_seed(0)
        options = {"loss": loss, "optimizer": optim.SGD(0.1), "precision": "fp64", "accumulate": accumulate}
        (trainer := Trainer(torch.nn.Embedding(7, 7), **options)).fit(Batches(batches), steps=1)
        weights.append(trainer.weights())
    assert_close(*weights, 1e-12)


def test_joined_graphs_keep_their_indices_and_count_as_graphs(torch):
    class Pooling(torch.nn.Linear):
        def forward(self, x, graph):
            hidden = super().forward(x).tanh()
            return hidden.new_zeros(int(graph.max()) + 1, 1).index_add(0, graph, hidden)[:, 0]

    def collate(graphs):
        numbers = torch.cat([torch.full((len(x),), number) for number, (x, _) in enumerate(graphs)])
        return {
            "x": torch.cat([x for x, _ in graphs]),
            "graph": numbers,
            "y": torch.stack([y for _, y in graphs]),
        }

    def loss(model, batch):
        return (model(batch["x"], batch["graph"]) - batch["y"]).square().mean()

    torch.manual_seed(0)
    graphs = [(torch.randn(2 + number**2, 3).double(), torch.randn(()).double()) for number in range(9)]
    model = _one_step(torch, Pooling(3, 1), loss, collate(graphs), data.Loader(graphs, collate=collate))
    _one_step(
        torch,
        Pooling(3, 1),
        loss,
        collate(graphs),
        Batches(map(collate, (graphs[:2], graphs[2:6], graphs[6:]))),
    )
    found = Trainer(model, loss=loss, precision="fp64").evaluate(
        Batches([collate(graphs[:7]), collate(graphs[7:])])
    )
    assert found["loss"] == pytest.approx(loss(model.cpu(), collate(graphs)).item())


def test_a_collate_function_makes_the_whole_batch(torch, batch):
    def collate(samples):
        return {"views": torch.cat([torch.stack(side) for side in zip(*samples, strict=True)])}

    def loss(model, batch):
        first, second = model(batch["views"]).chunk(2)
        return _contrastive(first @ second.T)

    samples = list(zip(batch["x"], batch["y"], strict=True))
    _one_step(torch, torch.nn.Linear(3, 3), loss, collate(samples), data.Loader(samples, collate=collate))
    trainer = Trainer(torch.nn.Linear(3, 3), loss=loss, optimizer=optim.SGD(0.1), accumulate=3)
    with pytest.raises(PolytrainError, match=r"data.Loader\(dataset, collate"):
        trainer.fit(torch.utils.data.DataLoader(samples, 3, collate_fn=collate), steps=1)


def test_indices_into_a_loaders_micro_batch_are_not_joined(torch, batch):
    def loss(outputs, boxes):
        return (outputs[boxes[:, 0].long(), 0] - boxes[:, 1]).square().mean()

    parts = [
        (batch["x"][:3], torch.tensor([[0, 1.0], [2, 0.5], [2, 0.1], [1, 0.2]][:boxes])) for boxes in (4, 3)
    ]
    trainer = Trainer(torch.nn.Linear(3, 1), loss=loss, optimizer=optim.SGD(0.1), accumulate=2)
    with pytest.raises(PolytrainError, match="cannot be joined"):
        trainer.fit(Batches(parts), steps=1)


def test_a_model_that_mixes_rows_is_exact_under_a_known_loss_too(backend):
    class Centring(nn.Module):
        def forward(self, x):
            return x - 0.5 * ops.mean(x, 0)

    def numbers(accumulate):
        model = nn.Sequential(nn.Linear(6, 4), Centring(), nn.Linear(4, 3))
        trainer = make(backend, model, precision="fp64", accumulate=accumulate)
        result = trainer.fit(rows(16), val=rows(8), epochs=1, batch_size=8)
        return trainer.weights() | {"loss": result.metrics["val/loss"]}

    assert_close(numbers(2), numbers(1), 1e-12)


@pytest.mark.parametrize("loss", [losses.CrossEntropy(), lambda outputs, targets: ops.mean(outputs * outputs)])
def test_a_model_that_mixes_rows_only_in_training_is_exact(backend, loss):
    class Centring(nn.Module):
        def forward(self, x):
            return x - 0.5 * ops.mean(x, 0) if self.training else x

    def weights(accumulate):
        model = nn.Sequential(nn.Linear(6, 4), Centring(), nn.Linear(4, 3))
        trainer = make(backend, model, loss=loss, precision="fp64", accumulate=accumulate)
        trainer.fit(rows(16), epochs=1, batch_size=8)
        return trainer.weights()

    assert_close(weights(2), weights(1), 1e-12)


@pytest.mark.parametrize("first_step", [0, 2])
def test_weights_that_a_loss_perturbs_for_one_call_are_refused(torch, batch, first_step):
    steps = []

    def adversarial(model, batch):
        loss = model(batch["x"]).square().mean()
        steps.append(None)
        if len(steps) > first_step:
            model[0].weight.data += 0.01
            loss = loss + model(batch["x"]).square().mean()
            model[0].weight.data -= 0.01
        return loss

    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 3))
    trainer = Trainer(model, loss=adversarial, optimizer=optim.SGD(0.1), accumulate=3, progress=False)
    with pytest.raises(PolytrainError, match="changed its weights"):
        trainer.fit(batch, steps=4, batch_size=9)
    assert len(steps) == first_step + 1


def test_a_split_step_keeps_the_activations_of_two_micro_batches(torch):
    def most_saved(accumulate):
        sizes, held = [0], []

        class Counted:
            def __init__(self, tensor):
                self.tensor = tensor.detach()
                held.append(tensor.numel())
                sizes.append(sum(held))

            def __del__(self):
                held.remove(self.tensor.numel())

        model = torch.nn.Sequential(torch.nn.Linear(1, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))
        trainer = Trainer(
            model, loss=lambda outputs, _: outputs.std(), optimizer=optim.SGD(0.1), accumulate=accumulate
        )
        with torch.autograd.graph.saved_tensors_hooks(Counted, lambda counted: counted.tensor):
            trainer.fit((np.ones((64, 1)), np.ones(64)), steps=1, batch_size=64)
        return max(sizes)

    assert most_saved(8) < 0.3 * most_saved(1)


COUNTS = {"calls": 0}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_trials_leave_no_trace_in_closures_globals_or_generators(torch, batch, accumulate):
    seen, rng, teacher, total = [], random.Random(0), torch.nn.Linear(3, 3), 0
    start = teacher.bias.detach().clone()

    def loss(model, batch):
        nonlocal total
        total, COUNTS["calls"] = total + 1, COUNTS["calls"] + 1
        seen.append(rng.random())
        teacher.bias.data.add_(1.0)
        return model(batch["x"]).square().mean()

    COUNTS["calls"] = 0
    trainer = Trainer(torch.nn.Linear(3, 3), loss=loss, optimizer=optim.SGD(0.1), accumulate=accumulate)
    trainer.fit(Batches([batch] * accumulate), val=Batches([batch]), epochs=1)
    oracle = random.Random(0)
    assert (seen, total, COUNTS["calls"]) == ([oracle.random(), oracle.random()], 2, 2)
    torch.testing.assert_close(teacher.bias.detach().cpu(), start + 2)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16])
def test_outputs_of_a_narrow_type_show_that_rows_are_mixed(dtype):
    def outputs_for(some):
        return np.full(len(some), 60000 if dtype is np.float16 else 1, dtype) * (3 in some)

    assert depends_on_other_rows(outputs_for, 4, Precision("fp32"))
