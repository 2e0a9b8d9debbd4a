"""torchvision's RetinaNet, with the shape and the weights of one of polytrain's."""

import re
from functools import partial


def torchvision_twin(recipe, weights=None):
    import torch
    from torchvision import models
    from torchvision.models.detection import anchor_utils, backbone_utils, retinanet
    from torchvision.ops.feature_pyramid_network import LastLevelP6P7

    model, classes, (height, width) = recipe.config.model, len(recipe.classes), recipe.config.data.size
    body, wide = getattr(models, model.backbone)(), model.pyramid_width
    channels = [width * (1 if model.backbone in ("resnet18", "resnet34") else 4) for width in (128, 256, 512)]
    layers = {f"layer{stage}": str(stage) for stage in (2, 3, 4)}
    backbone = backbone_utils.BackboneWithFPN(body, layers, channels, wide, LastLevelP6P7(wide, wide))
    sizes = [[int(size * 2 ** (third / 3)) for third in range(3)] for size in model.anchor_sizes]
    norm = partial(torch.nn.GroupNorm, model.head_groups) if model.head_groups else None
    twin = retinanet.RetinaNet(
        backbone,
        classes,
        min(height, width),
        max(height, width),
        anchor_generator=anchor_utils.AnchorGenerator(sizes, [model.anchor_ratios] * len(sizes)),
        head=retinanet.RetinaNetHead(wide, 9, classes, norm),
        nms_thresh=recipe.config.eval.nms_iou,
        score_thresh=recipe.config.eval.threshold,
        topk_candidates=recipe.config.eval.candidates,
        detections_per_img=recipe.config.eval.max_detections,
    )
    if weights is not None:
        twin.double().load_state_dict(
            {_their_name(name): torch.tensor(array) for name, array in weights.items()}
        )
    return twin


def _their_name(name):
    part, layer, rest = name.split(".", 2)
    if part == "backbone":
        return f"backbone.body.{layer}.{rest}"
    if part == "pyramid":
        level, kind = rest.split(".")
        blocks = {
            "lateral": f"inner_blocks.{level}.0",
            "smooth": f"layer_blocks.{level}.0",
            "extra": f"extra_blocks.p{6 + int(level)}",
        }
        return f"backbone.fpn.{blocks[layer]}.{kind}"
    head, last = (
        ("classification_head", "cls_logits") if part == "classify" else ("regression_head", "bbox_reg")
    )
    return re.sub(r"conv\.4\.0", last, f"head.{head}.conv.{int(layer) // 3}.{int(layer) % 3}.{rest}")
