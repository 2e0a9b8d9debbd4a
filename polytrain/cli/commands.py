"""The table of commands. Each one's module is imported when it runs, which keeps `--help` quick."""

from cyclopts import App, Parameter

from polytrain.version import __version__

app = App(
    name="polytrain",
    help="One training loop for PyTorch and TensorFlow, with the same numbers on either.",
    version=__version__,
    default_parameter=Parameter(negative=(), show_default=False),
)
app.command(_data := App(name="data", help="Check a data set, or download one."))
_data.command(
    "polytrain.cli.data:check_data",
    name="check",
    help="Report each problem. The status is 2 if one would stop a run.",
)
_data.command(
    "polytrain.cli.data:download_data",
    name="download",
    help="Download and unpack a data set, or go on doing so.",
)

for _name, _function, _summary in [
    ("train", "training:train", "Train a recipe."),
    ("submit", "training:submit", "Train a recipe as a Slurm job, which is requeued when it is cut short."),
    ("plan", "planning:plan", "Show what `train` would choose for the data, with the reasons and the time."),
    ("recipes", "planning:recipes", "List the built-in recipes, or print the keys of one."),
    ("tune", "tuning:tune", "Time each way to run a recipe here, and give the flags of the fastest."),
    ("find-lr", "tuning:find_lr", "Try a rising learning rate, draw the loss, and suggest a rate."),
    ("eval", "using:evaluate", "Score a run on its validation or test data."),
    ("predict", "using:predict", "Run a trained network on files."),
    ("export", "using:export", "Write a run's network as a file to deploy."),
    ("score", "using:score", "Give COCO's 12 numbers for a file of detections."),
    ("parity", "using:parity", "Train a few steps on both backends, and name the first tensor that differs."),
    ("doctor", "doctor:doctor", "Show versions and devices, what works here, and how to get the rest."),
]:
    app.command(f"polytrain.cli.{_function}", name=_name, help=_summary)
