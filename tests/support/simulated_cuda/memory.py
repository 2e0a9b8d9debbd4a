"""A GPU's memory: tensors over the host's memory, and the accounts of torch's caching allocator."""

import weakref
from contextlib import contextmanager

import torch

from tests.support.simulated_cuda import devices

capacity = 80 * 2**30


class Account:
    """The eager tensors of one GPU, or the pool of a graph. What they free stays reserved, and serves no other account."""

    def __init__(self):
        self.allocated = self.reserved = 0


class Allocator:
    def __init__(self, index):
        self.index, self.eager, self.pools = index, Account(), weakref.WeakSet()
        self.allocated = self.peak = 0
        self.fraction = 1.0

    def reserved(self):
        return self.eager.reserved + sum(pool.reserved for pool in self.pools)

    def empty_cache(self):
        self.eager.reserved = self.eager.allocated

    def take(self, size, account):
        if (growth := account.allocated + size - account.reserved) > 0:
            # CUDA frees nothing during a capture, so a pool cannot draw on the eager cache.
            if (free := int(capacity * self.fraction) - self.reserved()) < growth:
                raise torch.OutOfMemoryError(
                    f"CUDA out of memory. Tried to allocate {size} bytes. GPU {self.index} has {free} bytes free."
                )
            account.reserved += growth
        account.allocated += size
        self.allocated += size
        self.peak = max(self.peak, self.allocated)


allocators = [Allocator(index) for index in range(devices.MOST)]


class Block:
    """Lives as long as the storage that it backs. `written` and `read` are the last uses, each as (stream, time)."""

    __slots__ = ("__weakref__", "account", "allocator", "host", "read", "size", "written")

    def __init__(self, host, index, pool):
        self.host, self.allocator, self.written, self.read, self.size = host, allocators[index], None, None, 0
        self.account = pool or self.allocator.eager
        self.allocator.take(host.nbytes(), self.account)
        self.size = host.nbytes()

    def __del__(self):
        self.account.allocated -= self.size
        self.allocator.allocated -= self.size


def storage_over(host, index, pool=None):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), devices.GPUS[index], host.nbytes())
    storage.block = Block(host, index, pool)
    return storage


def tensor_over(storage, like):
    layout = {
        "size": like.shape,
        "stride": like.stride(),
        "storage_offset": like.storage_offset(),
        "dtype": like.dtype,
    }
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)


def block_of(tensor):
    return tensor.untyped_storage().block


def host_view(tensor, block=None):
    """A CPU tensor over the same memory."""
    host = torch.empty(0, dtype=tensor.dtype, device=devices.CPU)
    return host.set_((block or block_of(tensor)).host, tensor.storage_offset(), tensor.shape, tensor.stride())


def with_parts(function, tensor):
    """Applies `function` to a dense tensor, or to the indices and the values of a sparse one."""
    if not tensor.is_sparse:
        return function(tensor)
    indices, values = function(tensor._indices()), function(tensor._values())
    return torch.sparse_coo_tensor(
        indices,
        values,
        tensor.shape,
        device=values.device,
        check_invariants=False,
        is_coalesced=tensor.is_coalesced(),
    )


def set_storage(tensor, source=None, offset=0, size=None, stride=None):
    """The kernel of `Tensor.set_`."""
    if source is None:
        tensor.data = tensor.new_empty(0)
    elif isinstance(source, torch.Tensor) and size is None:
        tensor.data = source.detach()
    else:
        source = source.untyped_storage() if isinstance(source, torch.Tensor) else source
        host = torch.empty(0, dtype=tensor.dtype, device=devices.CPU)
        layout = () if size is None else (offset, size, stride or ())
        tensor.data = tensor_over(source, host.set_(source.block.host, *layout))
    return tensor


@contextmanager
def limited_to(size):
    global capacity
    for allocator in allocators:
        allocator.empty_cache()
    before, capacity = capacity, size
    try:
        yield
    finally:
        capacity = before


def of(device=None):
    return allocators[devices.index_of(device)]


def free_and_total(device=None):
    return max(capacity - of(device).reserved(), 0), capacity


def statistics(device=None):
    allocator = of(device)
    allocated = {"all": {"current": allocator.allocated, "peak": allocator.peak}}
    reserved = {"all": {"current": allocator.reserved(), "peak": max(allocator.reserved(), allocator.peak)}}
    return {"allocated_bytes": allocated, "reserved_bytes": reserved}


def empty_cache():
    for allocator in allocators:
        allocator.empty_cache()
