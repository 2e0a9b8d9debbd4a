"""Where polytrain keeps what it can make again."""

from pathlib import Path


def cache_folder(name: str) -> Path:
    import platformdirs

    return platformdirs.user_cache_path("polytrain", appauthor=False) / name
