"""`check_store` tells the truth about a store that refuses writes, fails over or comes back empty."""

import time

import pytest
import redis

from benchmarks.serving_rig import Redis, free_port, wait_until
from tests.serving.probe import Probe, event
from tests.serving.state.test_expiry import stored_days, traffic
from wearout import Policy, Reranker
from wearout.serving.state import health
from wearout.serving.stores.base import StoreUnavailable


@pytest.fixture(autouse=True)
def probe_at_every_check(monkeypatch):
    monkeypatch.setattr(health, "_PROBE_SECONDS", 0)


@pytest.fixture
def server(redis_server, tmp_path):
    with Redis(tmp_path) as own:
        yield own


def test_a_full_redis_shows_without_traffic_and_can_still_delete_and_expire(server, caplog):
    client = redis.Redis.from_url(server.url)
    with Reranker(Probe(days=2), server.url, keep_days=100, history=traffic(range(20))) as live:
        client.config_set("maxmemory", 100_000)
        full = live.check_store()
        assert (full.readable, full.writable) == (True, False)
        assert "memory" in full.problem
        assert full.problem in caplog.text
        with pytest.raises(StoreUnavailable):
            live.record([event("a", 19 * 1440)])
        live.delete_user("day19-0")
        with Reranker(Probe(days=2), server.url, keep_days=2) as shorter:
            shorter.expire()
            assert stored_days(shorter) == [16, 17, 18, 19]
        client.config_set("maxmemory", 0)
        assert live.check_store().ok


def test_after_a_failover_the_connections_are_made_anew(server):
    client = redis.Redis.from_url(server.url)
    with Reranker(Probe(), server.url) as live:
        connection = live.store._patient.client_id()
        client.replicaof("127.0.0.1", free_port())
        with pytest.raises(StoreUnavailable, match="read only"):
            live.record([event("a", 1)])
        assert not live.check_store().writable
        assert live.store._patient.client_id() != connection
        client.replicaof("no", "one")
        recovered = live.check_store()
        assert (recovered.ok, recovered.failed_over) == (True, True)


def test_a_store_that_comes_back_empty_is_reported_and_used_again(server, caplog):
    candidates = [{"item_id": "a", "base_score": 2}, {"item_id": "b", "base_score": 1}]
    shown = [event("a", 0) | {"timestamp": time.time() - 5}]
    with Reranker("upstream", server.url, Policy(cap=1)) as live:
        live.record(shown)
        redis.Redis.from_url(server.url).flushall()
        assert live.check_store().data_lost
        assert "has come back empty" in caplog.text
        live.record(shown)
        assert live.rank("u", candidates)[0].item_id == "b"
        assert not live.check_store().ok


def test_a_rank_that_cannot_read_shows_at_once(server):
    with Reranker(Probe(), server.url) as live:
        server.kill()
        assert live.rank("u", ["a"]).degraded
        assert not live.store_health.readable
        server.start()
        wait_until(lambda: live.check_store().ok)


def test_an_sqlite_file_that_was_removed_is_not_healthy(tmp_path):
    with Reranker(Probe(), tmp_path / "s.db") as live:
        assert live.check_store().ok
        (tmp_path / "s.db").unlink()
        with pytest.raises(OSError, match="removed"):
            live.record([event("a", 0)])
        assert "removed" in live.check_store().problem
