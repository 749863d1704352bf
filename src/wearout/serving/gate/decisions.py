"""The store's record of accepted and refused models. All workers share it, and it outlives restarts."""

from collections.abc import Collection
from contextlib import suppress

import msgspec

from wearout.serving.reranker import Reranker
from wearout.serving.stores.base import StoreUnavailable

_NAME = "model-decisions"
_KEPT_OF_EACH_KIND = 16


class ModelDecision(msgspec.Struct, frozen=True):
    """Whether one model may replace another."""

    model_id: str
    against: str | None
    """The id of the model that was being served, if there was one."""
    refusal: str | None = None
    """Why the model was refused; None if it was accepted."""


class ModelDecisions:
    """The decisions that a store held when this was created, oldest first. Each scope has its own."""

    def __init__(self, live: Reranker, scope: str | None = None):
        self._live, self._name = live, _NAME if scope is None else f"{_NAME}/{scope}"
        self._decisions = _decode(live.shared_value(self._name))

    def last_accepted(self, among: Collection[str | None]) -> str | None:
        """The id of the model that was accepted most recently, among some ids."""
        accepted = (each.model_id for each in reversed(self._decisions) if each.refusal is None)
        return next((model_id for model_id in accepted if model_id in among), None)

    def last_about(self, model_id: str) -> ModelDecision | None:
        return _last_about(self._decisions, model_id)

    def record(self, decision: ModelDecision, *, overrule: bool) -> ModelDecision:
        """Record a decision, and return the one that counts.

        Unless `overrule` is set, another worker's decision about the same two models comes first. If the
        store refuses the write, the decision counts for this worker alone.
        """

        def append(stored: bytes | None) -> bytes:
            decisions, counting = _decode(stored), decision
            earlier = _last_about(decisions, decision.model_id)
            if earlier and earlier.against == decision.against and not overrule:
                counting = earlier
            decisions = [*(each for each in decisions if each != counting), counting]
            # A long run of refusals must not push out the record of the model that is being served.
            accepted = [each for each in decisions if each.refusal is None][-_KEPT_OF_EACH_KIND:]
            refused = [each for each in decisions if each.refusal is not None][-_KEPT_OF_EACH_KIND:]
            return msgspec.json.encode([each for each in decisions if each in accepted or each in refused])

        with suppress(StoreUnavailable):
            self._decisions = _decode(self._live.update_shared_value(self._name, append))
            return self._decisions[-1]
        return decision


def _last_about(decisions: list[ModelDecision], model_id: str) -> ModelDecision | None:
    return next((each for each in reversed(decisions) if each.model_id == model_id), None)


def _decode(stored: bytes | None) -> list[ModelDecision]:
    return msgspec.json.decode(stored or b"[]", type=list[ModelDecision])
