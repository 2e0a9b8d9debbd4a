"""Any model of timm as a recipe's backbone."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from polytrain.errors import PolytrainError, suggest
from polytrain_torch import arrays

_STRIDES = 4, 8, 16, 32


class Features(torch.nn.Module):
    """From normalised images to a list of feature maps, all channels-last.

    Args:
        name: timm's name for the model, with or without the tag of its weights.
        stages: How many maps there are, as a ResNet's stages give them. With None, there are only pooled features.
        output_stride: Past this, a model that can dilate does so.
        side: The images' side, if it is known. A model that takes one size only is made for it, or gets them resized.
        weights: True for those of the hub, or a safetensors file.
        bands: The channels of the input. timm adapts a pretrained stem to them.
    """

    def __init__(
        self,
        name: str,
        stages: int | None,
        output_stride: int,
        side: int | None,
        weights: bool | str = False,
        bands: int = 3,
    ) -> None:
        super().__init__()
        options: dict[str, Any] = {"num_classes": 0} if stages is None else {"features_only": True}
        options |= {"pretrained_cfg_overlay": {"file": weights}} if isinstance(weights, str) else {}
        options |= {"in_chans": bands} if bands != 3 else {}
        settings, self._bands = _settings(name), bands
        self.mean, self.std, is_fixed = settings.mean, settings.std, settings.fixed_input_size
        wishes = [{"img_size": side}] if is_fixed and side else []
        wishes += [{"output_stride": output_stride}] if output_stride < 32 and stages and not is_fixed else []
        for wish in (*wishes, {}):
            # timm has no way to ask which options a model takes.
            with suppress(*[Exception] * bool(wish)):
                self._make(name, bool(weights), options | wish, stages, wish.get("output_stride", 32))
                self._size: Any = (
                    None if not is_fixed else (side, side) if "img_size" in wish else settings.input_size[1:]
                )
                with torch.no_grad():
                    self.channels = tuple(features.shape[-1] for features in self.eval()(self._example()))
                break
        self.train()

    def _make(
        self, name: str, pretrained: bool, options: dict[str, Any], stages: int | None, largest: int
    ) -> None:
        import timm

        self._strides = [min(stride, largest) for stride in _STRIDES[: stages or 0]]
        if stages is not None:
            layout = {
                key: option
                for key, option in options.items()
                if key not in ("output_stride", "pretrained_cfg_overlay")
            }
            reductions = [info["reduction"] for info in timm.create_model(name, **layout).feature_info.info]
            self._picks = _stages_among(reductions, stages)
            options = options | {"out_indices": tuple(sorted(set(self._picks)))}
            self._picks = [options["out_indices"].index(pick) for pick in self._picks]
        self.model = timm.create_model(name, pretrained=pretrained, **options)

    def _example(self) -> Tensor:
        return torch.zeros(2, *(self._size or (128, 128)), self._bands)

    def forward(self, images: Tensor) -> list[Tensor]:
        x, (height, width) = images.movedim(-1, 1), images.shape[1:3]
        found = self.model(_resized(x, self._size or (height, width)))
        if not self._strides:
            return [found[:, None, None]]
        is_last = str(getattr(self.model, "output_fmt", "")).endswith("NHWC")
        maps = [found[at].movedim(-1, 1) if is_last else found[at] for at in self._picks]
        # The heads count on a ResNet's sizes. A plain transformer has one size, and other models round down.
        sizes = [(-(-height // stride), -(-width // stride)) for stride in self._strides]
        return [_resized(features, size).movedim(1, -1) for features, size in zip(maps, sizes, strict=True)]

    def freeze(self, parts: int, batch_norm: bool) -> None:
        """The first `parts`, of which the stem is one and each stage another, with their statistics."""
        parameters = list(self.parameters())
        if parts > 1 and not self._strides:
            frozen = self._first_blocks((parts - 1) / len(_STRIDES))
        elif parts > 1:
            last = self.eval()(self._example())[min(parts - 2, len(self.channels) - 1)]
            gradients = torch.autograd.grad(last.sum(), parameters, allow_unused=True)
            frozen = [
                parameter
                for parameter, gradient in zip(parameters, gradients, strict=True)
                if gradient is not None
            ]
        else:
            frozen = next(filter(None, (list(child.parameters()) for child in self.model.children()))) * (
                parts == 1
            )
        for weight in frozen:
            weight.requires_grad_(False)
        for layer in self.train().modules():
            if isinstance(layer, _BatchNorm) and (
                batch_norm or not all(parameter.requires_grad for parameter in layer.parameters())
            ):
                layer.eval().requires_grad_(False)

    def _first_blocks(self, share: float) -> list[torch.nn.Parameter]:
        """The stem and this share of what follows it. A classifier has one output, which shows no stages."""
        from timm.models import group_parameters

        groups = group_parameters(self.model, self.model.group_matcher(coarse=True), return_values=True)
        stem, *blocks = (groups[number] for number in sorted(groups))
        return [parameter for group in (stem, *blocks[: int(share * len(blocks))]) for parameter in group]

    def arrays(self) -> dict[str, np.ndarray]:
        return arrays.copy_to_host(self.state_dict())


def features(name: str, seed: int, *options: Any) -> Features:
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        try:
            return Features(name, *options)
        except (PolytrainError, MemoryError):
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            raise PolytrainError(
                f"timm cannot make {name} for this recipe: {cause}. Choose another model.backbone, or set pretrained=false "
                "if it is the weights that are missing."
            ) from error


def _settings(name: str) -> Any:
    try:
        import timm
    except ImportError:
        raise PolytrainError(
            'This backbone needs timm. Run `pip install ".[timm]"` in polytrain\'s folder.'
        ) from None
    if not timm.is_model(name):
        raise PolytrainError(f"timm has no model {name!r}. {suggest(name, timm.list_models())}")
    return timm.get_pretrained_cfg(name)


def _stages_among(reductions: Sequence[int], stages: int) -> list[int]:
    """For each stage, the last feature that is nearest to its stride. Of a plain transformer's, evenly spaced ones."""
    if len(set(reductions)) == 1:
        return [max((stage + 1) * len(reductions) // stages - 1, 0) for stage in range(stages)]
    places = range(len(reductions))[::-1]
    return [min(places, key=lambda at: abs(np.log2(reductions[at] / stride))) for stride in _STRIDES[:stages]]


def _resized(x: Tensor, size: Sequence[int]) -> Tensor:
    return x if tuple(x.shape[2:]) == tuple(size) else functional.interpolate(x, size, mode="bilinear")
