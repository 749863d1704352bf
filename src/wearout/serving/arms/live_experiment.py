"""`LiveExperiment`: a `Reranker` that ranks each user with the model and the policy of their arm."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from wearout.data.log import DAY
from wearout.errors import InputError
from wearout.io.options import ReadKeywords, ReadOptions
from wearout.io.read import read_options
from wearout.policies.policy import Policy, as_policy
from wearout.policies.policy_file import PolicyFile
from wearout.rankers.base import Ranker
from wearout.runtime.keywords import documents_keywords
from wearout.serving.arms.arm import ServedArm, arm_error, checked_arms
from wearout.serving.arms.assigner import ArmAssigner
from wearout.serving.ingest import RankRequest
from wearout.serving.live_store import LiveStore
from wearout.serving.messages import Ranking
from wearout.serving.reranker import Reranker, open_ranker
from wearout.serving.state.layout import Needs
from wearout.serving.stores import MEMORY
from wearout.serving.stores.base import Store, StoreUnavailable

KEEP_DAYS = 90
"""How long a store keeps events by default: the four weeks before a test, and two months of the test."""


class LiveExperiment(Reranker):
    """A `Reranker` with several arms, each with its own model and policy, on one store.

    A user is assigned to an arm at their first rank, and keeps it. Each ranking names its `arm` and `model`.
    `abtest` reads the assignments and the events from the store.

    Attributes:
        arms: Each arm's own `Reranker`, by name. Call its `use` or `use_policy` to change the arm.
        shares: Each arm's share of new users. They add up to 1.
    """

    @documents_keywords(ReadOptions)
    def __init__(
        self,
        arms: Iterable[ServedArm | Mapping[str, Any]],
        store: str | Path | Store = MEMORY,
        *,
        experiment: str = "",
        history: Any = None,
        keep_days: float | None = None,
        expire_on_record: bool = True,
        save_on_rank: bool = True,
        memory: int | str | None = None,
        spill_dir: str | Path | None = None,
        reading: ReadOptions | None = None,
        **options: Unpack[ReadKeywords],
    ):
        """Open the arms' models and a store, and load the history and tables that the store lacks.

        Args:
            arms: `ServedArm`s, or mappings with the same `name`, `share`, `model` and `policy`.
            store: An SQLite file, a Redis or Valkey URL, or `":memory:"`.
            experiment: The experiment's name. Under a new name, all users are assigned afresh.
            history: Events to load first, as for a `Reranker`.
            keep_days: How long the store keeps events. By default 90 days, or longer if an arm needs it.
            expire_on_record: Whether `record` removes expired events when that is due.
            save_on_rank: Whether a user's first rank waits until the store has their assignment. Otherwise
                call `save_assignments` yourself.
            memory: The memory to stay within while a log is loaded, such as `"2GB"`.
            spill_dir: Where a log that exceeds the memory is kept meanwhile.
            reading: The keywords below as one object. They override it.

        Raises:
            InputError: If an arm, the store, an option or a file cannot be used.
        """
        checked = list(map(_opened, checked_arms(arms)))
        reading = read_options(reading, dict(options))
        self.shares = {arm.name: arm.share or 0.0 for arm in checked}
        self._save_on_rank = save_on_rank
        live = LiveStore(store, reading, keep_days, lambda: [arm._served for arm in self.arms.values()])
        with live.closing_on_error():
            self.arms: dict[str, Reranker] = {arm.name: _arm_reranker(arm, live) for arm in checked}
            super().__init__(
                checked[0].model,
                live,
                expire_on_record=expire_on_record,
                memory=memory,
                spill_dir=spill_dir,
                reading=reading,
            )
            if keep_days is None and len(checked) > 1:
                self.state.require(Needs(KEEP_DAYS * DAY))
            self._start(history)
            self._assigner = ArmAssigner(self.store, experiment, self.shares)

    def __repr__(self) -> str:
        return f"<LiveExperiment: {', '.join(map(repr, self.arms))}, with the store {self.store.name}>"

    @property
    def ranker(self) -> Ranker:
        """The first arm's model."""
        return next(iter(self.arms.values())).ranker

    @property
    def has_unsaved_assignments(self) -> bool:
        """Whether `save_assignments` has anything to do."""
        return self._assigner.has_unsaved

    def answer_request(self, request: RankRequest) -> Ranking:
        """`answer`, for a request that has been parsed."""
        arm = self.arms[self._assigner.assign(request.user, request.time)]
        ranking = arm.answer_request(request)
        if self._save_on_rank and self._assigner.has_unsaved and not ranking.degraded:
            with suppress(StoreUnavailable):  # A later rank, or `close`, tries again.
                self._assigner.save()
        return ranking

    def save_assignments(self) -> None:
        """Record the assignments that the store does not have yet.

        Raises:
            StoreUnavailable: If the store is down. They are kept for the next call.
        """
        self._assigner.save()

    def use(self, model: Any, check: Callable[[Ranker, Ranker], None] | None = None) -> None:
        """Refused, because each arm has its own model: call `arms[name].use`."""
        raise InputError("Each arm has its own model. Change one with arms[name].use(model).")

    def use_policy(self, policy: Policy) -> None:
        """Refused, because each arm has its own policy: call `arms[name].use_policy`."""
        raise InputError("Each arm has its own policy. Change one with arms[name].use_policy(policy).")

    def check_policy(self) -> None:
        """Take up any edit of an arm's policy file. `rank` and `answer` do this too."""
        for arm in self.arms.values():
            arm.check_policy()

    def warm_up(self) -> None:
        """Compile what each arm needs and read the store's log, so that no request waits for that."""
        for arm in self.arms.values():
            arm.warm_up()

    def close(self) -> None:
        """Record the last assignments, and close the store."""
        self._assigner.close()
        super().close()


def _arm_reranker(arm: ServedArm, live: LiveStore) -> Reranker:
    try:
        reranker = Reranker(arm.model, live, arm.policy, reading=live.reading)
    except InputError as error:
        raise arm_error(arm.name, "model and policy", error) from None
    reranker.arm = arm.name
    return reranker


def _opened(arm: ServedArm) -> ServedArm:
    """The arm with its model loaded and its policy checked, before any store is made."""
    try:
        arm.policy.load() if isinstance(arm.policy, PolicyFile) else as_policy(arm.policy)
    except InputError as error:
        raise arm_error(arm.name, "policy", error) from None
    try:
        return replace(arm, model=open_ranker(arm.model))
    except InputError as error:
        raise arm_error(arm.name, "model", error) from None
