"""UNTIL loop: trainer.py calls `assemble`."""

from typing import Any

from polytrain import backends
from polytrain.losses.conventions import Conventions
from polytrain.native.models import NativeModel


class Compiled:
    def __init__(self, model: Any, *arguments: Any) -> None:
        given = dict(zip(("loss", "optimizer", "metrics", "precision", "compile"), arguments, strict=False))
        given["step"] = arguments[-1] or None
        self.require = Conventions().require
        if isinstance(model, NativeModel) and (found := backends.adapters()[model.backend].conventions(model)):
            vars(model)["conventions"], self.require = found, found.require
            given |= found.compiled_arguments(given)
        self.loss, self.optimizer, self.metrics, self.precision, self.compile, _ = given.values()
