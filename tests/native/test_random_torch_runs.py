"""Random torch models, losses, optimizers, freezing and loaders, beside the loop that their user would write."""

import tempfile
from functools import partial
from typing import NamedTuple

import pytest

from polytrain import Trainer, losses, optim
from polytrain.utils import seeding
from tests.native.random_runs import assert_equal_or_refused
from tests.support.models import Batches

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.nn.utils import parametrizations  # noqa: E402
from torch.optim import lr_scheduler  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset  # noqa: E402

WIDTH, ROWS = 4, 14
REASONS = ("compares each row with every other", "no parameter to train")


class Centred(nn.Module):
    """Assigns to one buffer in training, and counts every call in another."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        if self.training:
            self.centre = 0.8 * self.centre + 0.2 * x.detach().mean(0)
        return x - self.centre + 0.01 * self.calls


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return (self.left if x[0, 0] > x[0, 1] else self.right)(x)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.full((WIDTH, WIDTH), -torch.inf).triu(1))
        self.scores = nn.Parameter(torch.randn(WIDTH, WIDTH))

    def forward(self, x):
        return x @ (self.scores + self.mask).softmax(1)


class Lookup(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.table = nn.Embedding(5, WIDTH, sparse=sparse)

    def forward(self, x):
        return x + self.table(x[:, 0].detach().abs().mul(3).long() % 5)


def tied():
    first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


BLOCKS = {
    "linear": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()),
    "batch norm": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH, eps=0.1)),
    "cumulative norm": lambda: nn.BatchNorm1d(WIDTH, eps=0.1, momentum=None),
    "layer norm": lambda: nn.LayerNorm(WIDTH, eps=0.1),
    "dropout": lambda: nn.Dropout(0.3),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "tied": tied,
    "centred": Centred,
    "branching": Branching,
    "masked": Masked,
    "lookup": partial(Lookup, False),
    "sparse lookup": partial(Lookup, True),
}


class Uncertain(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_variance = nn.Parameter(torch.zeros(3))

    def forward(self, outputs, targets):
        return ((outputs - targets) ** 2 * (-self.log_variance).exp() + self.log_variance).mean()


def two_terms(outputs, targets):
    return {"fit": functional.cross_entropy(outputs, targets), "size": outputs.square().mean()}


def class_weights():
    return torch.tensor([0.5, 1.0, 3.0], dtype=torch.float64)


def mixed():
    weighted, summed = nn.CrossEntropyLoss(class_weights()), nn.CrossEntropyLoss(reduction="sum")
    return (
        losses.Sum(a=two_terms, b=(0.5, weighted), c=(0.1, summed)),
        lambda out, y: sum(two_terms(out, y).values()) + 0.5 * weighted(out, y) + 0.1 * summed(out, y),
    )


def same(loss):
    return loss, loss


# The kind of targets, and what makes the Trainer's loss and the hand-written one.
LOSSES = {
    "cross entropy": ("labels", lambda: same(nn.CrossEntropyLoss())),
    "weighted": ("labels", lambda: same(nn.CrossEntropyLoss(class_weights(), label_smoothing=0.1))),
    "ignoring": ("some labels", lambda: same(partial(functional.cross_entropy, ignore_index=-1))),
    "summed": ("labels", lambda: same(nn.CrossEntropyLoss(reduction="sum"))),
    "soft": ("shares", lambda: same(nn.CrossEntropyLoss(class_weights()))),
    "margin": ("labels", lambda: same(nn.MultiMarginLoss())),
    "summed margin": ("labels", lambda: same(nn.MultiMarginLoss(reduction="sum"))),
    "divergence": ("shares", lambda: same(nn.KLDivLoss(reduction="batchmean"))),
    "binary": ("shares", lambda: same(nn.BCEWithLogitsLoss(pos_weight=class_weights()))),
    "huber": ("shares", lambda: same(nn.HuberLoss(reduction="sum"))),
    "function": ("shares", lambda: same(lambda out, y: (out - y).abs().pow(1.5).mean())),
    "own parameters": ("shares", lambda: same(Uncertain())),
    "terms": ("labels", lambda: (two_terms, lambda out, y: sum(two_terms(out, y).values()))),
    "mixed": ("labels", mixed),
    "polytrain's": ("labels", lambda: (losses.CrossEntropy(), functional.cross_entropy)),
    "column": ("values", lambda: (nn.MSELoss(), lambda out, y: functional.mse_loss(out[:, 0], y))),
    "broadcasting": ("values", lambda: same(lambda out, y: (out - y).square().mean())),
}

OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.02, momentum=0.9),
    "adagrad": partial(torch.optim.Adagrad, lr=0.05, eps=1e-3),
    "adamw": partial(torch.optim.AdamW, lr=0.02, eps=1e-3),
    "rmsprop": partial(torch.optim.RMSprop, lr=0.005, eps=1e-3, momentum=0.5, centered=True),
    "nadam": partial(torch.optim.NAdam, lr=0.02, eps=1e-3),
    "lbfgs": partial(torch.optim.LBFGS, lr=0.02, max_iter=2, history_size=3),
    "polytrain sgd": partial(torch.optim.SGD, lr=0.02, momentum=0.9, weight_decay=0.01),
    "polytrain adamw": partial(torch.optim.AdamW, lr=0.02, eps=1e-3, weight_decay=0.1),
}
POLYTRAINS = {
    "polytrain sgd": lambda: optim.SGD(0.02, momentum=0.9, weight_decay=0.01),
    "polytrain adamw": lambda: optim.AdamW(0.02, eps=1e-3, weight_decay=0.1),
}
SCHEDULERS = {
    "step": partial(lr_scheduler.StepLR, step_size=2, gamma=0.5),
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=9),
    "function": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
}


class Plan(NamedTuple):
    blocks: list
    loss: str
    optimizer: str
    scheduler: str | None
    clip_norm: float | None
    batch_size: int
    loader: str
    validates: bool
    freezing: list
    """For each call of `fit`, how each block is frozen."""
    restarts: bool
    """Whether each later `fit` is a resume, with all objects made again."""


def draw_plan(rng):
    optimizer = rng.choice(list(OPTIMIZERS))
    takes_sparse = optimizer in ("sgd", "adagrad")
    blocks = rng.choices(
        [name for name in BLOCKS if takes_sparse or name != "sparse lookup"], k=rng.randint(1, 4)
    )
    ways = ["", "", "gradient", "mode", "gradient and mode"]
    return Plan(
        blocks,
        rng.choice(list(LOSSES)),
        optimizer,
        None if optimizer in POLYTRAINS else rng.choice([None, *SCHEDULERS]),
        None if "sparse lookup" in blocks else rng.choice([None, 0.5]),
        rng.choice([4, 7]),
        rng.choice(["plain", "shuffling", "dropping", "list"]),
        rng.random() < 0.5,
        [rng.choices(ways, k=len(blocks)) for _ in range(rng.randint(1, 3))],
        rng.random() < 0.5,
    )


def make_parts(plan):
    torch.manual_seed(0)
    kind, make_loss = LOSSES[plan.loss]
    head = nn.Linear(WIDTH, 1 if kind == "values" else 3)
    model = nn.Sequential(*(BLOCKS[name]() for name in plan.blocks), head).double()
    loss, by_hand = make_loss()
    of_loss = list(loss.double().parameters()) if isinstance(loss, nn.Module) else []
    optimizer = OPTIMIZERS[plan.optimizer]([*model.parameters(), *of_loss])
    return model, loss, by_hand, optimizer, plan.scheduler and SCHEDULERS[plan.scheduler](optimizer)


def make_loader(plan):
    torch.manual_seed(1)
    x, labels = torch.randn(ROWS, WIDTH).double(), torch.randint(3, (ROWS,))
    targets = {
        "labels": labels,
        "some labels": labels.index_fill(0, torch.tensor([5]), -1),
        "shares": torch.rand(ROWS, 3).double().softmax(1),
        "values": x.sum(1),
    }
    data = TensorDataset(x, targets[LOSSES[plan.loss][0]])
    loader = DataLoader(data, plan.batch_size, plan.loader == "shuffling", drop_last=plan.loader == "dropping")
    return Batches(loader) if plan.loader == "list" else loader


def freeze(model, ways):
    for block, way in zip(model, ways, strict=False):
        block.requires_grad_("gradient" not in way).train("mode" not in way)


def outcome(model, optimizer):
    """All that the user can see afterwards."""
    parameters = optimizer.param_groups[0]["params"]
    return {
        **{name: tensor.nan_to_num(neginf=-1).numpy() for name, tensor in model.state_dict().items()},
        **{f"parameter {number}": parameter.detach().numpy() for number, parameter in enumerate(parameters)},
        "requires_grad": [float(parameter.requires_grad) for parameter in parameters],
        "training": [float(module.training) for module in model.modules()],
    }


def by_trainer(plan):
    loader, trainer = make_loader(plan), None
    val = make_loader(plan) if plan.validates else None
    with tempfile.TemporaryDirectory() as out:
        for number, ways in enumerate(plan.freezing):
            if trainer is None or plan.restarts:
                model, loss, _, optimizer, scheduler = make_parts(plan)
                given = POLYTRAINS[plan.optimizer]() if plan.optimizer in POLYTRAINS else (optimizer, scheduler)
                freeze(model, ways)
                options = {"clip_norm": plan.clip_norm, "out": out if plan.restarts else None, "device": "cpu"}
                trainer = Trainer(
                    model, loss=loss, optimizer=given, precision="fp64", progress=False, **options
                )
            freeze(model, ways)
            if not number:
                torch.manual_seed(2)
            trainer.fit(loader, val=val, epochs=number + 1, resume=plan.restarts)
    return outcome(model, optimizer)


def by_hand(plan):
    loader, val = make_loader(plan), make_loader(plan) if plan.validates else []
    model, _, loss, optimizer, scheduler = make_parts(plan)

    def closure(x, y):
        optimizer.zero_grad()
        (value := loss(model(x), y)).backward()
        if plan.clip_norm:
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], plan.clip_norm)
        return value

    torch.manual_seed(2)
    step = 0
    for ways in plan.freezing:
        freeze(model, ways)
        for x, y in loader:
            with torch.random.fork_rng([]):
                torch.manual_seed(seeding.model_seed(0, step, 0, 0))
                optimizer.step(partial(closure, x, y))
            if scheduler:
                scheduler.step()
            step += 1
        with torch.no_grad():
            for x, _ in val:
                model.eval()(x)
        freeze(model.train(), ways)
    return outcome(model, optimizer)


@pytest.mark.slow
def test_each_run_ends_as_the_hand_written_loop_or_is_refused():
    assert_equal_or_refused(draw_plan, by_trainer, by_hand, REASONS, examples=80, tolerance=1e-8)
