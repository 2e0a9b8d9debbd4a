"""PEFT's LoRA models as they are."""

import json
import time
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from polytrain import PolytrainError, Trainer, optim
from tests.distributed.engines import run_on
from tests.support.models import DEVICE, assert_close, assert_identical, make, rows
from tests.support.places import REPOSITORY, python, start_python
from tests.support.transformers import tensors, tokens, transformer

peft = pytest.importorskip("peft")
torch = pytest.importorskip("torch")


def adapted(dtype=torch.float32, reentrant=None):
    base = transformer("gpt2").to(dtype)
    if reentrant is not None:
        base.activation_checkpointing_enable({"use_reentrant": reentrant})
        base.enable_input_require_grads()
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(base, config)


def adapters(model):
    return {name: parameter.numpy(force=True) for name, parameter in model.named_parameters() if "lora" in name}


def by_hand(dtype=torch.float32):
    model = adapted(dtype).to(DEVICE).train()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(2):
        optimizer.zero_grad()
        model(**{name: value.to(DEVICE) for name, value in tensors(tokens("gpt2")).items()}).loss.backward()
        optimizer.step()
    return adapters(model)


def _checkpointing(backend, strategy, folder):
    found = []
    for reentrant in (False, True):
        model = adapted(reentrant=reentrant)
        trainer = Trainer(model, optimizer=optim.SGD(0.5), accumulate=2, strategy=strategy, progress=False)
        trainer.fit(tokens("gpt2"), epochs=2, batch_size=8)
        found.append(adapters(model))
    return found


def test_gradient_checkpointing_gives_the_same_update(tmp_path):
    for found in _checkpointing("torch", "auto", tmp_path):
        assert_close(found, by_hand(), 1e-6)


@pytest.mark.slow
def test_gradient_checkpointing_gives_the_same_update_on_two_replicas(tmp_path):
    for found in run_on("ddp", 2, _checkpointing, tmp_path)[0]:
        assert_close(found, by_hand(), 1e-6)


def test_a_half_precision_base_stays_so_is_stored_once_and_saves_with_peft(tmp_path):
    from safetensors import safe_open

    for epochs in (1, 2):
        model = adapted(torch.bfloat16)
        trainer = Trainer(model, optimizer=optim.SGD(0.5), out=tmp_path, progress=False)
        trainer.fit(tokens("gpt2"), epochs=epochs, shuffle=False, resume=True)
    assert_close(adapters(model), by_hand(torch.bfloat16), 1e-4)
    assert {parameter.dtype for parameter in model.parameters() if not parameter.requires_grad} == {
        torch.bfloat16
    }
    (frozen,) = tmp_path.glob("checkpoints/frozen-*")
    with safe_open(frozen, "pt") as stored:
        name = "base_model.model.transformer.wte.weight"
        assert torch.equal(stored.get_tensor(name), model.get_parameter(name).cpu())
    with safe_open(tmp_path / "checkpoints/step-00000002/weights.safetensors", "pt") as stored:
        assert set(stored.keys()) == adapters(model).keys()
    model.save_pretrained(tmp_path / "adapter")
    assert_identical(
        adapters(peft.PeftModel.from_pretrained(transformer("gpt2"), tmp_path / "adapter")), adapters(model)
    )


def test_frozen_weights_get_no_optimizer_state():
    trainer = Trainer(model := adapted(), optimizer=optim.AdamW(), progress=False)
    trainer.fit(tokens("gpt2"), steps=1)
    assert {key.rpartition("/")[0] for key in trainer.strategy.optimizer_state() if "/" in key} == adapters(
        model
    ).keys()


def test_half_precision_weights_that_cannot_work_are_refused():
    model = torch.nn.Sequential(torch.nn.Linear(6, 4).bfloat16(), torch.nn.Linear(4, 3))
    with pytest.raises(PolytrainError, match="bfloat16 weights"):
        make("torch", model)
    model[0].requires_grad_(False)
    with pytest.raises(PolytrainError, match='Set precision="bf16"'):
        make("torch", model).fit(rows(), steps=1)
    assert make("torch", model, precision="bf16").fit(rows(), steps=1).step == 1


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.exhaustive
def test_distilgpt2_that_is_killed_in_mid_epoch_ends_bit_for_bit_as_an_unbroken_run(tmp_path):
    from huggingface_hub import hf_hub_download

    try:
        size = Path(hf_hub_download("distilbert/distilgpt2", "model.safetensors")).stat().st_size
    except OSError:
        pytest.skip("distilgpt2 cannot be downloaded")
    script, whole, broken = REPOSITORY / "examples/lora.py", tmp_path / "whole", tmp_path / "broken"
    perplexity = float(python(script, whole, 16).stdout.split()[-1])
    with start_python(script, broken, 16) as process:
        while process.poll() is None and not list(broken.glob("checkpoints/step-*")):
            time.sleep(0.05)
        process.kill()
    assert json.loads((broken / "summary.json").read_text())["status"] == "unfinished"
    assert float(python(script, broken, 16).stdout.split()[-1]) == perplexity
    for name in ("adapter/adapter_model.safetensors", "checkpoints/step-00000016/training.safetensors"):
        # The loader's place holds Python's and NumPy's generators, which the script does not seed or use.
        found, expected = (
            {key: array for key, array in load_file(run / name).items() if "hooks" not in key}
            for run in (broken, whole)
        )
        assert found
        assert_identical(found, expected)
    assert len(list(broken.glob("checkpoints/frozen-*"))) == 1
    assert sum(file.stat().st_size for file in broken.glob("checkpoints/step-00000016/*")) < 0.05 * size
