"""Makes a `Program` of the Trainer's arguments, in whatever form the user gave them."""

from collections.abc import Mapping
from typing import Any

from polytrain import backends
from polytrain.losses.adoption import as_loss
from polytrain.losses.base import Loss
from polytrain.losses.combined import WithPenalty
from polytrain.losses.conventions import AttachedLoss, Conventions
from polytrain.losses.functions import FunctionLoss
from polytrain.losses.model_loss import ModelLoss, OwnLoss
from polytrain.metrics.adoption import as_metrics
from polytrain.native.loss_weights import reachable
from polytrain.native.models import ModelInterface, NativeModel, adopt, interface_of
from polytrain.native.optimizers import NativeOptimizer, as_optimizer
from polytrain.step.options import Device, Precision
from polytrain.step.program.program import Program
from polytrain.step.splitting import AUTO, AutoAccumulate
from polytrain.step.strategies.choosing import choose_precision, choose_strategy
from polytrain.step.strategies.protocol import Strategy


def assemble(
    model: object, *, strategy: str | Strategy, backend: str | None, **given: Any
) -> tuple[Program, Strategy]:
    """`given` has the Trainer's arguments that are fields of the program.

    The strategy is not set up yet. It is chosen last, so that a mistake is reported before a framework is loaded.
    """
    model, device, loss = adopt(model), given["device"], given["loss"]
    given["device"] = device if isinstance(device, Device) else Device(device)
    given["loss"], given["precision"] = (
        None if loss is None else as_loss(loss),
        Precision.of(given["precision"]),
    )
    if given["precision"].name == "auto":
        strategy = choose_strategy(strategy, backend, model)
        given["precision"] = choose_precision(given["precision"], strategy, given["device"], model)
    native = model if isinstance(model, NativeModel) else None
    conventions = (native and backends.adapters()[native.backend].conventions(native)) or Conventions()
    given |= conventions.compiled_arguments(given)
    several = given["optimizer"] if isinstance(given["optimizer"], Mapping) else {}
    given["optimizer"] = None if several else as_optimizer(given["optimizer"])
    given["optimizers"] = {name: as_optimizer(part) for name, part in several.items()}
    from_logits = given["loss"] and given["loss"].single_score_is_logit
    given["loss"] = _loss_for(interface_of(model), conventions, given)
    given["metrics"] = as_metrics(given["metrics"], from_logits)
    if given["accumulate"] == AUTO:
        given |= {"accumulate": 1, "auto_accumulate": AutoAccumulate()}
    return Program(model, conventions=conventions, **given), choose_strategy(strategy, backend, model)


def _loss_for(model: ModelInterface, conventions: Conventions, given: Mapping[str, Any]) -> Loss | None:
    """The loss as this model needs it. Without one, the model may compute its own."""
    loss, optimizer, has_metrics = given["loss"], given["optimizer"], bool(given["metrics"])
    must_give_loss = optimizer is not None and not conventions.has_penalties
    # A detector gives either a loss or detections.
    can_give_loss = given["step"] is None and (
        conventions.computes_loss or (model.is_detector and not has_metrics)
    )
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
