"""The step that `tune` picks for a torch model, beside loops that were tuned by hand."""

from functools import partial

import numpy as np
import pytest

from benchmarks import workloads
from benchmarks.test_step import on_tensorflow
from benchmarks.test_translation import ROUNDS, ROWS, STEPS, data_for, keras_model, loss, on_torch, torch_model
from benchmarks.timing import Comparison, fit_rounds
from polytrain import Device, backends, tune
from polytrain.data.loading.prefetch import usable_cores
from polytrain.tuning.search import _arguments, _fastest

RUN_STEPS = 20_000


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("allows_bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", ["ResNet-18", "ViT-Tiny", "BERT"])
def test_tuned_step(record, name, allows_bf16):
    for library in ("torch", "tensorflow", "timm", "transformers"):
        pytest.importorskip(library)
    if allows_bf16 and not backends.adapters()["torch"].bf16_pays(Device("cpu"), None):
        pytest.skip("this CPU has no bfloat16")

    def make(backend, **options):
        return workloads.trainer(torch_model(name), backend, loss=loss, **options)

    x, y = data_for(name)
    data = (x if name == "BERT" else np.ascontiguousarray(np.moveaxis(x, -1, 1))), y

    def rounds_of(options):
        return fit_rounds(make(**_arguments({"device": "cpu"}, options)), data, ROWS, STEPS)

    # The number of threads holds for a whole process, and all ways are then timed in this one.
    fixed = {"threads": usable_cores()} | ({} if allows_bf16 else {"precision": "fp32"})
    found = tune(make, data, batch_size=ROWS, steps=RUN_STEPS, **fixed)
    print(found)
    ways = {str(trial.options): trial for trial in found.trials if not trial.problem}
    makers = {key: partial(rounds_of, trial.options) for key, trial in ways.items()}
    makers["tuned torch"] = lambda: on_torch(name, False)
    if name == "ResNet-18" and not allows_bf16:
        makers["Keras"] = lambda: on_tensorflow("loop with XLA", keras_model(name), data_for(name), ROWS)
    sides = {side: make_rounds() for side, make_rounds in makers.items()}
    rounds = [{side: run() for side, run in sides.items()} for _ in range(ROUNDS + 1)][1:]

    for side in sides:
        print(f"{side}: {1000 * np.median([times[side] for times in rounds]):.0f} ms")

    def compared(ours, theirs):
        return Comparison.of(*([times[side] for times in rounds] for side in (ours, theirs)))

    def picked(*names):
        """As `tune` chooses among its trials on these backends."""
        return str(
            _fastest([trial for trial in ways.values() if trial.options["backend"] in names], RUN_STEPS).options
        )

    choice, best = picked("torch", "tf"), min(ways, key=lambda key: np.median([times[key] for times in rounds]))
    work = f"{name}, as tune picks {'with bf16' if allows_bf16 else 'in fp32'}"
    record(work, "tuned torch in fp32", compared(choice, "tuned torch"), 0.55 if allows_bf16 else 0.75)
    record(work, "the best of its candidates", compared(choice, best), 1.05)
    if "Keras" in sides:
        record(f"{name}, as tune picks on tf", "Keras loop with XLA", compared(picked("tf"), "Keras"), 1.0)
