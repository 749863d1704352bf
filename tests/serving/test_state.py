"""Whatever way events arrive, the live scores are those of an offline run on all of them."""

import random

import msgspec
import pytest

from tests.serving.conftest import shared_places
from tests.serving.probe import START, Probe, click, event, frame, offline, online
from wearout import InputError, Reranker, read_log
from wearout.data.log import MINUTE
from wearout.features.sweep import MAX_EVENTS
from wearout.io.tables import log_frame
from wearout.serving import export
from wearout.serving.export import stored_frame
from wearout.serving.state import digests, layout, state
from wearout.serving.state import user_history as timelines
from wearout.serving.state.records import Records
from wearout.serving.stores.base import JOURNAL_LENGTH

DAY = 1440


def tangle(chance, lists):
    """Repeats, disagreeing copies, and clicks that are early, late, unnamed or without a showing."""
    events = []
    for number in range(lists):
        user, minute = chance.choice("uv"), number * 0.7 + chance.choice([0, 0, 0.7])
        impression = chance.choice([None, f"list-{number}", f"list-{number}", f"list-{number // 9}"])
        for slot, item in enumerate(chance.sample("abcdefgh", 3)):
            known = {"impression_id": impression, "position": chance.choice([slot, slot, None])}
            shown = event(
                item, minute, user, category=f"c{ord(item) % 3}", author=f"a{ord(item) % 2}", **known
            )
            events += [shown] * chance.choice([0, 1, 1, 1, 1, 2])
            if chance.random() < 0.1:
                events.append(
                    shown | {"clicked": 1, "click_time": shown["timestamp"] + chance.randrange(9 * MINUTE)}
                )
            if chance.random() < 0.05:
                events.append(shown | {"category": None, "dwell": chance.randrange(9)})
            for _ in range(chance.choice([0, 0, 0, 0, 1, 2])):
                delay, named = (
                    chance.choice([-6, -0.1, 0, 0.3, 2, 15]),
                    chance.choice([None, impression, impression]),
                )
                events.append(
                    click(
                        item,
                        minute + delay,
                        user,
                        impression_id=named,
                        category=shown["category"],
                        author=shown["author"],
                    )
                )
    return events


def in_batches(chance, events):
    while events:
        size = chance.choice([1, 2, 5, 12])
        yield events[:size]
        events = events[size:]


def check_tangle(store, seed, monkeypatch):
    monkeypatch.setattr(timelines, "_MOST_RECENT", 8)
    monkeypatch.setattr(timelines, "_LEFT_RECENT", 3)
    monkeypatch.setattr(state, "_CELLS_BETWEEN_COMPACTIONS", 40)
    chance, probe = random.Random(seed), Probe("category", "position", "author")
    events, disorder = tangle(chance, 60), [0, 2, 10, 1000][seed % 4] * MINUTE
    events.sort(key=lambda row: row["timestamp"] + chance.random() * disorder)
    with Reranker(probe, store) as live:
        for batch in in_batches(chance, events):
            live.record(batch)
            if chance.random() < 0.2:  # Fills the caches, which later events must then correct.
                live.rank(
                    "u",
                    [{"item_id": item, "category": None, "author": None} for item in "abcdefgh"],
                    timestamp=START + 30 * MINUTE,
                )
        for user, minute in (("u", 30), ("v", 30.5), ("u", 41), ("v", 70), ("u", 89), ("u", 95)):
            assert online(live, user, "abcdefghz", minute) == offline(
                probe, events, user, "abcdefghz", minute
            )
        exported, expected = (
            log_frame(read_log(table, groups=["author"]))
            for table in (stored_frame(live.store), frame(events))
        )
        assert exported.select(expected.columns).equals(expected)


@pytest.mark.parametrize("seed", range(24))
def test_events_may_come_twice_late_or_out_of_order(seed, monkeypatch):
    check_tangle(":memory:", seed, monkeypatch)


@shared_places
def test_every_store_reaches_the_same_state(place, monkeypatch):
    check_tangle(place, 101, monkeypatch)


