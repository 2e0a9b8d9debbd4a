"""Has earlier releases store the tiny runs in tests/fixtures, which tests/migration opens, scores and resumes.

Usage: store_releases.py VERSION...

Each release is taken out of git, and runs all its jobs in one process. Beside a run it leaves what it got itself: the
scores, and the weights after a few more steps. After a release, add it to RELEASES and run this for it alone.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

REPOSITORY = Path(__file__).resolve().parents[1]
FIXTURES = REPOSITORY / "tests/fixtures"
sys.path.append(str(REPOSITORY / "tests/migration"))

RELEASES = {"0.1.0": "33fd2d5", "0.2.0": "7893d53"}
_RESNET = "pretrained=false model.width=2 model.stages=2"
_COMMON = "batch_size=2 precision=fp64 pictures.count=0 data.workers=0"
# By the run's name: the recipe, the folder of data, and the settings. From 0.2.0 on, video and volume are planned.
RECIPE_RUNS = {
    "digits": ("digits", None, "model.width=2"),
    "classification": ("classification", "classes", f"{_RESNET} data.size=16"),
    "classification-copy": ("classification", "classes-with-copy", f"{_RESNET} data.size=16"),
    "segmentation": (
        "segmentation",
        "masks",
        f"{_RESNET} augment.crop=16 model.aspp_width=2 model.skip_width=2 model.head_width=2",
    ),
    "detection": (
        "detection",
        "boxes",
        f"{_RESNET} data.size=[32,32] model.anchor_sizes=[10,20] model.pyramid_width=4 model.head_depth=1 "
        "model.head_groups=2 model.anchor_ratios=[1.0] eval.candidates=20 eval.threshold=0.0",
    ),
    "weak-segmentation": (
        "weak-segmentation",
        "voc",
        f"{_RESNET} data.size=32 model.decoder_width=2 model.skip_width=2 masks.start=2 masks.iterations=2",
    ),
    "video": (
        "video",
        "clips",
        "model.width=2 model.depths=[1,1] data.frames=2 data.size=8 data.side=12 eval.precise_batch_norm=2",
    ),
    "volume": ("volume", "volumes", "model.width=1 model.depths=[1,1] augment.crop=[8,8,8]"),
}
PROGRAM_RUNS = {
    "0.1.0": ["plain", "averaged", "compiled", "scheduled", "keras"],
    "0.2.0": ["plain", "frozen", "sharded", "averaged", "scheduled", "keras", "loader"],
}
# By the release that resumes it: the earlier release, and its run.
RESUMED_RUNS = {"0.2.0": ("0.1.0", "classification-copy")}
_NOT_KEPT = ("pictures", "tensorboard", "*.png", "script.py", "results.csv", ".lock")
_CLASSES = ("cat", "dog")


def make_data(root):
    """`classes`, `boxes`, `clips` and `volumes` give no split, and the others do."""
    import nibabel
    from PIL import Image

    rng = np.random.default_rng(0)

    def file(name):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        return root / name

    def picture(name, side=32):
        Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((side, side), 0).save(
            file(name)
        )

    def mask(name, label):
        cells = np.zeros((32, 32), np.uint8)
        cells[4:20, 8:28] = label
        Image.fromarray(cells).save(file(name))

    for number in range(10):
        name, label, split = f"{'abcdefghij'[number]}x", number % 2, "train" if number < 8 else "val"
        kind = _CLASSES[label]
        picture(f"classes/{kind}/{name}.png")
        picture(f"classes-with-copy/{split}/{kind}/{name}.png")
        picture(f"masks/{split}/images/{name}.png")
        mask(f"masks/{split}/masks/{name}.png", label + 1)
        picture(f"boxes/images/{name}.png")
        file(f"boxes/labels/{name}.txt").write_text(f"{label} 0.5 0.4 0.5 0.{4 + number % 3}\n")
        picture(f"voc/JPEGImages/{name}.jpg")
        mask(f"voc/SegmentationClass/{name}.png", label + 1)
        with file(f"voc/ImageSets/Segmentation/{split}.txt").open("a") as listed:
            print(name, file=listed)
        for frame in range(3):
            picture(f"clips/{kind}/{name}/{frame}.png", 12)
        voxels = rng.integers(4, size=(8, 8, 8)).astype(np.int16)
        for folder, values in (("images", 50 * voxels), ("labels", voxels // 3)):
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), file(f"volumes/{folder}/{name}.nii.gz"))
    shutil.copy(root / "classes-with-copy/train/cat/ax.png", root / "classes-with-copy/val/cat/copy.png")
    file("boxes/classes.txt").write_text("cat\ndog\n")
    file("voc/class_names.txt").write_text("background\ncat\ndog\n")


def keep(run, version, score, resume):
    """Copies a run into the fixtures, with its last checkpoint alone, and records what this release gets from it."""
    kept = FIXTURES / version / run.name
    shutil.copytree(run, kept, ignore=shutil.ignore_patterns(*_NOT_KEPT))
    for checkpoint in sorted(kept.glob("checkpoints/step-*"))[:-1]:
        shutil.rmtree(checkpoint)
    starts = json.loads((kept / "environment.json").read_text())
    of_this_machine = ("command", "platform", "git", "program", "script", "host", "cpu", "devices")
    starts = [{key: None if key in of_this_machine else start[key] for key in start} for start in starts]
    (kept / "environment.json").write_text(json.dumps(starts, indent=1))
    Path(f"{kept}.json").write_text(json.dumps(score(run), indent=1) + "\n")
    np.savez_compressed(f"{kept}.npz", **resume(run))


def store(version):
    """In a process that imports that release."""
    import programs

    import polytrain

    assert polytrain.__version__ == version, polytrain.__file__
    root, steps = Path(programs.ROOT), programs.STORED_STEPS
    root.mkdir()
    try:
        os.chdir(root)
        shutil.copytree(FIXTURES / "data", root / "data")
        shutil.rmtree(FIXTURES / version, ignore_errors=True)
        for name, (recipe, data, settings) in RECIPE_RUNS.items():
            words = [*(["--data", root / "data" / data] if data else []), *f"{settings} {_COMMON}".split()]
            programs.command(
                "train", recipe, "--backend", "torch", "--out", root / name, *words, f"steps={steps}"
            )
            keep(root / name, version, programs.recipe_scores, partial(programs.resume_recipe, recipe))
        if version in RESUMED_RUNS:
            earlier, name = RESUMED_RUNS[version]
            run = shutil.copytree(FIXTURES / earlier / name, root / f"{name}-of-{earlier}")
            resume = partial(programs.resume_recipe, RECIPE_RUNS[name][0])
            resume(run, steps + 1)
            keep(run, version, programs.recipe_scores, resume)
        for name in PROGRAM_RUNS[version]:
            if name == "sharded":
                train = partial(programs.train_program, name, root / name, steps, strategy="fsdp")
                polytrain.launch(train, nproc=2)
            else:
                programs.train_program(name, root / name, steps)
            score, resume = partial(programs.program_scores, name), partial(programs.train_program, name)
            keep(root / name, version, score, resume)
    finally:
        shutil.rmtree(root)


def main(versions):
    if not (FIXTURES / "data").exists():
        make_data(FIXTURES / "data")
    for version in versions:
        with tempfile.TemporaryDirectory() as source:
            archive = subprocess.check_output(["git", "-C", REPOSITORY, "archive", RELEASES[version]])
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(source, filter="data")
            variables = {"PYTHONPATH": source, "XDG_CACHE_HOME": source, "OMP_NUM_THREADS": "1"}
            subprocess.run(
                [sys.executable, __file__, "--store", version], env=os.environ | variables, check=True
            )


if __name__ == "__main__":
    store(sys.argv[2]) if sys.argv[1] == "--store" else main(sys.argv[1:])
