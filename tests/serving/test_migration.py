"""Stores of format 1 are migrated whole. The files in format_1/ must never be written anew.

They hold the simulated events.csv, `ITEMS` and `USERS`. The limits were set low, so that there are sealed
events, values in several parts, and archives (of the user "bot").
"""

import base64
import json
import shutil
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import msgspec
import polars as pl
import pytest
import redis

from tests.serving.conftest import shared_places
from tests.serving.probe import START, Probe, click, event, frame, offline, online
from wearout import Reranker, read_log
from wearout.data.log import MINUTE, NEVER
from wearout.io.tables import log_frame
from wearout.serving import migration
from wearout.serving.export import export, stored_frame
from wearout.serving.state.layout import MIN_TIME
from wearout.serving.stores import open_store

FOLDER = Path(__file__).with_name("format_1")
ITEMS = [
    {"item_id": "b", "category": "c2", "author": "a0", "published": START - 600 * MINUTE},
    {"item_id": "c", "category": "c0", "author": "a1", "published": START - 600 * MINUTE},
]
USERS = [{"user_id": "u", "gender": "m", "age": 40}]
PROBE = Probe("category", "position", "author", "gender", "age", "published")


@pytest.fixture
def old_store(place):
    if isinstance(place, Path):
        shutil.copy(FOLDER / "store.db", place)
    else:
        values = json.loads((FOLDER / "redis.json").read_text())
        redis.Redis.from_url(place).mset(
            {key.encode("latin-1"): base64.b64decode(value) for key, value in values.items()}
        )
    return place


@pytest.fixture
def live(old_store):
    with Reranker(PROBE, old_store) as opened:
        yield opened


@pytest.fixture
def events():
    return pl.read_csv(FOLDER / "events.csv", infer_schema_length=None).to_dicts()


def check_holds(live, events):
    tables = {"items": frame(ITEMS), "users": frame(USERS)}
    for user in ("u", "v", "wü"):
        assert online(live, user, "abcdefgh", 40) == offline(PROBE, events, user, "abcdefgh", 40, **tables)
    further = {"groups": ["author"], "features": ["price", "device"]}
    expected = log_frame(read_log(frame(events), **further, **tables))
    assert log_frame(read_log(stored_frame(live.store), **further)).select(expected.columns).equals(expected)


@shared_places
def test_a_store_of_version_1_gives_its_events_and_the_offline_scores(live, events):
    check_holds(live, events)


@shared_places
def test_a_store_of_version_1_takes_copies_new_events_and_deletions(live, events):
    new = [event("a", 20), click("a", 21), event("b", 1, "v")]
    live.record(events + new)
    check_holds(live, events + new)
    live.delete_user("bot")
    check_holds(live, [row for row in events + new if row["user_id"] != "bot"])


@shared_places
def test_the_first_start_revives_no_deleted_user_and_undoes_no_put(old_store, events, tmp_path):
    """The files have a user whom the store lacks, and other attributes than the store's."""
    later = event("a", 50, "new")
    frame([*events, event("a", -60, "deleted"), later]).write_csv(tmp_path / "log.csv")
    files = {
        "history": tmp_path / "log.csv",
        "items": frame([{"item_id": "b", "category": "outdated"}]),
        "users": frame([{"user_id": "u", "age": 20}, {"user_id": "deleted", "age": 30}]),
    }
    for keep_days in (None, 100):
        with Reranker(PROBE, old_store, keep_days=keep_days, **files) as live:
            check_holds(live, [*events, later])
            assert "age" in live.rank("deleted", ["a"]).missing


def test_a_history_that_was_read_apart_revives_no_deleted_user_either(tmp_path, events):
    history = read_log(frame([*events, event("a", -60, "deleted")]))
    with Reranker(PROBE, shutil.copy(FOLDER / "store.db", tmp_path), history=history) as live:
        assert "deleted" not in set(stored_frame(live.store)["user_id"])


def test_a_history_that_the_old_store_never_had_is_loaded_whole(tmp_path, events):
    new = [event("a", -20, user) for user in ("x", "y", "u")]
    with Reranker(PROBE, shutil.copy(FOLDER / "store.db", tmp_path), history=frame(new)) as live:
        check_holds(live, events + new)


class Crash(Exception):
    pass


@shared_places
def test_a_migration_that_crashes_again_and_again_ends_whole(old_store, events, monkeypatch):
    monkeypatch.setattr(migration, "_KEYS_AT_ONCE", 3)
    for attempt in count():
        with closing(open_store(old_store)) as store, suppress(Crash):
            commits, update = iter(range(1 + attempt // 2)), store.update

            def update_then_crash(*arguments, commits=commits, update=update, **keywords):
                result = update(*arguments, **keywords)
                if next(commits, None) is None:
                    raise Crash
                return result

            store.update = update_then_crash
            migration.migrate(store)
            break
    assert attempt > 3
    with Reranker(PROBE, old_store) as live:
        check_holds(live, events)
        assert not [
            key
            for prefix in (b"r:", b"s:", b"t:", b"u:", b"c:", b"i:", b"j")
            for key in live.store.keys(prefix)
        ]


@shared_places
def test_an_export_leaves_a_store_of_version_1_to_its_servers(old_store, tmp_path):
    with closing(open_store(old_store)) as store:
        export(store, tmp_path / "before.parquet")
        assert json.loads(migration._old_keys(store).read([b"header"])[0])["version"] == 1
    with Reranker(PROBE, old_store) as live:
        assert pl.read_parquet(tmp_path / "before.parquet").equals(stored_frame(live.store))


@pytest.mark.parametrize("place", ["redis"], indirect=True)
def test_a_user_with_attributes_but_no_events_keeps_them_for_one_retention_period(old_store):
    record = [0, NEVER, MIN_TIME, 0, MIN_TIME, [], {"gender": [MIN_TIME, "f"]}, b"", b"", []]
    redis.Redis.from_url(old_store).set(b"wearout:r:gone ", msgspec.msgpack.encode(record))
    with Reranker(Probe("gender"), old_store) as live:
        assert "gender" not in live.rank("gone", ["a"]).missing
        live.record([event("a", hour * 60) for hour in range(40 * 24)])
        assert "gender" in live.rank("gone", ["a"]).missing
