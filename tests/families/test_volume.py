"""Overlap losses and scores against their formulas, windows, NIfTI and TFRecords."""

import gzip
import tracemalloc

import nibabel
import numpy as np
import pytest

from polytrain import PolytrainError, Trainer, losses, metrics, nn
from polytrain.data import Volumes, Windows
from polytrain.data.transforms.volumes import Preparation
from polytrain.errors import DamagedFile
from polytrain.families.assembly import Training
from tests.support.models import read_log
from tests.support.places import python
from tests.support.recipes import flags, small_recipe

LOSSES = {
    "dice": (losses.Dice(), lambda tp, fp, fn: 1 - (2 * tp + 1) / (2 * tp + fp + fn + 1)),
    "weighted": (
        losses.Dice(class_weights=[5, 1, 2], background=False),
        lambda tp, fp, fn: (1 - (2 * tp + 1) / (2 * tp + fp + fn + 1)) * [0, 1, 2],
    ),
    "iou": (losses.IoU(), lambda tp, fp, fn: 1 - (tp + 1) / (tp + fp + fn + 1)),
    "tversky": (losses.Tversky(0.2, 0.8), lambda tp, fp, fn: 1 - (tp + 1) / (tp + 0.2 * fp + 0.8 * fn + 1)),
    "focal": (
        losses.Tversky(gamma=0.75),
        lambda tp, fp, fn: (1 - (tp + 1) / (tp + 0.3 * fp + 0.7 * fn + 1)) ** 0.75,
    ),
}


def test_losses_and_dice_equal_their_formulas(backend):
    rng = np.random.default_rng(0)
    logits, masks = rng.normal(size=(5, 3, 4, 2, 3)), rng.integers(3, size=(5, 3, 4, 2))
    loss = losses.Sum(**{name: loss for name, (loss, _) in LOSSES.items()})
    trainer = Trainer(
        nn.Identity(), loss=loss, metrics={"": metrics.SampleOverlap(3)}, backend=backend, precision="fp64"
    )
    found = trainer.evaluate((logits, masks), batch_size=2)

    def counts(chances):
        truth = np.eye(3)[masks]
        return [
            product.sum((1, 2, 3))
            for product in (chances * truth, chances * (1 - truth), (1 - chances) * truth)
        ]

    soft = counts(np.exp(logits) / np.exp(logits).sum(-1, keepdims=True))
    for name, (_, formula) in LOSSES.items():
        assert found[f"loss/{name}"] == pytest.approx(formula(*soft).mean(), abs=1e-12), name
    tp, fp, fn = counts(np.eye(3)[logits.argmax(-1)])
    assert found["dice"] == pytest.approx((2 * tp / (2 * tp + fp + fn))[:, 1:].mean(), abs=1e-12)
    assert found["iou_with_background"] == pytest.approx((tp / (tp + fp + fn)).mean(), abs=1e-12)


def test_windows_give_back_a_pointwise_function_in_memory_that_does_not_grow_with_their_number():
    volume, peaks = np.random.default_rng(0).normal(size=(1, 40, 33, 5, 2)), []
    for overlap in (0, 0.8):
        tracemalloc.start()
        outputs = Windows((8, 8, 8), overlap=overlap, flips=[0]).run(np.tanh, volume)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        np.testing.assert_allclose(outputs, np.tanh(volume), atol=1e-12)
    assert peaks[1] < 2 * peaks[0]


def save(path, voxels, affine):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, affine), path)


def write_scan(folder, codes="RAS", name="a.nii.gz"):
    rng, turn = np.random.default_rng(0), nibabel.orientations.axcodes2ornt
    for part, voxels in (
        ("images", rng.normal(size=(8, 10, 12)).astype("f4")),
        ("labels", rng.integers(3, size=(8, 10, 12), dtype="u1")),
    ):
        image = nibabel.Nifti1Image(voxels, np.diag([1, 2, 0.5, 1])).as_reoriented(
            nibabel.orientations.ornt_transform(turn("RAS"), turn(codes))
        )
        save(folder / part / name, np.asarray(image.dataobj), image.affine)


@pytest.mark.parametrize("codes", ["LPS", "SLA"])
@pytest.mark.parametrize(
    "preparation", [Preparation(), Preparation(window=(-1, 1), spacing=(1, 1, 1), remap={2: 1})]
)
def test_any_orientation_gives_the_same_input(tmp_path, codes, preparation):
    write_scan(tmp_path / "RAS"), write_scan(tmp_path / codes, codes, "A.NII")
    first, second = (
        Volumes(tmp_path / folder, val_share=0, preparation=preparation)[0] for folder in ("RAS", codes)
    )
    np.testing.assert_equal(tuple(first), tuple(second))
    assert (first.mask.shape, first.mask.max()) == (
        ((8, 20, 6), 1) if preparation.spacing else ((8, 10, 12), 2)
    )


