"""Each planned recipe on torch: its step beside its own products, and its prediction beside plain layers."""

from collections import Counter

import numpy as np
import pytest

from benchmarks.timing import Comparison, fit_rounds, interleave, timed
from polytrain.families.assembly import Training
from polytrain.families.loading import load_recipe
from polytrain.nn import fusion
from tests.support.places import SHARED_DATA

torch = pytest.importorskip("torch")

DATA = {
    "classification": None,
    "detection": "aquarium",
    "segmentation": "camvid",
    "weak-segmentation": "pets",
    "video": "ucf10",
    "volume": "hippocampus",
}
PRODUCTS = ("conv", "aten::mm", "aten::bmm", "aten::addmm", "mkldnn::_linear")
STEPS = 4

pytestmark = [
    pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs the real data sets"),
    pytest.mark.parametrize("name", DATA),
]


def planned(name):
    data = {"root": str(SHARED_DATA / DATA[name])} if DATA[name] else {"synthetic": 64, "size": 224}
    settings = {"data": data, "eval": {"enabled": False}} | ({} if DATA[name] else {"pretrained": True})
    return Training(load_recipe(name, settings, {"masks": {"start": 0}} if "weak" in name else {}))


def test_step_beside_its_products(record, name):
    training = planned(name)
    rows = training.plan.batch_size
    samples = [training.data.data[at] for at in range(rows * STEPS)]
    step = fit_rounds(training.trainer(backend="torch", device="cpu", progress=False), samples, rows, STEPS)
    step()
    whole, products, rest = [], [], Counter()
    for _ in range(3):
        whole.append(step())
        with torch.profiler.profile() as profile:
            step()
        seconds = {event.key: event.self_cpu_time_total / 1e6 / STEPS for event in profile.key_averages()}
        is_product = {key: any(part in key for part in PRODUCTS) for key in seconds}
        products.append(sum(duration for key, duration in seconds.items() if is_product[key]))
        rest.update({key: duration / 3 for key, duration in seconds.items() if not is_product[key]})
    print(name, *(f"{key} {1000 * duration:.1f} ms" for key, duration in rest.most_common(5)), sep="\n  ")
    record(f"{name} step, torch", "its convolutions and products", Comparison.of(whole, products), 1.5)


def test_prediction(record, name, monkeypatch):
    training = planned(name)
    trainer, rows = training.trainer(backend="torch", device="cpu", progress=False), training.plan.batch_size
    example = training.recipe.predictor.example(None)
    inputs = np.random.default_rng(0).uniform(0, 255, (2 * rows, *example.shape)).astype(example.dtype)

    def layer_by_layer():
        """Each twin is torch's own layer, in channels-last memory."""
        with monkeypatch.context() as patch, torch.inference_mode():
            patch.setattr(fusion, "_FEWEST_OUTPUTS", np.inf)
            patch.setattr("polytrain_torch.kernels.products.CPU_GAINS", False)
            return [trainer.native(batch) for batch in torch.from_numpy(inputs).split(rows)]

    ours = timed(lambda: trainer.predict(inputs, batch_size=rows), 2)
    record(f"{name} prediction, torch", "eager torch", interleave(ours, timed(layer_by_layer, 2), 7), 0.75)
