import shutil

import pytest
import redis

from benchmarks.serving_rig import Redis
from wearout.serving.state import history_writer, item_counters, state


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    if shutil.which("redis-server") is None:
        pytest.skip("redis-server is not installed")
    with Redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(params=["memory", "sqlite", "redis"])
def place(request, tmp_path):
    """An empty store of each kind."""
    if request.param == "redis":
        url = request.getfixturevalue("redis_server").url
        redis.Redis.from_url(url).flushall()
        return f"{url}?socket_timeout=120"
    return ":memory:" if request.param == "memory" else tmp_path / "state.db"


shared_places = pytest.mark.parametrize("place", ["sqlite", "redis"], indirect=True)


@pytest.fixture
def small_pages(monkeypatch):
    """Limits so low that a few events fill pages and have the log folded."""
    monkeypatch.setattr(history_writer, "_TAIL_ROWS", 4)
    monkeypatch.setattr(history_writer, "_PAGE_ROWS", 9)
    monkeypatch.setattr(item_counters, "_MOST_CELLS_IN_RECORD", 2)
    monkeypatch.setattr(state, "_FOLD_EVERY_ENTRIES", 5)


def contents(store):
    """Every key of a store with its value."""
    keys = sorted(key for first in b"cehilmsu" for key in store.keys(bytes([first])))
    return dict(zip(keys, store.read(keys), strict=True))
