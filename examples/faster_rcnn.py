"""torchvision's Faster R-CNN as it is, on a folder of boxes such as BCCD: `python examples/faster_rcnn.py FOLDER`."""

import sys

import torch
from torchvision.models import resnet18
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator

from polytrain import Trainer, data, metrics, optim, schedules


class Boxes(torch.utils.data.Dataset):
    """Samples as torchvision's detectors take them. The label 0 is the background."""

    def __init__(self, folder, split):
        self.samples = data.BoxedImages(folder, split)
        self.classes = ["background", *self.samples.classes]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        sample = self.samples[index]
        target = {"boxes": torch.tensor(sample.boxes).float(), "labels": torch.tensor(sample.box_labels) + 1}
        return torch.tensor(sample.image).permute(2, 0, 1) / 255, target


def small_detector(classes):
    """Small enough for a CPU: the first half of a ResNet-18, on images 144 pixels high."""
    backbone = torch.nn.Sequential(*list(resnet18().children())[:6])
    backbone.out_channels = 128
    proposals = {
        "rpn_post_nms_top_n_train": 200,
        "rpn_post_nms_top_n_test": 100,
        "box_batch_size_per_image": 64,
    }
    anchors = AnchorGenerator([(10, 24, 48)], [(1.0,)])
    return FasterRCNN(backbone, classes, min_size=144, rpn_anchor_generator=anchors, **proposals)


def main(folder, epochs=3):
    train, val = Boxes(folder, "train"), Boxes(folder, "val")
    torch.manual_seed(0)
    trainer = Trainer(
        small_detector(len(train.classes)),
        optimizer=optim.AdamW(schedules.Cosine(1e-3, f"{epochs}ep")),
        metrics={"coco": metrics.COCO(classes=train.classes)},
    )
    result = trainer.fit(train, val=val, epochs=int(epochs), batch_size=2, eval_every=None)
    print(f"AP at an IoU of 0.5: {result.metrics['val/coco/map50']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
