"""The commands and their options. Each imports what it needs when it runs, which keeps `--help` quick."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import App, Parameter

from polytrain.cli.messages import say, table
from polytrain.cli.request import Request, in_processes, overrides
from polytrain.families.catalogue import RECIPES
from polytrain.version import __version__

app = App(
    name="polytrain",
    help="One training loop for PyTorch and TensorFlow, with the same numbers on either.",
    version=__version__,
    default_parameter=Parameter(negative=(), show_default=False),
)

RecipeSource = Annotated[
    str, Parameter(help="A built-in name (see `polytrain recipes`), a YAML or a Python file.")
]
RunSource = Annotated[str, Parameter(help="A run's folder, one of its checkpoints, or a weights file.")]
Keys = Annotated[str, Parameter(name="KEY=VALUE", help="Settings, such as lr=0.01 or model.width=32.")]
DataFlag = Annotated[str | None, Parameter(help="The data's folder, or its CSV, COCO, CVAT or data.yaml file.")]
BackendFlag = Annotated[str | None, Parameter(help="torch or tf.")]
ConfigFlag = Annotated[str | None, Parameter(help="A YAML file of settings, under those on the command line.")]
RecipeFlag = Annotated[str | None, Parameter(help="The recipe of a weights file, or a run's Python recipe.")]
NprocFlag = Annotated[int, Parameter(help="How many processes to start on each machine, one a replica.")]
BestFlag = Annotated[bool, Parameter(help="Take the run's best checkpoint in place of its last.")]
JsonFlag = Annotated[bool, Parameter(help="Print one JSON object.")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class RecipeFlags:
    data: DataFlag = None
    backend: BackendFlag = None
    config: ConfigFlag = None


_NO_FLAGS = RecipeFlags()


@app.command
def train(
    recipe: RecipeSource,
    /,
    *settings: Keys,
    flags: RecipeFlags = _NO_FLAGS,
    out: str | None = None,
    nproc: NprocFlag = 1,
    resume: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    restarts: int = 0,
) -> None:
    """Train a recipe.

    Args:
        out: The run's folder, or an s3:// or gs:// address. By default a dated folder under runs/.
        resume: Go on from the last checkpoint in --out, with that run's settings.
        overwrite: Replace the run in --out.
        dry_run: Take a few steps, evaluate, save, draw a sheet of augmented samples, and leave no run.
        restarts: With --nproc, how many times to resume after a process was killed or has hung.
    """
    from polytrain.cli import training

    request = Request(recipe, settings, **vars(flags), out=out, resume=resume, overwrite=overwrite)
    training.train(request._replace(dry_run=dry_run), nproc, restarts)


@app.command
def plan(
    recipe: RecipeSource, /, *settings: Keys, flags: RecipeFlags = _NO_FLAGS, json: JsonFlag = False
) -> None:
    """Show what `train` would choose for the data, with the reasons and an estimate of the time. It makes no run."""
    from polytrain.cli import planning

    planning.show(Request(recipe, settings, **vars(flags)), json)


@app.command
def tune(
    recipe: RecipeSource,
    /,
    *settings: Keys,
    flags: RecipeFlags = _NO_FLAGS,
    out: str | None = None,
    time_limit: str | None = None,
) -> None:
    """Time a recipe's step under each way to run it here, and give the flags of the fastest. It makes no run.

    Args:
        out: A YAML file to write the choice to, which `train --config` takes.
        time_limit: How long to go on trying, such as 15min. By default a little under five minutes.
    """
    from polytrain.cli import tuning

    tuning.tune(Request(recipe, settings, **vars(flags), out=out), time_limit)


@app.command
def submit(
    recipe: RecipeSource,
    /,
    *settings: Keys,
    out: str,
    flags: RecipeFlags = _NO_FLAGS,
    resume: bool = False,
    nproc: NprocFlag = 1,
    nodes: int = 1,
    gpus: int | None = None,
    cpus: int | None = None,
    time_limit: str = "1h",
    partition: str | None = None,
    sbatch: Annotated[list[str] | None, Parameter(consume_multiple=False)] = None,
    restarts: int = 10,
    local: bool = False,
    wait: bool = False,
) -> None:
    """Train a recipe as a Slurm job, which is saved and requeued when it is preempted or its time is up.

    Args:
        out: The run's folder, which all nodes must share, or an s3:// or gs:// address.
        resume: Go on with the run that --out holds.
        nodes: How many nodes to take.
        gpus: How many GPUs to take on each node.
        cpus: How many cores each process gets.
        time_limit: How long the job runs before it is requeued, such as 12h. By default 1h.
        partition: Slurm's partition.
        sbatch: A further option of sbatch, such as --sbatch account=vision. It may be repeated.
        restarts: How many times to requeue for the time limit, and how many for a lost process. By default 10.
        local: Run the job on this machine, to try it.
        wait: Wait until the job has ended.
    """
    from polytrain.cli import training

    options = {"nproc": nproc, "nodes": nodes, "time_limit": time_limit, "restarts": restarts, "local": local}
    resources = {"gpus_per_node": gpus, "cpus_per_task": cpus, "slurm_partition": partition}
    request = Request(recipe, settings, **vars(flags), out=out, resume=resume)
    training.submit(request, {**options, **resources}, sbatch or [], wait)


@app.command
def find_lr(
    recipe: RecipeSource,
    /,
    *settings: Keys,
    flags: RecipeFlags = _NO_FLAGS,
    out: str | None = None,
    nproc: NprocFlag = 1,
    min_lr: float = 1e-7,
    max_lr: float = 10.0,
    steps: int = 100,
) -> None:
    """Try a recipe at a rising learning rate, draw the loss, and suggest a rate. It makes no run.

    Args:
        out: The picture's file. By default RECIPE-lr.png.
        min_lr: The first rate, by default 1e-7.
        max_lr: The last rate, by default 10.
        steps: The most steps to take, by default 100.
    """
    from polytrain.cli import tuning

    options = {"min_lr": min_lr, "max_lr": max_lr, "steps": steps}
    in_processes(tuning.find_lr, Request(recipe, settings, **vars(flags), out=out), options, nproc=nproc)


@app.command(name="eval")
def evaluate(
    run: RunSource,
    /,
    *settings: Keys,
    data: DataFlag = None,
    backend: BackendFlag = None,
    recipe: RecipeFlag = None,
    nproc: NprocFlag = 1,
    best: BestFlag = False,
    json: JsonFlag = False,
    split: str = "val",
    report: str | None = None,
) -> None:
    """Score a run on its validation or test data.

    Args:
        split: val or test. By default val.
        report: An HTML file to write, with the scores by class, the confusion matrix and the worst samples.
    """
    from polytrain.cli import using

    values = overrides(settings, data, backend)
    in_processes(using.evaluate, run, recipe, values, best, json, split, report, nproc=nproc)


@app.command
def predict(
    run: RunSource,
    /,
    *files: str,
    out: str,
    backend: BackendFlag = None,
    recipe: RecipeFlag = None,
    best: BestFlag = False,
) -> None:
    """Run a trained network on files.

    Args:
        files: Images, videos or volumes, or folders or glob patterns of them. Keys such as eval.threshold=0.3 may follow.
        out: The folder for the results.
    """
    from polytrain.cli import using

    using.predict(run, recipe, backend, best, files, out)


@app.command
def export(
    run: RunSource,
    /,
    *settings: Keys,
    format: str,
    out: str,
    size: Annotated[list[int] | None, Parameter(consume_multiple=True)] = None,
    recipe: RecipeFlag = None,
    best: BestFlag = False,
    end_to_end: bool = False,
) -> None:
    """Write a run's network, from either backend, as a file to deploy, with its classes and preprocessing.

    Args:
        format: safetensors, onnx, savedmodel or tflite.
        out: The file, or for a SavedModel the folder.
        size: The sides of the input, for segmentation and volumes. By default a validation image's, or one window's.
        end_to_end: Take one image of any size and give the final results, with resizing, padding and NMS inside.
    """
    from polytrain.cli import using

    using.export(run, recipe, overrides(settings), best, format, out, size, end_to_end)


app.command(data_app := App(name="data", help="Check a data set, or download one."))


@data_app.command
def check(
    recipe: RecipeSource,
    /,
    *settings: Keys,
    data: DataFlag = None,
    sheet: str | None = None,
    json: JsonFlag = False,
) -> int:
    """Read every sample, and report the splits, the balance of classes and each problem.

    The exit status is 2 if a problem would stop a run.

    Args:
        sheet: The picture of samples with their labels. By default RECIPE-samples.png.
    """
    from polytrain.cli import data as commands

    return commands.check(recipe, overrides(settings, data), sheet, json)


@data_app.command
def download(name: str, folder: str, /, *, url: str | None = None, md5: str | None = None) -> None:
    """Download and unpack a data set. Run it again to go on after a break.

    Args:
        name: voc2012 or sbd.
        folder: Where it goes.
        url: A mirror's address for the archive.
        md5: The archive's checksum, if the mirror packed it anew.
    """
    from polytrain.cli import data as commands

    commands.download(name, folder, url, md5)


@app.command
def parity(
    recipe: RecipeSource, /, *settings: Keys, data: DataFlag = None, tolerance: float | None = None
) -> int:
    """Train a recipe for a few steps on both backends, and name the first tensor that differs.

    It runs with precision=fp64 and steps=3, unless those are set.

    Args:
        tolerance: By default 1e-9 in fp64, 1e-4 in fp32 and 0.05 in half precision.
    """
    from polytrain.cli import using

    return using.parity(recipe, overrides(settings, data), tolerance)


@app.command
def score(truth: str, results: str, /, *, engine: str = "hotcoco", json: JsonFlag = False) -> None:
    """Give COCO's 12 numbers for a file of detections.

    Args:
        truth: The annotations, as COCO JSON.
        results: The detections, as a COCO results file.
        engine: hotcoco or pycocotools.
    """
    from polytrain.cli import using

    using.score(truth, results, engine, json)


@app.command
def doctor() -> None:
    """Show versions and devices, which strategies and options work here, and how to get the others."""
    from polytrain.cli.doctor import report

    say(*report())


@app.command
def recipes(name: str | None = None, /) -> None:
    """List the built-in recipes, or print the keys of one with their descriptions and defaults.

    Args:
        name: The recipe to print, as YAML that `polytrain train` takes.
    """
    if name is None:
        say(*table((recipe, summary) for recipe, (_, _, summary) in RECIPES.items()))
    else:
        from polytrain.cli import planning

        planning.show_keys(name)
