"""Modules round a model, so that DDP and `torch.compile` see all that a forward pass does."""

from contextlib import nullcontext

import torch

from polytrain.losses.model_loss import ModelLoss
from polytrain.native.calling import Caller
from polytrain.nn import Module, twins
from polytrain.nn.twins import Built
from polytrain.step.program import Program
from polytrain.utils.tree import Tree, WholeBatch
from polytrain_torch.native import vocabulary_loss


class _SeveralInputs(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, caller: Caller) -> None:
        super().__init__()
        self.model, self._caller = model, caller

    def forward(self, inputs: Tree) -> Tree:
        return self._caller(self.model, inputs)


def taking_inputs(model: torch.nn.Module) -> torch.nn.Module:
    """A module whose one argument is all of the model's inputs."""
    return _SeveralInputs(model, caller) if (caller := Caller(model)).takes_several else model


def build(program: Program, factory: twins.TwinFactory) -> Built:
    """Builds a portable model."""
    assert isinstance(program.model, Module)
    built = twins.build(program.model, factory, program.seed, program.dtype)
    built.wrapper = taking_inputs(built.root)
    return built


def with_model_loss(
    network: torch.nn.Module, built: Built, program: Program, device: torch.device
) -> torch.nn.Module:
    """A module that gives the loss for a whole batch, where the model or a function of it computes that."""
    return _WithModelLoss(network, built, program, device) if isinstance(program.loss, ModelLoss) else network


class _WithModelLoss(torch.nn.Module):
    def __init__(self, network: torch.nn.Module, built: Built, program: Program, device: torch.device) -> None:
        super().__init__()
        assert isinstance(program.loss, ModelLoss)
        self.network, self._built, self._loss = network, built, program.loss
        is_plain = not program.compile and not program.loss.has_function
        self._scope = vocabulary_loss.scope_for(built.root, device) if is_plain else nullcontext

    def forward(self, inputs: Tree) -> Tree:
        if type(inputs) is not WholeBatch:
            return self.network(inputs)
        with self._scope() if self._built.training else nullcontext():
            return self._loss.compute(self._built, inputs.batch)
