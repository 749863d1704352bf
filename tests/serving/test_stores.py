"""The contract that every store meets."""

import signal
import sqlite3
import threading
from contextlib import closing

import pytest

from benchmarks.serving_rig import Redis, free_port, wait_until
from tests.serving.conftest import shared_places
from wearout.errors import InputError
from wearout.serving.stores import open_store, sqlite
from wearout.serving.stores.base import JOURNAL, JOURNAL_LENGTH, StoreUnavailable, notice_key


@pytest.fixture
def store(place):
    with closing(open_store(place)) as opened:
        yield opened


def write(store, sets=(), appends=(), notices=()):
    def work(transaction):
        for key, value in dict(sets).items():
            transaction.set(key, value)
        transaction.appends |= dict(appends)
        transaction.notices = list(notices)

    store.update(work)


def test_any_bytes_come_back_as_they_were_set_and_appended(store):
    parts = [bytes(range(256)) * size for size in (1, 1, 40, 1, 9, *range(1, 16))]
    write(store, {b"\0\xff": parts[0]})
    for part in parts[1:]:
        write(store, appends={b"\0\xff": part, b"new": b"\0"})
    assert store.read([b"\0\xff", b"none", b"new", b"new"]) == [b"".join(parts), None, bytes(19), bytes(19)]
    write(store, {b"\0\xff": b"short", b"new": None})
    assert store.read([b"\0\xff", b"new"]) == [b"short", None]
    assert store.read([]) == []


@pytest.mark.parametrize("kind", ["sets", "appends", "additions"])
def test_a_value_that_was_read_is_replaced_whole(store, kind):
    for part in (b"a", b"b"):
        store.update(lambda change, part=part: getattr(change, kind).update({b"key": part}))
    store.update(lambda change: change.set(b"key", change.get([b"key"])[0].upper()))
    assert store.read([b"key"]) == [b"B" if kind == "sets" else b"AB"]


def test_additions_are_all_there_until_their_key_is_set(store):
    keys = [b"c:%d" % number for number in range(50)]
    for turn in range(30):
        store.update(
            lambda change, turn=turn: change.additions.update(dict.fromkeys(keys, bytes([turn]) * 1000))
        )
    assert {bytes(sorted(value)) for value in store.read(keys)} == {bytes(sorted(bytes(range(30)) * 1000))}
    store.update(lambda change: change.additions.update({b"c:new": b"x"}))
    write(store, {keys[0]: b"set", keys[1]: None})
    assert store.read(keys[:2]) == [b"set", None]
    assert set(store.keys(b"c:")) == {keys[0], *keys[2:], b"c:new"}


def test_a_transaction_that_fails_changes_nothing(store):
    def work(transaction):
        transaction.set(b"a", b"1")
        raise KeyError

    with pytest.raises(KeyError):
        store.update(work)
    write(store, {b"b": b"2"})
    assert store.read([b"a", b"b"]) == [None, b"2"]


def test_sqlites_log_stays_short_while_a_thread_copies_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "_PAGES_BETWEEN_COPIES", 20)
    monkeypatch.setattr(sqlite, "_MOST_LOG_PAGES", 80)
    values = {b"%d" % number: bytes([number]) * 20_000 for number in range(200)}
    with closing(open_store(tmp_path / "s.db")) as store:
        for key, value in values.items():
            write(store, {key: value})
            wait_until(lambda: not store._copying.locked())
        assert (tmp_path / "s.db-wal").stat().st_size < 500_000
    assert [path.name for path in tmp_path.iterdir()] == ["s.db"]
    with closing(open_store(tmp_path / "s.db")) as store:
        assert store.read(list(values)) == list(values.values())


def test_sqlite_keeps_a_value_that_grew_bit_by_bit_in_few_rows(tmp_path):
    with closing(open_store(tmp_path / "s.db")) as store:
        for number in range(33):
            write(store, appends={b"a": bytes([number]), b"b": b"."})
        assert store.read([b"a"]) == [bytes(range(33))]
        assert store._reader.execute("SELECT count(*) FROM entries").get == 10


def test_keys_are_listed_by_prefix(store):
    wanted = {b"r:%d" % number for number in range(2500)} | {b"r:\xff*"}
    write(store, dict.fromkeys([*wanted, b"q:1", b"s:1"], b"x"))
    assert set(store.keys(b"r:")) == wanted


def test_notices_are_numbered_and_only_the_latest_are_kept(store):
    notices = [b"n%d" % number for number in range(JOURNAL_LENGTH + 1)]
    for start in range(0, len(notices), 50):
        write(store, notices=notices[start : start + 50])
    last = JOURNAL_LENGTH + 1
    assert store.read([JOURNAL, notice_key(1), notice_key(2)]) == [
        b"%d" % last,
        b"%d:n%d" % (last, last - 1),
        b"2:n1",
    ]


@shared_places
def test_concurrent_writers_lose_no_update(store, place):
    def increase(transaction):
        transaction.set(b"n", b"%d" % (int(transaction.get([b"n"])[0] or 0) + 1))
        transaction.appends[b"log"] = b"."

    def writer():
        with closing(open_store(place)) as own:
            for _ in range(40):
                own.update(increase)

    threads = [threading.Thread(target=writer) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert store.read([b"n", b"log"]) == [b"120", b"." * 120]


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
    ],
)
def test_no_message_holds_the_password(url):
    with pytest.raises((InputError, StoreUnavailable)) as refusal:
        open_store(url.format(port=free_port()))
    assert "hunter2" not in str(refusal.value)


def test_a_redis_that_evicts_keys_or_refuses_the_password_is_refused(redis_server, tmp_path):
    with Redis(tmp_path, "--maxmemory-policy", "allkeys-lru", "--requirepass", "right") as server:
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
