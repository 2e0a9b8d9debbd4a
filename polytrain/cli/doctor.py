"""`polytrain doctor`."""

import platform
from importlib.metadata import PackageNotFoundError, distributions, version

from polytrain import backends
from polytrain.backends import GPU_GUIDE, Finding
from polytrain.utils.collisions import library_collisions
from polytrain.version import __version__

_EXTRAS = {
    "s3:// folders": ("s3fs", "s3"),
    "gs:// folders": ("gcsfs", "gcs"),
    "ClearML": ("clearml", "clearml"),
    "Weights & Biases": ("wandb", "wandb"),
    "MLflow": ("mlflow", "mlflow"),
}


def report() -> str:
    heading = f"polytrain {__version__}, Python {platform.python_version()}, {platform.platform()}"
    sections = {heading: [*_libraries(), *_extras()]}
    for name, adapter in backends.adapters().items():
        try:
            backends.choose(name)
            sections[f"backend {name}"] = adapter.diagnose()
        except Exception as error:  # a broken installation is what this command is for
            sections[f"backend {name}"] = [Finding(adapter.FRAMEWORK, False, str(error))]
    lines = []
    for title, findings in sections.items():
        lines += [
            title,
            *(
                f"  {'yes' if works else 'no':<4}{what:<26}{detail}".rstrip()
                for what, works, detail in findings
            ),
            "",
        ]
    return "\n".join(lines).rstrip()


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


def _extras() -> list[Finding]:
    findings = []
    for what, (package, extra) in _EXTRAS.items():
        try:
            findings.append(Finding(what, True, f"{package} {version(package)}"))
        except PackageNotFoundError:
            findings.append(Finding(what, False, f'Run `pip install ".[{extra}]"` in polytrain\'s folder.'))
    return findings
