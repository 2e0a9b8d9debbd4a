"""What is done with a stored run. The releases ran this file too, so it may use only what their manuals show."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from polytrain import Trainer, hooks, optim
from polytrain.cli import main

ROOT = "/tmp/polytrain-fixtures"
"""Where the runs were trained. The tests put their own folder in its place."""
STORED_STEPS, RESUMED_STEPS = 3, 6
_ROWS = np.random.default_rng(0).normal(size=(32, 6))
_DATA = _ROWS, _ROWS[:, ::-1].copy()


def command(*words):
    with contextlib.redirect_stdout(output := io.StringIO()):
        status = main([str(word) for word in words])
    assert status == 0, output.getvalue()
    return output.getvalue()


def recipe_scores(run):
    scores = json.loads(command("eval", run, "--json"))
    return {name: value for name, value in scores.items() if isinstance(value, float)}


def resume_recipe(recipe, run, steps=RESUMED_STEPS, *words):
    """Returns the weights."""
    command("train", recipe, "--out", run, "--resume", *words, f"steps={steps}")
    return load_file(Path(run, f"checkpoints/step-{steps:08d}/weights.safetensors"))


def _torch_trainer(out, wrap=lambda model: model, optimizer=lambda model: optim.Adam(0.01), **options):
    import torch

    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 6)).double())
    return Trainer(
        model,
        loss=torch.nn.MSELoss(),
        optimizer=optimizer(model),
        precision="fp64",
        out=str(out),
        progress=False,
        **options,
    )


def _frozen(out):
    def freeze(model):
        model[0].requires_grad_(False)
        return model

    return _torch_trainer(out, freeze, hooks=[hooks.Checkpoints(frozen_once=True)])


def _averaged(out, **options):
    return _torch_trainer(out, hooks=[hooks.MovingAverage(0.5), hooks.EarlyStopping(patience=2)], **options)


def _compiled(out):
    import torch

    return _torch_trainer(
        out, lambda model: torch.compile(model, backend="eager"), hooks=[hooks.MovingAverage(0.5)]
    )


def _scheduled(out):
    import torch

    def with_scheduler(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    return _torch_trainer(out, optimizer=with_scheduler)


def _keras(out):
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(size, name=f"dense_{size}", dtype="float64") for size in (8, 6)]
    return Trainer(
        keras.Sequential([keras.Input((6,), dtype="float64"), *layers], name="model"),
        loss=keras.losses.MeanSquaredError(dtype="float64"),
        optimizer=keras.optimizers.Adam(0.01),
        precision="fp64",
        compile=False,
        out=str(out),
        progress=False,
    )


TRAINERS = {
    "plain": _torch_trainer,
    "frozen": _frozen,
    "sharded": _torch_trainer,
    "averaged": _averaged,
    "compiled": _compiled,
    "scheduled": _scheduled,
    "keras": _keras,
    "loader": _torch_trainer,
}


def program_scores(name, run):
    trainer = TRAINERS[name](run)
    trainer.load(str(run))
    return dict(trainer.evaluate(_DATA))


def train_program(name, out, steps=RESUMED_STEPS, **options):
    """Starts or resumes the run, and returns the weights."""
    trainer = TRAINERS[name](out, **options)
    if name == "loader":
        import torch

        rows = torch.utils.data.TensorDataset(*map(torch.from_numpy, _DATA))
        trainer.fit(torch.utils.data.DataLoader(rows, 4, shuffle=True), steps=steps, resume=True)
    else:
        trainer.fit(_DATA, val=_DATA, steps=steps, batch_size=8, eval_every=1, resume=True)
    return {key.replace("_orig_mod.", ""): array for key, array in trainer.weights().items()}
