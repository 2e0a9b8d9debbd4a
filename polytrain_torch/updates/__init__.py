"""What turns gradients into an update: loss scaling, clipping and the optimizer."""

from polytrain.errors import PolytrainError, require_choice
from polytrain.native import keras
from polytrain.native.optimizers import NativeOptimizer
from polytrain.nn.twins import Built
from polytrain.program import Program
from polytrain_torch import accelerators
from polytrain_torch.updates.apex import ENGINES, ApexUpdate
from polytrain_torch.updates.base import Update
from polytrain_torch.updates.fused import FusedUpdate
from polytrain_torch.updates.native import KerasUpdate, TorchUpdate
from polytrain_torch.updates.npu import NPUUpdate
from polytrain_torch.updates.scaled import ScaledUpdate
from polytrain_torch.updates.several import SeveralUpdates


def choose(program: Program, built: Built, accelerator: accelerators.CPU) -> Update:
    is_native, is_npu = (
        isinstance(program.optimizer, NativeOptimizer),
        isinstance(accelerator, accelerators.NPU),
    )
    if program.precision.engine is not None:
        require_choice("engine of precision", program.precision.engine, ENGINES)
        if is_native or program.step is not None:
            raise PolytrainError(
                'apex needs one optimizer, from polytrain.optim. Use that, or precision="fp16".'
            )
        if program.optimizer is not None:
            return ApexUpdate(program, built, accelerator)
    if program.step is None:
        return (NPUUpdate if is_npu and not is_native else _scaled)(program, built, accelerator)
    parts = {name: _scaled(part, built, accelerator) for name, part in program.parts.items()}
    if is_npu and any(isinstance(part, FusedUpdate) for part in parts.values()):
        raise PolytrainError("On an NPU, a step of your own needs torch's models and optimizers. Give those.")
    return SeveralUpdates(program, built, accelerator, parts)


def _scaled(program: Program, built: Built, accelerator: accelerators.CPU) -> ScaledUpdate:
    if not isinstance(program.optimizer, NativeOptimizer):
        return FusedUpdate(program, built, accelerator)
    kind = KerasUpdate if keras.is_a(program.optimizer.optimizer, "Optimizer") else TorchUpdate
    return kind(program, built, accelerator)
