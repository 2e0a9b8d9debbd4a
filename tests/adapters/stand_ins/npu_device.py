"""Real tensors on "npu:0" over the host's memory, by torch's backend for other devices. Install it in a process of its own.

Each kernel refuses the CPU's tensors as torch-npu's do, and then runs the CPU's kernel on the same memory.
"""

from functools import cache, partial

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import ProcessGroup, Work, _create_work_from_future
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# The CPU's kernels for these touch no memory.
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "set_", "is_set_to"}
# These have no kernel for the CPU, but call into one that depends on the device.
_COMPOSITES = {"copy_", "convolution", "convolution_backward"}
_libraries = []


def _mapped(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, item) for item in value])
    return {key: _mapped(function, item) for key, item in value.items()} if type(value) is dict else value


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    host = torch.empty(0, dtype=tensor.dtype)
    return host.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())


@cache
def _device():
    return torch.device("npu:0")


def _on_npu(host):
    if host.dtype == torch.float64:
        raise RuntimeError("An NPU has no float64")
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), _device(), memory.nbytes())
    storage.host = memory
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    layout = host.storage_offset(), host.shape, host.stride()
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *layout)


def _tensors_in(*values):
    _mapped((found := []).append, values)
    return found


@cache
def _schema_of(op):
    """Whether it changes an argument, and the places of its tensors."""
    places = [place for place, argument in enumerate(op._schema.arguments) if str(argument.type) == "Tensor"]
    return op._schema.is_mutable, places


def _require_one_device(op, args, tensors):
    if op.__name__.startswith("copy_") or (
        op.__name__.startswith(("index.", "_index_put")) and not args[0].is_cpu
    ):
        return
    written = args[0] if _schema_of(op)[0] else None
    if any(tensor.is_cpu and (tensor.ndim or tensor is written) for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found npu:0 and cpu! ({op})")


def _kernel(op, *args, **kwargs):
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C.DisableTorchFunction():
        _require_one_device(op, args, tensors := _tensors_in(args, kwargs))
        hosts = {id(tensor): _on_host(tensor) for tensor in tensors}
        args, kwargs = _mapped(lambda tensor: hosts[id(tensor)], (args, kwargs))
        # A number that torch had wrapped as a tensor arrives as a number, which another overload takes.
        is_unwrapped = any(not isinstance(args[i], Tensor) for i in _schema_of(op)[1] if i < len(args))
        kwargs |= {"device": "cpu"} if "device" in kwargs else {}
        result = (op.overloadpacket if is_unwrapped else op)(*args, **kwargs)
        for tensor in tensors:
            if tensor.shape != hosts[id(tensor)].shape:  # it was resized
                tensor.data = _on_npu(hosts[id(tensor)])
        given = {id(hosts[id(tensor)]): tensor for tensor in tensors}
        return _mapped(lambda host: given[id(host)] if id(host) in given else _on_npu(host), result)


@cache
def _for_the_host(backend):
    group = ProcessGroup(distributed.HashStore(), backend.rank(), backend.size())
    group._register_backend(torch.device("cpu"), ProcessGroup.BackendType.GLOO, backend)
    return group


def _collective(op, *args):
    """The group's backend for the NPU is a gloo one, which is given the host's views."""
    with torch._C.DisableTorchFunction():
        on_host = list(_mapped(_on_host, args))
        given = dict(zip(map(id, _tensors_in(on_host)), _tensors_in(args), strict=True))
        place = [argument.name for argument in op._schema.arguments].index("process_group")
        on_host[place] = _for_the_host(
            ProcessGroup.unbox(args[place])._get_backend(torch.device("npu"))
        ).boxed()
        outputs, work = op(*on_host)
        Work.unbox(work).wait()
        outputs = _mapped(lambda host: given[id(host)], outputs)
        # DDP's reducer takes its buckets from the future.
        (future := torch.futures.Future()).set_result(_tensors_in(outputs))
        return outputs, _create_work_from_future(future).boxed()


def install():
    """Returns the module `torch.npu`."""
    _setup_privateuseone_for_python_backend("npu", module := _DummyBackendModule())
    torch.autograd.set_multithreading_enabled(False)
    _libraries.extend(
        [aten := torch.library.Library("aten", "IMPL"), c10d := torch.library.Library("c10d", "IMPL")]
    )
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CPU")
        if space == "aten" and (has_kernel or name in _COMPOSITES or name.startswith("_foreach")):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            aten.impl(
                rest, partial(op.redispatch, _CPU) if name in _VIEWS else partial(_kernel, op), "PrivateUse1"
            )
    for name in ("allreduce_", "allgather_", "broadcast_"):
        c10d.impl(
            name,
            partial(_collective, getattr(torch.ops.c10d, name).default),
            "PrivateUse1",
            allow_override=True,
        )
    return module
