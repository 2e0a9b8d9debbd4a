"""Whole runs against the stand-ins for torch-npu and apex, beside polytrain's own path in the same precision."""

import ast
import gc
import inspect
import os
import zipfile
from functools import partial
from importlib import import_module
from itertools import product

import numpy as np
import pytest

from polytrain import Device, PolytrainError, Precision, hooks, nn, ops, optim
from tests.distributed.engines import run_on
from tests.distributed.scenarios import phases_with_unused_parameters_and_a_function_as_loss
from tests.support.models import (
    Batches,
    assert_close,
    assert_identical,
    changing_lr,
    convnet,
    images,
    make,
    rows,
)
from tests.support.processes import in_new_process

torch = pytest.importorskip("torch")
from tests.adapters.stand_ins import apex, npu, packing  # noqa: E402

# The scale starts too high and grows often, so that steps are skipped on both sides of the resume.
DYNAMIC = {"name": "fp16", "initial_scale": 2.0**19, "growth_interval": 3}
FIXED = {"name": "fp16", "loss_scale": 128.0}
ADAM, SGD = optim.AdamW(changing_lr()), optim.SGD(changing_lr(), momentum=0.9, nesterov=True, weight_decay=0.01)
RUNS = {
    "npu": [({"name": "fp32"}, ADAM), (DYNAMIC, ADAM), (FIXED, SGD)],
    "ascend": [
        (DYNAMIC | {"engine": "apex-O1"}, ADAM),
        (FIXED | {"engine": "apex-O1"}, SGD),
        (DYNAMIC | {"engine": "apex-O2"}, SGD),
        (FIXED | {"engine": "apex-O2"}, ADAM),
    ],
    "nvidia": [({"name": "fp32", "engine": "apex"}, ADAM), ({"name": "bf16", "engine": "apex"}, SGD)],
}


def _fit(precision, optimizer, device, steps=16, out=None):
    x, y = images(160)
    x[70] = np.inf
    options = {"optimizer": optimizer, "device": device, "accumulate": 2, "clip_norm": 1.0, "out": out}
    trainer = make(
        "torch",
        convnet(0.2, sync=True),
        precision=Precision(**precision),
        hooks=[hooks.MovingAverage(0.5)],
        **options,
    )
    result = trainer.fit(
        (x, y), val=images(9), steps=steps, batch_size=16, shuffle=False, log_every=1, resume=bool(out)
    )
    return trainer.weights(), [
        (line["train/skipped_steps"], line.get("train/loss_scale")) for line in result.history
    ]


def _install(library):
    """Returns the device."""
    npu.install() if library == "npu" else apex.install(library)
    if library == "ascend":
        # Its optimizers run on an NPU, where weights are contiguous.
        from polytrain_torch.accelerators import CPU

        CPU.channels_last = False
    return "npu" if library == "npu" else "cpu"


def _whole_runs(library, backend, strategy, folder):
    device, results = _install(library), []
    for number, (precision, optimizer) in enumerate(RUNS[library]):
        unbroken = _fit(precision, optimizer, device)
        _fit(precision, optimizer, device, steps=7, out=folder / str(number))
        resumed = _fit(precision, optimizer, device, out=folder / str(number))
        results.append((unbroken, resumed))
    return results, npu.events, apex.settings.get("combine_grad")


def _plain_runs(library, backend, strategy, folder):
    from polytrain_torch.accelerators import CPU

    CPU.channels_last = library == "nvidia"
    return [_fit(precision | {"engine": None}, optimizer, "cpu") for precision, optimizer in RUNS[library]]


@pytest.mark.parametrize("library", RUNS)
@pytest.mark.slow
def test_whole_run_with_resume_on_two_ranks(library, tmp_path):
    expected = run_on("ddp", 2, partial(_plain_runs, library), tmp_path)
    for rank, (results, events, combined) in enumerate(
        run_on("ddp", 2, partial(_whole_runs, library), tmp_path)
    ):
        assert library != "npu" or "hccl" in events
        assert library != "ascend" or combined
        for (precision, _), (unbroken, resumed), plain in zip(
            RUNS[library], results, expected[rank], strict=True
        ):
            assert_identical(resumed[0], unbroken[0])
            assert resumed[1] == unbroken[1] and unbroken[1][-1][0] >= 2
            # O2 rounds its activations otherwise than autocast, and so overflows at other steps.
            if precision != DYNAMIC | {"engine": "apex-O2"}:
                assert unbroken[1] == plain[1]
                assert_close(unbroken[0], plain[0], 1e-5 if precision["name"] == "fp32" else 5e-3)


