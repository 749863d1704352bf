"""A simulated feed, one visit at a time, for a caller that chooses the lists."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from wearout.data.log import NEVER
from wearout.errors import InputError
from wearout.simulation import behaviour
from wearout.simulation.scenario import build_scenario
from wearout.simulation.sequel import Sequel
from wearout.simulation.settings import FeedSettings
from wearout.simulation.table import ARMS, GENDERS, START, RowTables, impression_id


@dataclass(frozen=True, eq=False)
class Visit:
    """A user waiting for a list. The arrays describe the candidates, the upstream ranker's best first.

    Names and values are those of the log's columns; times are microseconds since 1970.
    """

    user_id: int
    timestamp: int
    impression_id: int
    gender: str
    age: int
    arm: str | None
    item_id: np.ndarray
    category: np.ndarray
    author: np.ndarray
    published: np.ndarray
    upstream_score: np.ndarray
    """What the upstream ranker sorts by, noise included. Only its order has a meaning."""
    base_score: np.ndarray | None
    """The personalised ranker's estimate of the user's interest when rested. None under other rankers."""


@dataclass(frozen=True, eq=False)
class Reaction:
    """What a user did with a list, slot by slot."""

    clicked: np.ndarray
    click_time: np.ndarray
    """Microseconds since 1970, always before the user's next visit; `NEVER` without a click."""
    dwell: np.ndarray
    stays: bool
    """Whether the session goes on."""


class World:
    """Call `next_visit`, then `show`, until no one comes any more.

    It runs a feed from its first day, or the `Sequel` to one. Worlds made from the same give every ranker the
    same users, session times, candidates and luck.
    """

    def __init__(self, feed: FeedSettings | Sequel):
        self._sequel = sequel = feed if isinstance(feed, Sequel) else None
        self._scenario = scenario = feed.scenario if isinstance(feed, Sequel) else build_scenario(feed)
        self.settings = scenario.settings
        self._tables = RowTables(scenario)
        self._category, self._author = (
            self._tables.items[name].to_numpy() for name in ("category", "author")
        )
        if sequel:
            self._clocks = sequel.clocks.copy()
        else:
            self._clocks = np.zeros(len(scenario.users), behaviour.CLOCK)
            behaviour.first_visits(scenario.rules, scenario.users, self._clocks)
        times = self._clocks["time"].tolist()
        self._coming = sorted((time, user) for user, time in enumerate(times) if time != behaviour.GONE)
        self._memories: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._offers: np.ndarray | None = None
        self._rows = bytearray()

    def next_visit(self) -> Visit | None:
        """The earliest visit that has not been shown a list, or None once the feed is over."""
        if not self._coming:
            return None
        (time, user), scenario = self._coming[0], self._scenario
        if user not in self._memories:
            self._memories[user] = self._sequel.memory(user) if self._sequel else scenario.blank_memory()
        offers = scenario.blank_offers()
        count = behaviour.offer_to(
            scenario.rules, scenario.items, scenario.shelves, scenario.strata, scenario.users,
            user, self._clocks, self._memories[user][0], offers,
        )  # fmt: skip
        self._offers = offers = offers[:count]
        person, items = scenario.users[user], offers["item"].copy()
        return Visit(
            user_id=user,
            timestamp=time + START,
            impression_id=impression_id(user, int(self._clocks["visits"][user])),
            gender=GENDERS[person["gender"]],
            age=int(person["age"]),
            arm=ARMS[person["arm"]] if self.settings.arms else None,
            item_id=items,
            category=self._category[items],
            author=self._author[items],
            published=scenario.items["published"][items] + START,
            upstream_score=offers["score"].copy(),
            base_score=offers["base_score"].copy() if self.settings.ranker == "personalised" else None,
        )

    def true_chances(self) -> np.ndarray:
        """The true click probability of each of the waiting visit's candidates, at the top of the list."""
        offers, user = self._on_offer(), self._coming[0][1]
        state = self._clocks[user : user + 1], *self._memories[user]
        return self._react(user, offers, *(part.copy() for part in state))["position_free"]

    def show(self, items: Sequence[int] | np.ndarray) -> Reaction:
        """Show the waiting user some candidates, by id, top first. An empty list ends the session."""
        offers, user = self._on_offer(), self._coming[0][1]
        unused = {item: place for place, item in enumerate(offers["item"].tolist())}
        try:
            slate = offers[[unused.pop(item) for item in items]]
        except KeyError as error:
            raise InputError(
                f"Item {error} is in the list twice, or is not on offer. Choose from the visit's item_id."
            ) from None
        clock = self._clocks[user : user + 1]
        rows = self._react(user, slate, clock, *self._memories[user])
        self._rows += rows.data
        self._offers = None
        if (following := int(clock["time"][0])) == behaviour.GONE:
            heapq.heappop(self._coming)
            del self._memories[user]
        else:
            heapq.heapreplace(self._coming, (following, user))
        clicked = rows["click_delay"] > 0
        click_time = np.where(clicked, rows["time"] + rows["click_delay"] + START, NEVER)
        return Reaction(clicked, click_time, rows["dwell"], stays=bool(clock["depth"][0]))

    def frame(self) -> pl.DataFrame:
        """Everything shown so far, in the columns and the order of `SimulatedFeed.frame`."""
        rows = np.frombuffer(self._rows, behaviour.ROW)
        return self._tables(rows[np.argsort(rows["user"], kind="stable")])

    def _on_offer(self) -> np.ndarray:
        if self._offers is None:
            raise InputError("No user is waiting for a list. Call next_visit first.")
        return self._offers

    def _react(self, user: int, slate: np.ndarray, *state: np.ndarray) -> np.ndarray:
        scenario, rows = self._scenario, np.zeros(len(slate), behaviour.ROW)
        behaviour.show_to(scenario.rules, scenario.items, scenario.users[user:], *state, slate, rows)
        return rows
