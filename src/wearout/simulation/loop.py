"""The closed loop: a ranker chooses each slate, and learns what the user did with it."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import polars as pl

from wearout.data.log import DAY, MINUTE, NEVER
from wearout.errors import InputError
from wearout.policies.policy import Policy, as_policy
from wearout.rankers.base import Settings
from wearout.rankers.rules.simple import BaseScore
from wearout.runtime.progress import task
from wearout.serving.reranker import Reranker
from wearout.simulation.sequel import Sequel
from wearout.simulation.settings import FeedSettings
from wearout.simulation.table import OUTCOMES, START, LogTables
from wearout.simulation.world import Reaction, Visit, World

UPSTREAM, ORACLE = BaseScore.name, "oracle"
EVENT_DELAY = 10 * MINUTE
"""Events reach the store in batches: after this long at most, and always before their user's next visit."""

_OF_USERS = ("gender", "age", "country")


@dataclass(frozen=True, eq=False)
class Arm:
    """One way of choosing the slates in a trial.

    Attributes:
        model: What a `Reranker` takes. "upstream" is the feed's own order, and "oracle" sorts by the true
            chances of a click. A function of the `World` and the `Visit` gives the candidates' scores itself.
        policy: The rules to apply, or the path of their file.
    """

    model: Any = UPSTREAM
    policy: Policy = field(default_factory=Policy)

    def __post_init__(self) -> None:
        object.__setattr__(self, "policy", as_policy(self.policy))

    def opened(self, settings: FeedSettings, name: str) -> "Arm":
        """With its model loaded, once it is clear that this feed has all that the arm reads."""
        columns = _columns_of(settings)
        if lacking := (self.policy.inputs | self.policy.outcomes) - columns:
            raise InputError(
                f"In the arm '{name}', {self.policy.first_use(min(lacking))} names '{min(lacking)}'. "
                f"This feed has: {', '.join(sorted(columns))}."
                + ("" if settings.is_app else " --set scenario=app has more.")
            )
        if self.is_given_order:
            return self
        ranker = Reranker(self.model).ranker
        if "position" in ranker.candidate_inputs:
            raise InputError(f"The arm '{name}' only repeats a logged order. Use '{UPSTREAM}' in its place.")
        if lacking := (ranker.candidate_inputs | ranker.outcomes) - columns:
            remedy = "Add --set ranker=personalised, or train" if "base_score" in lacking else "Train"
            raise InputError(
                f"The arm '{name}' needs '{min(lacking)}', which this feed does not have. {remedy} the model "
                "on the log that 'wearout simulate' writes with the same settings."
            )
        return Arm(ranker, self.policy)

    @property
    def is_given_order(self) -> bool:
        """Whether the scores come from the simulator or a function, and not from a model."""
        return callable(self.model) or (isinstance(self.model, str) and self.model in (UPSTREAM, ORACLE))


def play(sequel: Sequel, arm: Arm, name: str = "arm", event_delay: int = EVENT_DELAY) -> pl.DataFrame:
    """What all of the sequel's users do under one arm, in the columns of `SimulatedFeed.frame`."""
    settings, world = sequel.scenario.settings, World(sequel)
    arm, now = arm.opened(settings, name), START + settings.days * DAY
    with task(f"Running the arm '{name}'", sequel.days * DAY) as advance:
        needs_reranker = not arm.is_given_order or arm.policy != Policy()
        client = _RerankerClient(sequel, arm, event_delay) if needs_reranker else None
        while visit := world.next_visit():
            scores = _given_scores(arm, world, visit)
            if client:
                items = client.choose(visit, scores)
                client.report(visit, items, world.show(items))
            else:
                assert scores is not None
                world.show(visit.item_id[np.argsort(-scores, kind="stable")[: visit.slots]])
            advance(visit.timestamp - now)
            now = visit.timestamp
    return world.frame()


def _given_scores(arm: Arm, world: World, visit: Visit) -> np.ndarray | None:
    """What the arm's candidates have as their `base_score`."""
    if not arm.is_given_order:
        return visit.base_score
    if callable(arm.model):
        return np.asarray(arm.model(world, visit))
    return world.true_chances() if arm.model == ORACLE else np.exp(visit.upstream_score)


def _columns_of(settings: FeedSettings) -> set[str]:
    """The columns that a feed can give to a model or a rule."""
    columns = {"category", "author", "published", "gender", "age"}
    if settings.ranker == "personalised":
        columns.add("base_score")
    if settings.is_app:
        columns |= {"surface", "kind", "country", "tags", "similar", "embedding", *OUTCOMES}
    return columns


class _RerankerClient:
    """A feed's calls to its own `Reranker`, whose store starts with the earlier log and the catalogue."""

    def __init__(self, sequel: Sequel, arm: Arm, event_delay: int):
        ranker = BaseScore(Settings()) if arm.is_given_order else arm.model
        tables, is_app = LogTables(sequel.scenario), sequel.scenario.settings.is_app
        inputs = {*ranker.inputs, *arm.policy.inputs, *arm.policy.outcomes}
        inputs |= {"embedding"} if "similar" in inputs else set()
        self._delay, self._needs_score = event_delay, "base_score" in inputs
        self._of_visit = [name for name in (*_OF_USERS, "surface") if name in inputs]
        self._outcomes = [name for name in OUTCOMES if name in inputs]
        self._events: list[dict[str, Any]] = []
        self._waiting: set[int] = set()

        items = tables.items()
        logged = ["user_id", "item_id", "timestamp", "position", "clicked", "click_time"]
        logged += [*self._of_visit, *self._outcomes, *(["viewed"] if is_app else [])]
        self._live = Reranker(ranker, policy=arm.policy, expire_on_record=False)
        if attributes := sorted(inputs.intersection(items.columns)):
            self._live.put_items(items.select("item_id", *attributes))
        if is_app:
            self._live.record_identities(tables.identities())
        self._live.record(sequel.earlier.select(logged))

    def choose(self, visit: Visit, base_score: np.ndarray | None) -> list[int]:
        """The slate for a visit. It is empty if the rules say to send nothing."""
        is_due = self._events and visit.timestamp - self._events[0]["timestamp"] >= self._delay
        if is_due or visit.user_id in self._waiting:
            self._live.take("events", msgspec.json.encode({"events": self._events}))
            self._events, self._waiting = [], set()
        candidates = [{"item_id": item} for item in visit.item_id.tolist()]
        if base_score is not None and self._needs_score:
            for candidate, score in zip(candidates, base_score.tolist(), strict=True):
                candidate["base_score"] = score
        request = self._about(visit) | {"k": visit.slots, "candidates": candidates}
        return [int(ranked.item_id) for ranked in self._live.answer(msgspec.json.encode(request))]

    def report(self, visit: Visit, items: list[int], reaction: Reaction) -> None:
        """Queue the events of a slate."""
        columns = {
            "item_id": items,
            "position": range(1, len(items) + 1),
            "clicked": reaction.clicked.tolist(),
            "click_time": [None if time == NEVER else time for time in reaction.click_time.tolist()],
            "viewed": reaction.viewed.tolist(),
            **{name: reaction.outcomes[name].tolist() for name in self._outcomes},
        }
        about = self._about(visit)
        for row in zip(*columns.values(), strict=True):
            self._events.append(about | dict(zip(columns, row, strict=True)))
            self._waiting.add(visit.user_id)

    def _about(self, visit: Visit) -> dict[str, Any]:
        return {name: getattr(visit, name) for name in ("user_id", "timestamp", *self._of_visit)}
