"""What turns gradients into an update: the core's algorithm, with each kind of optimizer."""

from polytrain.errors import PolytrainError, require_choice
from polytrain.native.optimizers import NativeOptimizer
from polytrain.nn.twins import Built
from polytrain.optim.rules import is_fusable
from polytrain.step.program import Program
from polytrain.step.update_rule import rule_of
from polytrain_keras import is_a
from polytrain_torch import accelerators
from polytrain_torch.updates.apex import ENGINES, ApexUpdate
from polytrain_torch.updates.base import TorchUpdate
from polytrain_torch.updates.native import TorchKerasUpdate, TorchOptimUpdate
from polytrain_torch.updates.npu import NPUUpdate
from polytrain_torch.updates.rule import FusedUpdate, TorchRuleUpdate
from polytrain_torch.updates.several import SeveralUpdates


def choose(program: Program, built: Built, accelerator: accelerators.CPU) -> TorchUpdate:
    is_native = isinstance(program.optimizer, NativeOptimizer)
    is_npu = isinstance(accelerator, accelerators.NPU)
    if program.precision.engine is not None:
        require_choice("engine of precision", program.precision.engine, ENGINES)
        if is_native or program.step is not None:
            raise PolytrainError(
                'apex needs one optimizer, from polytrain.optim. Use that, or precision="fp16".'
            )
        if program.optimizer is not None:
            return ApexUpdate(program, built, accelerator)
    if program.step is None:
        return (NPUUpdate if is_npu and not is_native else _for_optimizer)(program, built, accelerator)
    parts = {name: _for_optimizer(part, built, accelerator) for name, part in program.parts.items()}
    if is_npu and any(isinstance(part, TorchRuleUpdate) for part in parts.values()):
        raise PolytrainError("On an NPU, a step of your own needs torch's models and optimizers. Give those.")
    return SeveralUpdates(program, built, accelerator, parts)


def _for_optimizer(program: Program, built: Built, accelerator: accelerators.CPU) -> TorchUpdate:
    if not isinstance(program.optimizer, NativeOptimizer):
        return (FusedUpdate if is_fusable(rule_of(program)) else TorchRuleUpdate)(program, built, accelerator)
    kind = TorchKerasUpdate if is_a(program.optimizer.optimizer, "Optimizer") else TorchOptimUpdate
    return kind(program, built, accelerator)
