"""Runs whose every number must be the same on any number of replicas. Each returns a flat dict of them."""

import errno
from unittest import mock

import numpy as np

from polytrain import PolytrainError, hooks, losses, metrics, nn, ops, optim
from polytrain.checkpoint import store
from polytrain.distributed import cluster
from tests.distributed import native_scenarios
from tests.support.models import At, Noisy, TwoHeads, changing_lr, make, pixel_net, pixels, rows


def _numbers(trainer, result):
    lines = {f"{line['step']} {key}": value for line in result.history for key, value in line.items()}
    return trainer.weights() | lines | {"step": result.step}


def hard_trainer(backend, strategy, **options):
    options.setdefault("optimizer", optim.AdamW(changing_lr()))
    return make(
        backend,
        nn.sync_batch_norm(pixel_net(norm=True)),
        loss=losses.CrossEntropy(ignore_index=255, class_weights=[0.3, 1.0, 2.0]),
        metrics={"m": metrics.ConfusionMatrix(3, ignore_index=255), "top2": metrics.TopK(2, ignore_index=255)},
        **{"strategy": strategy, "precision": "fp64", "accumulate": 2, "clip_norm": 0.1} | options,
    )


def hard_fit(trainer, steps, **options):
    """Batches of 10, 10 and 1: the replicas do not divide a micro-batch, and most get nothing of the last."""
    return trainer.fit(
        Noisy(*pixels(21)), val=pixels(21, 1), steps=steps, batch_size=10, eval_every=25, **options
    )


def accumulation_clipping_ignored_pixels_short_batch_and_synchronised_norm(backend, strategy, folder):
    trainer = hard_trainer(backend, strategy)
    numbers = _numbers(trainer, hard_fit(trainer, 100))
    for count in (21, 1):
        numbers |= {
            f"{count} samples {key}": value
            for key, value in trainer.evaluate(pixels(count, 2), batch_size=8).items()
        }
        numbers[f"{count} predictions"] = trainer.predict(pixels(count, 2)[0], batch_size=8)
    return numbers


def _mean_loss(outputs, targets):
    return {"fit": ops.mean(ops.cross_entropy(outputs, targets)), "size": 0.1 * ops.mean(ops.square(outputs))}


def phases_with_unused_parameters_and_a_function_as_loss(backend, strategy, folder, rows_of_data=22, **options):
    options = {
        "optimizer": optim.SGD(changing_lr(0.1), momentum=0.9, weight_decay=0.1),
        "precision": "fp64",
    } | options
    trainer = make(
        backend,
        TwoHeads(),
        loss=_mean_loss,
        strategy=strategy,
        phases={"first": 0, "both": 5, "again": 10},
        **options,
    )
    return _numbers(trainer, trainer.fit(rows(rows_of_data), val=rows(5), steps=15, batch_size=7, log_every=1))


def precise_norm_and_moving_average(backend, strategy, folder):
    chosen = [hooks.MovingAverage(0.5), hooks.PreciseBatchNorm(pixels(21), batch_size=7)]
    trainer = hard_trainer(backend, strategy, hooks=chosen, accumulate=1)
    return _numbers(trainer, hard_fit(trainer, 2))


def rule_that_is_not_fused(backend, strategy, folder):
    trainer = hard_trainer(backend, strategy, optimizer=optim.Muon(changing_lr()), accumulate=1)
    return _numbers(trainer, trainer.fit(pixels(20), steps=4, batch_size=10))


def _is_last_process(state):
    return state.rank == state.trainer.strategy.processes - 1


def stop_request_and_nan_on_one_replica_alone(backend, strategy, folder):
    x, y = rows(60)
    x[23] = np.nan
    stop = At(7, lambda state: _is_last_process(state) and state.request_stop())
    trainer = make(backend, strategy=strategy, precision="fp64", hooks=[stop])
    result = trainer.fit((x, y), epochs=5, batch_size=6, shuffle=False)
    assert (result.step, result.metrics["train/skipped_steps"]) == (7, 1)
    return _numbers(trainer, result)


def full_disk_reaches_every_replica(backend, strategy, folder):
    def fit(steps):
        trainer = make(
            backend, strategy=strategy, precision="fp64", out=folder / "run", hooks=[hooks.Checkpoints(keep=1)]
        )
        return _numbers(trainer, trainer.fit(rows(), steps=steps, batch_size=8, resume=True))

    fit(3)
    with (
        mock.patch.object(store, "_write", side_effect=OSError(errno.ENOSPC, "No space left on device")),
        mock.patch("polytrain.storage.writing.RETRY_SECONDS", (0,)),
    ):
        try:
            fit(30)
        except PolytrainError as error:
            message = str(error)
    assert "No space left on device" in message
    return fit(6)


def step_of_the_users_own(backend, strategy, folder):
    # It needs scikit-learn, which the GPU check does without.
    from examples import gan

    trainer = gan.make_trainer(
        backend, strategy=strategy, precision="fp64", clip_norm=1.0, accumulate=2, progress=False, device="cpu"
    )
    return _numbers(
        trainer,
        trainer.fit(
            (rows(15)[0].repeat(3, 1)[:, : gan.NOISE], gan.NoiseAndDigits.images[:15]), steps=6, batch_size=7
        ),
    )


def native_model_and_optimizer(backend, strategy, folder):
    """Each process starts from weights of its own, and the chief's count."""
    rng = np.random.default_rng(cluster.detect().rank if strategy == "auto" else 0)
    if backend == "torch":
        import torch

        model = torch.nn.Linear(6, 3)
        model.load_state_dict(
            {name: torch.tensor(rng.normal(size=tensor.shape)) for name, tensor in model.state_dict().items()}
        )
        parts = {
            "loss": torch.nn.CrossEntropyLoss(),
            "optimizer": torch.optim.SGD(model.parameters(), 0.1, 0.9),
        }
    else:
        import keras

        model = keras.Sequential(
            [
                keras.Input((6,), dtype="float64"),
                keras.layers.Dense(3, dtype="float64", kernel_regularizer="l2"),
            ]
        )
        model.set_weights([rng.normal(size=weight.shape) for weight in model.weights])
        parts = {"optimizer": keras.optimizers.SGD(0.1, 0.9)}
    trainer = make(backend, model, strategy=strategy, precision="fp64", **parts)
    numbers = _numbers(trainer, trainer.fit(rows(22), val=rows(5), steps=8, batch_size=7))
    values = model.weight.detach().numpy() if backend == "torch" else model.get_weights()[0]
    return numbers | {"the user's own": values}


SCENARIOS = [
    accumulation_clipping_ignored_pixels_short_batch_and_synchronised_norm,
    phases_with_unused_parameters_and_a_function_as_loss,
    precise_norm_and_moving_average,
    rule_that_is_not_fused,
    stop_request_and_nan_on_one_replica_alone,
    full_disk_reaches_every_replica,
    step_of_the_users_own,
    native_model_and_optimizer,
    *native_scenarios.SCENARIOS,
]


def all_scenarios(backend, strategy, folder):
    return {
        f"{scenario.__name__}: {key}": value
        for scenario in SCENARIOS
        for key, value in scenario(backend, strategy, folder).items()
    }
