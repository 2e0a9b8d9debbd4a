import pytest


@pytest.fixture(autouse=True)
def _each_family_has_its_private_cache(own_cache):
    """Most tests here go through every family, and so read videos."""
