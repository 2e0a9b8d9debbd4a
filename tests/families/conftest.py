import pytest


@pytest.fixture(autouse=True)
def _each_family_has_its_own_cache(private_cache):
    """Most tests here go through every family, and so read videos."""
