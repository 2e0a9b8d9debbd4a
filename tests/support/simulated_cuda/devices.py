"""How many GPUs there are, and which is the current one."""

import os

import torch

CPU = torch.device("cpu")
MOST = 8
"""The most that torch's guard for absent devices can hold."""
GPUS = [torch.device("cuda", index) for index in range(MOST)]

is_in_bad_fork = False
"""Whether this process was forked from one that had used a GPU."""

current = torch._C._accelerator_getDeviceIndex


def count():
    return min(len(torch.cuda._parse_visible_devices()), MOST) if "CUDA_VISIBLE_DEVICES" in os.environ else 2


def index_of(device=None):
    if isinstance(device, str):
        device = torch.device(device)
    index = device.index if isinstance(device, torch.device) else device
    index = current() if index is None else index
    if index >= count():
        raise RuntimeError("CUDA error: invalid device ordinal" if count() else "No CUDA GPUs are available")
    return index


def exchange(index):
    if index < 0:
        return -1
    return torch._C._accelerator_exchangeDevice(index_of(index))
