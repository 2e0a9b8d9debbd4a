"""Sharded checkpoints, and models that start without values."""

import errno
import json
import shutil
import warnings
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from polytrain import PolytrainError, hooks, losses
from polytrain.checkpoint import shards, tensors
from polytrain.distributed import cluster
from polytrain.utils.sharding import local_values, rows_of
from tests.checkpoint.test_checkpoints import s3  # noqa: F401
from tests.distributed.scenarios import hard_fit, hard_trainer
from tests.sharding.jobs import Net, fsdp, gpt2, net, on_processes, sentences, torch, trainer_of
from tests.support.models import assert_close, assert_identical, rows, saved_steps
from tests.support.processes import in_new_process


def _portable(folder, backend, strategy, steps, out="run"):
    trainer = hard_trainer(backend, strategy, out=folder / out, hooks=[hooks.MovingAverage(0.8)])
    hard_fit(trainer, steps, resume=True, checkpoint_every=2)
    return trainer.weights()


@pytest.mark.slow
def test_run_goes_from_whole_to_three_shards_to_two_and_to_either_backend(backend, tmp_path):
    _portable(tmp_path, backend, "single", 2)
    on_processes(3, _portable, tmp_path, "torch", "fsdp", 5)
    on_processes(2, _portable, tmp_path, "torch", "fsdp", 7)
    saved = tmp_path / "run/checkpoints/step-00000007"
    assert json.loads((saved / "manifest.json").read_text())["format"] == 2
    expected = _portable(tmp_path, backend, "single", 7, "alone")
    pieces = [load_file(saved / f"weights-0000{rank}-of-00002.safetensors")["3.weight"] for rank in range(2)]
    assert [len(piece) for piece in pieces] == [2, 1]
    np.testing.assert_allclose(np.concatenate(pieces), expected["3.weight"], atol=1e-9)
    loaded = hard_trainer(backend, "single")
    loaded.load(tmp_path / "run")
    assert_close(loaded.weights(), expected, 1e-9)
    assert_close(
        _portable(tmp_path, backend, "single", 12), _portable(tmp_path, backend, "single", 12, "alone"), 1e-9
    )
    assert saved_steps(tmp_path / "run") == [10, 12]
    assert len(list((tmp_path / "run/checkpoints").iterdir())) == 2


def _language_model(folder, strategy, steps, out):
    def loss(model, batch):
        logits = model(input_ids=batch["input_ids"]).logits
        return torch.nn.functional.cross_entropy(
            logits[:, :-1].flatten(0, 1), batch["input_ids"][:, 1:].flatten()
        )

    model = gpt2()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    trainer = trainer_of(model, strategy, loss=loss, optimizer=optimizer, clip_norm=1.0, out=folder / out)
    trainer.fit(sentences(), val=sentences(3), steps=steps, batch_size=8, resume=True)
    return trainer.weights()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_gpt2_goes_from_four_processes_to_two(tmp_path):
    on_processes(4, _language_model, tmp_path, "fsdp", 4, "run")
    expected = _language_model(tmp_path, "single", 9, "alone")
    for weights in on_processes(2, _language_model, tmp_path, "fsdp", 9, "run"):
        assert_close(weights, expected, 1e-9)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_digits_on_three_processes_equal_one_device_and_go_on_under_tensorflow(both_backends, cli, tmp_path):
    def train(out, steps, *more):
        cli("train", "digits", "--out", out, "precision=fp64", "clip_norm=1", f"steps={steps}", *more)
        cli("export", out, "--format", "safetensors", "--out", f"{out}.safetensors")
        from polytrain import Trainer

        return Trainer.from_run(out).weights()

    sharded = train("run", 30, "--nproc", 3, "strategy=fsdp", "fsdp.activation_checkpointing=true")
    assert_close(sharded, train("alone", 30), 1e-9)
    resumed = train("run", 60, "--resume", "--backend", "tf", "strategy=auto")
    assert_close(resumed, train("alone", 60, "--resume"), 1e-9)


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 5), st.integers(0, 4))
def test_reader_fetches_its_own_rows_and_little_else(length, written, readers, reader):
    import io

    whole = {"a": np.arange(length * 50.0).reshape(length, 50), "b": np.arange(length, dtype=np.float32)}
    files, listed, fetched = {}, {}, []
    with mock.patch.object(shards, "_BLOCK_BYTES", 64):
        for index in range(written):
            local = {name: array[list(rows_of(length, index, written))] for name, array in whole.items()}
            files[str(index)] = b"".join(
                shards.checksummed(tensors.to_chunks(local), listed.setdefault(str(index), {}))
            )

    class Counting(io.BytesIO):
        def read(self, count):
            fetched.append(len(content := super().read(count)))
            return content

    wanted = rows_of(length, reader % readers, readers)
    found = shards.read(
        lambda name: (Counting(files[name]), len(files[name])),
        {"shapes": {name: array.shape for name, array in whole.items()}, "files": listed},
        lambda name, shape: wanted,
    )
    assert_identical(
        {name: local_values(shard) for name, shard in found.items()},
        {name: array[list(wanted)] for name, array in whole.items()},
    )
    touched = sum(bool(set(wanted) & set(rows_of(length, index, written))) for index in range(written))
    assert sum(fetched) <= 404 * len(wanted) + 7 * 64 * touched


