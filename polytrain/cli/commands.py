"""The commands and their options. Each imports what it needs when it runs, which keeps `--help` quick."""

from typing import Annotated

from cyclopts import App, Parameter

from polytrain import __version__

app = App(
    name="polytrain",
    help="One training loop for PyTorch and TensorFlow, with the same numbers on either.",
    version=__version__,
    default_parameter=Parameter(negative=(), show_default=False),
)

Settings = Annotated[str, Parameter(name="KEY=VALUE", help="Settings, such as lr=0.01 or model.width=32.")]
Data = Annotated[str | None, Parameter(help="The data set's folder.")]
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
    """
    from polytrain.cli import training

    training.train(
        training.Request(recipe, settings, data, backend, out, config, resume, overwrite, dry_run), nproc
    )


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
) -> None:
    """Score a run on its validation data.

    Parameters
    ----------
    run
        A run's folder, one of its checkpoints, or a weights file.
    json
        Print one JSON object.
    """
    from polytrain.cli import using

    values = using.overrides(settings, data, backend)
    using.in_processes(using.evaluate, run, recipe, values, best, json, nproc=nproc)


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
        Images, videos or volumes, or folders of them.
    out
        The folder for the results.
    """
    from polytrain.cli import using

    using.predict(run, recipe, using.overrides((), None, backend), best, files, out)


@app.command
def export(
    run: str,
    /,
    *,
    format: str,
    out: str,
    size: Annotated[list[int] | None, Parameter(consume_multiple=True)] = None,
    recipe: RecipeOfRun = None,
    best: Best = False,
) -> None:
    """Write a run's network as a file to deploy, with its classes and preprocessing.

    Parameters
    ----------
    run
        A run's folder, or one of its checkpoints, from either backend.
    format
        safetensors, onnx or savedmodel.
    out
        The file, or for a SavedModel the folder.
    size
        The sides of the input, for segmentation and volumes. By default a validation image's, or one window's.
    """
    from polytrain.cli import using

    using.export(run, recipe, best, format, out, size)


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

    print(report())


@app.command
def recipes(name: str | None = None, /) -> None:
    """List the built-in recipes, or print the keys of one with their defaults.

    Parameters
    ----------
    name
        The recipe to print, as YAML that `polytrain train` takes.
    """
    from polytrain.families.catalogue import RECIPES

    if name is None:
        print("\n".join(f"{recipe:<22}{summary}" for recipe, (_, _, summary) in RECIPES.items()))
        return
    from polytrain.families.loading import load_recipe
    from polytrain.runs.record import config_text

    recipe = load_recipe(name)
    print(config_text({"recipe": recipe.name, **recipe.config.model_dump(mode="json")}), end="")
