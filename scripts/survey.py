"""Translates the smallest model of each family of timm and torchvision, and compares it with torch in float64.

`python scripts/survey.py [NAME ...]` prints a line for each model, and then the count. It takes about 40 minutes and 20 GB.
"""

import argparse
import gc
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
import torchvision

from polytrain.nn.graph import Untranslatable
from polytrain.nn.verifying import Comparison
from polytrain_tf.translation.observer import Observer
from polytrain_torch.native.models import TorchModel

TOLERANCE = 1e-8
# The smallest side that a model takes is tried first. Two rows, as batch norm needs them.
SIDES, ROWS = (64, 96, 128, 224), 2


class Candidate(NamedTuple):
    name: str
    make: Callable[..., torch.nn.Module]
    frames: tuple[int, ...] = ()


def size_of(candidate: Candidate) -> float:
    try:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in candidate.make().parameters())
    except Exception:  # some read a tensor's value as they are made
        return sum(parameter.numel() for parameter in candidate.make().parameters())


def timm_model(name: str) -> Candidate:
    return Candidate(f"timm/{name}", lambda **options: timm.create_model(name, num_classes=5, **options))


def torchvision_model(name: str) -> Candidate:
    builder = torchvision.models.get_model_builder(name)
    options: dict[str, Any] = {"num_classes": 5}
    options |= {"weights_backbone": None} if ".segmentation." in builder.__module__ else {}
    options |= {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    return Candidate(
        f"torchvision/{name}", lambda: builder(**options), (16,) * (".video." in builder.__module__)
    )


def families() -> Iterator[list[Candidate]]:
    """A family is the models of one source file."""
    for module in timm.list_modules():
        names = [name for name in timm.list_models(module=module) if not name.startswith("test_")]
        yield from [list(map(timm_model, names))] if names else []
    models = torchvision.models
    names = [name for kind in (models, models.segmentation, models.video) for name in models.list_models(kind)]
    by_file = {name: models.get_model_builder(name).__module__ for name in names}
    for _, family in groupby(sorted(names, key=by_file.get), by_file.get):
        yield list(map(torchvision_model, family))


def with_example(candidate: Candidate, smallest: int) -> tuple[torch.nn.Module, np.ndarray]:
    """A model that is made for one size of image is made for a small one, if it can be."""
    torch.manual_seed(0)
    usual, rng = candidate.make().double(), np.random.default_rng(0)
    settings = getattr(usual, "pretrained_cfg", {})
    channels, _, own_side = settings.get("input_size", (3, 299, 299))
    for side in (*(side for side in SIDES if side >= smallest), own_side):
        example = rng.normal(size=(ROWS, channels, *candidate.frames, side, side))
        with suppress(*[Exception] * (side != own_side)), torch.no_grad():
            is_resized = settings.get("fixed_input_size") and side != own_side
            model = candidate.make(img_size=side).double() if is_resized else usual
            # A branch that starts with a scale of zero would hide all that is in it.
            for parameter in model.parameters():
                if parameter.abs().max() < 1e-3:
                    parameter.uniform_(0.05, 0.15)
            model.train()(torch.tensor(example))
            break
    return model, example


def largest_difference(candidate: Candidate, smallest: int) -> float:
    """Of the outputs, the buffers and the gradients in training, and of the outputs in evaluation."""
    model, example = with_example(candidate, smallest)
    capturer, found = TorchModel(model).capturer(), []
    for training, inputs in ((True, 0), (False, None)):
        model.train(training)
        comparison = Comparison(
            capturer, Observer("/CPU:0"), "forward", model, (example,), inputs
        ).differences()
        found += [comparison.outputs, *comparison.changes.values(), *comparison.gradients.values()]
    return max(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="models such as timm/resnet18 or torchvision/r3d_18")
    parser.add_argument("--list", action="store_true", help="only name the smallest model of each family")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    makers = {"timm": timm_model, "torchvision": torchvision_model}
    named = [makers[library](name) for library, name in (given.split("/") for given in arguments.names)]
    outcomes = []
    for candidate in named or (min(family, key=size_of) for family in families()):
        if arguments.list:
            print(candidate.name, flush=True)
            continue
        started = time.monotonic()
        try:
            if (difference := largest_difference(candidate, 0)) > TOLERANCE:
                # Batch norm over the two values of a map of one cell magnifies rounding.
                difference = largest_difference(candidate, 128)
            outcome, detail = "agrees" if difference <= TOLERANCE else "differs", f"{difference:.1e}"
        except Untranslatable as error:
            outcome, detail = "refused", str(error)
        except Exception as error:
            outcome, detail = "failed", repr(error)[:300]
        outcomes.append(outcome)
        gc.collect()
        print(f"{candidate.name:48} {time.monotonic() - started:4.0f} s  {outcome:8} {detail}", flush=True)
    if outcomes:
        print(f"{outcomes.count('agrees')} of {len(outcomes)} agree to {TOLERANCE:g}.")
    sys.exit("differs" in outcomes or "failed" in outcomes)


if __name__ == "__main__":
    main()
