"""Under any sequence of operations, SQLite and Redis hold what a plain model of a store holds."""

import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
import redis
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from tests.serving.conftest import contents
from tests.serving.probe import START, Probe
from wearout import Reranker
from wearout.data.identities import resolve_links
from wearout.data.labels import keys_of
from wearout.data.log import DAY, HOUR, MINUTE, NEVER
from wearout.serving.export import stored_frame
from wearout.serving.state import event_clock, state

USERS, ITEMS, SECOND = "uvw", "abc", MINUTE // 60
MEMORY_DAYS, SPANS = 2, (1440, 90)
SHOWN = ("ignored", "clicked")


class Spy(Probe):
    """Keeps what a ranker is given."""

    outcomes = frozenset({"hide"})

    def score(self, batch):
        self.batch, self.rates = batch, batch.item_rates(self.settings.retention, SPANS)
        return np.zeros(len(batch))


class PlainStore:
    """An event is (user, item, time, kind). Its `impression_id` is its day. A link is a pair of ids."""

    def __init__(self):
        self.events, self.deleted_until, self.ages = set(), defaultdict(int), {}
        self.expired_firsts, self.links = defaultdict(lambda: NEVER), set()

    def person(self, user):
        return resolve_links(self.links).get(user, user)

    def is_deleted(self, event):
        return event[2] <= max(self.deleted_until[event[0]], self.deleted_until[self.person(event[0])])

    def link(self, source, target):
        self.links.add((source, target))
        self.events = {e for e in self.events if not self.is_deleted(e)}

    def age(self, user):
        others = sorted(each for each in USERS if self.person(each) == self.person(user))
        return next((self.ages[each] for each in (self.person(user), *others) if each in self.ages), np.nan)

    def add(self, events, horizon):
        admitted = [e for e in events if e[2] >= horizon and not self.is_deleted(e)]
        self.events.update(admitted)
        return len(events) - len(admitted)

    def load(self, events, horizon):
        self._note_firsts(e for e in events if e[2] < horizon and not self.is_deleted(e))
        self.add(events, horizon)

    def expire(self, horizon):
        self._note_firsts(e for e in self.events if e[2] < horizon)
        self.events = {e for e in self.events if e[2] >= horizon}

    def _note_firsts(self, events):
        for _, item, time, kind in events:
            if kind in SHOWN:
                self.expired_firsts[item] = min(self.expired_firsts[item], time)

    def delete(self, user, now):
        own = {each for each in USERS if self.person(each) == self.person(user)}
        erased = set(own)
        for _ in USERS:
            erased |= {source for source, target in self.links if target in erased}
        events = {e for e in self.events if e[0] in erased}
        until = max(now, *(self.deleted_until[each] for each in erased), *(e[2] for e in events))
        self.events -= events
        for each in erased:
            self.deleted_until[each] = until
            self.ages.pop(each, None)
        self.links = {(s, f"{t} until {until}" if t in own else t) for s, t in self.links if s not in own}

    def rows(self):
        """(person, item, time, click time, shown, hides) once all events have found their impressions."""
        slates, rows = defaultdict(list), []
        for user, item, time, kind in sorted(self.events, key=lambda e: e[2]):
            slates[self.person(user), item, time // DAY].append((time, kind))
        for (user, item, _), events in slates.items():
            click_times, previous = {}, 0
            for time, kind in events:
                if kind in SHOWN:
                    original = time if time - previous > 2 * SECOND else max(click_times)
                    own = time if kind == "clicked" else NEVER
                    click_times[original], previous = min(own, click_times.get(original, NEVER)), time
            hides = Counter()
            for time, kind in {(time, kind) for time, kind in events if kind not in SHOWN}:
                if click_times:
                    shown = max((at for at in click_times if at <= time), default=min(click_times))
                    if kind == "hide":
                        hides[shown] += 1
                    else:
                        click_times[shown] = min(click_times[shown], max(time, shown))
                elif kind == "click":
                    rows.append((user, item, time, time, False, (time, "hide") in events))
            rows += [(user, item, time, click, True, hides[time]) for time, click in click_times.items()]
        return rows


def as_row(event):
    user, item, time, kind = event
    outcome = {"clicked": int(kind == "clicked")} if kind in SHOWN else {"event": kind}
    return {"user_id": user, "item_id": item, "timestamp": time, "impression_id": str(time // DAY)} | outcome


drafts = st.tuples(
    st.sampled_from(USERS),
    st.sampled_from(ITEMS),
    st.sampled_from(
        [0, 0, 0, 0, 0, 0, -1, -1, -3, -9, 1, 30]
    ),  # By how many days the sender's clock is wrong.
    st.sampled_from([0, 1, 2, 70, 130, 131, 600]),
    st.sampled_from([0, 0, 1.5, 3]),
    st.sampled_from(["ignored", "ignored", "clicked", "click", "hide"]),
)


class Stores(RuleBasedStateMachine):
    def __init__(self, url, monkeypatch):
        super().__init__()
        redis.Redis.from_url(url).flushall()
        self.folder = tempfile.TemporaryDirectory()
        self.places, self.history = [Path(self.folder.name) / "s.db", url], Path(self.folder.name) / "log.csv"
        self.plain, self.sent, self.keep_days, self.lives = PlainStore(), [], MEMORY_DAYS, []
        self.today, self.in_history = START // DAY * DAY, None
        monkeypatch.setattr(state, "now", lambda: self.today + HOUR)

    @property
    def horizon(self):
        (horizon,) = {live.state.header.horizon for live in self.lives}
        return horizon

    @initialize()
    def start(self):
        for live in self.lives:
            live.close()
        history = self.history if self.in_history else None
        self.lives = [
            Reranker(
                Spy("age", "hide", days=MEMORY_DAYS),
                place,
                history=history,
                keep_days=self.keep_days,
                expire_on_record=False,
            )
            for place in self.places
        ]

    @rule(days=st.sampled_from([0, 0, 1, 1, 1, 3]), batch=st.lists(drafts, min_size=1, max_size=14))
    def record(self, days, batch):
        self.today += days * DAY
        events = [
            (user, item, self.today + wrong * DAY + minute * MINUTE + round(second * SECOND), kind)
            for user, item, wrong, minute, second, kind in batch
        ]
        # An event that two ids of one person both sent is stored once, and cannot be parted again.
        events = [(user, item, time + USERS.index(user), kind) for user, item, time, kind in events]
        self.sent.append(events)
        self._send(events)

    @rule(days=st.integers(2, 6), item=st.sampled_from(ITEMS), then_expire=st.booleans())
    def let_days_of_steady_traffic_pass(self, days, item, then_expire):
        for _ in range(days):
            self.record(1, [(user, item, 0, 70, 0, "ignored") for user in USERS])
        if then_expire:
            self.expire()

    @rule(which=st.integers(0, 99))
    def retry(self, which):
        if self.sent:
            self._send(self.sent[which % len(self.sent)])

    def _send(self, events):
        ignored = self.plain.add(events, self.horizon)
        for live in self.lives:
            before = contents(live.store) if ignored == len(events) else None
            assert live.record(list(map(as_row, events))).ignored == ignored
            assert before is None or contents(live.store) == before

    @rule(user=st.sampled_from(USERS), age=st.integers(20, 22))
    def put(self, user, age):
        self.plain.ages[user] = age
        for live in self.lives:
            live.put_users([{"user_id": user, "age": age}])

    @rule(anonymous=st.sampled_from(USERS), user=st.sampled_from(USERS))
    def link(self, anonymous, user):
        self.plain.link(anonymous, user)
        for live in self.lives:
            live.record_identities({"anonymous_id": anonymous, "user_id": user})

    @rule(user=st.sampled_from(USERS))
    def delete(self, user):
        self.plain.delete(user, self.today + HOUR)
        for live in self.lives:
            live.delete_user(user)

    @rule()
    def expire(self):
        if self.lives[0].state.header.sweep_due:
            self.plain.expire(self.horizon)
        for live in self.lives:
            live.expire()

    @rule()
    def restart(self):
        before = [contents(live.store) for live in self.lives]
        self.start()
        assert [contents(live.store) for live in self.lives] == before

    @rule(keep_days=st.sampled_from([MEMORY_DAYS, 5, 60]))
    def reload(self, keep_days):
        # The file has whole seconds only, so that it holds no near copies that reading would merge.
        events = {e for batch in self.sent for e in batch if e[3] in SHOWN and e[2] % MINUTE < SECOND}
        is_new = (events, keep_days) != (self.in_history, self.keep_days)
        self.keep_days, self.in_history = keep_days, events
        if events:
            pl.DataFrame(list(map(as_row, sorted(events)))).write_csv(self.history)
        horizons = []
        with self._noting_horizons(horizons):
            self.start()
        if is_new and events:
            self.plain.load(events, horizons[0])

    def _noting_horizons(self, horizons):
        """A load may move the clock before or after it stores events. This notes the horizon in between."""
        original = state.State._add

        def add(own, *arguments, **keywords):
            horizons.append(own.header.horizon)
            return original(own, *arguments, **keywords)

        return patch.object(state.State, "_add", add)

    @invariant()
    def expiry_never_reaches_what_the_newest_traffic_needs(self):
        assert (
            self.horizon
            <= max((e[2] for batch in self.sent for e in batch), default=0) - self.keep_days * DAY
        )

    @invariant()
    def rankers_see_the_plain_state(self):
        now, rows = self.today + 131 * MINUTE, self.plain.rows()
        first_shown = [
            min([self.plain.expired_firsts[item], *(row[2] for row in rows if row[1] == item and row[4])])
            for item in ITEMS
        ]
        rows = [row for row in rows if row[2] >= self.horizon]
        counts = [
            [
                [sum(row[1] == item and row[4] and start <= row[at] < now for row in rows) for at in (2, 3)]
                for start in (now - MEMORY_DAYS * DAY, *(now - span * MINUTE for span in SPANS))
            ]
            for item in ITEMS
        ]
        in_reach = range(now - MEMORY_DAYS * DAY, now)
        for live in self.lives:
            for user in USERS:
                assert not live.rank(user, list(ITEMS), timestamp=now).degraded
                past, rates = live.ranker.batch.past, live.ranker.rates
                seen = list(
                    zip(
                        *(
                            c.tolist()
                            for c in (
                                past.time,
                                past.item,
                                past.click_time,
                                past.shown,
                                past.outcomes["hide"],
                            )
                        ),
                        strict=True,
                    )
                )
                own = [
                    (row[2], keys_of([row[1]]).item(), *row[3:])
                    for row in rows
                    if row[0] == self.plain.person(user)
                ]
                assert [row for row in seen if row[0] in in_reach] == sorted(
                    row for row in own if row[0] in in_reach
                )
                np.testing.assert_equal(live.ranker.batch.candidates.age[0], self.plain.age(user))
            assert rates.tallies[:, :, :2].tolist() == counts
            assert rates.first_shown.tolist() == first_shown

    def teardown(self):
        try:
            expected = sorted(row[:5] for row in self.plain.rows() if row[2] >= self.horizon)
            for live in self.lives if expected else ():
                frame = stored_frame(live.store).with_columns(pl.col("timestamp", "click_time").to_physical())
                columns = ("user_id", "item_id", "timestamp", pl.col("click_time").fill_null(NEVER), "shown")
                events = frame.filter(pl.col("shown") | (pl.col("clicked") == 1))
                assert sorted(events.select(columns).rows()) == expected
        finally:
            for live in self.lives:
                live.close()
            self.folder.cleanup()


def test_both_stores_equal_a_plain_model(redis_server, small_pages, monkeypatch):
    monkeypatch.setattr(event_clock, "QUORUM", 3)
    monkeypatch.setattr(state, "QUORUM", 3)
    url = f"{redis_server.url}?socket_timeout=120"
    run_state_machine_as_test(
        seed(1)(lambda: Stores(url, monkeypatch)),
        settings=settings(
            max_examples=15,
            stateful_step_count=40,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
