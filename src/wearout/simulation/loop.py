"""The closed loop: a ranker chooses each slate, and learns what the user did with it."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import polars as pl

from wearout.data.log import DAY, MINUTE
from wearout.errors import InputError
from wearout.io.read import read_history
from wearout.policies.policy import Policy
from wearout.rankers.base import Settings
from wearout.rankers.rules.simple import BaseScore
from wearout.runtime.progress import task
from wearout.serving.reranker import Reranker
from wearout.simulation.sequel import Sequel
from wearout.simulation.settings import FeedSettings
from wearout.simulation.table import START
from wearout.simulation.world import Reaction, Visit, World

UPSTREAM, ORACLE = BaseScore.name, "oracle"
EVENT_DELAY = 10 * MINUTE
"""Events reach the store in batches: after this long at most, and always before their user's next visit."""

_OF_ITEMS, _OF_USERS = ("category", "author", "published"), ("gender", "age")


@dataclass(frozen=True, eq=False)
class Arm:
    """One way of choosing the slates.

    `model` is what a `Reranker` takes. `"upstream"` is the feed's own order, and `"oracle"` sorts by the true
    chances of a click.
    """

    model: Any = UPSTREAM
    policy: Policy = field(default_factory=Policy)

    def opened(self, settings: FeedSettings, name: str) -> "Arm":
        """With its model loaded, once it is clear that this feed has all that the arm reads."""
        columns = {*_OF_ITEMS, *_OF_USERS, *(["base_score"] if settings.ranker == "personalised" else [])}
        if self.policy.inputs - {"category", "author"}:
            raise InputError(
                f"The arm '{name}' can decay by category or author, not '{self.policy.decay_by}'."
            )
        if self.is_given_order:
            return self
        ranker = Reranker(self.model).ranker
        if "position" in ranker.candidate_inputs:
            raise InputError(f"The arm '{name}' only repeats a logged order. Use '{UPSTREAM}' in its place.")
        if lacking := ranker.candidate_inputs - columns:
            remedy = "Add --set ranker=personalised, or train" if "base_score" in lacking else "Train"
            raise InputError(
                f"The arm '{name}' needs '{min(lacking)}', which this feed does not have. {remedy} the model "
                "on the log that 'wearout simulate' writes with the same settings."
            )
        return Arm(ranker, self.policy)

    @property
    def is_given_order(self) -> bool:
        """Whether the scores come from the simulator, and not from a model."""
        return isinstance(self.model, str) and self.model in (UPSTREAM, ORACLE)


def play(sequel: Sequel, arm: Arm, name: str = "arm", event_delay: int = EVENT_DELAY) -> pl.DataFrame:
    """What all of the sequel's users do under one arm, in the columns of `SimulatedFeed.frame`."""
    settings, world = sequel.scenario.settings, World(sequel)
    arm, now = arm.opened(settings, name), START + settings.days * DAY
    with task(f"Running the arm '{name}'", sequel.days * DAY) as advance:
        service = (
            None
            if arm.is_given_order and arm.policy == Policy()
            else _RerankerClient(sequel, arm, event_delay)
        )
        while visit := world.next_visit():
            given = visit.base_score
            if arm.is_given_order:
                given = world.true_chances() if arm.model == ORACLE else np.exp(visit.upstream_score)
            if service:
                items = service.choose(visit, given)
                service.report(visit, items, world.show(items))
            else:
                assert given is not None
                world.show(visit.item_id[np.argsort(-given, kind="stable")[: visit.slots]])
            advance(visit.timestamp - now)
            now = visit.timestamp
    return world.frame()


class _RerankerClient:
    """A feed's calls to its own `Reranker`, whose store starts with the earlier log."""

    def __init__(self, sequel: Sequel, arm: Arm, event_delay: int):
        self._live = Reranker(
            BaseScore(Settings()) if arm.is_given_order else arm.model,
            policy=arm.policy,
            expire_on_record=False,
        )
        self._delay = event_delay
        ranker = self._live.ranker
        self._request_inputs, self._event_inputs = (
            ranker.candidate_inputs | arm.policy.inputs,
            ranker.history_inputs,
        )
        self._candidates: dict[int, dict[str, Any]] = {}
        self._events: list[dict[str, Any]] = []
        self._waiting: set[int] = set()
        columns = {
            "user_id",
            "item_id",
            "timestamp",
            "position",
            "clicked",
            "click_time",
            *self._event_inputs,
        }
        self._live.record(read_history(sequel.earlier.select(sorted(columns)), groups=sorted(ranker.groups)))

    def choose(self, visit: Visit, base_score: np.ndarray | None) -> list[int]:
        if self._events and (
            visit.user_id in self._waiting or visit.timestamp - self._events[0]["timestamp"] >= self._delay
        ):
            self._live.take("events", msgspec.json.encode({"events": self._events}))
            self._events, self._waiting = [], set()
        items = visit.item_id.tolist()
        candidates = [
            self._candidates.get(item) or self._new_candidate(visit, place)
            for place, item in enumerate(items)
        ]
        if base_score is not None and "base_score" in self._request_inputs:
            for candidate, score in zip(candidates, base_score.tolist(), strict=True):
                candidate["base_score"] = score
        request = {"user_id": visit.user_id, "timestamp": visit.timestamp, "k": visit.slots}
        request |= {name: getattr(visit, name) for name in _OF_USERS if name in self._request_inputs}
        ranking = self._live.answer(msgspec.json.encode(request | {"candidates": candidates}))
        return [int(ranked.item_id) for ranked in ranking]

    def report(self, visit: Visit, items: list[int], reaction: Reaction) -> None:
        outcomes = zip(items, reaction.clicked.tolist(), reaction.click_time.tolist(), strict=True)
        labels = self._event_inputs - {"position"}
        self._waiting.add(visit.user_id)
        self._events += (
            {
                "user_id": visit.user_id,
                "item_id": item,
                "timestamp": visit.timestamp,
                "position": position,
                "clicked": clicked,
                "click_time": click_time if clicked else None,
                **{name: self._candidates[item][name] for name in labels},
            }
            for position, (item, clicked, click_time) in enumerate(outcomes, 1)
        )

    def _new_candidate(self, visit: Visit, place: int) -> dict[str, Any]:
        """An item as a candidate, kept since its attributes never change."""
        names = [
            "item_id",
            *(name for name in _OF_ITEMS if name in self._request_inputs | self._event_inputs),
        ]
        candidate = {name: getattr(visit, name).item(place) for name in names}
        self._candidates[candidate["item_id"]] = candidate
        return candidate
