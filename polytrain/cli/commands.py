"""The commands and their options. Each imports what it needs when it runs, which keeps `--help` quick."""

from typing import Annotated

from cyclopts import App, Parameter

from polytrain.cli.messages import say
from polytrain.version import __version__

app = App(
    name="polytrain",
    help="One training loop for PyTorch and TensorFlow, with the same numbers on either.",
    version=__version__,
    default_parameter=Parameter(negative=(), show_default=False),
)

Settings = Annotated[str, Parameter(name="KEY=VALUE", help="Settings, such as lr=0.01 or model.width=32.")]
Data = Annotated[str | None, Parameter(help="The data set's folder, or its CSV, COCO, CVAT or data.yaml file.")]
Backend = Annotated[str | None, Parameter(help="torch or tf.")]
RecipeOfRun = Annotated[
    str | None, Parameter(help="The recipe, for a bare weights file or a run of a Python recipe.")
]
Nproc = Annotated[int, Parameter(help="How many processes to start on this machine, one a replica.")]
Best = Annotated[bool, Parameter(help="Take the run's best checkpoint in place of its last.")]


@app.command
def train(
    recipe: str,
    /,
    *settings: Settings,
    data: Data = None,
    out: str | None = None,
    backend: Backend = None,
    nproc: Nproc = 1,
    config: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    restarts: int = 0,
) -> None:
    """Train a recipe.

    Parameters
    ----------
    recipe
        A built-in name (see `polytrain recipes`), a YAML file or a Python file.
    out
        The run's folder, or an s3:// or gs:// address. By default a dated folder under runs/.
    config
        A YAML file of settings, under those on the command line.
    resume
        Go on from the last checkpoint in --out, with that run's settings.
    overwrite
        Replace the run in --out.
    dry_run
        Take a few steps, evaluate, save, draw a sheet of augmented samples, and leave no run.
    restarts
        With --nproc, how many times to resume after a process was killed or has hung.
    """
    from polytrain.cli import training

    training.train(
        training.Request(recipe, settings, data, backend, out, config, resume, overwrite, dry_run),
        nproc,
        restarts,
    )


@app.command
def plan(
    recipe: str,
    /,
    *settings: Settings,
    data: Data = None,
    backend: Backend = None,
    config: str | None = None,
    json: bool = False,
) -> None:
    """Show what `train` would choose for the data, with the reasons and an estimate of the time. It makes no run.

    Parameters
    ----------
    recipe
        A built-in name (see `polytrain recipes`), a YAML file or a Python file.
    config
        A YAML file of settings, under those on the command line.
    json
        Print one JSON object.
    """
    from polytrain.cli import planning, using

    planning.show(recipe, config, using.overrides(settings, data, backend), json)


@app.command
def tune(
    recipe: str,
    /,
    *settings: Settings,
    data: Data = None,
    backend: Backend = None,
    config: str | None = None,
    out: str | None = None,
    time_limit: str | None = None,
) -> None:
    """Time a recipe's step under each way to run it here, and give the flags of the fastest. It makes no run.

    Parameters
    ----------
    recipe
        A built-in name (see `polytrain recipes`), a YAML file or a Python file.
    config
        A YAML file of settings, under those on the command line.
    out
        A YAML file to write the choice to, which `train --config` takes.
    time_limit
        How long to go on trying, such as 15min. By default a little under five minutes.
    """
    from polytrain.cli import tuning, using

    tuning.tune(recipe, config, using.overrides(settings, data, backend), out, time_limit)


