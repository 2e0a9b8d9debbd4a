"""Models whose logits have positions in front that no label of the batch belongs to."""

import math

import numpy as np
import pytest

from polytrain import Trainer, losses, metrics

torch = pytest.importorskip("torch")

IDS = np.random.default_rng(0).integers(1, 30, (4, 10))


class Prefixed(torch.nn.Module):
    def __init__(self, predicts_next):
        super().__init__()
        self.table, self.prompt = torch.nn.Embedding(30, 30), torch.nn.Parameter(torch.randn(1, 3, 30))
        self.predicts_next = predicts_next

    def forward(self, input_ids, labels):
        logits = scored = torch.cat([self.prompt.expand(len(labels), -1, -1), self.table(input_ids)], 1)
        labels = torch.nn.functional.pad(labels, (3, 0), value=-100)
        if self.predicts_next:
            scored, labels = logits[:, :-1], labels[:, 1:]
        loss = torch.nn.functional.cross_entropy(scored.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits}


def prompt_tuned(tokens):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=30, **sizes))
    return peft.get_peft_model(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=tokens))


@pytest.mark.parametrize(
    ("kind", "option"), [(Prefixed, False), (Prefixed, True), (prompt_tuned, 1), (prompt_tuned, 3)]
)
def test_perplexity_is_that_of_the_models_own_loss(kind, option):
    model, batch = kind(option).eval(), {"input_ids": IDS, "labels": np.where(IDS % 4, IDS, -100)}
    expected = math.exp(model(**{key: torch.tensor(value) for key, value in batch.items()})["loss"].item())
    trainer = Trainer(
        model, loss=losses.OwnLoss(), metrics={"perplexity": metrics.Perplexity()}, progress=False
    )
    assert trainer.evaluate(batch, batch_size=3)["perplexity"] == pytest.approx(expected, rel=1e-5)
