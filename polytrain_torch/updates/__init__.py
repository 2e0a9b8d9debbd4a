"""What turns gradients into an update: loss scaling, clipping and the optimizer."""

from polytrain.errors import require_choice
from polytrain.nn.twins import Built
from polytrain.program import Program
from polytrain_torch import accelerators
from polytrain_torch.updates.apex import ENGINES, ApexUpdate
from polytrain_torch.updates.base import Update
from polytrain_torch.updates.fused import FusedUpdate
from polytrain_torch.updates.npu import NPUUpdate


def choose(program: Program, built: Built, accelerator: accelerators.CPU) -> Update:
    if program.precision.engine is not None:
        require_choice("engine of precision", program.precision.engine, ENGINES)
        if program.optimizer is not None:
            return ApexUpdate(program, built, accelerator)
    return (NPUUpdate if isinstance(accelerator, accelerators.NPU) else FusedUpdate)(
        program, built, accelerator
    )