@app.command
def submit(
    recipe: str,
    /,
    *settings: Settings,
    out: str,
    data: Data = None,
    backend: Backend = None,
    config: str | None = None,
    resume: bool = False,
    nproc: int = 1,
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

    Parameters
    ----------
    recipe
        A built-in name (see `polytrain recipes`), a YAML file or a Python file.
    out
        The run's folder, which all nodes must share, or an s3:// or gs:// address.
    config
        A YAML file of settings, under those on the command line.
    resume
        Go on with the run that --out holds.
    nproc
        How many processes to start on each node.
    nodes
        How many nodes to take.
    gpus
        How many GPUs to take on each node.
    cpus
        How many cores each process gets.
    time_limit
        How long the job runs before it is requeued, such as 12h. By default 1h.
    partition
        Slurm's partition.
    sbatch
        A further option of sbatch, such as --sbatch account=vision. It may be repeated.
    restarts
        How many times to requeue for the time limit, and how many for a lost process. By default 10.
    local
        Run the job on this machine, to try it.
    wait
        Wait until the job has ended.
    """
    from polytrain.cli import submitting, training

    options = {"nproc": nproc, "nodes": nodes, "time_limit": time_limit, "restarts": restarts, "local": local}
    resources = {"gpus_per_node": gpus, "cpus_per_task": cpus, "slurm_partition": partition}
    request = training.Request(recipe, settings, data, backend, out, config, resume, False, False)
    submitting.submit(request, {**options, **resources}, sbatch or [], wait)


@app.command
def find_lr(
    recipe: str,
    /,
    *settings: Settings,
    data: Data = None,
    out: str | None = None,
    backend: Backend = None,
    nproc: Nproc = 1,
    config: str | None = None,
    min_lr: float = 1e-7,
    max_lr: float = 10.0,
    steps: int = 100,
) -> None:
    """Try a recipe at a rising learning rate, draw the loss, and suggest a rate. It makes no run.

    Parameters
    ----------
    recipe
        A built-in name (see `polytrain recipes`), a YAML file or a Python file.
    out
        The picture's file. By default RECIPE-lr.png.
    config
        A YAML file of settings, under those on the command line.
    min_lr
        The first rate, by default 1e-7.
    max_lr
        The last rate, by default 10.
    steps
        The most steps to take, by default 100.
    """
    from polytrain.cli import sweeping, using

    values = using.overrides(settings, data, backend)
    options = {"min_lr": min_lr, "max_lr": max_lr, "steps": steps}
    using.in_processes(sweeping.find_lr, recipe, config, values, out, options, nproc=nproc)


@app.command(name="eval")
def evaluate(
    run: str,
    /,
    *settings: Settings,
    data: Data = None,
    backend: Backend = None,
    recipe: RecipeOfRun = None,
    nproc: Nproc = 1,
    best: Best = False,
    json: bool = False,
    split: str = "val",
    report: str | None = None,
) -> None:
    """Score a run on its validation or test data.

    Parameters
    ----------
    run
        A run's folder, one of its checkpoints, or a weights file.
    json
        Print one JSON object.
    split
        val or test. By default val.
    report
        An HTML file to write, with the scores by class, the confusion matrix and the worst samples.
    """
    from polytrain.cli import using

    values = using.overrides(settings, data, backend)
    using.in_processes(using.evaluate, run, recipe, values, best, json, split, report, nproc=nproc)


@app.command
def predict(
    run: str, /, *files: str, out: str, backend: Backend = None, recipe: RecipeOfRun = None, best: Best = False
) -> None:
    """Run a trained network on files.

    Parameters
    ----------
    run
        A run's folder, or one of its checkpoints.
    files
        Images, videos or volumes, or folders or glob patterns of them. Settings such as eval.threshold=0.3 may follow.
    out
        The folder for the results.
    """
    from polytrain.cli import using

    using.predict(run, recipe, backend, best, files, out)


@app.command
def export(
    run: str,
    /,
    *settings: Settings,
    format: str,
    out: str,
    size: Annotated[list[int] | None, Parameter(consume_multiple=True)] = None,
    recipe: RecipeOfRun = None,
    best: Best = False,
    end_to_end: bool = False,
) -> None:
    """Write a run's network as a file to deploy, with its classes and preprocessing.

    Parameters
    ----------
    run
        A run's folder, or one of its checkpoints, from either backend.
    format
        safetensors, onnx, savedmodel or tflite.
    out
        The file, or for a SavedModel the folder.
    size
        The sides of the input, for segmentation and volumes. By default a validation image's, or one window's.
    end_to_end
        Take one image of any size and give the final results, with resizing, padding and NMS inside.
    """
    from polytrain.cli import using

    using.export(run, recipe, using.overrides(settings, None, None), best, format, out, size, end_to_end)


app.command(data_app := App(name="data", help="Check a data set, or download one."))


@data_app.command
def check(
    recipe: str, /, *settings: Settings, data: Data = None, sheet: str | None = None, json: bool = False
) -> int:
    """Read every sample, and report the splits, the balance of classes and each problem.

    The exit status is 2 if a problem would stop a run.

    Parameters
    ----------
    recipe
        A built-in name, a YAML file or a Python file.
    sheet
        The picture of samples with their labels. By default RECIPE-samples.png.
    json
        Print one JSON object.
    """
    from polytrain.cli import data as commands
    from polytrain.cli import using

    return commands.check(recipe, using.overrides(settings, data, None), sheet, json)


@data_app.command
def download(name: str, folder: str, /, *, url: str | None = None, md5: str | None = None) -> None:
    """Download and unpack a data set. Run it again to go on after a break.

    Parameters
    ----------
    name
        voc2012 or sbd.
    folder
        Where it goes.
    url
        A mirror's address for the archive.
    md5
        The archive's checksum, if the mirror packed it anew.
    """
    from polytrain.cli import data as commands

    commands.download(name, folder, url, md5)


@app.command
def parity(recipe: str, /, *settings: Settings, data: Data = None, tolerance: float | None = None) -> int:
    """Train a recipe for a few steps on both backends, and name the first tensor that differs.

    Parameters
    ----------
    recipe
        A built-in name, a YAML file or a Python file. It runs with precision=fp64 and steps=3, unless those are set.
    tolerance
        By default 1e-9 in fp64, 1e-4 in fp32 and 0.05 in half precision.
    """
    from polytrain.cli import using

    return using.parity(recipe, using.overrides(settings, data, None), tolerance)


@app.command
def score(truth: str, results: str, /, *, engine: str = "hotcoco", json: bool = False) -> None:
    """Give COCO's 12 numbers for a file of detections.

    Parameters
    ----------
    truth
        The annotations, as COCO JSON.
    results
        The detections, as a COCO results file.
    engine
        hotcoco or pycocotools.
    json
        Print one JSON object.
    """
    from polytrain.cli import scores

    scores.show(scores.of_files(truth, results, engine), json)


@app.command
def doctor() -> None:
    """Show versions and devices, which strategies and options work here, and how to get the others."""
    from polytrain.cli.doctor import report

    say(*report().split("\n"))


@app.command
def recipes(name: str | None = None, /) -> None:
    """List the built-in recipes, or print the keys of one with their descriptions and defaults.

    Parameters
    ----------
    name
        The recipe to print, as YAML that `polytrain train` takes.
    """
    from polytrain.families.catalogue import RECIPES

    if name is None:
        say(*(f"{recipe:<22}{summary}" for recipe, (_, _, summary) in RECIPES.items()))
        return
    from polytrain.families.common.descriptions import described_yaml
    from polytrain.families.loading import load_recipe
    from polytrain.runs.record import config_text

    recipe = load_recipe(name)
    say(
        *config_text({"recipe": recipe.name}).splitlines(), *described_yaml(recipe.config, recipe._planned_keys)
    )