def test_a_request_knows_of_no_click_that_happens_after_it():
    live = Reranker(Probe())
    live.record([event("a", 10, clicked=1, click_time=START + 50 * MINUTE)])
    assert online(live, "u", "a", 30) == offline(Probe(), [event("a", 10)], "u", "a", 30)


@shared_places
def test_cached_rates_follow_another_workers_late_events_and_tables(place):
    probe = Probe("category")
    events = [event("a", 5, category=None), event("b", 6, category=None)]
    with Reranker(probe, place) as reader, Reranker(probe, place) as writer:
        writer.record(events)
        late = [event("a", 2, "v"), event("c", 10.2, "v"), event("c", 10.1, "v"), click("a", 3, "v")]
        for number, row in enumerate(late):
            online(reader, "u", "abc", 10.5)
            items = [{"item_id": "a", "category": f"c{number % 2}"}, {"item_id": "b", "category": "c0"}]
            writer.record([row])
            writer.put_items(items)
            events.append(row)
            assert online(reader, "u", "abc", 10.5) == offline(
                probe, events, "u", "abc", 10.5, items=frame(items)
            )


def test_a_worker_that_missed_more_notices_than_are_kept_starts_afresh():
    live, events = (
        Reranker(Probe()),
        [event("a", 1)] + [event("b", minute / 100, "v") for minute in range(JOURNAL_LENGTH)],
    )
    online(live, "u", "ab", 10)
    for row in events:
        live.record([row])
    assert online(live, "u", "ab", 10) == offline(Probe(), events, "u", "ab", 10)


@shared_places
def test_a_large_commit_leaves_the_caches_warm_and_exact(place, monkeypatch):
    monkeypatch.setattr(state, "_LONGEST_NOTICE", 7)
    events = [
        event("ab"[number % 2], number / 10, f"u{number}", clicked=number % 3 == 0) for number in range(100)
    ]
    with Reranker(Probe(), place) as live:
        live.record(events[:10])
        online(live, "u", "ab", 20)
        monkeypatch.delattr(digests.Digests, "_read")
        live.record(events[10:])
        assert online(live, "u", "ab", 20) == offline(Probe(), events, "u", "ab", 20)


def test_rates_stay_exact_as_windows_slide_over_busy_items(monkeypatch):
    monkeypatch.setattr(digests, "_LONG", 0)
    chance, probe = random.Random(0), Probe(days=0.1)
    events = [
        event(
            chance.choice("ab"),
            chance.random() * 400,
            f"u{number}",
            chance.random() < 0.3,
            position=number % 9,
        )
        for number in range(6000)
    ]
    events.sort(key=lambda row: row["timestamp"] + chance.random() * 20 * MINUTE)
    live = Reranker(probe)
    for stop in range(300, 6001, 300):
        live.record(events[stop - 300 : stop])
        assert online(live, "u", "ab", stop / 15.5) == offline(probe, events[:stop], "u", "ab", stop / 15.5)


def test_deleting_a_user_leaves_the_state_of_the_others(place):
    events = tangle(random.Random(5), 80)
    others = [row for row in events if row["user_id"] != "u"]
    with Reranker(Probe(), place) as live:
        live.record(events)
        live.put_users([{"user_id": "u", "age": 30}])
        live.expire()
        online(live, "v", "abcdefgh", 90)
        live.delete_user("u")
        for user in "uv":
            assert online(live, user, "abcdefgh", 90) == offline(Probe(), others, user, "abcdefgh", 90)
        assert [
            key
            for prefix in (b"r:", b"s:", b"t:", b"u:")
            for key in live.store.keys(prefix)
            if key[2:] == b"u"
        ] == []


def test_an_item_is_as_old_as_its_first_showing_to_a_user_who_was_not_deleted():
    gone = [event("a", minute / 3, "gone") for minute in range(90)]
    others = [event("a", 40.25), event("a", 40.5, "v")]
    live = Reranker(Probe(), history=gone + others)
    live.expire()
    live.delete_user("gone")
    for day in (1, 50):
        others.append(event("b", day * DAY))
        live.record(others[-1:])
        live.expire()
        assert online(live, "u", "a", day * DAY) == offline(Probe(), others, "u", "a", day * DAY)


