"""The laptop recipes' networks and losses, as a torch user would write them. Each takes the recipe's own batches."""

import torch
import torchvision
from torch import nn
from torch.nn import functional as F

MEAN, SPREAD = torch.tensor([123.675, 116.28, 103.53]), torch.tensor([58.395, 57.12, 57.375])


def block(inputs, outputs, size, dims=2, kind=None, **options):
    conv, norm = (nn.Conv2d, nn.BatchNorm2d) if dims == 2 else (nn.Conv3d, nn.BatchNorm3d)
    options = {"padding": "same", "bias": False} | options
    return nn.Sequential((kind or conv)(inputs, outputs, size, **options), norm(outputs), nn.ReLU(True))


class Volume(nn.Module):
    def __init__(self, config, classes):
        super().__init__()
        depths, halving = config.model.depths, {"stride": 2, "padding": 0}
        widths = [config.model.width << level for level in range(len(depths))]

        def stage(inputs, width, depth):
            return nn.Sequential(*(block(width if at else inputs, width, 3, 3) for at in range(depth)))

        self.first, self.head = stage(1, widths[0], depths[0]), nn.Conv3d(widths[0], classes, 1)
        self.down = nn.ModuleList(block(width, 2 * width, 2, 3, **halving) for width in widths[:-1])
        self.up = nn.ModuleList(
            block(2 * width, width, 2, 3, nn.ConvTranspose3d, **halving) for width in widths[:-1]
        )
        self.encode = nn.ModuleList(map(stage, widths[1:], widths[1:], depths[1:]))
        self.decode = nn.ModuleList(map(stage, widths[:-1], widths[:-1], depths))
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, volumes, masks):
        x, skips, masks = self.first(volumes.movedim(-1, 1)) + volumes.movedim(-1, 1), [], masks.long()
        for down, stage in zip(self.down, self.encode, strict=True):
            skips.append(x)
            x = (x := down(x)) + stage(x)
        for up, stage in zip(self.up[::-1], self.decode[::-1], strict=True):
            x = (x := up(x) + skips.pop()) + stage(x)
        logits = self.head(x)
        chances, truth = logits.softmax(1).flatten(2), F.one_hot(masks.flatten(1), logits.shape[1]).mT
        dice = (2 * (chances * truth).sum(2) + 1) / (chances.sum(2) + truth.sum(2) + 1)
        return F.cross_entropy(logits, masks) + 1 - dice[:, 1:].mean()


class Video(nn.Module):
    def __init__(self, config, classes):
        super().__init__()
        width = config.model.width
        self.layers = nn.Sequential(
            block(3, width, 3, 3, stride=(1, 2, 2), padding=1),
            *(
                block(width, 2 * width, 3, 3),
                nn.MaxPool3d(2),
                block(2 * width, 4 * width, 3, 3),
                nn.MaxPool3d(2),
            ),
            *(block(4 * width, 8 * width, 3, 3), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Dropout(0.3)),
            nn.Linear(8 * width, classes),
        ).to(memory_format=torch.channels_last_3d)

    def forward(self, clips, labels):
        x = (clips - MEAN) / SPREAD
        return F.cross_entropy(
            self.layers((2 * (x - x.mean(1, keepdim=True))).movedim(-1, 1)), labels, label_smoothing=0.1
        )


def neighbours(x, dilations, centre=False):
    reach, (height, width) = max(dilations), x.shape[2:]
    x = F.pad(x, [reach] * 4, "replicate")
    steps = [
        (reach + gap * a, reach + gap * b)
        for gap in dilations
        for a in (-1, 0, 1)
        for b in (-1, 0, 1)
        if a or b or centre
    ]
    return torch.stack([x[..., top : top + height, left : left + width] for top, left in steps], 2)


