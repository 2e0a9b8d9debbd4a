"""What the fork server imports, once for all of its processes."""

import gc
from importlib import import_module

from polytrain import backends
from tests.support.drawing import leave_charts_blank

gc.disable()
for name in backends.installed():
    import_module(f"polytrain_{name}.strategies")
if "torch" in backends.installed():
    # torch imports this with its first optimizer or DistributedDataParallel.
    import_module("torch._dynamo")
    import_module("polytrain_torch.strategies.fsdp")
import_module("tests.support.models")
leave_charts_blank(setattr)
gc.freeze()
gc.set_threshold(50_000)
gc.enable()
