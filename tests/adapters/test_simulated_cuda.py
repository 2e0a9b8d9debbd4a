"""Each rule of the simulated GPU fires, so that the tests which rest on it can fail."""

import copy
import gc
import io
import threading
from contextlib import contextmanager

import pytest

from tests.support.places import python

torch = pytest.importorskip("torch")
from torch import distributed  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

pytestmark = pytest.mark.usefixtures("simulator")


def ones(*shape, device="cuda", **options):
    return torch.ones(shape or (3,), device=device, **options)


def causes(simulator):
    return [cause for cause, _ in simulator.waits.elements()]


@contextmanager
def capture():
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
        yield graph


def _fused_step_with_another_layout():
    weight = torch.nn.Parameter(ones(2, 3))
    weight.grad = ones(3, 2).T
    torch.optim.Adam([weight], fused=True).step()


def _loss_under_autocast():
    with torch.autocast("cuda", torch.bfloat16):
        torch.nn.functional.binary_cross_entropy(ones(), ones())


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: ones() + torch.ones(3), "same device"),
        (lambda: ones() + ones(device="cuda:1"), "cuda:0 and cuda:1"),
        (lambda: torch.tensor(1.0).add_(ones().sum()), "same device"),
        (lambda: torch.cat([ones(), torch.ones(3)]), "same device"),
        (lambda: torch.ones(3)[ones().long()], "indices should be"),
        (lambda: ones().numpy(), "can't convert cuda:0"),
        (lambda: ones(2, 2).long() @ ones(2, 2).long(), "not implemented for torch.int64"),
        (lambda: ones().pin_memory(), "cannot pin"),
        (lambda: ones(device="cuda:2"), "invalid device ordinal"),
        (lambda: torch.rand(3, device="cuda", generator=torch.Generator()), "'cuda' device type for generator"),
        (lambda: torch.cuda.default_generators[0].set_offset(6), "multiple of 4"),
        (_fused_step_with_another_layout, "same dtype, device, and layout"),
        (_loss_under_autocast, "unsafe to autocast"),
    ],
)
def test_refuses_what_cuda_refuses(action, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        action()


def test_kernel_that_varies_is_refused_in_a_deterministic_run():
    pooled = torch.nn.functional.adaptive_avg_pool2d(ones(1, 1, 5, 5, requires_grad=True), 2)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="deterministic"):
            pooled.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        (lambda x: x.sum().item(), ["_local_scalar_dense"]),
        (lambda x: x.tolist(), ["copy to the host"]),
        (lambda x: x.nonzero(), ["nonzero"]),
        (lambda x: x[x > 0], ["index with a mask"]),
        (lambda x: x[torch.tensor([0, 1])], ["index from the host"]),
        (lambda x: torch.tensor([1.0], device="cuda"), ["copy to the device"]),
        (lambda x: torch.ones(3).cuda(non_blocking=True), ["copy to the device"]),
        (lambda x: torch.ones(3).pin_memory().cuda(), ["copy to the device"]),
        (lambda x: torch.cuda.current_stream().synchronize(), ["synchronize"]),
        (lambda x: torch.cuda.current_stream().record_event().synchronize(), ["synchronize"]),
        (lambda x: torch.cuda.current_stream().record_event().query(), []),
        (lambda x: torch.ones(3).pin_memory().cuda(non_blocking=True), []),
        (lambda x: torch.empty(3, pin_memory=True).copy_(x, non_blocking=True), []),
        (lambda x: x.to("cpu", non_blocking=True), []),
        (lambda x: x.to("cuda:1"), []),
        (lambda x: x * torch.tensor(2.0), []),
        (lambda x: torch._foreach_mul_([x, torch.ones(3)], [2, 3]), []),
        (lambda x: x.__setitem__(x > 0, 0), []),
    ],
)
def test_counts_each_wait_at_its_line(simulator, action, expected):
    action(ones())
    line = f"tests/adapters/test_simulated_cuda.py:{action.__code__.co_firstlineno}"
    assert list(simulator.waits.elements()) == [(cause, line) for cause in expected]