def stored_bytes(store):
    keys = [key for prefix in (b"r:", b"s:", b"t:", b"c:", b"journal") for key in store.keys(prefix)]
    return sum(map(len, store.read(keys)))


def test_expiry_frees_the_space_of_users_who_never_return_and_keeps_item_ages(place):
    old = [event(f"i{number % 5}", number * 0.9, f"gone-{number % 300 // 2}") for number in range(3000)]
    old += [event("i0", minute, "u") for minute in range(200)]
    new = [event("i0", 40 * DAY), event("i1", 40 * DAY + 1, "v")]
    with Reranker(Probe(), place) as live:
        live.record(old)
        before = stored_bytes(live.store)
        live.record(new)
        assert stored_bytes(live.store) < before / 200
        assert sorted(live.store.keys(layout.RECENT)) == [b"r:u", b"r:v"]
        assert live.record(old[:7]).ignored == 7
        items = ["i0", "i1", "i2"]
        assert online(live, "u", items, 41 * DAY) == offline(Probe(), old + new, "u", items, 41 * DAY)
        assert len(stored_frame(live.store)) == 2
        assert live.rank("u", items, timestamp=START + 60 * MINUTE).missing == ["expired events"]


def test_expiry_shrinks_the_sqlite_file(tmp_path):
    with Reranker(Probe(), tmp_path / "s.db") as live:
        live.record([event(f"i{number % 50}", number / 10, f"u{number % 500}") for number in range(10_000)])
    before = (tmp_path / "s.db").stat().st_size
    with Reranker(Probe(), tmp_path / "s.db") as live:
        live.record([event("a", 60 * DAY)])
    assert (tmp_path / "s.db").stat().st_size < before / 10


def test_an_event_that_arrives_expired_still_dates_its_item():
    live, events = Reranker(Probe()), [event("a", 50 * DAY), event("a", 3.3, "v")]
    assert [live.record([row]).ignored for row in events] == [0, 1]
    assert online(live, "u", "a", 51 * DAY) == offline(Probe(), events, "u", "a", 51 * DAY)