def _fit(folder, steps, out=None, **options):
    trainer = trainer_of(net(), "fsdp", **options or {"out": out or folder / "run"})
    trainer.fit(rows(), steps=steps, batch_size=8, checkpoint_every=2, resume=True)
    return trainer.weights()


def _unbroken(steps):
    trainer = trainer_of(net(), "single")
    trainer.fit(rows(), steps=steps, batch_size=8)
    return trainer.weights()


def _damage_and_full_disk(folder):
    rank, saved = cluster.detect().rank, folder / "run/checkpoints"
    _fit(folder, 4)
    if rank == 0:
        content = bytearray((file := saved / "step-00000004/training-00001-of-00002.safetensors").read_bytes())
        content[-5] ^= 1
        file.write_bytes(content)
    torch.distributed.barrier()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _fit(folder, 6)
    failing = (
        {"side_effect": OSError(errno.ENOSPC, "No space left on device")}
        if rank
        else {"wraps": shards.checksummed}
    )
    with (
        mock.patch.object(shards, "checksummed", **failing),
        mock.patch("polytrain.storage.writing.RETRY_SECONDS", (0,)),
        mock.patch("polytrain.loop.saving.GRACE_SECONDS", 0),
        pytest.raises(PolytrainError, match=r"Replica 1 could not save its part .* No space left"),
    ):
        _fit(folder, 8)
    steps = saved_steps(folder / "run")
    return [str(warning.message) for warning in caught], steps, _fit(folder, 9)


@pytest.mark.processes
def test_checkpoint_counts_only_if_every_part_is_whole(tmp_path):
    messages, steps, weights = on_processes(2, _damage_and_full_disk, tmp_path)[0]
    assert (
        "training-00001-of-00002.safetensors does not match its checksum. Using the checkpoint of step 2"
        in messages[0]
    )
    assert steps == [4, 6]
    assert_close(weights, _unbroken(9), 1e-9)
    assert not list((tmp_path / "run/checkpoints").glob(".*"))


def _apart(folder):
    with mock.patch("polytrain.distributed.sharded_runs.VISIBLE_WITHIN_SECONDS", 0):
        _fit(folder, 2, folder / f"run-{cluster.detect().rank}")


@pytest.mark.processes
def test_folder_that_is_not_shared_is_refused_before_training(tmp_path):
    with pytest.raises(PolytrainError, match=r"Replica 1 does not see .*run-1"):
        on_processes(2, _apart, tmp_path)


def _on_a_bucket(folder, settings, steps):
    import fsspec

    fsspec.config.conf["s3"] = settings
    return _fit(folder, steps, "s3://runs/sharded")


@pytest.mark.slow
def test_sharded_run_on_an_object_store_resumes_at_another_size(s3, tmp_path):  # noqa: F811
    import fsspec

    on_processes(3, _on_a_bucket, tmp_path, fsspec.config.conf["s3"], 5)
    assert_close(on_processes(2, _on_a_bucket, tmp_path, fsspec.config.conf["s3"], 9)[1], _unbroken(9), 1e-9)
    assert len(s3.find("runs/sharded/checkpoints")) == 2 * (4 + 2 * 2)
    loaded = trainer_of(net(), "single")
    loaded.load("s3://runs/sharded")
    assert_close(loaded.weights(), _unbroken(9), 1e-9)


