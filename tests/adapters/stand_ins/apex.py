"""Stands in for Ascend's apex, which has AMP, and for NVIDIA's, which no longer does. For a process of the test's own."""

import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
from torch.nn import functional

from tests.adapters.stand_ins.packing import OPTIMIZERS

scaler = {}
settings = {}
_amp_state = SimpleNamespace()
patched_calls = set()


class _Handle:
    """O1 replaces torch's functions with ones that cast, and caches the casts of weights until `scale_loss` ends.

    Here they are replaced only inside the model, and autocast does the rest, so that other runs can share the process.
    """

    def __init__(self):
        self._enable_caching, self.cache = True, {}

    def _half(self, x):
        if not (isinstance(x, torch.nn.Parameter) and self._enable_caching):
            return x
        if x in self.cache and x.requires_grad and self.cache[x].requires_grad:
            assert self.cache[x].grad_fn.next_functions[1][0].variable is x  # an IndexError in a current torch
        if x not in self.cache or (torch.is_grad_enabled() and not self.cache[x].requires_grad):
            self.cache[x] = x.half()
        return self.cache[x]

    def _casting(self, function):
        def cast(*args, **kwargs):
            patched_calls.add(function.__name__)
            return function(*map(self._half, args), **kwargs)

        return cast

    @contextmanager
    def patching(self):
        with ExitStack() as stack:
            for module, name in [(torch, "matmul"), (functional, "linear"), (functional, "conv2d")]:
                stack.enter_context(mock.patch.object(module, name, self._casting(getattr(module, name))))
            yield


def initialize(
    models,
    optimizers=None,
    *,
    opt_level="O1",
    loss_scale=None,
    verbosity=1,
    scale_window=2000,
    min_loss_scale=None,
    max_loss_scale=2.0**24,
    combine_grad=None,
):
    if isinstance(models, torch.nn.parallel.DistributedDataParallel):
        raise RuntimeError("Parallel wrappers should only be applied to the model(s) AFTER amp.initialize")
    if hasattr(optimizers, "_amp_stash"):
        raise RuntimeError("A given optimizer should only be passed through amp.initialize once")
    assert opt_level in ("O1", "O2")
    optimizers._amp_stash = {"masters": None, "level": opt_level}
    optimizers._amp_lazy_init = partial(_make_masters, optimizers)
    settings.update(dynamic=loss_scale == "dynamic", window=scale_window, combine_grad=combine_grad)
    scaler.update(loss_scale=2.0**16 if settings["dynamic"] else loss_scale, unskipped=0)
    forward = models.forward
    if opt_level == "O1":
        _amp_state.handle = _Handle()
        models.forward = _amp_state.handle.patching()(torch.autocast("cpu", torch.float16)(forward))
    else:
        for module in models.modules():
            if not isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                for parameter in module.parameters(recurse=False):
                    parameter.data = parameter.data.half()
        models.forward = lambda x: forward(x.half()).float()
    return models, optimizers


def _make_masters(optimizer):
    masters = {}
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            if parameter.dtype == torch.float16:
                group["params"][index] = masters[parameter] = parameter.detach().float().requires_grad_()
    step, zero_grad = optimizer.step, optimizer.zero_grad

    def step_and_copy(closure=None):
        assert closure is None, "closures are not supported"
        step()
        for parameter, master in masters.items():
            parameter.data.copy_(master)

    def zero_both():
        zero_grad()
        for parameter in masters:
            parameter.grad.zero_()

    optimizer.step, optimizer.zero_grad, optimizer._amp_stash["masters"] = step_and_copy, zero_both, masters


@contextmanager
def scale_loss(loss, optimizers, loss_id=0, model=None, delay_unscale=False, delay_overflow_check=False):
    yield loss.float() * scaler["loss_scale"]
    if optimizers._amp_stash["level"] == "O1":
        _amp_state.handle.cache.clear()
    if delay_unscale:
        return
    assert optimizers._amp_stash["masters"] is not None, "made this late, the masters would drop gradients"
    for parameter, master in optimizers._amp_stash["masters"].items():
        master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    gradients = [
        p.grad.div_(scaler["loss_scale"]) for group in optimizers.param_groups for p in group["params"]
    ]
    optimizers.pack()
    if not settings["dynamic"]:
        return
    if all(gradient.isfinite().all() for gradient in gradients):
        scaler["unskipped"] += 1
        if scaler["unskipped"] == settings["window"]:
            scaler.update(loss_scale=2 * scaler["loss_scale"], unskipped=0)
    else:
        scaler.update(loss_scale=scaler["loss_scale"] / 2, unskipped=0)
        step = optimizers.step
        optimizers.step = lambda closure=None: setattr(optimizers, "step", step)


def state_dict():
    return {"loss_scaler0": dict(scaler)}


def load_state_dict(state):
    assert scaler, "amp.load_state_dict comes after amp.initialize"
    scaler.update(state["loss_scaler0"])


class FusedAdam(torch.optim.Adam):
    """NVIDIA's counts steps for each group."""

    def __init__(
        self,
        params,
        lr=1e-3,
        bias_correction=True,
        betas=(0.9, 0.999),
        eps=1e-8,
        adam_w_mode=True,
        weight_decay=0.0,
    ):
        super().__init__(params, lr, betas, eps, weight_decay, decoupled_weight_decay=adam_w_mode)

    def zero_grad(self):
        super().zero_grad()

    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter]["step"] = torch.tensor(float(group["step"]))
            group["step"] += 1
        super().step(closure)


def _refuse_set_to_none(module, set_to_none=False):
    assert not set_to_none, "set_to_none is not supported in fused optimizers"


def install(maker):
    parts = {"apex": {"__path__": []}, "apex.optimizers": {"FusedAdam": FusedAdam, "FusedSGD": torch.optim.SGD}}
    if maker == "ascend":
        functions = [initialize, scale_loss, state_dict, load_state_dict]
        parts |= {
            "apex.optimizers": OPTIMIZERS,
            "apex.amp": {function.__name__: function for function in functions} | {"_amp_state": _amp_state},
        }
        torch.nn.Module.zero_grad = _refuse_set_to_none
    for name, contents in parts.items():
        vars(sys.modules.setdefault(name, ModuleType(name))).update(contents)