class _Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = torch.nn.ModuleList(torch.nn.Linear(6, 6) for _ in range(2))
        self.head = torch.nn.Linear(6, 3)

    def forward(self, x):
        """The first two columns say which experts are used."""
        return self.head(sum(expert(x) for index, expert in enumerate(self.experts) if x[0, index] > 0))


def _routed(*routes):
    batches = [rows(4, seed) for seed in range(len(routes))]
    for (x, _), route in zip(batches, routes, strict=True):
        x[:, :2] = [1 if expert in route else -1 for expert in "ab"]
    return batches


def _by_hand(batches, optimizer, accumulate):
    model = _Experts()
    if optimizer is ADAM:
        plain = torch.optim.AdamW(model.parameters())
    else:
        plain = torch.optim.SGD(model.parameters(), momentum=0.9, nesterov=True, weight_decay=0.01)
    for step, start in enumerate(range(0, len(batches), accumulate)):
        plain.zero_grad()
        plain.param_groups[0]["lr"] = optimizer.lr(step)
        for x, y in batches[start : start + accumulate]:
            loss = torch.nn.functional.cross_entropy(model(torch.tensor(x).float()), torch.tensor(y))
            (loss / accumulate).backward()
        plain.step()
    return {name: weight.numpy() for name, weight in model.state_dict().items()}


def _branching(library, runs, backend, strategy, folder):
    """Gives each run's count of fused steps."""
    device, counts = _install(library), []
    for number, routes in enumerate(runs):
        before = packing._Packing.fused_steps
        _branch(library, device, _routed(*routes), backend, strategy, folder / str(number))
        counts.append(packing._Packing.fused_steps - before)
    return counts


def _branch(library, device, batches, backend, strategy, folder):
    """Each step takes two of the batches."""
    precisions = {precision.get("engine"): precision for precision, _ in RUNS[library][::-1]}.values()
    for number, (precision, optimizer) in enumerate(product(precisions, (ADAM, SGD))):
        precision = Precision(**precision | ({"initial_scale": 128.0} if "initial_scale" in precision else {}))
        for steps in (3, len(batches) // 2):
            options = {"optimizer": optimizer, "precision": precision, "device": device, "strategy": strategy}
            trainer = make(
                backend, _Experts(), accumulate=1 + (strategy == "single"), out=folder / str(number), **options
            )
            trainer.fit(Batches(batches), steps=steps, resume=True)
        assert_close(
            trainer.weights(), _by_hand(batches, optimizer, 2), 1e-6 if precision.name == "fp32" else 2e-4
        )


@pytest.mark.parametrize("library", RUNS)
@pytest.mark.processes
def test_parameters_that_some_steps_leave_out_are_trained_as_by_torch(library, tmp_path):
    routes = ["a", "ab", "a", "b", "b", "a", "a", "b", "a", "b", "b", "ab", "ab"]
    fused_steps = in_new_process(
        _branching, library, [["a", *routes], ["ab", *routes]], "torch", "single", tmp_path
    )
    assert all(fused_steps) or library == "nvidia"


@pytest.mark.parametrize("library", RUNS)
@pytest.mark.processes
def test_replicas_take_other_branches(library, tmp_path):
    run_on("ddp", 2, partial(_branching, library, ["aaabbbaababb"]), tmp_path)


def _channels_last_on_an_npu():
    npu.install()
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="npu") + torch.ones(2)
    x, y = images()
    runs = []
    for device, layout in [
        (Device("npu", channels_last=True), torch.contiguous_format),
        ("npu", torch.channels_last),
        ("cpu", torch.contiguous_format),
    ]:
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 8), torch.nn.Flatten()).to(memory_format=layout)
        make("torch", model, device=device, optimizer=ADAM).fit((x.transpose(0, 3, 1, 2), y), steps=3)
        gc.collect()
        runs.append({name: weight.cpu().numpy() for name, weight in model.state_dict().items()})
        assert model[0].weight.is_npu == (device != "cpu")
    return runs


