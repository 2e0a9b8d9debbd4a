"""Losses that no weighing of micro-batches could add up, and the update that plain autograd gives for them."""

import numpy as np

from polytrain import nn, ops, optim
from tests.support.models import make


def _errors(outputs, targets):
    return ops.sum(ops.square(outputs - targets["y"]), 1)


def mean(outputs, targets):
    return ops.mean(_errors(outputs, targets))


def summed(outputs, targets):
    return 0.1 * ops.sum(_errors(outputs, targets))


def masked(outputs, targets):
    return ops.sum(_errors(outputs, targets) * targets["known"]) / ops.clip(ops.sum(targets["known"]), min=1.0)


def pairwise(outputs, targets):
    scores = ops.log_softmax(ops.matmul(outputs, ops.moveaxis(targets["y"], 0, 1)))
    return -ops.mean(ops.sum(scores * ops.asarray(np.eye(scores.shape[0]), like=scores), 1))


def by_rank(outputs, targets):
    """Cox's partial likelihood, with the rows sorted by a time."""
    rows = outputs.shape[0]
    risks = ops.take(outputs[:, 0], ops.top_k(targets["y"][:, 0], rows)[1])
    at_risk = ops.matmul(ops.asarray(np.tri(rows), like=risks), ops.exp(risks))
    return ops.mean(ops.log(at_risk) - risks)


def neighbours(outputs, targets):
    """It depends on the order of the rows."""
    return ops.sum(ops.square(outputs[1:] - outputs[:-1])) + ops.sum(outputs[0])


def rooted(outputs, targets):
    return ops.sqrt(mean(outputs, targets))


def for_eight_rows(outputs, targets):
    first, second = (ops.reshape(outputs, (2, 4, 3))[view] for view in (0, 1))
    return pairwise(first, {"y": second})


ANY_SIZE = ["mean", "summed", "masked", "pairwise", "by_rank", "neighbours", "rooted"]
TERMS = {name: globals()[name] for name in (*ANY_SIZE, "for_eight_rows")}


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))


def samples(count, seed=0):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(2, count, 3))
    return x, {"y": y, "known": (rng.random(count) < 0.4) * 1.0}


def of_outputs(names):
    return lambda outputs, targets: {name: TERMS[name](outputs, targets) for name in names}


def of_model(names):
    """It feeds the model its own outputs, and a batch of twice the rows, and reads a weight."""

    def loss(model, batch):
        x, targets = batch
        outputs = model(ops.tanh(model(x))) + model(ops.concat([x, 2 * x]))[x.shape[0] :]
        return of_outputs(names)(outputs, targets) | {"decay": 0.1 * ops.sum(ops.square(model[0].weight))}

    return loss


def trained(backend, loss, data, batch_size, **options):
    trainer = make(
        backend, network(), loss=loss, optimizer=optim.SGD(0.1), metrics={}, precision="fp64", **options
    )
    before = trainer.weights()
    trainer.fit(data, epochs=1, batch_size=batch_size, shuffle=False)
    return before, trainer.weights()


def by_autograd(weights, loss, data, batch_size):
    """One epoch of a plain loop on whole batches."""
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 3)).double()
    model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for start in range(0, len(data[0]), batch_size):
        rows = slice(start, start + batch_size)
        x, targets = (
            torch.tensor(data[0][rows]),
            {key: torch.tensor(part[rows]) for key, part in data[1].items()},
        )
        takes_model = loss.__code__.co_varnames[0] == "model"
        optimizer.zero_grad()
        sum((loss(model, (x, targets)) if takes_model else loss(model(x), targets)).values()).backward()
        optimizer.step()
    return {name: value.numpy() for name, value in model.state_dict().items()}
