"""Optimizers that are as strict as the fused ones of torch-npu and Ascend's apex, over torch's own arithmetic."""

import weakref

import torch


class _Pack:
    """The memory of packed parameters. They do not own it, so it is lost with the last reference to this."""

    def __init__(self, parameters):
        self._parameters = [(weakref.ref(p), p.data_ptr()) for p in parameters]

    def __del__(self):
        for reference, address in self._parameters:
            if (parameter := reference()) is not None and parameter.data_ptr() == address:
                parameter.detach().fill_(torch.nan)


class _Packing:
    is_fused_optimizer = True
    packed = None
    fused_steps = 0

    def __init__(self, *args):
        super().__init__(*args)
        self.params_all_group_combined, self._counts = [None, None], {}

    def pack(self):
        """Parameters, gradients and state move into buffers once, without those that have no gradient then."""
        if self.packed is None:
            self.packed = {
                p: p.grad for group in self.param_groups for p in group["params"] if p.grad is not None
            }
            for parameter in self.packed:
                if parameter.dtype not in (torch.float32, torch.float16) or not parameter.is_contiguous():
                    raise TypeError("Fused optimizer's parameters must be contiguous float32 or float16")
                parameter.data = parameter.data.clone()
            self.params_all_group_combined[0] = _Pack(p for p in self.packed if p.device.type == "npu")

    def zero_grad(self, set_to_none=False):
        if set_to_none:
            raise ValueError("set_to_none is not supported in fused optimizers")
        self.pack()
        for gradient in self.packed.values():
            gradient.zero_()

    def step(self, closure=None):
        self.pack()
        _Packing.fused_steps += 1
        for index, group in enumerate(self.param_groups):
            assert all(p.grad is self.packed.get(p) for p in group["params"]), (
                "a gradient was rebound after packing"
            )
            # A group has one count, which is that of its first parameter at the first step.
            states = [self.state[p] for p in group["params"] if "step" in self.state[p]]
            for state in states:
                state["step"] = torch.tensor(float(self._counts.setdefault(index, state["step"])))
            self._counts[index] = self._counts.get(index, 0) + 1
        states = [tensor for p in self.packed for name, tensor in self.state[p].items() if name != "step"]
        assert all(a is b for a, b in zip(getattr(self, "_states", []), states, strict=False)), (
            "state came too late"
        )
        self._states = states
        return super().step(closure)


class NpuFusedSGD(_Packing, torch.optim.SGD):
    def __init__(self, params, lr, momentum=0.0, dampening=0.0, weight_decay=0.0, nesterov=False):
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov)


class NpuFusedAdam(_Packing, torch.optim.Adam):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False):
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)


class NpuFusedAdamW(_Packing, torch.optim.AdamW):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2, amsgrad=False):
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)


OPTIMIZERS = {kind.__name__: kind for kind in (NpuFusedSGD, NpuFusedAdam, NpuFusedAdamW)}
