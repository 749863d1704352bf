"""What the policy search finds. The fields are the keys under `policy` in `diagnosis.json`.

A change is relative to production, in the week after the log: 0.1 means 10% more.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from wearout.metrics.intervals import Estimate
from wearout.policies.policy import Policy
from wearout.policies.rule import Rule


@dataclass(frozen=True)
class RuleFields:
    """A rule, with the fields and the spelling of a policy file."""

    by: str
    max: int
    per: str
    where: dict[str, list[str]]
    count: dict[str, list[str]]
    action: Literal["demote", "drop"]
    on_outage: Literal["allow", "drop"]

    @staticmethod
    def fields_of(rule: Rule) -> dict[str, Any]:
        """The keywords that describe a rule which has no name and counts impressions."""
        defaults: dict[str, Any] = {
            "where": {},
            "count": {},
            "action": rule.action,
            "on_outage": rule.on_outage,
        }
        return defaults | rule.as_table()

    @property
    def rule(self) -> Rule:
        return Rule(**{name: getattr(self, name) for name in RuleFields.__dataclass_fields__})


@dataclass(frozen=True)
class SuggestedRule(RuleFields):
    """A rule of the suggested policy, and what it adds to the policy's other rules."""

    impressions_held: float
    """The share of logged impressions that it holds and the other rules do not."""
    impressions_change: float
    """A demoted item is replaced, so this comes from dropped items and from longer sessions."""
    expected_change: Estimate
    """In clicks."""
    outcome_changes: dict[str, Estimate]
    """For outcomes that do not follow a click, such as hides, these rest on associations."""
    through_taste: bool
    """Whether part of the gain is taste: production withdraws clicked items, so repeats are disliked."""


@dataclass(frozen=True)
class VolumeLimit(RuleFields):
    """A limit on the messages of one surface, and what it alone would give up and save."""

    messages_held: float
    """The share of the surface's messages that would not be sent."""
    surface_change: float
    """In the surface's own clicks."""
    expected_change: Estimate
    """In all clicks, before any effect on whether users stay."""
    clicks_given_up: float
    """Their number in a week, among all of the log's users."""
    outcome_changes: dict[str, Estimate]
    outcomes_saved: dict[str, float]
    """How much less of each outcome, such as unsubscribes, there would be in a week."""
    users_per_arm: int | None
    """For an experiment to detect a long-run change in clicks as large as `expected_change`, or 1% if
    that is more, with 80% power at the 5% level."""
    experiment_days: float
    """The length of that experiment, which is the log's."""


@dataclass(frozen=True)
class ProductionCap(RuleFields):
    """A cap that production seems to apply already."""

    calendar_day: bool
    """Whether it starts afresh at midnight UTC, where a rule's window slides."""


@dataclass(frozen=True)
class PolicyAdvice:
    """The rules that gain most on top of what production does. There are none if none would help."""

    rules: tuple[SuggestedRule, ...] = ()
    expected_change: Estimate = field(default_factory=lambda: Estimate(0.0, 0.0, 0.0))
    """In clicks, with all the rules. The interval includes the doubt about what would be shown instead."""
    surface_changes: dict[str, float] = field(default_factory=dict)
    """In each surface's clicks."""
    impressions_held: float = 0.0
    outcome_changes: dict[str, Estimate] = field(default_factory=dict)
    users_per_arm: int | None = None
    """For an A/B test as long as the log to detect `expected_change`, with 80% power at the 5% level."""
    session_elasticity: float = 0.0
    """The forecast takes sessions to grow by this many percent when slates are one percent fresher."""
    replacements_measured: bool = False
    """Whether the appeal of the items shown instead is extrapolated from the slates, and not assumed."""
    replayed_days: float = 0.0
    choosing_users: int = 0
    """The users on whom the rules were chosen. None of them is among the `forecast_users`."""
    forecast_users: int = 0
    volume_limits: tuple[VolumeLimit, ...] = ()
    production_caps: tuple[ProductionCap, ...] = ()
    similar_threshold: float | None = None
    """The cosine similarity behind `similar`, if a rule has that key."""

    @property
    def policy(self) -> Policy:
        """The suggested rules, as `Reranker` and `Model.rank` take them."""
        rules = [each.rule for each in self.rules]
        limits_messages = any(rule.on_outage == "drop" for rule in rules)
        return Policy(
            rules=rules, reserve="10m" if limits_messages else None, similar_threshold=self.similar_threshold
        )

    def to_toml(self) -> str:
        """The text of `policy.toml`."""
        note = (
            "Suggested by wearout."
            if self.rules
            else "wearout found no rule that would clearly raise clicks."
        )
        return f"# {note} Apply this file with --policy.\n\n{self.policy.to_toml()}".rstrip() + "\n"