def test_ranking_a_bot_reads_a_bounded_past_and_gives_the_offline_scores():
    events = [
        event("abc"[number % 3], number // 2 / 100, clicked=number % 7 == 0) for number in range(50_000)
    ]
    live = Reranker(Probe())
    for start in range(0, len(events), 1000):
        live.record(events[start : start + 1000])
    live.record(events[:10])
    assert len(Records.decode(live.store.read([layout.SEALED + b"u"])[0], 0)) <= 1.2 * MAX_EVENTS
    assert len(stored_frame(live.store)) == len(events)
    assert online(live, "u", "abc", 251) == offline(Probe(), events, "u", "abc", 251)
    missing = [live.rank("u", ["a"], timestamp=START + minute * MINUTE).missing for minute in (100, 249)]
    assert missing == [["archived events"], []]


@pytest.fixture
def low_limit(monkeypatch):
    for name, value in (("KEPT_EVENTS", 40), ("_TRIM_EVERY", 10), ("_MOST_RECENT", 8), ("_LEFT_RECENT", 3)):
        monkeypatch.setattr(timelines, name, value)


@pytest.mark.parametrize("disorder", [0, 30, 10_000])
def test_events_past_a_users_limit_count_once_in_any_order_and_go_with_the_user(place, disorder, low_limit):
    chance = random.Random(disorder)
    bot = [event("abc"[n % 3], n * 0.9, "bot", clicked=n % 7 == 0, position=n % 5) for n in range(300)]
    events = sorted(bot + bot[::4], key=lambda row: row["timestamp"] + chance.random() * disorder * MINUTE)
    others = [event("a", 100), event("b", 101, clicked=1)]
    with Reranker(Probe(), place) as live:
        for batch in in_batches(chance, events + others):
            assert live.record(batch).ignored == 0
        for minute in (50, 300):
            assert online(live, "u", "abc", minute) == offline(Probe(), bot + others, "u", "abc", minute)
        assert len(stored_frame(live.store)) == len(bot + others)
        live.delete_user("bot")
        assert online(live, "u", "abc", 300) == offline(Probe(), others, "u", "abc", 300)
        assert [key for prefix in (b"r:", b"s:", b"t:") for key in live.store.keys(prefix)] == [b"r:u"]


def test_a_click_goes_to_the_archive_of_its_showing_and_archives_expire(low_limit):
    events = [row for n in range(200) for row in (event(f"i{n % 9}", n), click(f"i{n % 9}", n + 2.5))]
    live, items = Reranker(Probe()), [f"i{n}" for n in range(9)]
    for batch in in_batches(random.Random(0), events + events[:100]):
        live.record(batch)
    assert online(live, "v", items, 300) == offline(Probe(), events, "v", items, 300)
    for day in (40, 42):
        live.record([event("a", day * DAY, "v")])
    assert list(live.store.keys(layout.RECENT)) == [b"r:v"]


def test_a_user_whose_events_have_expired_keeps_the_attributes_that_they_told():
    probe = Probe("gender")
    events = [
        event("a", 0, gender="f"),
        event("a", 1, "w", gender="m"),
        event("a", 50 * DAY, "v", gender="m"),
    ]
    live = Reranker(probe)
    for row in (events[0], events[2], events[1]):
        live.record([row])
    for user in "uw":
        assert online(live, user, "a", 51 * DAY) == offline(probe, events, user, "a", 51 * DAY)
    live.delete_user("u")
    assert live.rank("u", ["a"]).missing == ["gender"]


@shared_places
def test_a_model_with_a_short_memory_takes_nothing_from_one_with_a_long(place):
    events = [event("a", day * DAY) for day in (0, 10, 20)]
    with Reranker(Probe(days=1), place) as short, Reranker(Probe(days=30), place) as long:
        for row in events:
            short.record([row])
        short.expire()
        for live in (short, long):
            assert online(live, "u", "a", 20.5 * DAY) == offline(live.ranker, events, "u", "a", 20.5 * DAY)


def test_only_keep_days_shortens_the_retention_and_never_below_the_models(tmp_path):
    Reranker(Probe(days=90), tmp_path / "s.db").close()
    with pytest.raises(InputError, match="as long as the model"):
        Reranker(Probe(days=5), tmp_path / "s.db", keep_days=2)
    with Reranker(Probe(days=5), tmp_path / "s.db", keep_days=5) as live:
        assert live.record([event("a", 0), event("a", 10 * DAY)]).ignored == 1


def test_a_model_with_a_new_group_reads_older_events():
    live, events = Reranker(Probe()), [event("ab"[minute % 2], minute) for minute in range(100)]
    for row in events[:90]:
        live.record([row])
    live.use(Probe("author"))
    items = [{"item_id": item, "author": "x"} for item in "ab"]
    live.put_items(items)
    for known in (90, 100):
        live.record(events[90:known])
        expected = offline(Probe("author"), events[:known], "u", "ab", 200, items=frame(items))
        assert online(live, "u", "ab", 200) == expected


def test_an_export_is_right_though_the_store_takes_on_a_group_meanwhile(monkeypatch):
    monkeypatch.setattr(export, "_USERS_AT_ONCE", 1)
    monkeypatch.setattr(export, "_ROWS_AT_ONCE", 1)
    live = Reranker(Probe(), history=[event("a", 1, "u"), event("a", 1, "v")])
    frames = export.stored_frames(live.store)
    next(frames)
    live.use(Probe("author"))
    live.record([event("b", 2, "v", author="x")])
    assert next(frames)["item_id"].to_list() == ["a", "b"]


def test_a_store_of_a_newer_format_is_refused(tmp_path):
    with Reranker(Probe(), tmp_path / "s.db") as live:
        live.store.update(
            lambda change: change.set(layout.HEADER, msgspec.json.encode({"version": 2, "further": 1}))
        )
    with pytest.raises(InputError, match=r"format version 2.*Upgrade"):
        Reranker(Probe(), tmp_path / "s.db")
