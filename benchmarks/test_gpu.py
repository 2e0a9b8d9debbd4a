"""Steps on a GPU, in bf16 with channels-last memory and fused Adam on all sides.

Each side is fed batches from the host, and is timed until the device has finished. The most important come first, and
each says how many seconds it may need. On the simulated GPU they are tiny, and their figures mean nothing.
"""

import copy
from itertools import product

import pytest

from benchmarks import workloads
from benchmarks.timing import Comparison, fit_rounds, interleave, timed
from polytrain.families.backbones import ResNet
from polytrain.utils import tree
from tests.support import simulated_cuda
from tests.support.recipes import SMALL_RECIPES

torch = pytest.importorskip("torch")
peers = pytest.importorskip("benchmarks.peers.loops")
resnet = pytest.importorskip("benchmarks.peers.resnet")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]

DEVICE, IS_REHEARSAL = "cuda", simulated_cuda.is_requested()
STEPS, BATCH, SIDE, WIDTH, ROUNDS = (6, 2, 16, 4, 1) if IS_REHEARSAL else (100, 32, 96, 64, 9)
FAMILY_STEPS, FAMILY_ROUNDS = (6, 1) if IS_REHEARSAL else (30, 4)
FAMILIES = ["classification", "segmentation", "detection", "weak-segmentation", "video", "volume"]
MODES = {"eager": None, "graphed": "cuda-graphs", "compiled": True}
# The first step of each `fit` is eager, which would show in a short round.
EPOCHS = {} if IS_REHEARSAL else {"graphed": 5}
# Without pretrained weights, a plan would take a ResNet.
_BACKBONE = {
    name: {"model": {"backbone": "convnext_atto"}} for name in ("classification", "segmentation", "detection")
}


@pytest.fixture(scope="module")
def data():
    return workloads.data(STEPS, BATCH, SIDE, SIDE, 3)


def ours(data, mode):
    options = {"device": DEVICE, "precision": "bf16", "compile": MODES[mode]}
    trainer = workloads.trainer(ResNet("resnet18", 10, width=WIDTH), "torch", **options)
    return fit_rounds(trainer, data, BATCH, STEPS * EPOCHS.get(mode, 1))


def plain_resnet():
    return resnet.resnet18(10, WIDTH).to(DEVICE, memory_format=torch.channels_last)


def pinned_batches(data):
    for batch in workloads.shuffled_batches(*data, BATCH):
        yield [torch.from_numpy(part).pin_memory() for part in batch]


def lightning_rounds(data):
    def loss(net, batch):
        return torch.nn.functional.cross_entropy(net(batch[0].permute(0, 3, 1, 2)), batch[1])

    return peers.lightning(
        plain_resnet(), loss, lambda: pinned_batches(data), STEPS, DEVICE, "bf16-mixed", fused=True
    )


def hand_captured_rounds(data):
    net = plain_resnet()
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

    # A graph holds only the addresses of the weights and the optimizer's state.
    epoch.step = step
    return timed(epoch, STEPS)


def hand_written_rounds(data, net):
    def loss(net, batch):
        images, labels = (part.to(DEVICE, non_blocking=True) for part in batch)
        with torch.autocast(DEVICE, torch.bfloat16):
            return torch.nn.functional.cross_entropy(net(images.permute(0, 3, 1, 2)), labels)

    return peers.plain(net, loss, lambda: pinned_batches(data), STEPS, fused=True)


@pytest.mark.skipif(not peers.LIGHTNING, reason="needs lightning")
@pytest.mark.headline
@pytest.mark.seconds(40)
def test_graphed_beside_lightning(record, data):
    peer = lightning_rounds(data)
    record("ResNet-18 step, GPU, graphed", "Lightning", interleave(ours(data, "graphed"), peer, ROUNDS), 0.5)


@pytest.mark.headline
@pytest.mark.seconds(25)
def test_graphed_beside_a_hand_captured_loop(record, data):
    comparison = interleave(ours(data, "graphed"), hand_captured_rounds(data), ROUNDS)
    record("ResNet-18 step, GPU, graphed", "hand-captured loop", comparison, 1.05)


def record_in_turns(record, work, modes, others, rounds):
    """Each of polytrain's modes beside each peer. A first round of each is left out."""
    sides = modes | others
    turns = [{name: side() for name, side in sides.items()} for _ in range(rounds + 1)][1:]
    times = {name: [turn[name] for turn in turns] for name in sides}
    for mode, peer in product(modes, others):
        record(f"{work}, GPU, {mode}", peer, Comparison.of(times[mode], times[peer]))


@pytest.mark.seconds(35)
def test_eager(record, data):
    others = {"hand-written loop": hand_written_rounds(data, plain_resnet())}
    others |= {"Lightning": lightning_rounds(data)} if peers.LIGHTNING else {}
    record_in_turns(record, "ResNet-18 step", {"eager": ours(data, "eager")}, others, ROUNDS)


def time_family(record, name, modes):
    """The laptop recipe at its own batch size. The peers run the same built network and loss, eagerly."""
    settings = SMALL_RECIPES[name] | {"batch_size": 2} if IS_REHEARSAL else _BACKBONE.get(name, {})
    training, batches = workloads.family(name, FAMILY_STEPS, precision="bf16", clip_norm=None, **settings)
    trainers = {mode: training.trainer(backend="torch", progress=False, compile=MODES[mode]) for mode in modes}
    other = training.trainer(backend="torch", progress=False, compile=None)
    other.strategy.built.set_mode(True, next(reversed(other.phases), None))
    net, objective = other.strategy.built.root, other.program.loss

    def pinned():
        return (tree.map_leaves(lambda array: torch.from_numpy(array).pin_memory(), batch) for batch in batches)

    def loss(net, batch):
        inputs, targets = tree.map_leaves(lambda tensor: tensor.to(DEVICE, non_blocking=True), batch)
        with torch.autocast(DEVICE, torch.bfloat16):
            outputs = net(inputs)
        with torch.autocast(DEVICE, enabled=False):
            sums = objective.sums(tree.map_leaves(torch.Tensor.float, outputs), targets)
            return sum(sums.values()) / len(inputs)

    others = {"hand-written loop": peers.plain(net, loss, pinned, FAMILY_STEPS, fused=True)}
    if peers.LIGHTNING:
        # Lightning moves its network to the CPU when it ends.
        others["Lightning"] = peers.lightning(
            copy.deepcopy(net), loss, pinned, FAMILY_STEPS, DEVICE, "bf16-mixed", fused=True
        )
    sides = {
        mode: fit_rounds(trainer, batches, None, FAMILY_STEPS * EPOCHS.get(mode, 1))
        for mode, trainer in trainers.items()
    }
    record_in_turns(record, name, sides, others, FAMILY_ROUNDS)


@pytest.mark.seconds(40)
@pytest.mark.parametrize("name", FAMILIES)
def test_family(record, name):
    time_family(record, name, ["graphed", "eager"])


@pytest.mark.seconds(90)
def test_graphed_beside_torch_compile(record, data):
    peer = hand_written_rounds(data, torch.compile(plain_resnet()))
    record("ResNet-18 step, GPU, graphed", "torch.compile", interleave(ours(data, "graphed"), peer, ROUNDS))


@pytest.mark.skipif(IS_REHEARSAL, reason="Dynamo would trace the simulator's kernels after a graph break")
@pytest.mark.seconds(180)
@pytest.mark.parametrize("name", FAMILIES)
def test_compiled_family(record, name):
    time_family(record, name, ["compiled"])
