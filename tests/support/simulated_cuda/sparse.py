"""Sparse tensors in the coordinate format. torch's own code builds and copies them, out of their dense parts."""

from tests.support.simulated_cuda import kernels, launches, memory, rules, streams

_COMPUTING = {
    *("_coalesce", "add", "add_", "sub", "sub_", "mul", "mul_", "sparse_mask", "index_select"),
    *("mm", "addmm", "_sparse_addmm", "bmm", "_sparse_sum_backward"),
}


class SparseKernel(kernels.Kernel):
    """Each counts as a wait, as most of CUDA's read how many entries their result has."""

    def _launch(self, args, kwargs):
        tensors = kernels.tensors_in((args, list(kwargs.values())))
        rules.check(self, args, kwargs, tensors, ())
        index = max(tensor.get_device() for tensor in tensors)
        streams.wait(self.name, streams.on(index).times)
        launches[self.name] += 1
        hosts = {id(one): memory.with_parts(memory.host_view, one) if one.is_cuda else one for one in tensors}
        given = {id(hosts[id(tensor)]): tensor for tensor in tensors}

        def to_hosts(value):
            return kernels.map_tensors(lambda tensor: hosts[id(tensor)], value)

        def to_device(part):
            return memory.tensor_over(memory.storage_over(part.untyped_storage(), index), part)

        def give_back(host):
            if id(host) not in given:
                return memory.with_parts(to_device, host)
            return (
                given[id(host)].copy_(memory.with_parts(to_device, host)) if host.is_sparse else given[id(host)]
            )

        result = self.run(to_hosts(args), {name: to_hosts(value) for name, value in kwargs.items()})
        return kernels.map_tensors(give_back, result)


def install():
    kernels.register("aten", SparseKernel, "SparseCUDA", _COMPUTING)
