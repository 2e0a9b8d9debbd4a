"""Makes a `Program` of the Trainer's arguments, in whatever form the user gave them."""

from collections.abc import Callable, Mapping
from typing import Any

from polytrain import backends
from polytrain.losses.adoption import GivenLoss, as_loss
from polytrain.losses.base import Loss
from polytrain.losses.combined import WithPenalty
from polytrain.losses.conventions import AttachedLoss, Conventions
from polytrain.losses.functions import FunctionLoss
from polytrain.losses.model_loss import ModelLoss, OwnLoss
from polytrain.metrics.adoption import as_metrics
from polytrain.native.loss_weights import reachable
from polytrain.native.models import ModelInterface, NativeModel, adopt, interface_of
from polytrain.native.optimizers import NativeOptimizer, as_optimizer
from polytrain.optim.base import Optimizer
from polytrain.step.options import Device, Precision
from polytrain.step.program.program import Program
from polytrain.step.splitting import AUTO, AutoAccumulate
from polytrain.step.strategies.choosing import choose_precision, choose_strategy
from polytrain.step.strategy import Strategy
from polytrain.utils.tree import Tree


def assemble(
    model: object,
    *,
    loss: GivenLoss | None,
    optimizer: object,
    step: Callable[..., Tree] | None,
    metrics: object,
    backend: str | None,
    seed: int,
    precision: str | Precision,
    accumulate: int | str,
    clip_norm: float | None,
    strategy: str | Strategy,
    device: str | Device,
    compile: bool | str | None,
) -> tuple[Program, Strategy]:
    """The strategy is not set up yet. It is chosen last, so that a mistake is reported before a framework is loaded."""
    precision, device = Precision.of(precision), device if isinstance(device, Device) else Device(device)
    model = adopt(model)
    if precision.name == "auto":
        strategy = choose_strategy(strategy, backend, model)
        precision = choose_precision(precision, strategy, device, model)
    native = model if isinstance(model, NativeModel) else None
    conventions = (native and backends.adapters()[native.backend].conventions(native)) or Conventions()
    given: dict[str, Any] = {"optimizer": optimizer, "metrics": metrics, "precision": precision, "step": step}
    given |= {"loss": None if loss is None else as_loss(loss), "compile": compile}
    given |= conventions.compiled_arguments(given)
    several = optimizer if isinstance(optimizer, Mapping) else {}
    single = None if several else as_optimizer(given["optimizer"])
    has_metrics = bool(given["metrics"])
    loss = _loss_for(interface_of(model), conventions, given["loss"], single, has_metrics, step is not None)
    program = Program(
        model,
        loss,
        single,
        as_metrics(given["metrics"], given["loss"] and given["loss"].single_score_is_logit),
        seed,
        given["precision"],
        1 if accumulate == AUTO else accumulate,  # type: ignore[arg-type]
        clip_norm,
        device,
        given["compile"],
        step,
        {name: as_optimizer(part) for name, part in several.items()},
        auto_accumulate=AutoAccumulate() if accumulate == AUTO else None,
        conventions=conventions,
    )
    return program, choose_strategy(strategy, backend, model)


def _loss_for(
    model: ModelInterface,
    conventions: Conventions,
    loss: Loss | None,
    optimizer: Optimizer | NativeOptimizer | None,
    has_metrics: bool,
    has_step: bool,
) -> Loss | None:
    """The loss as this model needs it. Without one, the model may compute its own."""
    must_give_loss = optimizer is not None and not conventions.has_penalties
    # A detector gives either a loss or detections.
    can_give_loss = not has_step and (conventions.computes_loss or (model.is_detector and not has_metrics))
    if is_implied := loss is None and (must_give_loss or can_give_loss):
        loss = OwnLoss()
    held, functions = list(reachable(loss)), []
    for part in held:
        if isinstance(part.value, FunctionLoss):
            part.value.follow(conventions)
            functions.append(part._replace(value=part.value.function))
    model.take_loss(held, functions, optimizer.optimizer if isinstance(optimizer, NativeOptimizer) else None)
    if isinstance(loss, OwnLoss):
        loss = ModelLoss(loss, model, conventions, has_metrics)
        loss.dicts_only = is_implied and has_metrics and not must_give_loss
    elif loss is not None and conventions.has_penalties and not isinstance(loss, AttachedLoss):
        loss = WithPenalty(loss, model)
    return loss
