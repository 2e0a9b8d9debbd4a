"""Optimizers, each written once as a rule that gives the same numbers on every backend."""

from polytrain.optim.base import Context, Group, Optimizer
from polytrain.optim.muon import Muon
from polytrain.optim.rules import LAMB, SGD, Adam, AdamW, Lion, RMSprop

__all__ = ["LAMB", "SGD", "Adam", "AdamW", "Context", "Group", "Lion", "Muon", "Optimizer", "RMSprop"]
