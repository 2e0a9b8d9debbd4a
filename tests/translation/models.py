"""Small torch models of many kinds, each with a batch, and the loop by hand that they are compared with."""

import numpy as np
import pytest
import torch
from torch import nn

from polytrain import Trainer

ROWS = 4
RNG = np.random.default_rng(0)
LABELS = RNG.integers(3, size=ROWS)


def images(side):
    return np.random.default_rng(1).normal(size=(ROWS, 3, side, side))


def from_timm(name, side, **options):
    return lambda: (
        pytest.importorskip("timm").create_model(name, num_classes=3, **options),
        (images(side), LABELS),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.LeakyReLU())
        self.middle = nn.Sequential(
            nn.MaxPool2d(2), nn.Conv2d(4, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6), nn.ReLU(True)
        )
        self.up, self.head = nn.ConvTranspose2d(6, 4, 2, 2), nn.Conv2d(8, 3, 1)

    def forward(self, x):
        skip = self.down(x)
        return self.head(torch.cat([skip, self.up(self.middle(skip))], 1))


class Tagger(nn.Module):
    def __init__(self, kind=nn.LSTM, **options):
        super().__init__()
        self.options = {"sizes": [4, 5]}
        self.words, self.head = nn.Embedding(9, 4, padding_idx=0), nn.LazyLinear(3)
        self.recurrent = kind(4, 5, **{"num_layers": 2, "batch_first": True, "bidirectional": True} | options)
        self(torch.zeros(1, 2, dtype=torch.long))

    def forward(self, tokens):
        return self.head(self.recurrent(self.words(tokens))[0]).mean(1)


def text(kind):
    from tests.support.transformers import tokens, transformer

    pytest.importorskip("transformers")
    return transformer(kind), tokens(kind)


KINDS = {
    "resnet18": from_timm("resnet18", 64),
    "convnext": from_timm("convnext_atto", 32, depths=(1, 1, 1, 1), ls_init_value=0.1),
    "vit": from_timm("vit_tiny_patch16_224", 32, img_size=32, depth=2),
    "unet": lambda: (UNet(), (images(8), np.random.default_rng(2).integers(3, size=(ROWS, 8, 8)))),
    "lstm": lambda: (Tagger(), (np.random.default_rng(2).integers(9, size=(ROWS, 6)), LABELS)),
    "bert": lambda: text("bert"),
    "gpt2": lambda: text("gpt2"),
}


def made(kind):
    torch.manual_seed(0)
    model, batch = KINDS[kind]()
    return model.double().train(), batch


def trainer_of(model, **options):
    usual = {
        "loss": nn.CrossEntropyLoss(),
        "backend": "tf",
        "precision": "fp64",
        "device": "cpu",
        "progress": False,
    }
    return Trainer(model, **usual | options)


def state(model):
    return {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}


def by_hand(model, batches, optimizer, scheduler=None, loss=nn.functional.cross_entropy):
    for batch in batches:
        optimizer.zero_grad()
        if isinstance(batch, dict):
            model(**{key: torch.as_tensor(array) for key, array in batch.items()}).loss.backward()
        else:
            loss(model(torch.as_tensor(batch[0])), torch.as_tensor(batch[1])).backward()
        optimizer.step()
        scheduler and scheduler.step()
    return state(model)
