"""Weak supervision against plain NumPy versions of its formulas, and without masks."""

import itertools

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from polytrain import Trainer, metrics, nn
from polytrain.families.assembly import Training
from polytrain.families.weak.loss import WeakLoss
from polytrain.families.weak.refinement import Refinement
from tests.support.models import assert_identical, read_log, read_summary
from tests.support.recipes import small_recipe


class Refine(nn.Module):
    def forward(self, pair):
        return Refinement((1, 3), 2)(*pair)


def refined(image, mask):
    height, width = mask.shape[:2]
    for _ in range(2):
        before, mask = mask, np.zeros_like(mask)
        for y, x in np.ndindex(height, width):
            steps = [(gap * a, gap * b) for gap in (1, 3) for a, b in itertools.product((-1, 0, 1), repeat=2)]
            rows, columns = np.clip(np.add(steps, (y, x)), 0, (height - 1, width - 1)).T
            around = image[rows, columns]
            weights = np.exp(
                -10 * (abs(around - image[y, x]) / (around.std(0, ddof=1) + 0.1)).mean(1)
            ) * np.any(steps, 1)
            mask[y, x] = weights @ before[rows, columns] / weights.sum()
    return mask


def test_refinement_equals_its_formula(backend):
    rng = np.random.default_rng(0)
    images, masks = rng.uniform(0, 255, (2, 5, 7, 3)), rng.dirichlet(np.ones(4), (2, 5, 7))
    found = Trainer(Refine(), backend=backend, precision="fp64").predict((images, masks))
    np.testing.assert_allclose(found, list(map(refined, images, masks)), atol=1e-10)


def test_loss_and_average_precision_equal_their_formulas(backend):
    rng = np.random.default_rng(0)
    scores, logits, sure = (
        rng.normal(size=(9, 2)),
        rng.normal(size=(9, 3, 4, 3)),
        (rng.random((9, 3, 4, 3)) < 0.3) * 1.0,
    )
    tags = np.hstack([np.ones((9, 1)), rng.integers(2, size=(9, 2))])
    options = {"backend": backend, "precision": "fp64"}
    found = Trainer(nn.Identity(), loss=WeakLoss(), **options).evaluate(
        ({"scores": scores, "logits": logits, "sure": sure}, {"tags": tags}), batch_size=4
    )
    chances = 1 / (1 + np.exp(-scores))
    assert found["loss/classes"] == pytest.approx(-np.log(np.where(tags[:, 1:], chances, 1 - chances)).mean())
    each = []
    for rows, flags, present in zip(logits.reshape(9, 12, 3), sure.reshape(9, 12, 3), tags, strict=True):
        labels = {at: row.argmax() for at, row in enumerate(flags * present) if row.sum() == 1}
        counts = np.bincount(list(labels.values()), minlength=3)
        parts = [
            (np.log(np.exp(rows[at]).sum()) - rows[at, label])
            * (len(labels) - counts[label])
            / (len(labels) + 1)
            for at, label in labels.items()
        ]
        each.append(sum(parts) / 12 if counts[present > 0].all() else 0)
    assert found["loss/masks"] == pytest.approx(np.mean(each)) and 0 < np.count_nonzero(each) < 9
    ranked = Trainer(nn.Identity(), metrics={"": metrics.AveragePrecision(2)}, **options).evaluate(
        (scores, tags[:, 1:]), batch_size=4
    )
    assert ranked["map"] == pytest.approx(average_precision_score(tags[:, 1:], scores), abs=1e-12)


@pytest.mark.sampled("torch")
def test_trains_to_the_same_weights_without_training_masks_and_picks_the_best_after_the_switch(
    backend, tmp_path
):
    small_recipe("weak-segmentation").data.write_synthetic(tmp_path / "data", 6)
    options = {"data__root": str(tmp_path / "data"), "masks__start": 2, "eval__every": 1, "pictures__count": 0}
    options |= {"steps": 4, "batch_size": 3, "compile": False}

    def train(out):
        Training(small_recipe("weak-segmentation", backend=backend, **options)).run(str(out))
        return Trainer.from_run(out).weights()

    with_masks = train(tmp_path / "with")
    for mask in (tmp_path / "data/SegmentationClass").glob("train*"):
        mask.unlink()
    assert_identical(train(tmp_path / "without"), with_masks)
    log = read_log(tmp_path / "without")
    assert ["train/loss/masks" in line for line in log] == [False, False, True, True]
    assert (
        read_summary(tmp_path / "without")["best_step"]
        == min(log[2:], key=lambda line: line["val/loss"])["step"]
    )
