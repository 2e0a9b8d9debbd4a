"""The options that several commands take, and the processes that `--nproc` starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from inspect import unwrap
from typing import Annotated, Any

from cyclopts import Parameter

from polytrain.cli.messages import plain_warnings
from polytrain.distributed import cluster
from polytrain.distributed.launcher import launch
from polytrain.families.common.settings import Settings, merged, parse_overrides
from polytrain.families.loading import read_settings

RecipeSource = Annotated[
    str, Parameter(help="A name that `polytrain recipes` lists, or a YAML or Python file.")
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

    def layers(self, written: Sequence[str]) -> list[Settings]:
        """The settings of --config, and those over them."""
        from_file = {} if self.config is None else read_settings(self.config)
        return [from_file, overrides(written, self.data, self.backend)]


NO_FLAGS = RecipeFlags()


def overrides(written: Sequence[str], data: str | None = None, backend: str | None = None) -> Settings:
    """The settings that the flags and each KEY=VALUE stand for."""
    from_data = {} if data is None else {"data": {"root": data, "synthetic": 0}}
    return merged(from_data, {"backend": backend} if backend else {}, parse_overrides(written))


def on_replicas(command: Callable[..., None]) -> Callable[..., None]:
    """Runs a command in as many processes as its argument `nproc` says."""

    @wraps(command)
    def launched(*arguments: object, **options: Any) -> None:
        launch(partial(as_replica, launched, *arguments, **options), nproc=options.get("nproc", 1))

    return launched


def as_replica(command: Callable[..., None], /, *arguments: object, **options: object) -> None:
    with plain_warnings(shown=cluster.detect().rank == 0):
        unwrap(command)(*arguments, **options)
