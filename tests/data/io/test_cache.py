"""What is remembered of files from one start to the next."""

import pytest

from polytrain.data.io import cache


@pytest.mark.parametrize("most_unsorted", [1, 100])
def test_values_of_any_length_come_back_whole(tmp_path, monkeypatch, most_unsorted):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_FEWEST_SAVED", 1)
    monkeypatch.setattr(cache, "_CLOCK_NANOSECONDS", 0)
    monkeypatch.setattr(cache, "_MOST_UNSORTED", most_unsorted)
    values = {tmp_path / str(count): bytes(count) for count in (2, 0, 9, 1, 30)}
    first, second = cache.FileCache(tmp_path), cache.FileCache(tmp_path)
    for path, value in values.items():
        path.write_bytes(value)
        assert first.get("content", path, path.read_bytes) == value
    first.save()
    assert {path: second.get("content", path, pytest.fail) for path in values} == values

    next((tmp_path / "cache").rglob("*.npy")).write_bytes(b"damaged")
    assert cache.FileCache(tmp_path).get("content", path, lambda: b"anew") == b"anew"
