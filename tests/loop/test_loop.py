"""The rules of the loop."""

import numpy as np
import pytest

from polytrain import Hook, PolytrainError, losses, metrics, nn, ops, optim, schedules
from tests.support.models import (
    At,
    Reports,
    Slope,
    TwoHeads,
    assert_close,
    assert_identical,
    convnet,
    images,
    make,
    mlp,
    pixel_net,
    pixels,
    rows,
)


def batches_of(data, sizes):
    cuts = np.cumsum(sizes)[:-1]
    return list(zip(np.split(data[0], cuts), np.split(data[1], cuts), strict=True))


class Ready:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def test_fit_evaluate_and_predict_tell_one_story(backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer, (x, y) = make(backend, optimizer=optim.Adam(0.05)), rows(50, seed=1)
    result = trainer.fit(rows(200), val=(x, y), epochs=3, batch_size=32)
    assert (result.step, result.status) == (21, "finished")
    assert [(line["step"], line["epoch"]) for line in result.history] == [(7, 1), (14, 2), (21, 3)]
    accuracy = (trainer.predict(x).argmax(1) == y).mean()
    assert accuracy > 0.7
    assert trainer.evaluate((x, y)) == {"loss": result.metrics["val/loss"], "accuracy": accuracy}
    assert list(tmp_path.iterdir()) == []


def test_second_fit_counts_from_the_runs_start(backend):
    whole, parts = (
        make(
            backend, nn.Sequential(nn.Dropout(0.3), *mlp()), optimizer=optim.Adam(schedules.Cosine(0.01, "3ep"))
        )
        for _ in range(2)
    )
    whole.fit(rows(), epochs=3, batch_size=16)
    assert parts.fit(rows(), steps=4, batch_size=16).step == 4
    assert parts.fit(rows(), epochs=1, batch_size=16).step == 4
    assert parts.fit(rows(), epochs=3, batch_size=16).step == 9
    assert_identical(parts.weights(), whole.weights())


def test_short_last_window_weighs_like_an_ordinary_step(backend):
    data = rows(20)
    accumulated, plain = make(backend, accumulate=4, precision="fp64"), make(backend, precision="fp64")
    assert accumulated.fit(Ready(batches_of(data, [4] * 5)), epochs=2).step == 4
    plain.fit(Ready(batches_of(data, [16, 4])), epochs=2)
    assert_close(accumulated.weights(), plain.weights(), 1e-14)


@pytest.mark.parametrize("class_weights", [None, [0.2, 1.0, 3.0]])
def test_unequal_micro_batches_with_ignored_pixels_give_the_big_batchs_update(backend, class_weights):
    loss = losses.CrossEntropy(ignore_index=255, class_weights=class_weights)
    trainers = [
        make(backend, pixel_net(), loss=loss, metrics={}, accumulate=n, clip_norm=0.05) for n in (1, 3, 4)
    ]
    results = [
        trainers[0].fit(pixels(), steps=1, batch_size=21),
        trainers[1].fit(Ready(batches_of(pixels(), [2, 12, 7])), steps=1),
        trainers[2].fit(pixels(), steps=1, batch_size=21),
    ]
    assert results[0].metrics["train/grad_norm"] > 0.05
    for trainer, result in zip(trainers[1:], results[1:], strict=True):
        assert_close(trainer.weights(), trainers[0].weights(), 1e-7)
        assert_close(result.metrics, results[0].metrics, 1e-6)


@pytest.mark.parametrize("accumulate", [1, 4])
def test_applied_lr_follows_the_schedule_by_update(backend, accumulate):
    class Weights(Hook):
        seen = (0.0,)

        def after_step(self, state, report):
            self.seen += (state.trainer.weights()["w"],)

    hook, ones = Weights(), np.ones(24)
    optimizer = optim.SGD(schedules.Step(1.0, "1ep", gamma=0.5))
    trainer = make(
        backend,
        Slope(),
        loss=lambda y, _: ops.mean(y),
        metrics={},
        optimizer=optimizer,
        accumulate=accumulate,
        hooks=[hook],
    )
    trainer.fit((ones, ones), epochs=2, batch_size=8)
    np.testing.assert_allclose(-np.diff(hook.seen), [1, 1, 1, 0.5, 0.5, 0.5])


def test_all_ignored_batch_gives_zero_loss_and_zero_gradient(backend):
    trainer = make(backend, pixel_net(), loss=losses.CrossEntropy(ignore_index=255), metrics={})
    x, masks = pixels(4)
    data, start = (x, np.full_like(masks, 255)), trainer.weights()
    result = trainer.fit(data, val=data, steps=15)
    assert [
        result.metrics[key] for key in ("train/loss", "train/grad_norm", "train/skipped_steps", "val/loss")
    ] == [0] * 4
    assert_identical(trainer.weights(), start)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_tensorflow_traces_nothing_after_the_first_epoch(accumulate):
    pytest.importorskip("tensorflow")
    forwards = []

    class Counting(nn.Sequential):
        def forward(self, x):
            forwards.append(x.shape)
            return super().forward(x)

    optimizer = optim.Adam(schedules.Cosine(0.01, "3ep"))
    trainer = make("tf", Counting(*convnet(0.2)), optimizer=optimizer, accumulate=accumulate)
    after_first = []
    trainer.hooks.append(At(4, lambda state: after_first.append(len(forwards))))
    trainer.fit(images(), val=images(21), epochs=3, batch_size=16)
    assert after_first == [len(forwards)]


def test_compile_false_runs_python_at_every_step_with_the_same_result(backend):
    calls = []

    def loss(outputs, targets):
        calls.append(1)
        return ops.mean(ops.cross_entropy(outputs, targets))

    eager, usual = make(backend, loss=loss, compile=False, accumulate=2), make(backend)
    eager.hooks.append(At(1, lambda state: calls.clear()))
    eager.fit(rows(), steps=5, batch_size=8)
    usual.fit(rows(), steps=5, batch_size=8)
    assert len(calls) == 4
    assert_close(eager.weights(), usual.weights(), 1e-6)


def test_parameter_without_a_gradient_in_a_phase_is_left_alone(backend):
    optimizer = optim.AdamW(0.01, weight_decay=0.5)
    trainer = make(
        backend, TwoHeads(), optimizer=optimizer, phases={"first": 0, "both": "2ep"}, precision="fp64"
    )
    start = trainer.weights()["late.weight"]
    trainer.fit(rows(), epochs=2, batch_size=20)
    np.testing.assert_array_equal(trainer.weights()["late.weight"], start)
    trainer.fit(rows(), steps=5, batch_size=20)
    # Adam's first update moves each weight by the LR.
    np.testing.assert_allclose(abs(trainer.weights()["late.weight"] - start * 0.995), 0.01, rtol=1e-4)


def test_own_loss_terms_and_metric_over_dicts(backend):
    class Both(nn.Module):
        def __init__(self):
            self.net = nn.Linear(6, 2)

        def forward(self, inputs):
            y = self.net(inputs["x"])
            return {"a": y[:, 0], "b": y[:, 1]}

    class Partial(losses.Loss):
        def sums(self, outputs, targets):
            return {
                "a": ops.sum(ops.square(outputs["a"] - targets[0])),
                "b": ops.sum(ops.abs(outputs["b"]) * targets[1]),
            }

        def weights(self, targets):
            return {"a": targets[0].shape[0], "b": ops.sum(targets[1])}

    class Extremes:
        def empty(self):
            return []

        def update(self, state, reduced):
            return [*state, reduced[0]["a"].max()]

        def merge(self, a, b):
            return a + b

        def compute(self, state):
            return {"max": max(state)}

    x, y = rows(21)
    data = {"x": x}, (x[:, 0], (y == 0).astype(float))
    chosen = {"a": Extremes(), "b": metrics.Mean(lambda outputs, _: outputs["b"])}
    trainer = make(backend, Both(), loss=Partial(), metrics=chosen, precision="fp64", accumulate=2)
    result = trainer.fit(data, val=data, steps=2, batch_size=8)
    out = trainer.predict({"x": x})
    terms = {"loss/a": np.mean((out["a"] - x[:, 0]) ** 2), "loss/b": np.abs(out["b"])[y == 0].mean()}
    expected = {"loss": sum(terms.values()), **terms, "a/max": out["a"].max(), "b": out["b"].mean()}
    assert_close(trainer.evaluate(data, batch_size=5), expected, 1e-12)
    assert result.metrics["train/loss"] == pytest.approx(
        result.metrics["train/loss/a"] + result.metrics["train/loss/b"]
    )


def test_logged_loss_is_the_mean_since_the_last_line(backend):
    reports = Reports()
    result = make(backend, hooks=[reports]).fit(rows(), steps=7, batch_size=4, log_every=3)
    each = [report.loss for report in reports.seen]
    assert [line["step"] for line in result.history] == [3, 6, 7]
    np.testing.assert_allclose(
        [line["train/loss"] for line in result.history], [np.mean(each[:3]), np.mean(each[3:6]), each[6]]
    )


def test_stop_request_ends_the_run_with_an_evaluation():
    result = make(None, hooks=[At(3, lambda state: state.request_stop())]).fit(
        rows(), val=rows(), epochs=9, batch_size=8
    )
    assert (result.step, result.status, "val/accuracy" in result.history[-1]) == (3, "stopped", True)


def test_samples_of_several_sizes_are_evaluated_and_predicted_at_their_own(backend):
    rng = np.random.default_rng(0)
    data = [(rng.normal(size=(side, 4, 2)), rng.integers(3, size=(side, 4))) for side in (3, 3, 5, 4, 3)]
    trainer = make(backend, pixel_net())
    outputs = trainer.predict(data, batch_size=4)
    hits = np.concatenate(
        [(out.argmax(-1) == mask).ravel() for out, (_, mask) in zip(outputs, data, strict=True)]
    )
    assert trainer.evaluate(data, batch_size=4)["accuracy"] == hits.mean()


def test_lr_is_scaled_by_the_batch_size_only_on_request():
    result = make(None, optimizer=optim.SGD(0.1, base_batch_size=4)).fit(rows(), steps=1, batch_size=8)
    assert result.metrics["lr"] == 0.2


X, Y = rows(8)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X[:0], Y[:0]), {}, "training data is empty"),
        ((X, Y[:5]), {}, "one row for each sample"),
        ((X[:, :5], Y), {}, r"layer '0', Linear\(in_features=6.*cannot take float32\[2, 5\]"),
        ((X, np.r_[Y[:7], 3]), {"batch_size": 2, "shuffle": False}, "label 3, but there are 3 classes"),
        ((X, Y - 1), {}, "label -1"),
        ((X, np.eye(3, dtype=int)[Y]), {}, r"labels must have the shape \(8,\)"),
        ((X, Y.astype(str)), {}, "turn class names and text into indices"),
        (X, {}, "must be a pair"),
        ("photos/", {}, "is the path"),
        ([(X[0], 0), (X[1, :3], 1)], {"shuffle": False}, "Sample 1 is .* but sample 0"),
        ((X, Y), {"val": (X, Y + 5)}, "label"),
        ((X, None), {}, "None for its targets"),
        ((X, Y), {"val": iter([(X, Y)])}, "val data is an iterator"),
        ((X, Y), {"batch_size": 0}, "batch_size must be"),
        ((X, Y), {"drop_last": True}, "only 8 training samples"),
        ((X, Y), {"log_every": "often"}, "log_every is 'often'"),
        ((X, Y), {"epochs": None}, "Pass epochs or steps"),
    ],
)
def test_bad_input_is_named_before_any_update(backend, data, options, message):
    trainer = make(backend)
    start = trainer.weights()
    with pytest.raises(PolytrainError, match=message):
        trainer.fit(data, **{"epochs": 1} | options)
    assert_identical(trainer.weights(), start)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp33"}, "Did you mean 'fp32'"),
        (
            {"optimizer": optim.SGD(groups=[optim.Group("head.*")])},
            r"'head\.\*' matches no trainable parameter",
        ),
        ({"strategy": "magic"}, "Unknown strategy"),
        ({"device": "cuda:99"}, "no GPU 99"),
        ({"loss": losses.CrossEntropy}, "Give an instance"),
        ({"metrics": {"a": len}}, "metric 'a'"),
        ({"metrics": {"loss": metrics.Accuracy()}}, 'called "loss"'),
        ({"hooks": [print]}, "hooks holds"),
    ],
)
def test_bad_options_are_named(backend, options, message):
    with pytest.raises(PolytrainError, match=message):
        make(backend, **options)


