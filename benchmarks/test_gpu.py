"""Steps on a GPU, in bf16 with channels-last memory and fused Adam on all sides.

Each side is fed batches from the host, and is timed until the device has finished.
"""

import copy

import pytest

from benchmarks import workloads
from benchmarks.timing import Comparison, fit_rounds, interleave, timed
from polytrain.utils import tree

torch = pytest.importorskip("torch")
peers = pytest.importorskip("benchmarks.peers.loops")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]

DEVICE, STEPS, BATCH, SIDE, ROUNDS = "cuda", 100, 32, 96, 9
# Without pretrained weights, a plan would take a ResNet.
_BACKBONE = {
    name: {"model": {"backbone": "convnext_atto"}} for name in ("classification", "segmentation", "detection")
}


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
    def loss(net, batch):
        return torch.nn.functional.cross_entropy(net(batch[0].permute(0, 3, 1, 2)), batch[1])

    return peers.lightning(
        torchvision_resnet(), loss, lambda: pinned_batches(data), STEPS, DEVICE, "bf16-mixed", fused=True
    )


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


def test_beside_torch_compile(record, data):
    net = torch.compile(torchvision_resnet())

    def loss(net, batch):
        images, labels = (part.to(DEVICE, non_blocking=True) for part in batch)
        with torch.autocast(DEVICE, torch.bfloat16):
            return torch.nn.functional.cross_entropy(net(images.permute(0, 3, 1, 2)), labels)

    peer = peers.plain(net, loss, lambda: pinned_batches(data), STEPS, fused=True)
    record("ResNet-18 step, GPU, graphed", "torch.compile", interleave(ours(data, "cuda-graphs"), peer, ROUNDS))


def test_beside_a_hand_captured_loop(record, data):
    comparison = interleave(ours(data, "cuda-graphs"), hand_captured_rounds(data), ROUNDS)
    record("ResNet-18 step, GPU, graphed", "hand-captured loop", comparison, 1.05)


@pytest.mark.parametrize("compile", [None, "cuda-graphs", True], ids=["eager", "graphed", "compiled"])
@pytest.mark.parametrize(
    "name", ["classification", "segmentation", "detection", "weak-segmentation", "video", "volume"]
)
def test_family(record, request, name, compile):
    """The laptop recipe at its own batch size. The peers run the same built network and loss, eagerly."""
    steps = 30
    training, batches = workloads.family(
        name, steps, precision="bf16", clip_norm=None, **_BACKBONE.get(name, {})
    )
    own, other = (training.trainer(backend="torch", progress=False, compile=mode) for mode in (compile, None))
    other.strategy.built.set_mode(True, next(reversed(own.phases), None))
    net, objective = other.strategy.built.root, other.program.loss

    def pinned():
        return (tree.map_leaves(lambda array: torch.from_numpy(array).pin_memory(), batch) for batch in batches)

    def loss(net, batch):
        inputs, targets = tree.map_leaves(lambda tensor: tensor.to(DEVICE, non_blocking=True), batch)
        with torch.autocast(DEVICE, torch.bfloat16):
            outputs = net(inputs)
        with torch.autocast(DEVICE, enabled=False):
            return sum(objective.sums(tree.map_leaves(torch.Tensor.float, outputs), targets).values()) / len(
                inputs
            )

    # Lightning moves its network to the CPU when it ends.
    sides = [
        fit_rounds(own, batches, None, steps),
        peers.plain(net, loss, pinned, steps, fused=True),
        peers.lightning(copy.deepcopy(net), loss, pinned, steps, DEVICE, "bf16-mixed", fused=True),
    ]
    ours, *theirs = zip(*[[side() for side in sides] for _ in range(5)][1:], strict=True)
    for peer, times in zip(("hand-written loop", "Lightning"), theirs, strict=True):
        record(f"{name}, GPU, {request.node.callspec.id.rpartition('-')[2]}", peer, Comparison.of(ours, times))
