"""What the Horovod strategy does with a torch model of the user's own."""

import pytest

from polytrain import PolytrainError
from tests.distributed.engines import run_on
from tests.support.models import assert_close, make, rows


def _two_fits_with_a_branch(strategy):
    import torch

    class Branching(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.usual, self.rare = torch.nn.Linear(6, 3), torch.nn.Linear(6, 3)

        def forward(self, x):
            is_rare = x[:, :1] > 1
            return self.usual(x) + is_rare * self.rare(x) if is_rare.any() else self.usual(x)

    torch.manual_seed(0)
    model = Branching()
    model.usual.requires_grad_(False).bias.requires_grad_(True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    trainer = make("torch", model, strategy=strategy, precision="fp64", optimizer=optimizer)
    for steps in (5, 10):
        trainer.fit(rows(), steps=steps, batch_size=4)
        assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())
        model.requires_grad_(True)
    return trainer.weights()


def _job(backend, strategy, folder):
    import torch

    class Lookup(torch.nn.Embedding):
        def forward(self, x):
            return torch.nn.functional.embedding(x, self.weight, sparse=True)

    labels = rows()[1]
    for model in (torch.nn.Embedding(3, 3, sparse=True), Lookup(3, 3)):
        with pytest.raises(PolytrainError, match="weight has a sparse gradient"):
            make(backend, model, strategy=strategy).fit((labels, labels), steps=1)
        assert not model.weight._post_accumulate_grad_hooks
    return _two_fits_with_a_branch(strategy)


def test_horovod_follows_branches_and_unfreezing_leaves_no_hook_and_refuses_sparse_gradients(tmp_path):
    for weights in run_on("horovod", 2, _job, tmp_path):
        assert_close(weights, _two_fits_with_a_branch("single"), 1e-12)