def test_single_row_for_batch_norm_suggests_drop_last(backend):
    model = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3))
    with pytest.raises(PolytrainError, match="drop_last=True"):
        make(backend, model).fit(rows(9), epochs=1, batch_size=8)


def test_nested_lists_of_numbers_are_rows_to_predict(backend):
    trainer = make(backend, nn.Linear(2, 3))
    np.testing.assert_array_equal(
        trainer.predict([[1.0, 2.0], [3.0, 4.0]]), trainer.predict(np.array([[1.0, 2], [3, 4]]))
    )


def test_prediction_tries_the_model_only_on_shapes_that_are_new(backend, monkeypatch):
    trainer, x = make(backend, nn.Linear(2, 3)), np.ones((1, 2))
    first, probe, tried = trainer.predict(x), trainer._strategy.probe, []
    monkeypatch.setattr(
        trainer._strategy, "probe", lambda *arguments: tried.append(arguments) or probe(*arguments)
    )
    np.testing.assert_array_equal(trainer.predict(x), first)
    assert not tried
    for _ in range(2):
        with pytest.raises(PolytrainError, match="Linear"):
            trainer.predict(np.ones((1, 5)))


def test_second_fit_at_the_same_step_scores_its_own_validation_data():
    trainer = make(None)
    for data in (rows(seed=1), rows(seed=2)):
        assert trainer.fit(rows(), val=data, steps=2).metrics["val/loss"] == trainer.evaluate(data)["loss"]


def test_number_times_flag_is_right_or_refused(backend):
    trainer = make(backend, metrics={"positive": metrics.Mean(lambda outputs, _: outputs * (outputs > 0))})
    if backend == "tf":
        with pytest.raises(PolytrainError, match=r"ops\.where"):
            trainer.evaluate((X, Y))
    else:
        assert trainer.evaluate((X, Y))["positive"] == pytest.approx(trainer.predict(X).clip(0).mean())


def test_exhausted_generator_is_named():
    with pytest.raises(PolytrainError, match="no batches in epoch 2"):
        make(None).fit(iter(batches_of(rows(8), [4, 4])), epochs=2)
