"""Runs a function under FSDP, and the models that it is tried on."""

import pickle

import numpy as np
import pytest

from polytrain import Trainer, optim
from polytrain.distributed import cluster
from tests.support.processes import launch_forked

torch = pytest.importorskip("torch")


def on_processes(count, function, folder, *arguments):
    """What `function(folder, *arguments)` gives on each process, by rank."""
    launch_forked(_job, function, folder, arguments, nproc=count)
    return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(count)]


def _job(function, folder, arguments):
    (folder / f"result-{cluster.detect().rank}").write_bytes(pickle.dumps(function(folder, *arguments)))


def fsdp(**options):
    from polytrain_torch.strategies import FSDP

    return FSDP(**options)


class Block(torch.nn.Module):
    def __init__(self, width, norm):
        super().__init__()
        self.norm, self.up, self.down = norm(width), torch.nn.Linear(width, 7), torch.nn.Linear(7, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(torch.nn.Module):
    """No number of processes divides its sizes, and it has a scalar."""

    def __init__(self, width=5, norm=torch.nn.LayerNorm):
        super().__init__()
        self.first, self.scale = torch.nn.Linear(6, width), torch.nn.Parameter(torch.tensor(1.5))
        self.blocks = torch.nn.ModuleList(Block(width, norm) for _ in range(3))
        self.head = torch.nn.Linear(width, 3)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.scale


def net(kind=Net, **options):
    torch.manual_seed(0)
    return kind(**options)


def trainer_of(model, strategy, **options):
    defaults = {"loss": torch.nn.CrossEntropyLoss(), "optimizer": optim.AdamW(0.02), "precision": "fp64"}
    return Trainer(model, strategy=strategy, device="cpu", progress=False, **defaults | options)


def gpt2():
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 23, "n_positions": 9, "n_embd": 8, "n_layer": 2, "n_head": 2}
    off = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"), 0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **off))


def sentences(count=22):
    rng = np.random.default_rng(count)
    ids = rng.integers(1, 23, (count, 7))
    return {"input_ids": ids, "labels": np.where(rng.random(ids.shape) < 0.7, ids, -100)}
