"""Models of Hugging Face's Transformers, as they are, against a loop by hand over one big batch."""

import copy
import warnings

import numpy as np
import pytest

from polytrain import PolytrainError, Trainer, data, losses, metrics, optim, pick
from tests.distributed.engines import run_on
from tests.support.models import assert_close, assert_identical
from tests.support.transformers import (
    KINDS,
    VOCABULARY,
    tensors,
    tokens,
    trained_by_hand,
    transformer,
    weights_of,
)

hf = pytest.importorskip("transformers")


def trainer_of(kind, **options):
    return Trainer(transformer(kind), **{"optimizer": optim.SGD(0.5), "progress": False} | options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("accumulate", [2, 4])
def test_micro_batches_with_unequal_labels_give_one_big_batchs_update(kind, accumulate):
    trainer, batch = trainer_of(kind, accumulate=accumulate), tokens(kind)
    with warnings.catch_warnings(action="error", category=UserWarning):
        result = trainer.fit(batch, val=batch, epochs=2, batch_size=8, shuffle=False)
    model = trained_by_hand(kind)
    assert_close(trainer.weights(), weights_of(model), 1e-5)
    assert result.metrics["val/loss"] == pytest.approx(model(**tensors(batch)).loss.item(), rel=1e-5)


def _on_replicas(backend, strategy, folder):
    found = {}
    for kind in KINDS[:3]:
        trainer = trainer_of(kind, strategy=strategy, accumulate=2)
        trainer.fit(tokens(kind), epochs=2, batch_size=8, shuffle=False)
        found[kind] = trainer.weights()
    return found


@pytest.mark.slow
def test_two_replicas_give_one_big_batchs_update(tmp_path):
    for found in run_on("ddp", 2, _on_replicas, tmp_path):
        for kind, weights in found.items():
            assert_close(weights, weights_of(trained_by_hand(kind)), 1e-5)


def test_a_first_batch_without_labels_does_not_hide_the_shift():
    batch = {key: np.roll(column, -2, 0) for key, column in tokens("gpt2").items()}
    trainer = trainer_of("gpt2", accumulate=4)
    trainer.fit(batch, epochs=2, batch_size=8, shuffle=False)
    assert_close(trainer.weights(), weights_of(trained_by_hand("gpt2")), 1e-5)


def test_a_function_of_the_model_is_exact_too_and_a_loader_may_pad_each_batch_its_own_way(torch):
    batch = tensors(tokens("gpt2"))
    parts = [{key: column[rows] for key, column in batch.items()} for rows in (slice(3), slice(3, 8))]
    parts[0] = {
        key: torch.nn.functional.pad(column, (0, 2), value=-100 * (key == "labels"))
        for key, column in parts[0].items()
    }
    trainer = trainer_of("gpt2", accumulate=2, loss=lambda model, batch: model(**batch).loss)
    trainer.fit(
        torch.utils.data.DataLoader([hf.BatchEncoding(part) for part in parts], batch_size=None), epochs=2
    )
    assert_close(trainer.weights(), weights_of(trained_by_hand("gpt2")), 1e-5)


@pytest.mark.parametrize("kind", ["gpt2", "bert", "classifier"])
def test_metrics_see_the_logits_and_the_labels_that_the_loss_sees(kind):
    batch, model = tokens(kind), transformer(kind).eval()
    given = {
        "accuracy": metrics.Accuracy(ignore_index=-100),
        "named": pick(metrics.Accuracy(ignore_index=-100), output="logits", target="labels"),
        "theirs": pytest.importorskip("torchmetrics").Accuracy(
            "multiclass", num_classes=model(**tensors(batch)).logits.shape[-1], ignore_index=-100
        ),
        "picked": pick(metrics.Mean(lambda logits, mask: mask), output="logits", target="attention_mask"),
    }
    found = Trainer(model, metrics=given).evaluate(batch, batch_size=3)
    outputs, labels = model.cpu()(**tensors(batch)), batch["labels"]
    guesses = outputs.logits.argmax(-1).numpy()
    guesses, labels = (guesses[:, :-1], labels[:, 1:]) if kind == "gpt2" else (guesses, labels)
    expected = {"loss": outputs.loss.item(), "accuracy": (guesses == labels)[labels != -100].mean()}
    expected |= dict.fromkeys(["named", "theirs"], expected["accuracy"])
    assert found == pytest.approx(expected | {"picked": batch["attention_mask"].mean()}, rel=1e-5)


def test_predicting_takes_a_tokenizers_output():
    batch, model = tokens("classifier"), transformer("classifier").eval()
    del batch["labels"]
    found = Trainer(model).predict(hf.BatchEncoding(batch), batch_size=3)
    np.testing.assert_allclose(found["logits"], model.cpu()(**tensors(batch)).logits.detach(), atol=1e-6)


def test_a_batch_without_labels_is_refused_before_training(tmp_path):
    with pytest.raises(PolytrainError, match='Add "labels" to the batch'):
        trainer_of("gpt2", out=tmp_path / "run").fit({"input_ids": tokens("gpt2")["input_ids"]}, epochs=1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("mean_over", [None, lambda batch: (batch["labels"] != -100).sum()])
def test_a_multiple_of_the_models_loss_needs_one_pass(mean_over):
    rows = []

    def loss(model, batch):
        rows.append(len(batch["labels"]))
        return 2 * model(**batch).loss

    options = {"accumulate": 2, "optimizer": optim.SGD(0.25)}
    trainer = trainer_of("bert", loss=losses.OwnLoss(loss, mean_over=mean_over), **options)
    trainer.fit(tokens("bert"), epochs=2, batch_size=8)
    assert rows == [4] * 4
    assert_close(trainer.weights(), weights_of(trained_by_hand("bert")), 1e-5)


def _experts():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    routing = {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    routing["experts_implementation"] = "eager"
    config = hf.MixtralConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes, **routing)
    return hf.MixtralForCausalLM(config), tokens("gpt2"), None


def _clip():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    text, vision = (
        sizes | {"vocab_size": VOCABULARY, "eos_token_id": 2},
        sizes | {"image_size": 4, "patch_size": 2},
    )
    batch = {
        "input_ids": tokens("gpt2")["input_ids"],
        "pixel_values": np.random.default_rng(0).random((8, 3, 4, 4), "f"),
    }
    model = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=4))
    return model, batch, lambda model, batch: model(**batch, return_loss=True).loss


