"""`ServedModel`: a ranker with a policy, and what the two need from requests and from the store."""

from dataclasses import dataclass
from functools import cached_property

from wearout.data.schema import (
    SCHEMA,
    SIMILAR,
    Kind,
    kinds_of,
)
from wearout.errors import InputError
from wearout.policies.engine import PolicyEngine
from wearout.policies.policy import Policy
from wearout.rankers.base import Ranker
from wearout.serving.state.layout import Needs


@dataclass(frozen=True, eq=False)
class ServedModel:
    """It never changes, so a request that holds one is not disturbed by a new model or policy."""

    ranker: Ranker
    policy: Policy
    given_threshold: float | None = None
    """`--similar-threshold`, which overrules the model's and the policy's."""

    @cached_property
    def engine(self) -> PolicyEngine:
        return PolicyEngine(self.policy)

    @cached_property
    def needs(self) -> Needs:
        ranker, policy = self.ranker, self.policy
        for name in sorted(policy.inputs):
            if ranker.feature_kinds.get(name) == "number":
                raise InputError(
                    f"The policy's {policy.first_use(name)} names '{name}', which the model reads as a "
                    "number. Train with --label-feature in its place, or give the rule a column of labels."
                )
        columns: dict[str, Kind] = {
            **dict.fromkeys(sorted(self.segments - SCHEMA.keys()), "label"),
            **dict.fromkeys(sorted(self.groups - {SIMILAR} if self.clusters_items else self.groups), "group"),
            **dict.fromkeys(sorted(self.outcomes), "outcome"),
            **ranker.feature_kinds,
        }
        return Needs(ranker.memory, columns) | Needs(policy.memory)

    @cached_property
    def groups(self) -> frozenset[str]:
        return self.ranker.groups | self.policy.groups

    @cached_property
    def segments(self) -> frozenset[str]:
        return self.ranker.segments | self.policy.segments

    @cached_property
    def outcomes(self) -> frozenset[str]:
        return self.ranker.outcomes | self.policy.outcomes

    @cached_property
    def clusters_items(self) -> bool:
        """Whether it counts the near-duplicates that embeddings give."""
        if SIMILAR in self.ranker.groups:
            return self.ranker.similar_threshold is not None
        return SIMILAR in self.policy.groups

    @cached_property
    def reads_embeddings(self) -> bool:
        return self.clusters_items or "embedding" in self.ranker.inputs.difference(self.ranker.feature_kinds)

    @cached_property
    def similar_threshold(self) -> float | None:
        """None if the store must choose it."""
        return self.given_threshold or self.ranker.similar_threshold or self.policy.similar_threshold

    @cached_property
    def inputs(self) -> dict[str, Kind]:
        """The columns that each candidate should have, other than those that embeddings give."""
        kinds = kinds_of(tuple(self.needs.extra_columns.items()), *SCHEMA)
        names = sorted(self.ranker.candidate_inputs | self.policy.inputs)
        return {name: kinds[name] for name in names if kinds.get(name, "vector") != "vector"}

    @cached_property
    def past_inputs(self) -> frozenset[str]:
        """The columns that past events should have. Outcomes are not among them, since most have none."""
        names = (self.ranker.history_inputs | self.policy.history_inputs) - self.outcomes
        return names - {SIMILAR} if self.clusters_items else names
