"""Fine-tunes DistilGPT2 with LoRA on Python's own manual: `python examples/lora.py [RUN] [STEPS]`.

Kill it at any moment and start it again. It ends with the same weights as an unbroken run.
"""

import sys
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from polytrain import Trainer, metrics, optim

NAME = "distilbert/distilgpt2"


def main(out="runs/lora", steps=200):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = dict.fromkeys(
        " ".join(paragraph.split()) for text in topics.values() for paragraph in text.split("\n\n")
    )
    samples = [
        tokenizer(paragraph, truncation=True, max_length=48) for paragraph in paragraphs if len(paragraph) > 80
    ]
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)

    torch.manual_seed(0)
    adapters = LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.1, fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), adapters)
    trainer = Trainer(
        model, optimizer=optim.AdamW(2e-3), metrics={"perplexity": metrics.Perplexity()}, accumulate=2, out=out
    )
    result = trainer.fit(
        DataLoader(samples[32:], batch_size=2, shuffle=True, collate_fn=collate),
        val=DataLoader(samples[:32], batch_size=4, collate_fn=collate),
        steps=int(steps),
        checkpoint_every=4,
        resume=True,
    )
    model.save_pretrained(f"{out}/adapter")
    print(f"perplexity {result.metrics['val/perplexity']:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
