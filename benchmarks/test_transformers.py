"""The step of a small GPT-2 beside Hugging Face's Trainer and a loop by hand: the same model, batches and AdamW."""

import time

import pytest

from benchmarks.timing import fit_rounds, interleave, timed

STEPS, ROWS, TOKENS = 4, 8, 128


def gpt2():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(n_layer=4, n_embd=256, n_head=4, n_positions=TOKENS))


def by_hand(samples, folder):
    import torch

    model = gpt2().train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0.0, fused=True)

    def epoch():
        for batch in torch.utils.data.DataLoader(samples, ROWS):
            model(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return timed(epoch, STEPS)


def by_hugging_face(samples, folder):
    """With its defaults, which are fused AdamW and clipping, and timed from its first step to its last."""
    import transformers

    pytest.importorskip("accelerate")

    class Stopwatch(transformers.TrainerCallback):
        def on_epoch_begin(self, *arguments, **options):
            self.started = time.perf_counter()

        def on_epoch_end(self, *arguments, **options):
            self.seconds = time.perf_counter() - self.started

    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=ROWS, num_train_epochs=1, learning_rate=1e-4, **quiet
    )
    trainer = transformers.Trainer(gpt2(), arguments, train_dataset=samples, callbacks=[watch := Stopwatch()])
    # Each call of train would make the optimizer anew, and its first step would be the slower for it.
    trainer.create_optimizer()

    def run():
        trainer.train()
        return watch.seconds / STEPS

    return run


@pytest.mark.parametrize(
    ("name", "peer", "target"),
    [("Hugging Face's Trainer", by_hugging_face, 0.95), ("loop with fused AdamW", by_hand, 1.02)],
)
def test_gpt2(record, tmp_path, name, peer, target):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from polytrain import Trainer, optim

    samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50257, (STEPS * ROWS, TOKENS))]
    trainer = Trainer(gpt2(), optimizer=optim.AdamW(1e-4, weight_decay=0.0), clip_norm=1.0, progress=False)
    ours = fit_rounds(trainer, torch.utils.data.DataLoader(samples, ROWS), None, STEPS)
    record("GPT-2 step, torch", name, interleave(ours, peer(samples, tmp_path), 9), target)
