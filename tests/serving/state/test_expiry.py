"""Events expire when the traffic has moved on, and never by accident."""

import time

import pytest

from tests.serving.conftest import contents, shared_places
from tests.serving.probe import START, Probe, event, frame, offline, online
from wearout import InputError, Reranker
from wearout.data.log import MINUTE
from wearout.serving.export import stored_frame
from wearout.serving.state import layout

DAY = 1440


def traffic(days, users=25, **more):
    """A slate for each of some users on each day. Every day has users of its own."""
    return [event(f"i{n % 3}", day * DAY + n, f"day{day}-{n}", **more) for day in days for n in range(users)]


def stored_days(live):
    return sorted(
        {int(user[3:].partition("-")[0]) for user in stored_frame(live.store)["user_id"] if "-" in user}
    )


@pytest.mark.parametrize(
    "timestamp",
    [time.time(), time.time() + 14 * 3600, START + 21 * DAY * MINUTE, START // 2],
    ids=["now", "ahead", "next day", "long ago"],
)
def test_one_event_erases_nothing_however_it_is_dated(timestamp):
    live = Reranker(Probe(days=5), history=traffic(range(20)))
    before = stored_days(live)
    for _ in range(30):
        live.record([event("a", 0) | {"timestamp": timestamp}])
    live.expire()
    assert stored_days(live) == before


@pytest.mark.parametrize("gap", [0, 1, 400])
@pytest.mark.parametrize("users", [1, 25])
def test_a_loaded_history_survives_the_first_days_of_live_traffic_and_then_expires(place, gap, users):
    with Reranker(Probe(days=28), place, history=frame(traffic(range(28), users))) as live:
        for day in range(28 + gap, 31 + gap):
            live.record(traffic([day]))
        assert stored_days(live)[:28] == list(range(28))
        live.record(traffic(range(31 + gap, 71 + gap)))
        assert stored_days(live) == list(range(41 + gap, 71 + gap))


def test_one_users_batch_erases_nothing_though_it_spans_many_days():
    live = Reranker(Probe(days=5), history=traffic(range(5)))
    live.record([event("a", 400 * DAY + hour * 60) for hour in range(40 * 24)])
    assert stored_days(live) == list(range(5))


def test_a_small_apps_events_expire_twenty_slates_late():
    live = Reranker(Probe(days=10))
    for day in range(60):
        live.record(traffic([day], users=4))
    assert stored_days(live) == list(range(60 - 10 - 1 - 20 // 4, 60))


def test_a_history_too_small_to_set_the_clock_survives_too():
    live = Reranker(Probe(days=2), history=traffic([0, 30], users=2))
    live.record(traffic([400], users=100))
    assert stored_days(live) == [0, 30, 400]


def test_an_ignored_event_changes_nothing(place):
    with Reranker(Probe(days=2), place, history=traffic([50])) as live:
        before = contents(live.store)
        assert live.record([event("i0", 0, category="new", gender="f")]).ignored == 1
        assert contents(live.store) == before


@shared_places
def test_a_longer_retention_brings_a_log_back_and_counts_it_once(place, tmp_path):
    probe, events, items = Probe("category", days=2), traffic(range(12), category="c"), ["i0", "i1", "i2"]
    frame(events[:200]).write_csv(tmp_path / "log.csv")
    with Reranker(probe, place, history=tmp_path / "log.csv") as live:
        live.record(events[200:])
        assert stored_days(live) == [8, 9, 10, 11]
        assert online(live, "u", items, 12 * DAY) == offline(probe, events, "u", items, 12 * DAY)
        assert live.rank("u", items, timestamp=START).missing == ["expired events"]
    with Reranker(probe, place, history=tmp_path / "log.csv", keep_days=100) as live:
        assert len(stored_frame(live.store)) == len(events)
        for day in (1, 5, 9):
            assert online(live, "u", items, day * DAY) == offline(probe, events, "u", items, day * DAY)


def test_expiry_removes_users_with_the_attributes_of_their_events_but_not_those_that_were_put(tmp_path):
    with Reranker(Probe("gender", days=2), tmp_path / "s.db") as live:
        live.record(traffic([0], 3000, gender="f"))
        live.put_users([{"user_id": "day0-1", "gender": "m"}])
    size = (tmp_path / "s.db").stat().st_size
    with Reranker(Probe("gender", days=2), tmp_path / "s.db") as live:
        live.record(traffic(range(3, 10), gender="f"))
        assert len(list(live.store.keys(layout.USER))) == 4 * 25 + 1
        missing = [
            live.rank(user, ["a"], timestamp=START + 10 * DAY * MINUTE).missing
            for user in ("day0-0", "day0-1")
        ]
        assert missing == [["gender"], []]
    assert b"day0-" not in (tmp_path / "s.db").read_bytes()
    assert (tmp_path / "s.db").stat().st_size < size / 4


def test_only_keep_days_shortens_the_retention_and_never_below_the_models(tmp_path):
    Reranker(Probe(days=90), tmp_path / "s.db", history=traffic(range(20))).close()
    with pytest.raises(InputError, match="as long as the model"):
        Reranker(Probe(days=5), tmp_path / "s.db", keep_days=2)
    for keep_days, oldest in ((None, 0), (5, 13)):
        with Reranker(Probe(days=5), tmp_path / "s.db", keep_days=keep_days) as live:
            assert stored_days(live)[0] == oldest
