import pytest

from .harness import site_in_a_folder


@pytest.fixture
def site():
    with site_in_a_folder() as site:
        yield site
