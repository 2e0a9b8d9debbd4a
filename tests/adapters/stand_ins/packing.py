"""Optimizers that are as strict as the fused ones of torch-npu and Ascend's apex, over torch's own arithmetic."""

import torch


class _Packing:
    is_fused_optimizer = True
    packed = None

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

    def zero_grad(self, set_to_none=False):
        if set_to_none:
            raise ValueError("set_to_none is not supported in fused optimizers")
        self.pack()
        for gradient in self.packed.values():
            gradient.zero_()

    def step(self, closure=None):
        self.pack()
        for group in self.param_groups:
            assert all(p.grad is self.packed.get(p) for p in group["params"]), (
                "a gradient was rebound after packing"
            )
            steps = {int(self.state[p].get("step", 0)) for p in group["params"] if p in self.packed}
            assert len(steps) <= 1, "a packed group has one count of steps"
            for state in (self.state[p] for p in group["params"] if "step" in self.state[p]):
                state["step"] = torch.as_tensor(state["step"], dtype=torch.float32)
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
