"""Whatever way events arrive, the live scores are those of an offline run on all of them."""

import random
from unittest.mock import patch

import msgspec
import numpy as np
import pytest

from tests.serving.conftest import shared_places
from tests.serving.probe import START, Probe, click, event, frame, offline, online
from wearout import InputError, Reranker, read_log
from wearout.data.log import MINUTE
from wearout.features.sweep import MAX_EVENTS
from wearout.io.tables import log_frame
from wearout.serving import export
from wearout.serving.export import stored_frame
from wearout.serving.state import cells, change_log, item_counters, layout
from wearout.serving.stores.base import StoreUnavailable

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


def check_tangle(store, seed):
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


@pytest.mark.parametrize("seed", range(12))
def test_events_may_come_twice_late_or_out_of_order(seed, small_pages):
    check_tangle(":memory:", seed)


@shared_places
def test_every_store_reaches_the_same_state(place, small_pages):
    check_tangle(place, 101)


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


def test_rates_stay_exact_as_windows_slide_over_busy_items(small_pages):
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
        change_log.fold(live.store)
        online(live, "v", "abcdefgh", 90)
        live.delete_user("u")
        for user in "uv":
            assert online(live, user, "abcdefgh", 90) == offline(Probe(), others, user, "abcdefgh", 90)


def test_an_item_is_as_old_as_its_first_showing_to_a_user_who_was_not_deleted():
    gone = [event("a", minute / 3, "gone") for minute in range(90)]
    others = [event("a", 40.25), event("a", 40.5, "v")]
    live = Reranker(Probe(), history=gone + others)
    change_log.fold(live.store)
    online(live, "u", "a", DAY)
    live.delete_user("gone")
    for minute in (DAY, DAY + 1):
        assert online(live, "u", "a", minute) == offline(Probe(), others, "u", "a", minute)
        change_log.fold(live.store)


def test_ranking_a_bot_reads_a_bounded_past_and_gives_the_offline_scores():
    events = [
        event("abc"[number % 3], number // 2 / 100, clicked=number % 7 == 0) for number in range(50_000)
    ]
    live = Reranker(Probe())
    for start in range(0, len(events), 1000):
        live.record(events[start : start + 1000])
    live.record(events[:10])
    assert len(stored_frame(live.store)) == len(events)
    assert online(live, "u", "abc", 251) == offline(Probe(), events, "u", "abc", 251)
    assert online(live, "u", "abc", 120) == offline(Probe(), events, "u", "abc", 120)
    with patch.object(Probe, "score", autospec=True, side_effect=Probe.score) as score:
        online(live, "u", "abc", 251)
    assert len(score.call_args.args[1].past.time) <= 1.1 * MAX_EVENTS


@pytest.mark.parametrize("disorder", [0, 30, 10_000])
def test_events_on_many_pages_count_once_in_any_order_and_go_with_the_user(place, disorder, small_pages):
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
        assert list(live.store.keys(layout.EVENTS)) == []


@shared_places
def test_a_model_with_a_short_memory_takes_nothing_from_one_with_a_long(place):
    events = [event("a", day * DAY) for day in (0, 10, 20)]
    with Reranker(Probe(days=1), place) as short, Reranker(Probe(days=30), place) as long:
        for row in events:
            short.record([row])
        short.expire()
        for live in (short, long):
            assert online(live, "u", "a", 20.5 * DAY) == offline(live.ranker, events, "u", "a", 20.5 * DAY)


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
    live.record([event("b", 2, user, author="x") for user in "uv"])
    assert next(frames)["item_id"].to_list() == ["a", "b"]


def test_a_store_of_a_newer_format_is_refused(tmp_path):
    with Reranker(Probe(), tmp_path / "s.db") as live:
        live.store.update(lambda change: change.set(layout.HEADER, msgspec.json.encode({"version": 3})))
    with pytest.raises(InputError, match=r"format version 3.*Upgrade"):
        Reranker(Probe(), tmp_path / "s.db")


@shared_places
def test_a_worker_whose_log_entries_were_folded_away_stays_exact(place):
    events = [event("ab"[number % 2], number / 10, f"u{number}") for number in range(60)]
    with Reranker(Probe(), place) as reader, Reranker(Probe(), place) as writer:
        for stop in (20, 40, 60):
            writer.record(events[stop - 20 : stop])
            if stop != 20:
                change_log.fold(writer.store)
            assert online(reader, "u", "ab", 10) == offline(Probe(), events[:stop], "u", "ab", 10)


def test_late_events_and_deletions_update_the_cache_without_reading_counts_again(monkeypatch):
    events = [event("ab"[n % 2], n / 10, f"u{n // 5}", clicked=n % 3 == 0) for n in range(100)]
    live = Reranker(Probe(), history=events[:30])
    online(live, "u", "ab", 20)
    monkeypatch.delattr(item_counters.ItemRecords, "count")
    live.record(events[30:])
    live.delete_user("u19")
    assert online(live, "u", "ab", 20) == offline(Probe(), events[:95], "u", "ab", 20)


def test_a_fold_that_is_interrupted_and_repeated_counts_nothing_twice(monkeypatch):
    monkeypatch.setattr(change_log, "_CELLS_PER_COMMIT", 1)
    events = [event("abc"[n % 3], n / 2, f"u{n}") for n in range(90)]
    live, commits = Reranker(Probe(), history=events[:60]), iter(range(2))
    update = live.store.update

    def failing(*arguments, **keywords):
        if next(commits, None) is None:
            raise StoreUnavailable
        return update(*arguments, **keywords)

    with patch.object(live.store, "update", failing), pytest.raises(StoreUnavailable):
        change_log.fold(live.store)
    live.record(events[60:])
    for minute in (40, 41):
        assert online(live, "u", "abc", minute) == offline(Probe(), events, "u", "abc", minute)
        change_log.fold(live.store)


def test_counts_beyond_int32_are_kept_in_several_cells():
    counts = cells.make(np.zeros(5, np.int64), START, cells.COUNT)
    cells.tallies(counts)[:] = 2**30
    assert cells.tallies(cells.compacted(counts)).sum(axis=0, dtype=np.int64).tolist() == [5 * 2**30] * 4