def test_npu_trains_a_channels_last_model_that_outlives_its_trainer():
    *on_npu, on_cpu = in_new_process(_channels_last_on_an_npu)
    for weights in on_npu:
        assert_close(weights, on_cpu, 1e-6)


def _npu_details(folder):
    npu.install()
    with pytest.raises(PolytrainError, match="Ascend stand-in has no bfloat16"):
        make("torch", device="npu", precision="bf16")
    with pytest.raises(PolytrainError, match="no NPU 2"):
        make("torch", device="npu:2")
    make("torch", convnet(), device="npu:1", out=folder, hooks=[hooks.Profiler(start=1, steps=1)]).fit(
        images(), steps=3
    )
    return [
        phases_with_unused_parameters_and_a_function_as_loss(
            "torch", "single", None, device=device, precision="fp32", optimizer=ADAM
        )
        for device in ("npu", "cpu")
    ]


def test_npu_profiles_and_follows_phases(tmp_path):
    assert_close(*in_new_process(_npu_details, tmp_path), 1e-5)
    assert (tmp_path / "profile/ascend-trace").exists()


def _phases_under_amp():
    apex.install("ascend")
    return [
        phases_with_unused_parameters_and_a_function_as_loss(
            "torch", "single", None, precision=Precision(**FIXED, engine=engine), optimizer=SGD
        )
        for engine in (None, "apex-O1")
    ]


def test_apex_amp_follows_phases():
    assert_close(*in_new_process(_phases_under_amp), 2e-3)


class _Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.head = nn.Linear(6, 6), nn.Linear(6, 3)

    def forward(self, x):
        x = self.twice(self.twice(x))
        return self.head(ops.matmul(x, self.twice.weight))


def _under_o1():
    import_module("polytrain_torch.ops")
    apex.install("ascend")
    trainer, x = make("torch", _Shared(), precision="fp16:apex-O1"), rows()[0]
    trainer.fit(rows(), steps=2, batch_size=8)
    assert trainer.predict(x).any()
    trainer.load({name: np.zeros_like(array) for name, array in trainer.weights().items()})
    return trainer.predict(x), apex.patched_calls


def test_o1_takes_a_weight_twice_casts_products_and_sees_loaded_weights():
    outputs, patched = in_new_process(_under_o1)
    assert not outputs.any() and patched == {"linear", "matmul"}


def _with_apex(maker, precision):
    apex.install(maker)
    make("torch", precision=precision)


def test_what_is_missing_is_named():
    with pytest.raises(PolytrainError, match=r"apex\.amp is not installed.*25\.05"):
        in_new_process(_with_apex, "nvidia", "fp16:apex-O1")
    with pytest.raises(PolytrainError, match="only under its AMP"):
        in_new_process(_with_apex, "ascend", "fp32:apex")
    with pytest.raises(PolytrainError, match="PyPI's `apex` is another project"):
        make("torch", precision="fp32:apex")
    with pytest.raises(PolytrainError, match="CANN"):
        make("torch", device="npu")


def _real_parameters(node):
    return [argument.arg for argument in (*node.args.args, *node.args.kwonlyargs) if argument.arg != "self"]


def _stand_in_parameters(function):
    return [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in ("self", "args", "kwargs")
    ]


def test_stand_in_has_the_real_wheels_names_and_signatures():
    """The wheel is read and never imported. `pip download --no-deps torch-npu` brings it."""
    if not (wheel := os.environ.get("POLYTRAIN_NPU_WHEEL")):
        pytest.skip("POLYTRAIN_NPU_WHEEL names no torch-npu wheel; .ci/run sets it")
    with zipfile.ZipFile(wheel) as archive:
        for path, parts in npu.SOURCES.items():
            defined = {
                getattr(node, "name", None): node for node in ast.parse(archive.read(f"torch_npu/{path}")).body
            }
            for part in parts:
                node = defined[part.__name__]
                methods = {child.name: child for child in node.body if isinstance(child, ast.FunctionDef)}
                pairs = [(part, methods["__init__"] if isinstance(node, ast.ClassDef) else node)]
                if part is npu.GradScaler:
                    # get_scale is inherited from torch's scaler.
                    pairs += [
                        (getattr(part, name), methods[name])
                        for name in vars(part)
                        if name[0] != "_" and name != "get_scale"
                    ]
                for function, real in pairs:
                    parameters = _stand_in_parameters(function)
                    assert parameters == _real_parameters(real)[: len(parameters)], function