def test_torchs_switch_makes_a_wait_an_error():
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        ones().cpu()


def test_copy_to_pinned_memory_arrives_only_when_the_host_waits():
    host, source = torch.zeros(3, pin_memory=True), ones()
    host.copy_(source, non_blocking=True)
    done = torch.cuda.current_stream().record_event()
    source += 1
    assert host.tolist() == [0, 0, 0]
    done.synchronize()
    assert host.tolist() == [1, 1, 1]


def test_stream_must_wait_for_the_other_that_uses_a_tensor():
    x, main, side = ones(), torch.cuda.current_stream(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        with pytest.raises(RuntimeError, match="race"):
            x + 1
        side.wait_stream(main)
        y = x + 1
    for action in (y.sum, x.zero_):
        with pytest.raises(RuntimeError, match="race"):
            action()
    main.wait_stream(side)
    assert y.sum() == 6


def test_each_gpu_has_a_generator_whose_seed_and_offset_decide_the_draws(simulator):
    generator, host = torch.cuda.default_generators[1], torch.get_rng_state()
    with torch.cuda.device(1):
        x = ones()
        assert x.device.index == 1 and x.to("cuda") is x
        torch.cuda.manual_seed(5)
        state, first, offset, second = (
            generator.get_state(),
            x.normal_().cpu(),
            generator.get_offset(),
            x.normal_().cpu(),
        )
    assert ones().device.index == 0 and generator.initial_seed() == 5 and not torch.equal(first, second)
    generator.set_offset(offset)
    ones().normal_()
    assert torch.equal(x.normal_().cpu(), second)
    generator.set_state(state)
    assert torch.equal(x.normal_().cpu(), first)
    assert torch.equal(x.normal_(generator=torch.Generator("cuda:1").manual_seed(5)).cpu(), first)
    assert simulator.seedings == {1: 3} and torch.equal(torch.get_rng_state(), host)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_rnn_gives_the_cpus_numbers_and_waits_once_after_each_seed(simulator, kind):
    model, x = kind(2, 3, 2, dropout=0.5).eval(), torch.rand(4, 1, 2)
    torch.testing.assert_close(model(x)[0], model.cuda()(x := x.cuda())[0].cpu())
    simulator.clear_counts()
    for seed in (0, 1):
        torch.cuda.manual_seed(seed)
        model.train()(x), model(x)
    assert causes(simulator) == ["cuDNN's dropout state"] * 2


def test_capture_runs_nothing_and_a_replay_runs_no_python(simulator):
    x, scalar = ones(), torch.tensor(2.0)
    with capture() as graph:
        y = x.add_(1) * scalar
    assert x.tolist() == [1, 1, 1] and y.isnan().all()
    scalar += 1
    graph.replay(), graph.replay()
    assert y.tolist() == [6, 6, 6] and simulator.launches["replay"] == 2


def test_replay_draws_what_an_eager_call_would_and_reads_pinned_memory_again():
    host = torch.zeros(3, pin_memory=True)
    with capture() as graph:
        y = torch.rand(3, device="cuda") + host.cuda(non_blocking=True)
    for seed in (1, 2):
        torch.cuda.manual_seed(seed)
        expected = [torch.rand(3, device="cuda") + seed for _ in range(2)]
        torch.cuda.manual_seed(seed)
        host.fill_(seed)
        for values in expected:
            graph.replay()
            assert torch.equal(y, values)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: x.sum().item(), "previous error during capture"),
        (lambda x: torch.cuda.Event().query(), "previous error during capture"),
        (lambda x: torch.ones(3).cuda(), "unless the CPU tensor is pinned"),
        (lambda x: x[torch.tensor([0])], "unless the CPU tensor is pinned"),
        (lambda x: torch.cuda.get_rng_state(), "during CUDA graph capture"),
        (lambda x: torch.cuda.default_generators[0].set_offset(0), "during CUDA graph capture"),
        (lambda x: torch.cuda.manual_seed(torch.cuda.initial_seed() + 1), "same as the original seed"),
        (lambda x: x.normal_(generator=torch.Generator("cuda")), "has not registered"),
    ],
)
def test_failed_capture_leaves_memory_unchanged(action, message):
    x = ones()
    with pytest.raises(RuntimeError, match=message), capture():
        action(x.add_(1))
    assert x.tolist() == [1, 1, 1]


