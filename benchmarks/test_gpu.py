"""A ResNet-18 step at batch 32 on a GPU, in bf16 with channels-last memory and fused Adam on all sides.

Each side is fed batches from the host, and is timed until the device has finished.
"""

import logging
import time

import pytest

from benchmarks import workloads
from benchmarks.timing import fit_rounds, interleave, timed

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]

DEVICE, STEPS, BATCH, SIDE, ROUNDS = "cuda", 100, 32, 96, 9


@pytest.fixture(scope="module")
def data():
    return workloads.data(STEPS, BATCH, SIDE, SIDE, 3)


def ours(data, compile):
    return fit_rounds(
        workloads.trainer(workloads.resnet18(), "torch", device=DEVICE, precision="bf16", compile=compile),
        data,
        BATCH,
        STEPS,
    )


def torchvision_resnet():
    return (
        pytest.importorskip("torchvision")
        .models.resnet18(num_classes=10)
        .to(DEVICE, memory_format=torch.channels_last)
    )


def pinned_batches(data):
    for batch in workloads.shuffled_batches(*data, BATCH):
        yield [torch.from_numpy(part).pin_memory() for part in batch]


def lightning_rounds(data):
    lightning = pytest.importorskip("lightning")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torchvision_resnet()

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.net(batch[0].permute(0, 3, 1, 2)), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-3, fused=True)

        def on_train_start(self):
            self.started = time.perf_counter()

        def on_train_end(self):
            torch.cuda.synchronize()
            self.seconds = time.perf_counter() - self.started

    module = Module()

    def run():
        quiet = {
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
        lightning.Trainer(accelerator=DEVICE, devices=1, precision="bf16-mixed", max_steps=STEPS, **quiet).fit(
            module, pinned_batches(data)
        )
        return module.seconds / STEPS

    return run


def hand_captured_rounds(data):
    net = torchvision_resnet()
    optimizer = torch.optim.Adam(
        net.parameters(), torch.tensor(1e-3, device=DEVICE), fused=True, capturable=True
    )
    x, y = (part.to(DEVICE) for part in next(pinned_batches(data)))

    def step():
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
            loss = torch.nn.functional.cross_entropy(net(x.permute(0, 3, 1, 2)), y)
        loss.backward()
        optimizer.step()

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        step()

    def epoch():
        for images, labels in pinned_batches(data):
            x.copy_(images, non_blocking=True)
            y.copy_(labels, non_blocking=True)
            graph.replay()
        torch.cuda.synchronize()

    return timed(epoch, STEPS)


@pytest.mark.parametrize(
    ("name", "compile", "target"), [("eager", None, None), ("graphed", "cuda-graphs", 0.5)]
)
def test_beside_lightning(record, data, name, compile, target):
    record(
        f"ResNet-18 step, GPU, {name}",
        "Lightning",
        interleave(ours(data, compile), lightning_rounds(data), ROUNDS),
        target,
    )


def test_beside_a_hand_captured_loop(record, data):
    comparison = interleave(ours(data, "cuda-graphs"), hand_captured_rounds(data), ROUNDS)
    record("ResNet-18 step, GPU, graphed", "hand-captured loop", comparison, 1.05)
