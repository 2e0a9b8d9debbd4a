"""`polytrain doctor`."""

import platform
from importlib.metadata import PackageNotFoundError, version

from polytrain import backends
from polytrain.backends import Finding
from polytrain.version import __version__

_EXTRAS = {
    "s3:// folders": ("s3fs", "s3"),
    "gs:// folders": ("gcsfs", "gcs"),
    "ClearML": ("clearml", "clearml"),
    "Weights & Biases": ("wandb", "wandb"),
    "MLflow": ("mlflow", "mlflow"),
}


def report() -> str:
    sections = {
        f"polytrain {__version__}, Python {platform.python_version()}, {platform.platform()}": _extras()
    }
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


def _extras() -> list[Finding]:
    findings = []
    for what, (package, extra) in _EXTRAS.items():
        try:
            findings.append(Finding(what, True, f"{package} {version(package)}"))
        except PackageNotFoundError:
            findings.append(Finding(what, False, f'Run `pip install ".[{extra}]"` in polytrain\'s folder.'))
    return findings
