"""The contract that every store meets."""

import signal
import sqlite3
import subprocess
import threading
from contextlib import closing

import pytest

from benchmarks.serving_rig import Redis, free_port, wait_until
from tests.serving.conftest import shared_places
from wearout.errors import InputError
from wearout.serving.stores import open_store, sqlite
from wearout.serving.stores.base import LOG_END, StoreUnavailable, log_key

NO_CONFIG = ("--rename-command", "CONFIG", "")


@pytest.fixture
def store(place):
    with closing(open_store(place)) as opened:
        yield opened


def write(store, values):
    store.update(lambda transaction: transaction.writes.update(values))


def test_any_bytes_come_back_as_they_were_set(store):
    value = bytes(range(256)) * 50
    write(store, {b"\0\xff": value, b"new": b"\0"})
    assert store.read([b"\0\xff", b"none", b"new", b"new"]) == [value, None, b"\0", b"\0"]
    write(store, {b"\0\xff": b"short", b"new": None})
    assert store.read([b"\0\xff", b"new"]) == [b"short", None]
    assert store.read([]) == []


def test_a_transaction_that_fails_changes_nothing(store):
    def work(transaction):
        transaction.set(b"a", b"1")
        raise KeyError

    with pytest.raises(KeyError):
        store.update(work)
    write(store, {b"b": b"2"})
    assert store.read([b"a", b"b"]) == [None, b"2"]


def test_sqlites_log_stays_short_while_a_thread_copies_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "_BACKGROUND_CHECKPOINT_PAGES", 20)
    monkeypatch.setattr(sqlite, "_MOST_WAL_PAGES", 80)
    values = {b"%d" % number: bytes([number]) * 20_000 for number in range(200)}
    with closing(open_store(tmp_path / "s.db")) as store:
        for key, value in values.items():
            write(store, {key: value})
            wait_until(lambda: not store._checkpointing.locked())
        assert (tmp_path / "s.db-wal").stat().st_size < 500_000
    assert [path.name for path in tmp_path.iterdir()] == ["s.db"]
    with closing(open_store(tmp_path / "s.db")) as store:
        assert store.read(list(values)) == list(values.values())


def test_keys_are_listed_by_prefix(store):
    wanted = {b"r:%d" % number for number in range(2500)} | {b"r:\xff*"}
    write(store, dict.fromkeys([*wanted, b"q:1", b"s:1"], b"x"))
    assert set(store.keys(b"r:")) == wanted


