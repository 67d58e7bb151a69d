from contextlib import closing

import pytest

from ...redis_server import RedisServer
from .contest import Contest, leave_released


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path / "redis") as server:
        leave_released(server)
        yield server


@pytest.fixture
def forgetful(tmp_path):
    """A Redis that logs no writes, as by default. It takes a snapshot only when it is told to."""
    with RedisServer(tmp_path / "redis", persistent=False) as server:
        leave_released(server)
        yield server


@pytest.fixture
def contest(tmp_path):
    with closing(Contest(tmp_path)) as contest:
        yield contest