@pytest.mark.sampled("torch")
def test_prediction_has_its_sources_shape_and_affine(backend, cli, tmp_path):
    cli(
        "train", "volume", *flags("volume"), "data.synthetic=4", "steps=2", "--out", "run", "--backend", backend
    )
    assert "val/dice" in (tmp_path / "run/results.csv").read_text()
    masks = []
    for codes in ("RAS", "SLA"):
        write_scan(tmp_path / codes, codes)
        cli("predict", "run", f"{codes}/images", "--out", f"{codes}/out")
        source, mask = (nibabel.load(tmp_path / codes / part / "a.nii.gz") for part in ("images", "out"))
        np.testing.assert_equal((mask.shape, mask.affine), (source.shape, source.affine))
        masks.append(nibabel.as_closest_canonical(mask).get_fdata())
    np.testing.assert_array_equal(*masks)


@pytest.mark.parametrize(
    ("shape", "affine", "message"),
    [((8, 10, 12), np.eye(4), "another affine"), ((8, 10, 11), np.diag([1, 2, 0.5, 1]), "has the shape")],
)
def test_label_on_another_grid_is_an_error(tmp_path, shape, affine, message):
    write_scan(tmp_path)
    save(tmp_path / "labels/a.nii.gz", np.ones(shape, "u1"), affine)
    with pytest.raises(PolytrainError, match=f"labels/a.nii.gz.* {message}"):
        Volumes(tmp_path, val_share=0)[0]


@pytest.mark.sampled("torch")
def test_damaged_volume_stops_the_run_or_is_skipped_and_counted(backend, cli, tmp_path):
    small_recipe("volume").data.write_synthetic(tmp_path / "data", 4)
    file = tmp_path / "data/train/images/train00001.nii.gz"
    file.write_bytes(gzip.compress(gzip.decompress(file.read_bytes())[:600]))
    command = [
        "train",
        "volume",
        "--data",
        "data",
        "--out",
        "run",
        "--backend",
        backend,
        *flags("volume"),
        "steps=1",
    ]
    assert "train00001.nii.gz" in cli(*command, status=2).err
    assert "train00001.nii.gz" in cli(*command, "data.damaged=skip").err
    assert read_log(tmp_path / "run")[0]["data/skipped_files"] == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"model__norm": "instance"},
        {"model__predict_slice": True, "augment__crop": [3, 8, 8]},
    ],
)
@pytest.mark.sampled("torch-settings0", "tf-settings1")
def test_binary_and_single_slice_networks_learn(backend, settings):
    training = Training(
        small_recipe("volume", data__synthetic=8, data__binary=True, model__width=4, lr=0.03, **settings)
    )
    result = training.trainer(backend=backend, progress=False).fit(
        training.data, val=training.validation, steps=70, batch_size=4, eval_every=None
    )
    assert result.metrics["val/dice"] > 0.6


def test_records_that_tensorflow_wrote_are_read_without_it(tmp_path):
    tf, rng = pytest.importorskip("tensorflow"), np.random.default_rng(0)
    image, mask = rng.normal(size=(4, 5, 6)).astype("f4"), rng.integers(3, size=(4, 5, 6))
    sizes = {"height": 4, "width": 5, "depth": 6, "num_channels": 3}
    raw = {"image_raw": image.tobytes(), "label_raw": np.eye(3, dtype="i2")[mask].tobytes()}
    features = {key: {"int64_list": {"value": [size]}} for key, size in sizes.items()}
    example = tf.train.Example(
        features={
            "feature": features | {key: {"bytes_list": {"value": [content]}} for key, content in raw.items()}
        }
    )
    for folder in ("train_3d", "valid_3d"):
        (tmp_path / folder).mkdir()
        with tf.io.TFRecordWriter(str(tmp_path / folder / "000.tfrecords")) as writer:
            writer.write(example.SerializeToString()), writer.write(example.SerializeToString())
    script = f"""
import sys, numpy
sys.modules["tensorflow"] = None
from polytrain.data import Volumes
numpy.savez("read", *Volumes({str(tmp_path)!r}, "val")[1][:3:2])"""
    python("-c", script, cwd=tmp_path)
    found_image, found_mask = np.load(tmp_path / "read.npz").values()
    np.testing.assert_allclose(found_image[..., 0], (image - image.mean()) / image.std(), atol=1e-5)
    np.testing.assert_array_equal(found_mask, mask)
    (file := tmp_path / "train_3d/000.tfrecords").write_bytes(file.read_bytes()[:-9] + bytes(9))
    with pytest.raises(DamagedFile, match="train_3d"):
        Volumes(tmp_path)[1]


@pytest.mark.parametrize("records", [False, True])
def test_volumes_are_read_from_an_object_store(tmp_path, records):
    import fsspec

    small_recipe("volume").data.write_synthetic(tmp_path, 2, records)
    fsspec.filesystem("memory").put(f"{tmp_path}/", f"/{tmp_path.name}", recursive=True)
    np.testing.assert_equal(tuple(Volumes(f"memory://{tmp_path.name}")[1]), tuple(Volumes(tmp_path)[1]))
