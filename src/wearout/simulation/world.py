"""A simulated feed, one visit at a time, for a caller that chooses the slates."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from wearout.data.log import NEVER
from wearout.errors import InputError
from wearout.simulation.model import kernels, records
from wearout.simulation.model.population import COUNTRIES
from wearout.simulation.scenario import build_scenario
from wearout.simulation.sequel import Sequel
from wearout.simulation.settings import FeedSettings
from wearout.simulation.table import (
    APP_TRUTH,
    ARMS,
    GENDERS,
    OUTCOMES,
    START,
    TRUTH,
    LogTables,
    impression_id,
)


@dataclass(frozen=True, eq=False)
class Visit:
    """A user waiting for a slate. The arrays describe the candidates, the upstream ranker's best first.

    Names and values are those of the log's columns; times are microseconds since 1970.
    """

    user_id: int
    timestamp: int
    impression_id: int
    surface: str
    slots: int
    """How many items the surface has room for."""
    gender: str
    age: int
    country: str | None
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
    """What a user did with a slate, slot by slot."""

    clicked: np.ndarray
    click_time: np.ndarray
    """Microseconds since 1970, always before the user's next visit; `NEVER` without a click."""
    dwell: np.ndarray
    stays: bool
    """Whether the session goes on."""
    viewed: np.ndarray
    """False for the slots that the user never scrolled to."""
    outcomes: dict[str, np.ndarray]
    """In the `app` scenario: `revenue`, `hide` and `unsubscribe`."""


class World:
    """Call `next_visit`, then `show`, until no one comes any more.

    It runs a feed from its first day, or the `Sequel` to one. Worlds made from the same one give every ranker
    the same users, session times, candidates and luck.
    """

    def __init__(self, feed: FeedSettings | Sequel):
        self._sequel = sequel = feed if isinstance(feed, Sequel) else None
        self._scenario = scenario = feed.scenario if isinstance(feed, Sequel) else build_scenario(feed)
        self.settings = scenario.settings
        self._tables = LogTables(scenario)
        self._category = self._tables.item_columns["category"].to_numpy()
        self._author = self._tables.item_columns["author"].to_numpy()
        if sequel:
            self._states = sequel.states.copy()
        else:
            self._states = np.zeros(len(scenario.users), records.USER_STATE)
            kernels.schedule_first_visits(scenario.parameters, scenario.users, self._states)
        times = self._states["time"].tolist()
        self._queue = sorted((time, user) for user, time in enumerate(times) if time != records.NONE)
        self._memories: dict[int, np.ndarray] = {}
        self._candidates: np.ndarray | None = None
        self._rows = bytearray()

    def items(self) -> pl.DataFrame:
        """Every item that can be a candidate, with its attributes, as in `SimulatedFeed.items`."""
        return self._tables.items()

    def next_visit(self) -> Visit | None:
        """The earliest visit that has not been shown a slate, or None once the feed is over."""
        if not self._queue:
            return None
        (time, user), scenario = self._queue[0], self._scenario
        if user not in self._memories:
            self._memories[user] = (
                self._sequel.memories[user].copy() if self._sequel else scenario.blank_memory()
            )
        candidates = scenario.blank_candidates()
        count = kernels.retrieve_for(
            scenario.parameters, scenario.items, scenario.stock, scenario.strata, scenario.users,
            user, self._states, self._memories[user], candidates,
        )  # fmt: skip
        self._candidates = candidates = candidates[:count]
        person, state, items = scenario.users[user], self._states[user], candidates["item"].copy()
        return Visit(
            user_id=user,
            timestamp=time + START,
            impression_id=impression_id(user, int(state["visits"])),
            surface=records.SURFACES[state["surface"]],
            slots=int(scenario.parameters["slate_length"][0, state["surface"]]),
            gender=GENDERS[person["gender"]],
            age=int(person["age"]),
            country=COUNTRIES[person["country"]] if self.settings.is_app else None,
            arm=ARMS[person["arm"]] if self.settings.arms else None,
            item_id=items,
            category=self._category[items],
            author=self._author[items],
            published=scenario.items["published"][items] + START,
            upstream_score=candidates["score"].copy(),
            base_score=candidates["base_score"].copy() if self.settings.ranker == "personalised" else None,
        )

    def true_chances(self) -> np.ndarray:
        """The true click probability of each of the waiting visit's candidates, at the top of the slate."""
        return self._rehearsal()["position_free"]

    def true_fatigue(self) -> np.ndarray:
        """What the waiting user's exposure to all keys multiplies each candidate's click probability by."""
        rows = self._rehearsal()
        return np.prod([rows[name] for name in (*TRUTH, *APP_TRUTH) if name.endswith("_fatigue")], axis=0)

    def show(self, items: Sequence[int] | np.ndarray) -> Reaction:
        """Show the waiting user some candidates, by id, top first. An empty home slate ends the session."""
        candidates, user = self._waiting_candidates(), self._queue[0][1]
        unused = {item: place for place, item in enumerate(candidates["item"].tolist())}
        try:
            slate = candidates[[unused.pop(item) for item in items]]
        except KeyError as error:
            raise InputError(
                f"Item {error} is in the list twice, or is not on offer. Choose from the visit's item_id."
            ) from None
        state = self._states[user : user + 1]
        rows = self._respond(user, slate, state, self._memories[user])
        self._rows += rows.data
        self._candidates = None
        if (following := int(state["time"][0])) == records.NONE:
            heapq.heappop(self._queue)
            del self._memories[user]
        else:
            heapq.heapreplace(self._queue, (following, user))
        clicked = rows["click_delay"] > 0
        return Reaction(
            clicked=clicked,
            click_time=np.where(clicked, rows["time"] + rows["click_delay"] + START, NEVER),
            dwell=rows["dwell"],
            stays=bool(state["depth"][0]),
            viewed=rows["viewed"],
            outcomes={name: rows[name] for name in OUTCOMES} if self.settings.is_app else {},
        )

    def frame(self) -> pl.DataFrame:
        """Everything shown so far, in the columns and the order of `SimulatedFeed.frame`."""
        rows = np.frombuffer(self._rows, records.ROW)
        return self._tables.frame(rows[np.argsort(rows["user"], kind="stable")])

    def _rehearsal(self) -> np.ndarray:
        """The rows that showing every candidate would give. The user is left as they were."""
        candidates, user = self._waiting_candidates(), self._queue[0][1]
        state, memory = self._states[user : user + 1].copy(), self._memories[user].copy()
        return self._respond(user, candidates, state, memory)

    def _waiting_candidates(self) -> np.ndarray:
        if self._candidates is None:
            raise InputError("No user is waiting for a list. Call next_visit first.")
        return self._candidates

    def _respond(self, user: int, slate: np.ndarray, state: np.ndarray, memory: np.ndarray) -> np.ndarray:
        scenario, rows = self._scenario, np.zeros(len(slate), records.ROW)
        kernels.show_to(
            scenario.parameters, scenario.items, scenario.users[user:], state, memory, slate, rows
        )
        return rows