def _masked_by_hand():
    def loss(model, batch):
        mask = batch["attention_mask"]
        return (
            model(batch["input_ids"], attention_mask=mask).logits.square().mean(-1) * mask
        ).sum() / mask.sum()

    return transformer("gpt2"), tokens("gpt2"), loss


@pytest.mark.parametrize("case", [_experts, _clip, _masked_by_hand])
def test_a_loss_that_is_more_than_a_mean_over_labels_is_exact_too(torch, case):
    torch.manual_seed(0)
    model, batch, loss = case()
    plain = copy.deepcopy(model)
    (loss(plain, tensors(batch)) if loss else plain(**tensors(batch)).loss).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    (trainer := Trainer(model, loss=loss, optimizer=optim.SGD(0.1), accumulate=3)).fit(
        batch, steps=1, batch_size=8
    )
    assert_close(trainer.weights(), weights_of(plain), 1e-5)


@pytest.fixture(scope="module")
def tokenizer():
    from tokenizers import Tokenizer, models

    words = {"[PAD]": 0, "[MASK]": 1} | {f"w{number}": number for number in range(2, VOCABULARY)}
    inner = Tokenizer(models.WordLevel(words, "w2"))
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="[PAD]", mask_token="[MASK]")


def sentences():
    rng = np.random.default_rng(0)
    ids = [rng.integers(2, VOCABULARY, length).tolist() for length in rng.integers(3, 9, 12)]
    return pytest.importorskip("datasets").Dataset.from_dict(
        {"input_ids": ids, "label": [row[0] % 3 for row in ids], "text": list(map(str, ids))}
    )


def test_a_data_set_and_its_stream_train_with_a_collator_as_by_hand(torch, tokenizer):
    collate, model = hf.DataCollatorWithPadding(tokenizer), transformer("classifier").train()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for batch in torch.utils.data.DataLoader(sentences().remove_columns("text"), 8, collate_fn=collate):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    for source in (sentences(), sentences().to_iterable_dataset()):
        trainer = trainer_of("classifier", accumulate=2)
        trainer.fit(data.Loader(source, collate=collate), epochs=1, batch_size=8, shuffle=False)
        assert_close(trainer.weights(), weights_of(model), 1e-5)
    with pytest.raises(PolytrainError, match="collate"):
        trainer_of("classifier").fit(sentences(), epochs=1)


def test_a_collator_that_masks_at_random_resumes_exactly(torch, tokenizer, tmp_path):
    source = data.Loader(
        sentences().remove_columns("label"),
        collate=hf.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5),
    )
    (unbroken := trainer_of("bert")).fit(source, steps=5, batch_size=4)
    for steps in (2, 5):
        resumed = trainer_of("bert", out=tmp_path)
        torch.manual_seed(steps)
        resumed.fit(source, steps=steps, batch_size=4, resume=True)
    assert_identical(resumed.weights(), unbroken.weights())


def small_gpt2(torch, vocabulary):
    torch.manual_seed(0)
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=vocabulary, n_layer=1, n_embd=8, n_head=1, **no_dropout))


def test_a_large_vocabulary_gives_the_hand_written_loops_bits_with_fewer_large_tensors(torch):
    ids = torch.randint(50_021, (2, 100), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)}
    ours, theirs = small_gpt2(torch, 50_021), small_gpt2(torch, 50_021)

    def large_tensors(work):
        with torch.profiler.profile(profile_memory=True) as profile:
            work()
        return sum(event.self_cpu_memory_usage >= 4 * 200 * 50_021 for event in profile.events())

    def by_hand():
        theirs(**batch).loss.backward()
        torch.optim.SGD(theirs.parameters(), 0.1).step()

    trainer = Trainer(ours, optimizer=torch.optim.SGD(ours.parameters(), 0.1), device="cpu", progress=False)
    # The Trainer's trial pass makes two as well.
    assert large_tensors(lambda: trainer.fit(iter([batch]), steps=1)) - 2 == large_tensors(by_hand) - 2 == 2
    assert_identical(trainer.weights(), {name: weight.numpy() for name, weight in theirs.state_dict().items()})


def test_no_cache_is_made(torch):
    model, seen = small_gpt2(torch, 9), []
    model.register_forward_hook(lambda module, inputs, outputs: seen.append(outputs.past_key_values))
    ids = np.arange(8).reshape(2, 4)
    Trainer(model, optimizer=optim.SGD(), progress=False).fit({"input_ids": ids, "labels": ids}, steps=1)
    Trainer(model).predict(ids)
    assert seen and set(seen) == {None}


def test_a_function_may_pop_the_labels_and_return_bare_logits(torch):
    def loss(model, batch):
        labels, logits = batch.pop("labels"), model(**batch).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits

    trainer = trainer_of(
        "bert", loss=loss, accumulate=2, metrics={"right": metrics.Accuracy(ignore_index=-100)}
    )
    assert "val/right" in trainer.fit(tokens("bert"), val=tokens("bert"), epochs=2, batch_size=8).metrics
    assert_close(trainer.weights(), weights_of(trained_by_hand("bert")), 1e-5)
