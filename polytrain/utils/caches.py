"""Where polytrain keeps what it can make again."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    # Unlike Path's, this does not raise where a user has no home.
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "polytrain", name)  # noqa: PTH111
