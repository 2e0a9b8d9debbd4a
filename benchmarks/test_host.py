"""What the host does beside the step: loading, counting and starting."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from benchmarks.timing import interleave, timed
from polytrain import data, metrics
from polytrain.data import transforms
from polytrain.data.loading.source import Reading, ReplicaLayout
from polytrain.data.sources import open_source

IMAGES, BATCH, SIDE = 512, 32, 224


def test_jpeg_batches(record, tmp_path):
    """500×375 files, a random crop to 224, a flip and colour jitter, as bytes, with two workers on each side."""
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    (tmp_path / "a").mkdir()
    rng, v2 = np.random.default_rng(0), pytest.importorskip("torchvision.transforms.v2")
    for number in range(IMAGES):
        coarse = Image.fromarray(rng.integers(256, size=(30, 40, 3), dtype=np.uint8))
        coarse.resize((500, 375)).save(tmp_path / f"a/{number}.jpg", quality=90)
    for name, jitter in (("crop and flip", 0.0), ("with colour jitter", 0.2)):
        colour = [v2.ColorJitter(jitter, jitter, jitter)] if jitter else []
        steps = v2.Compose([v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip(), *colour, v2.PILToTensor()])
        folder = torchvision.datasets.ImageFolder(tmp_path, steps)
        loader = torch.utils.data.DataLoader(folder, BATCH, True, num_workers=2, persistent_workers=True)
        augmentation = (
            transforms.RandomResizedCrop(SIDE),
            transforms.HorizontalFlip(),
            transforms.ColorJitter(jitter, jitter, jitter),
        )
        samples = data.Transformed(data.ClassFolders(tmp_path, val_share=0), transforms.Compose(*augmentation))
        # Each side reads one epoch and then stops, so that neither works in the other's time.
        source = open_source(
            data.Loader(samples, workers=2), Reading("data", ReplicaLayout(), 0, np.dtype("f4"), BATCH)
        )
        ours = timed(lambda source=source: list(source.dealt_shards(IMAGES // BATCH, 0, 1)), IMAGES)
        record(
            f"JPEG image, {name}",
            "DataLoader",
            interleave(ours, timed(lambda loader=loader: list(loader), IMAGES), 11),
            1 / 1.4,
        )


def test_confusion_matrix(record):
    """From the scores of 8 masks of 256×256 with 21 classes, in each library's own order of axes."""
    torch, torchmetrics = pytest.importorskip("torch"), pytest.importorskip("torchmetrics")
    scores, masks = torch.randn(8, 256, 256, 21), torch.randint(22, (8, 256, 256))
    masks[masks == 21] = 255
    metric, theirs = (
        metrics.ConfusionMatrix(21, ignore_index=255),
        torchmetrics.ConfusionMatrix("multiclass", num_classes=21, ignore_index=255),
    )
    first = scores.movedim(-1, 1).contiguous()

    def ours():
        return metric.update(metric.empty(), [part.numpy() for part in metric.reduce(scores, masks)])

    np.testing.assert_array_equal(ours(), theirs(first, masks))
    record(
        "Confusion matrix",
        "torchmetrics",
        interleave(timed(ours), timed(lambda: theirs.update(first, masks)), 21),
        1 / 4,
    )


@pytest.mark.parametrize(
    ("work", "arguments"),
    [
        ("from polytrain import Trainer", ["-c", "from polytrain import Trainer"]),
        ("polytrain --help", ["-m", "polytrain", "--help"]),
    ],
)
def test_start(record, work, arguments):
    def python(*arguments):
        return timed(lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True))

    record(work, "import numpy", interleave(python(*arguments), python("-c", "import numpy"), 21), 2.0)
