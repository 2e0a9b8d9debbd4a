"""The kernels that take the place of CUDA's. Each checks its arguments, and runs the CPU's on the same memory."""

import warnings
from contextlib import contextmanager, nullcontext
from functools import cached_property

import torch
from torch import Tensor

from tests.support.simulated_cuda import devices, generators, internals, launches, memory, rules, streams

# These touch no memory, so CUDA's own serve.
_VIEWS = {
    *("as_strided", "as_strided_", "view", "_reshape_alias", "unfold"),
    *("view_as_real", "view_as_complex", "is_set_to"),
}
# These have no kernel for CUDA, but call into it.
_COMPOSITES = {"copy_", "convolution", "convolution_backward", "_batch_norm_impl_index_backward"}
_NOTHING = nullcontext()


def map_tensors(function, value):
    """Operators nest tensors in lists and tuples alone, and this is many times as quick as a pytree."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([map_tensors(function, item) for item in value])
    return value


def tensors_in(value):
    found = []
    map_tensors(found.append, value)
    return found


def _keys_above_kernels():
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableTorchDispatch():
        return torch._C._dispatch_tls_local_exclude_set()


_ABOVE_KERNELS = (
    _keys_above_kernels().add(torch._C.DispatchKey.AutocastCUDA).add(torch._C.DispatchKey.AutocastCPU)
)


@contextmanager
def unobserved():
    """Hides the simulator's own work from autograd, autocast, the profiler and the user's modes."""
    with torch._C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS), torch._C.DisableTorchFunction():
        torch._C._autograd._enable_record_function(False)
        try:
            yield
        finally:
            torch._C._autograd._enable_record_function(True)


class Kernel:
    def __init__(self, space, name, overload):
        self._space, self.name, self._overload = space, name, overload

    @cached_property
    def op(self):
        return getattr(getattr(getattr(torch.ops, self._space), self.name), self._overload or "default")

    @cached_property
    def is_pointwise(self):
        return torch.Tag.pointwise in self.op.tags

    @cached_property
    def _is_random(self):
        return torch.Tag.nondeterministic_seeded in self.op.tags

    @cached_property
    def _written(self):
        """The places and names of the arguments that it changes."""
        arguments = enumerate(self.op._schema.arguments)
        return [(place, one.name) for place, one in arguments if one.alias_info and one.alias_info.is_write]

    @cached_property
    def _tensor_places(self):
        return [place for place, one in enumerate(self.op._schema.arguments) if str(one.type) == "Tensor"]

    def run(self, args, kwargs, random_state=None, advance=True):
        """On the CPU. A number that torch had wrapped as a tensor arrives as a number, which another overload takes."""
        is_unwrapped = any(not isinstance(args[i], Tensor) for i in self._tensor_places if i < len(args))
        with _NOTHING if random_state is None else generators.drawing(random_state, advance):
            return (self.op.overloadpacket if is_unwrapped else self.op)(*args, **kwargs)

    def __call__(self, *args, **kwargs):
        with unobserved():
            is_foreach = self.name.startswith("_foreach") and isinstance(args[0], list)
            if is_foreach and len({tensor.get_device() for tensor in args[0]}) > 1:
                return self._one_by_one(args, kwargs)
            return self._launch(args, kwargs)

    def _one_by_one(self, args, kwargs):
        """As CUDA does with a list that spans devices."""
        results = [
            self.op(*(value[i : i + 1] if isinstance(value, list) else value for value in args), **kwargs)
            for i in range(len(args[0]))
        ]
        return tensors_in(results) or None

    def _launch(self, args, kwargs):
        tensors = tensors_in((args, list(kwargs.values())))
        written = tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in self._written])
        cause = rules.check(self, args, kwargs, tensors, written)
        on_gpu = [tensor for tensor in tensors if tensor.is_cuda]
        index = on_gpu[0].get_device() if on_gpu else devices.index_of(kwargs.get("device"))
        stream = streams.on(index)
        capture = stream.capture
        if capture is not None and cause is not None and cause.startswith(("copy", "index from")):
            raise RuntimeError(
                "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned, "
                "and the copy is not blocking."
            )
        blocks = {id(tensor): memory.block_of(tensor) for tensor in on_gpu}
        changed = [blocks[id(tensor)] for tensor in written if tensor.is_cuda]
        is_peer_copy = self.name == "copy_" and len(on_gpu) == 2 and args[0].device != args[1].device
        if is_peer_copy:
            stream.wait_stream(streams.on(args[1].get_device()))
        stream.use(*(((), ()) if capture else (blocks.values(), changed)), self.name)
        if is_peer_copy:
            streams.on(args[1].get_device()).wait_stream(stream)
        if cause is not None:
            streams.wait(cause, stream.times)
        launches[self.name] += 1

        hosts = {id(tensor): memory.host_view(tensor, blocks[id(tensor)]) for tensor in on_gpu}
        host_args = map_tensors(lambda tensor: hosts.get(id(tensor), tensor), args)
        host_kwargs = {
            name: map_tensors(lambda tensor: hosts.get(id(tensor), tensor), value)
            for name, value in kwargs.items()
        }
        if "device" in host_kwargs:
            host_kwargs["device"] = devices.CPU
        random_state = None
        if self._is_random:
            random_state = generators.state_for(host_kwargs.get("generator"), index)
            host_kwargs |= {"generator": None} if "generator" in host_kwargs else {}
        is_transfer = self.name == "copy_" and len(on_gpu) == 1 and cause is None
        if capture is not None:
            by_value = [] if is_transfer else [tensor for tensor in tensors if not tensor.is_cuda]
            result = capture.record(self, host_args, host_kwargs, random_state, by_value, is_transfer)
            capture.depend(blocks.values(), changed)
        elif is_transfer:
            result = transfer(stream, *host_args[:2], to_host=not args[0].is_cuda)
        else:
            result = self.run(host_args, host_kwargs, random_state)

        def to_device(host):
            storage = memory.storage_over(host.untyped_storage(), index, capture and capture.pool)
            if capture is None and not self.name.startswith("empty"):
                storage.block.written = stream, stream.times[stream]
            return memory.tensor_over(storage, host)

        for tensor in written:
            host = hosts.get(id(tensor))
            if host is not None and (tensor.shape != host.shape or tensor.stride() != host.stride()):
                # It was resized, within its storage if that is large enough.
                storage = tensor.untyped_storage()
                fits = storage.nbytes() == host.untyped_storage().nbytes()
                tensor.data = memory.tensor_over(storage, host) if fits else to_device(host)
        given = {id(hosts.get(id(tensor), tensor)): tensor for tensor in tensors}
        return map_tensors(
            lambda host: given[id(host)] if id(host) in given else memory.with_parts(to_device, host), result
        )


def transfer(stream, destination, source, to_host):
    """A copy from or to pinned memory, for which the host does not wait."""
    if to_host:
        streams.download(stream, destination, source.clone())
        return destination
    streams.deliver(stream.times)
    return destination.copy_(source)


def _lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    gates = inputs + hidden if input_bias is None else inputs + hidden + input_bias + hidden_bias
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(inputs, hidden, state, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        inputs, hidden = inputs + input_bias, hidden + hidden_bias
    inputs, hidden = inputs.chunk(3, 1), hidden.chunk(3, 1)
    reset, keep = (inputs[0] + hidden[0]).sigmoid(), (inputs[1] + hidden[1]).sigmoid()
    candidate = (inputs[2] + reset * hidden[2]).tanh()
    return candidate + keep * (state - candidate), keep


def _with_dropout_state(forward):
    """cuDNN seeds an RNN's dropout with a number that it reads from the GPU, whenever the generator was set."""

    def run(module, *args, **kwargs):
        weight = next(module.parameters())
        if weight.is_cuda and module.training and module.dropout:
            generator = generators.defaults[weight.get_device()]
            if generator.resets_rnn:
                with unobserved():
                    streams.wait("cuDNN's dropout state", streams.on(weight.get_device()).times)
                generator.resets_rnn = False
        return forward(module, *args, **kwargs)

    return run


def register(space, kind, key="CUDA", only=None):
    """Replace the kernels of a namespace for a dispatch key with ones of this kind."""
    library = internals.keep_forever(torch.library.Library(space, "IMPL"))
    with warnings.catch_warnings(action="ignore"):
        for full_name in torch._C._dispatch_get_all_op_names():
            its_space, _, rest = full_name.partition("::")
            name, _, overload = rest.partition(".")
            if its_space != space or name in _VIEWS or (only is not None and name not in only):
                continue
            if name in _COMPOSITES or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, key):
                kernel = memory.set_storage if name == "set_" else kind(space, name, overload)
                library.impl(rest, kernel, key, allow_override=True)
    return library


def install():
    library = register("aten", Kernel)
    with warnings.catch_warnings(action="ignore"):
        library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA", allow_override=True)
        library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradCUDA", allow_override=True)
        library.impl("is_pinned", lambda tensor, device=None: internals.is_pinned(tensor), "CPU")
    for kind in (torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU):
        kind.forward = _with_dropout_state(kind.forward)

    load = torch.ops.load_library

    def load_library(path):
        load(path)
        if "torchvision" in str(path):
            register("torchvision", Kernel)

    torch.ops.load_library = load_library
    register("torchvision", Kernel)