@shared_places
def test_concurrent_writers_lose_no_update(store, place):
    def increase(transaction):
        transaction.set(b"n", b"%d" % (int(transaction.get([b"n"])[0] or 0) + 1))
        transaction.log_entry = transaction.writes[b"n"]

    def writer():
        with closing(open_store(place)) as own:
            for _ in range(40):
                own.update(increase)

    threads = [threading.Thread(target=writer) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert store.read([b"n", LOG_END]) == [b"120", b"120"]
    assert store.read([log_key(n) for n in range(1, 121)]) == [b"%d" % n for n in range(1, 121)]


def test_files_that_are_not_stores_are_refused_and_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as other:
        other.execute("CREATE TABLE mine (x)")
    (tmp_path / "notes.txt").write_text("precious" * 100)
    for path in (tmp_path / "other.db", tmp_path / "notes.txt"):
        before = path.read_bytes()
        with pytest.raises(InputError, match=path.name):
            open_store(path)
        assert path.read_bytes() == before


def test_a_new_file_is_for_its_owner_only(tmp_path):
    open_store(tmp_path / "new" / "state.db").close()
    assert (tmp_path / "new" / "state.db").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@127.0.0.1:{port}",
        "valkey://me:hunter2@127.0.0.1:{port}/1",
        "redis://127.0.0.1:{port}?password=hunter2",
        "redis://127.0.0.1:{port}?password=a@hunter2",
        "redis://127.0.0.1:hunter2/x@127.0.0.1:{port}",
        "redis:/:hunter2@127.0.0.1:{port}",
        "other://:hunter2@127.0.0.1:{port}",
        "redis://me:hunter2",
        "default:hunter2@127.0.0.1:{port}",
        "hunter2@127.0.0.1",
        "redis//:hunter2@127.0.0.1:{port}",
        "127.0.0.1:{port}/0",
        "127.0.0.1",
        ":memory",
        "",
    ],
)
def test_a_mistyped_address_creates_no_file_and_prints_no_password(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((InputError, StoreUnavailable)) as refusal:
        open_store(url.format(port=free_port()))
    assert "hunter2" not in str(refusal.value)
    assert not list(tmp_path.iterdir())


def test_a_file_whose_name_looks_like_an_address_can_be_named_by_its_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("./at-12:00.db", "at-12:00.db"):
        open_store(name).close()
    assert [path.name for path in tmp_path.iterdir()] == ["at-12:00.db"]


def test_a_redis_that_evicts_keys_or_refuses_the_password_is_refused(redis_server, tmp_path):
    with Redis(tmp_path, "--maxmemory-policy", "allkeys-lru", "--requirepass", "right", *NO_CONFIG) as server:
        with pytest.raises(InputError, match="noeviction"):
            open_store(server.url.replace("//", "//:right@"))
        with pytest.raises(InputError, match="password"):
            open_store(server.url.replace("//", "//:wrong@"))


def test_a_redis_that_hangs_fails_calls_and_is_used_again_once_it_answers(redis_server, tmp_path):
    def answers():
        try:
            return store.read([b"a"]) == [b"1"]
        except StoreUnavailable:
            return False

    with Redis(tmp_path) as server, closing(open_store(server.url)) as store:
        write(store, {b"a": b"1"})
        server.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: not answers())
        with pytest.raises(StoreUnavailable):
            write(store, {b"a": b"2"})
        server.process.send_signal(signal.SIGCONT)
        wait_until(answers)


def test_a_redis_that_blocks_config_is_not_taken_for_durable(redis_server, tmp_path, caplog):
    with Redis(tmp_path, *NO_CONFIG) as server:
        open_store(server.url).close()
    assert "appendfsync always" in caplog.text


def test_redis_cluster_is_refused_at_the_start(redis_server, tmp_path):
    cluster = ("--cluster-enabled", "yes", "--cluster-port", free_port())
    with Redis(tmp_path, *cluster) as server, pytest.raises(InputError, match="cluster mode"):
        open_store(server.url)


def test_an_untrusted_certificate_is_named_as_the_cause(redis_server, tmp_path):
    port, certificate, key = free_port(), tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = (
        "--tls-port",
        port,
        "--tls-cert-file",
        certificate,
        "--tls-key-file",
        key,
        "--tls-auth-clients",
        "no",
    )
    with Redis(tmp_path, *tls):
        with pytest.raises(StoreUnavailable, match="certificate is not trusted"):
            open_store(f"rediss://127.0.0.1:{port}")
        open_store(f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}").close()


def test_the_urls_timeout_does_not_shorten_that_of_writes(redis_server):
    with closing(open_store(f"{redis_server.url}?socket_timeout=0.05")) as store:
        store._patient.client_pause(300, all=False)
        write(store, {b"a": b"late"})
        assert store.read([b"a"], patient=True) == [b"late"]


@pytest.mark.parametrize("place", ["redis"], indirect=True)
def test_apps_with_their_own_prefix_share_nothing(store, place):
    with closing(open_store(f"{place}&prefix=wearout:user")) as other:
        write(store, {b"user/a": b"1"})
        write(other, {b"user/b": b"2"})
        assert [list(each.keys(b"user/")) for each in (store, other)] == [[b"user/a"], [b"user/b"]]
    with pytest.raises(InputError, match="prefix"):
        open_store(f"{place}&prefix=a*")
