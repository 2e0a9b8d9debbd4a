"""NCCL, played by gloo. A group that was asked for as NCCL takes a GPU's tensors alone."""

import inspect
from functools import cache

import torch
from torch import distributed
from torch._C._distributed_c10d import ProcessGroup, Work, _create_work_from_future
from torch.distributed import distributed_c10d

from tests.support.simulated_cuda import devices, internals, kernels, launches, memory, streams


@cache
def _for_the_host(backend):
    group = ProcessGroup(distributed.HashStore(), backend.rank(), backend.size())
    group._register_backend(devices.CPU, ProcessGroup.BackendType.GLOO, backend)
    return group


class Collective(kernels.Kernel):
    """It has ended when it returns, so a missing `wait` goes unseen."""

    def _launch(self, args, kwargs):
        tensors = kernels.tensors_in(args)
        if len({tensor.device for tensor in tensors}) > 1:
            raise ValueError("Tensors must be CUDA and dense, and on one GPU")
        if not all(map(torch.ops.aten.is_non_overlapping_and_dense, tensors)):
            raise ValueError("Tensors must be CUDA and dense")
        stream = streams.on(tensors[0].get_device())
        if stream.capture is not None:
            raise RuntimeError("The simulator does not capture collectives")
        stream.use([memory.block_of(tensor) for tensor in tensors], (), self.name)
        launches[self.name] += 1
        args = list(kernels.map_tensors(memory.host_view, args))
        given = dict(zip(map(id, kernels.tensors_in(args)), tensors, strict=True))
        place = [argument.name for argument in self.op._schema.arguments].index("process_group")
        args[place] = _for_the_host(ProcessGroup.unbox(args[place])._get_backend(stream.device)).boxed()
        result = self.op(*args, **kwargs)
        *outputs, work = result if isinstance(result, tuple) else (result,)
        Work.unbox(work).wait()
        outputs = kernels.map_tensors(lambda host: given[id(host)], outputs)
        # DDP's reducer takes its buckets from the future.
        future = torch.futures.Future()
        future.set_result(kernels.tensors_in(outputs))
        work = _create_work_from_future(future).boxed()
        return (*outputs, work) if outputs else work


def install():
    kernels.register("c10d", Collective)
    internals.time_ddp_on_the_host()
    make_group = distributed_c10d._new_process_group_helper
    signature = inspect.signature(make_group)

    def make_group_over_gloo(*args, **kwargs):
        call = signature.bind(*args, **kwargs)
        asked = call.arguments["backend"]
        played = {"nccl": "cuda:gloo", "undefined": "gloo"}.get(asked, asked.replace("nccl", "gloo"))
        call.arguments["backend"] = distributed.Backend(played)
        call.arguments["device_id"] = None
        group, store = make_group(*call.args, **call.kwargs)
        if isinstance(group, ProcessGroup):
            distributed_c10d._world.pg_map[group] = asked, store
        return group, store

    distributed_c10d._new_process_group_helper = make_group_over_gloo