class _Store(dict):
    def steps(self):
        return sorted(self)

    def save(self, snapshot):
        self[snapshot.step] = snapshot.from_bytes(snapshot.to_bytes())

    load, delete, set_aside = dict.__getitem__, dict.pop, dict.pop


def _in_own_store(folder):
    _fit(folder, 3, checkpoint=(store := _Store()))
    return _fit(folder, 6, checkpoint=store)


@pytest.mark.processes
def test_store_of_the_users_own_gets_whole_checkpoints(tmp_path):
    assert_close(on_processes(2, _in_own_store, tmp_path)[1], _unbroken(6), 1e-9)


def _llama():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=23, tie_word_embeddings=True, **sizes)
    )


def _from_meta(folder):
    import peft

    sizes, read = [], tensors.read_array

    def noting(stream, shape, entry):
        if entry.dtype.kind == "f":  # messages between the processes are read so too
            sizes.append(np.prod(shape) / np.prod(entry.shape))
        return read(stream, shape, entry)

    with torch.device("meta"):
        plain = _llama()
        adapted = peft.get_peft_model(_llama(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    outputs = []
    for model, options in ((plain, {}), (adapted, {"strict": False, "add_prefix": "base_model.model."})):
        trainer = trainer_of(model, "fsdp", loss=losses.OwnLoss(), precision="fp32")
        with mock.patch.object(tensors, "read_array", noting):
            trainer.load(folder / "saved", **options)
        with warnings.catch_warnings(action="ignore"):
            outputs.append(trainer.predict({"input_ids": sentences(3)["input_ids"]})["logits"])
    return outputs, max(sizes)


@pytest.mark.slow
def test_model_on_the_meta_device_is_filled_shard_by_shard_from_several_files(tmp_path):
    pytest.importorskip("peft")
    (model := _llama().eval()).save_pretrained(tmp_path / "saved", max_shard_size="1KB")
    assert len(list((tmp_path / "saved").glob("*.safetensors"))) > 2
    expected = model(torch.tensor(sentences(3)["input_ids"])).logits.detach().numpy()
    for outputs, largest_share in on_processes(2, _from_meta, tmp_path):
        np.testing.assert_allclose(outputs, [expected] * 2, atol=1e-6)
        assert largest_share < 0.55
    shutil.copy(next((tmp_path / "saved").glob("*.safetensors")), tmp_path / "outside.safetensors")
    (tmp_path / "saved/model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "../outside.safetensors"}}'
    )
    with pytest.raises(PolytrainError, match="has no weight_map of the files beside it"):
        trainer_of(_llama(), "single", loss=losses.OwnLoss()).load(tmp_path / "saved")


def _initialised(folder):
    def init(model):
        for parameter in model.parameters():
            parameter.normal_(3.0, 0.1)

    with torch.device("meta"):
        first, second, third = Net(), Net(), Net()
    warned = warnings.catch_warnings() if cluster.detect().rank else pytest.warns(match="not loaded")
    with warned, pytest.raises(PolytrainError, match="nothing gives values to scale"):
        trainer_of(first, "fsdp").weights()
    trainer = trainer_of(second, fsdp(init=init), out=folder / f"run-{cluster.detect().size}")
    trainer.load({"head.bias": np.zeros(3)}, strict=False)
    start = trainer.weights()
    trainer.fit(rows(), steps=2)
    resumed = trainer_of(third, "fsdp", out=trainer.out)
    resumed.fit(rows(), steps=2, resume=True)
    assert_identical(resumed.weights(), trainer.weights())
    return start


@pytest.mark.processes
def test_weights_that_are_not_loaded_are_initialised_alike_at_any_size_or_refused(tmp_path):
    start = on_processes(2, _initialised, tmp_path)[1]
    assert_identical(start, in_new_process(_initialised, tmp_path))
    assert not start.pop("head.bias").any()
    assert all(abs(weight - 3).max() < 0.6 for weight in start.values())
    assert not np.array_equal(start["blocks.0.up.weight"], start["blocks.1.up.weight"])