class Weak(nn.Module):
    def __init__(self, config, classes):
        super().__init__()
        net, width, self.masks = (
            torchvision.models.resnet18(norm_layer=torchvision.ops.FrozenBatchNorm2d),
            32,
            config.masks,
        )
        self.early = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool, net.layer1).requires_grad_(False)
        self.late = nn.Sequential(net.layer2, net.layer3)
        self.branches = nn.ModuleList([block(256, width, 1), block(256, width, 3, dilation=2)])
        self.pooled, self.project = (
            nn.Sequential(nn.Conv2d(256, width, 1), nn.ReLU()),
            block(3 * width, width, 1),
        )
        self.skip, self.merge = block(64, 16, 1), block(width + 16, width, 3)
        self.cues, self.mix = block(width, 2 * width, 1), block(width, width, 1)
        self.shallow = nn.Sequential(nn.Conv2d(64, width, 1, bias=False), nn.BatchNorm2d(width, affine=False))
        self.head = nn.Sequential(block(width, width, 3), nn.Dropout(0.1), nn.Conv2d(width, classes - 1, 1))
        self.to(memory_format=torch.channels_last)

    def forward(self, images, targets):
        early, tags = self.early(((images - MEAN) / SPREAD).movedim(-1, 1)), targets["tags"]
        x, size = self.late(early), early.shape[2:]
        pooled = self.pooled(x.mean((2, 3), keepdim=True)).expand(-1, -1, *x.shape[2:])
        x = self.project(torch.cat([*(branch(x) for branch in self.branches), pooled], 1))
        deep = self.merge(torch.cat([F.interpolate(x, size, mode="bilinear"), self.skip(early)], 1))
        scale, shift = self.cues(deep).amax((2, 3), keepdim=True).chunk(2, 1)
        shallow = self.mix(F.relu(self.shallow(early) * (1 + scale) + shift))
        maps = self.head(shallow + F.dropout(deep - shallow, 0.3))
        logits = torch.cat([torch.ones_like(maps[:, :1]), maps], 1)
        masks = logits.softmax(1)
        area = masks[:, 1:].mean((2, 3))
        scores = (maps * masks[:, 1:]).sum((2, 3)) / (1 + masks[:, 1:].sum((2, 3))) + (1 - area) ** 3 * (
            0.01 + area
        ).log()
        with torch.no_grad():
            colours = F.interpolate(images.movedim(-1, 1).float(), size, mode="bilinear").contiguous()
            spread = neighbours(colours, self.masks.dilations, centre=True).std(2, keepdim=True) + 0.1
            steps = (neighbours(colours, self.masks.dilations) - colours[:, :, None]).abs()
            affinity, masks = (-10 * (steps / spread).mean(1, keepdim=True)).softmax(2), masks.contiguous()
            for _ in range(self.masks.iterations):
                masks = (neighbours(masks, self.masks.dilations) * affinity).sum(2)
            sure = (masks > (0.6 * masks.amax((2, 3), keepdim=True)).clamp(min=0.2)) * tags[..., None, None]
            pseudo = sure * (sure.sum(1, keepdim=True) == 1)
            pixels = pseudo.sum((2, 3))
            weights = (pixels.sum(1, keepdim=True) - pixels) / (pixels.sum(1, keepdim=True) + 1)
        surprise = -((pseudo * logits.log_softmax(1)).mean((2, 3)) * weights).sum(1) * (
            (pixels > 0) == (tags > 0)
        ).all(1)
        return F.multilabel_soft_margin_loss(scores, tags[:, 1:]) + 2 * surprise.mean()


NETWORKS = {"volume": Volume, "video": Video, "weak-segmentation": Weak}


def step_of(recipe):
    """The step, and the number of parameters that it trains."""
    net = NETWORKS[recipe.name](recipe.config, len(recipe.classes))
    trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, recipe.config.lr, fused=True)

    def step(inputs, targets):
        optimizer.zero_grad()
        net(*torch.utils.data.default_convert([inputs, targets])).backward()
        optimizer.step()

    return step, sum(parameter.numel() for parameter in trained)
