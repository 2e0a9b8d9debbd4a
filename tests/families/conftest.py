import pytest


@pytest.fixture(autouse=True)
def _own_video_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