def test_another_threads_wait_spoils_only_a_global_capture():
    def wait():
        with pytest.raises(RuntimeError, match="capturing"):
            torch.cuda.current_stream().synchronize()

    def run(mode, target):
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode=mode):
            (thread := threading.Thread(target=target)).start()
            thread.join()

    run("thread_local", lambda: torch.cuda.current_stream().synchronize())
    with pytest.raises(RuntimeError, match="previous error"):
        run("global", wait)


def test_replay_of_freed_memory_is_refused():
    model, x = torch.nn.Linear(3, 1).cuda(), ones()
    with torch.no_grad(), capture() as graph:
        model(x)
    graph.replay()
    model.cpu().cuda()
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


@pytest.mark.parametrize("lapse", ["warm up", "loader's thread", "collector"])
def test_polytrains_captures_are_held_to_safe_habits(lapse):
    stream, mode = torch.cuda.Stream(), "global" if lapse == "loader's thread" else "thread_local"
    if lapse != "warm up":
        with torch.cuda.stream(stream):
            ones()
    context = torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode=mode)
    assert gc.isenabled()
    with pytest.raises(AssertionError, match=lapse):
        exec("with context: pass", {"__name__": "polytrain_torch.graphs", "context": context})


def test_memory_is_counted_and_limited_and_a_graphs_pool_serves_no_eager_work(simulator):
    def megabytes(count):
        return torch.empty(count * 2**20, dtype=torch.uint8, device="cuda")

    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with simulator.memory_limit(torch.cuda.memory_reserved() + 3 * 2**20):
        megabytes(2), megabytes(1)
        assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (
            before,
            before + 3 * 2**20,
        )
        with pytest.raises(torch.OutOfMemoryError):
            megabytes(4)
        assert torch.cuda.mem_get_info()[0] == 0
        with capture() as graph:
            megabytes(2)
        assert torch.cuda.mem_get_info()[0] == 2**20
        with pytest.raises(torch.OutOfMemoryError):
            megabytes(2)
        del graph
        megabytes(3)


def test_tensors_are_copied_and_stored_with_their_device():
    torch.save(x := ones(device="cuda:1"), file := io.BytesIO())
    for found in (copy.deepcopy(x), torch.load(io.BytesIO(file.getvalue()))):
        assert torch.equal(found, x) and found.data_ptr() != x.data_ptr()


def test_dispatch_mode_sees_the_operators_and_none_of_the_simulators_work(simulator):
    seen = []

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            like = func(*(value.to("meta") for value in args), **kwargs or {})
            return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cuda")

    x = ones(2, 2)
    with Shapes():
        y = (x @ x).tanh()
    assert seen == [torch.ops.aten.mm.default, torch.ops.aten.tanh.default] and y.is_cuda
    assert "mm" not in simulator.launches


def _nccl():
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    assert distributed.get_backend() == "nccl"
    distributed.all_reduce(ones())
    distributed.barrier()
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        distributed.all_reduce(torch.ones(3))
    with pytest.raises(ValueError, match="dense"):
        distributed.all_reduce(ones(4)[::2])
    distributed.all_reduce(torch.ones(3), group=distributed.new_group(backend="gloo"))


def test_child_process_has_the_visible_gpus_and_an_nccl_for_their_dense_tensors_alone():
    code = f"from {__name__} import _nccl, torch; _nccl(); print(torch.cuda.device_count())"
    assert python("-c", code, CUDA_VISIBLE_DEVICES="4,5,7", GLOO_SOCKET_IFNAME="lo").stdout.split()[-1] == "3"
