from contextlib import closing

import pytest

from ...redis_server import RedisServer
from .contest import Contest


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path / "redis") as server:
        yield server


@pytest.fixture
def contest(tmp_path):
    with closing(Contest(tmp_path)) as contest:
        yield contest
