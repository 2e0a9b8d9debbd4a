"""A loss sees the whole batch of all replicas."""

import numpy as np
import pytest

from polytrain import PolytrainError, Trainer, data, metrics, ops, optim
from tests.distributed.engines import run_on
from tests.support import coupled
from tests.support.models import Batches, assert_close

NAMES = ["pairwise", "masked", "by_rank", "neighbours"]
# Batches of 9 and 1: the replicas do not divide a micro-batch, and one gets nothing of the last.
ROWS, BATCH_SIZE = 10, 9
FORMS = coupled.of_outputs, coupled.of_model


def _step(models, x, targets):
    yield "judge", coupled.pairwise(models.judge(ops.stop_gradient(made := models.maker(x))), targets)
    yield "maker", coupled.by_rank(models.judge(made), targets)


def _gradient_penalty(model, batch):
    if "torch" in str(type(x := batch[0])):
        import torch

        (slopes,) = torch.autograd.grad(model(x := x.clone().requires_grad_()).sum(), x, create_graph=True)
    else:
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(x)
            total = ops.sum(model(x))
        slopes = tape.gradient(total, x)
    return ops.mean(ops.square(slopes - 1))


def _two_views(samples):
    return np.concatenate([samples, np.flip(samples, 1)]), np.zeros(2 * len(samples))


def _numbers(backend, strategy, folder):
    found, samples, is_sharded = {}, coupled.samples(ROWS), strategy == "fsdp"

    def new_strategy():
        if not is_sharded:
            return strategy
        from polytrain_torch.strategies import FSDP

        return FSDP(blocks=["2"])  # the loss reads the first layer's weight

    for form in FORMS:
        options = {"strategy": new_strategy(), "accumulate": 2}
        found[form.__name__] = coupled.trained(backend, form(NAMES), samples, BATCH_SIZE, **options)
    loss = coupled.of_outputs(["for_eight_rows"])
    found["eight rows"] = coupled.trained(backend, loss, coupled.samples(8), 8, strategy=new_strategy())[1]
    options = {"backend": backend, "strategy": new_strategy(), "precision": "fp64", "progress": False}
    found["scores"] = Trainer(coupled.network(), loss=coupled.of_model(NAMES), **options).evaluate(
        coupled.samples(21), batch_size=8
    )
    if not is_sharded:
        models = {"maker": coupled.network(), "judge": coupled.network()}
        trainer = Trainer(models, step=_step, optimizer={name: optim.SGD(0.1) for name in models}, **options)
        trainer.fit(samples, epochs=1, batch_size=BATCH_SIZE)
        found["step"] = trainer.weights()
        found["penalty"] = coupled.trained(backend, _gradient_penalty, samples, BATCH_SIZE, strategy=strategy)[
            1
        ]
    found["collated"] = coupled.trained(
        backend,
        coupled.of_outputs(["neighbours"]),
        data.Loader(list(samples[0]), collate=_two_views),
        5,
        strategy=new_strategy(),
    )[1]
    return found


@pytest.fixture(scope="module")
def alone():
    pytest.importorskip("torch")
    return _numbers("torch", "single", None)


def _sharded(backend, strategy, folder):
    return _numbers(backend, "fsdp", folder)


@pytest.mark.parametrize(
    ("engine", "job"),
    [
        ("ddp", _numbers),
        ("ddp", _sharded),
        ("horovod", _numbers),
        ("mirrored", _numbers),
        pytest.param("multi-worker", _numbers, marks=pytest.mark.slow),
    ],
)
@pytest.mark.processes
def test_any_loss_gives_the_update_and_the_score_of_one_device(alone, engine, job, tmp_path):
    for found in run_on(engine, 2, job, tmp_path):
        for form in FORMS:
            before, after = found[form.__name__]
            assert_close(
                after, coupled.by_autograd(before, form(NAMES), coupled.samples(ROWS), BATCH_SIZE), 1e-9
            )
        for part in found.keys() & {"collated", "eight rows", "penalty", "scores", "step"}:
            assert_close(found[part], alone[part], 1e-9)


def _with_draws_and_collectives(backend, strategy, folder):
    import torch
    from torch.distributed import nn as collectives

    def trainer_of(loss, **options):
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 3)
        return Trainer(model, loss=loss, optimizer=optim.SGD(0.1), precision="fp64", progress=False, **options)

    def denoising(model, batch):
        # The second draw differs from process to process.
        noise = torch.randn_like(batch[0]) + torch.rand((), generator=private, dtype=torch.float64)
        return (model(batch[0] + noise) - noise).square().mean()

    def gathering(model, batch):
        outputs, targets = model(batch[0]), batch[1]
        if torch.distributed.is_initialized():
            outputs, targets = (torch.cat(collectives.all_gather(part)) for part in (outputs, targets))
        return coupled.pairwise(outputs, {"y": targets}), outputs[: len(batch[0])] * 0

    found, (x, targets) = {}, coupled.samples(11)
    for loss in (denoising, gathering):
        trainer = trainer_of(loss, accumulate=2, metrics={"error": metrics.MAE()} if loss is gathering else {})
        private = torch.Generator().manual_seed(trainer.strategy.rank)
        trainer.fit((x[:8], targets["y"][:8]), epochs=2, batch_size=8)
        found |= {f"{loss.__name__} {name}": value for name, value in trainer.weights().items()}
    found["error"] = trainer.evaluate((x, targets["y"]), batch_size=8)["error"]

    def late(model, batch):
        steps.append(None)
        return _gradient_penalty(model, batch) if len(steps) > 1 else model(batch[0]).mean()

    if trainer.strategy.processes > 1:
        steps = []
        with pytest.raises(PolytrainError, match="took none in its trial"):
            trainer_of(late).fit((x, x), steps=2)

    # Each process pads its own inputs.
    parts = [
        (np.tile(x[at : at + 2, None], (1, width, 1)), x[at : at + 2]) for at, width in enumerate([2, 3, 4, 1])
    ]
    strategy = trainer.strategy
    pooling = type(
        "Pooling", (torch.nn.Linear,), {"forward": lambda self, x: torch.nn.Linear.forward(self, x).sum(1)}
    )
    torch.manual_seed(0)
    trainer = Trainer(
        pooling(3, 3),
        loss=lambda outputs, targets: coupled.pairwise(outputs, {"y": targets}),
        optimizer=optim.SGD(0.1),
        precision="fp64",
        accumulate=4 // strategy.processes,
        progress=False,
    )
    trainer.fit(Batches(parts[strategy.rank :: strategy.processes]), epochs=2)
    return found | trainer.weights()


@pytest.mark.processes
def test_draws_in_the_loss_its_own_collectives_and_inputs_of_several_widths(torch, tmp_path):
    expected = _with_draws_and_collectives("torch", "single", tmp_path)
    for found in run_on("ddp", 2, _with_draws_and_collectives, tmp_path):
        assert_close(found, expected, 1e-9)
