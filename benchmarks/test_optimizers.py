"""A whole step with the fused kernels of SGD and Adam, beside the same step with their rules, on a CPU."""

from functools import partial

import pytest

from benchmarks import workloads
from benchmarks.timing import fit_rounds, interleave
from polytrain import backends, optim

# Each with the shape of a sample, the batch size, the steps of a round and the rounds.
MODELS = {"MLP": (workloads.mlp, (64,), 32, 300, 15), "ResNet-18": (workloads.resnet18, (96, 96, 3), 8, 3, 9)}
OPTIONS = {optim.SGD: {"momentum": 0.9}, optim.Adam: {}, optim.AdamW: {}}


def unfused(kind):
    """A class that overrides `update` runs by its rule."""
    return type(kind.__name__, (kind,), {"update": lambda self, *arguments: kind.update(self, *arguments)})


def rounds_of(model, backend, optimizer):
    make_model, shape, batch_size, steps, _ = MODELS[model]
    trainer = workloads.trainer(make_model(), backend, optimizer=optimizer)
    return fit_rounds(trainer, workloads.data(steps, batch_size, *shape), batch_size, steps)


@pytest.mark.parametrize("kind", OPTIONS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("backend", backends.installed())
def test_fused_kernel_beside_the_rule(record, backend, model, kind):
    rounds = partial(rounds_of, model, backend)
    fused, by_rule = (rounds(rule(1e-3, **OPTIONS[kind])) for rule in (kind, unfused(kind)))
    comparison = interleave(fused, by_rule, MODELS[model][-1])
    record(f"{model} step with fused {kind.__name__}, {backend}", "the same by its rule", comparison, 1.0)
