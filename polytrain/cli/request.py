"""What was asked for on the command line, and the processes that carry it out. Importing this is quick."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from polytrain.cli.messages import plain_warnings


def overrides(written: Sequence[str], data: str | None = None, backend: str | None = None) -> dict[str, Any]:
    """The settings that the flags and each KEY=VALUE stand for."""
    from polytrain.families.common import settings

    from_data = {} if data is None else {"data": {"root": data, "synthetic": 0}}
    return settings.merged(
        from_data, {"backend": backend} if backend else {}, settings.parse_overrides(written)
    )


class Request(NamedTuple):
    recipe: str
    settings: tuple[str, ...]
    data: str | None = None
    backend: str | None = None
    config: str | None = None
    out: str | None = None
    resume: bool = False
    overwrite: bool = False
    dry_run: bool = False

    def layers(self) -> list[dict[str, Any]]:
        """The settings of --config, and those over them."""
        from polytrain.families.loading import read_settings

        from_file = {} if self.config is None else read_settings(self.config)
        return [from_file, overrides(self.settings, self.data, self.backend)]


def in_processes(command: Callable[..., None], *arguments: object, nproc: int) -> None:
    from polytrain.distributed.launcher import launch

    launch(as_replica, command, arguments, nproc=nproc)


def as_replica(command: Callable[..., None], arguments: Sequence[object]) -> None:
    from polytrain.distributed import cluster

    with plain_warnings(shown=cluster.detect().rank == 0):
        command(*arguments)
