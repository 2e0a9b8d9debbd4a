"""`polytrain doctor`."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distributions, version

from polytrain import backends
from polytrain.backends import GPU_GUIDE, Finding
from polytrain.cli.collisions import library_collisions
from polytrain.cli.messages import say, table
from polytrain.version import __version__

# Each with its extra, and the packages of which one is enough.
_EXTRAS = {
    "s3:// folders": ("s3", "s3fs"),
    "gs:// folders": ("gcs", "gcsfs"),
    "ClearML": ("clearml", "clearml"),
    "Weights & Biases": ("wandb", "wandb"),
    "MLflow": ("mlflow", "mlflow", "mlflow-skinny"),
}


def doctor() -> None:
    heading = f"polytrain {__version__}, Python {platform.python_version()}, {platform.platform()}"
    sections = {heading: [*_libraries(), *(_extra(what, *names) for what, names in _EXTRAS.items())]}
    for name, adapter in backends.adapters().items():
        try:
            backends.choose(name)
            sections[f"backend {name}"] = adapter.diagnose()
        except Exception as error:  # a broken installation is what this command is for
            sections[f"backend {name}"] = [Finding(adapter.FRAMEWORK, False, str(error))]
    for title, findings in sections.items():
        say(*([title] if title == heading else ["", title]))
        say(*table(("  yes" if works else "  no", what, detail) for what, works, detail in findings))


def _libraries() -> list[Finding]:
    findings = []
    for packages, paths in library_collisions(distributions()).items():
        cause = f"{' and '.join(packages)} each install {paths[0]}, so one has overwritten the other."
        way_out = (
            f"Make a new environment for one version of CUDA, as {GPU_GUIDE} shows."
            if all(name.startswith("nvidia") for name in packages)
            else f"Run `pip uninstall {' '.join(packages)}`, and install only one again."
        )
        findings.append(Finding("native libraries", False, f"{cause} {way_out}"))
    return findings or [Finding("native libraries", True, "no package has overwritten another's")]


def _extra(what: str, extra: str, *packages: str) -> Finding:
    for package in packages:
        with suppress(PackageNotFoundError):
            return Finding(what, True, f"{package} {version(package)}")
    return Finding(what, False, f'Run `pip install ".[{extra}]"` in polytrain\'s folder.')
