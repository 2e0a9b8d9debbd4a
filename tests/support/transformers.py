"""Tiny models of Hugging Face's Transformers, and batches whose rows have unequal numbers of labelled tokens."""

import numpy as np

VOCABULARY = 23
KINDS = ["gpt2", "bert", "t5", "bart-decoder", "classifier"]


def transformer(kind):
    import torch
    import transformers as hf

    torch.manual_seed(0)
    bert = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    bert |= {"vocab_size": VOCABULARY, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    if kind == "gpt2":
        dropout = {
            "resid_pdrop": 0.0,
            "embd_pdrop": 0.0,
            "attn_pdrop": 0.0,
            "bos_token_id": 0,
            "eos_token_id": 0,
        }
        return hf.GPT2LMHeadModel(
            hf.GPT2Config(vocab_size=VOCABULARY, n_embd=8, n_layer=1, n_head=2, **dropout)
        )
    if kind == "bert":
        return hf.BertForMaskedLM(hf.BertConfig(**bert))
    if kind == "classifier":
        return hf.BertForSequenceClassification(hf.BertConfig(num_labels=3, **bert))
    if kind == "t5":
        sizes = {
            "d_model": 8,
            "d_kv": 4,
            "d_ff": 8,
            "num_layers": 1,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        }
        return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, **sizes))
    # Its name says causal, and yet it does not shift its labels.
    sizes = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    return hf.BartForCausalLM(hf.BartConfig(vocab_size=VOCABULARY, dropout=0.0, **sizes))


def tokens(kind, count=8, seed=0):
    """The third and fourth rows have no label at all."""
    rng = np.random.default_rng(seed)
    ids, mask = rng.integers(1, VOCABULARY, (count, 7)), np.arange(7) < rng.integers(2, 8, (count, 1))
    labels = np.where(mask & (rng.random(ids.shape) < 0.8), ids, -100)
    labels[2:4] = -100
    return {
        "input_ids": ids,
        "attention_mask": mask.astype(np.int64),
        "labels": ids[:, 0] % 3 if kind == "classifier" else labels,
    }


def tensors(batch):
    import torch

    return {key: torch.tensor(column) for key, column in batch.items()}


def trained_by_hand(kind, steps=2, lr=0.5):
    """The weights after some steps of SGD on one big batch."""
    import torch

    model = transformer(kind).train()
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        model(**tensors(tokens(kind))).loss.backward()
        optimizer.step()
    return model.eval()


def weights_of(model):
    return {name: weight.detach().numpy() for name, weight in model.state_dict().items()}
