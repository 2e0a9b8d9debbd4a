"""A Transformers model as it is. Four micro-batches of unequal lengths give the update of one big batch."""

import pydoc_data.topics

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2Config, GPT2LMHeadModel

from polytrain import Trainer, data, optim

lines = [line.encode() for line in pydoc_data.topics.topics["with"].splitlines() if len(line) > 3]


def collate(lines):
    """Each byte is a token. The label -100 marks padding."""
    labels = pad_sequence([torch.tensor(list(line)) for line in lines], batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def train(accumulate):
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = GPT2Config(
        vocab_size=256, bos_token_id=0, eos_token_id=0, n_embd=32, n_layer=2, n_head=2, **no_dropout
    )
    trainer = Trainer(GPT2LMHeadModel(config), optimizer=optim.SGD(0.1), accumulate=accumulate)
    trainer.fit(data.Loader(lines, collate=collate), steps=5, batch_size=8)
    return trainer.weights()


whole, split = train(accumulate=1), train(accumulate=4)
print(f"The weights differ by at most {max(np.abs(whole[name] - split[name]).max() for name in whole):.1e}")
