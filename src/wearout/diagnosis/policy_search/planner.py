"""Runs the policy search on a fitted log, and assembles its advice."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from wearout.data.log import DAY, MINUTE
from wearout.data.schema import MESSAGE_SURFACES
from wearout.diagnosis.click_model.effects import RepeatTable
from wearout.diagnosis.click_model.model import FittedLog
from wearout.diagnosis.exposure import ITEM, VOLUME
from wearout.diagnosis.policy_search.candidates import RankedCandidates
from wearout.diagnosis.policy_search.forecast import Forecaster
from wearout.diagnosis.policy_search.production_caps import production_caps
from wearout.diagnosis.policy_search.replay import Replayer
from wearout.diagnosis.policy_search.results import PolicyAdvice, SuggestedRule, VolumeLimit
from wearout.diagnosis.policy_search.sample import ReplaySample
from wearout.diagnosis.policy_search.search import SMALLEST_GAIN, WINDOWS, SearchSpace, choose_rules
from wearout.diagnosis.policy_search.sessions import SessionResponse
from wearout.metrics.intervals import Estimate
from wearout.policies.durations import microseconds
from wearout.policies.rule import Rule
from wearout.runtime.threads import in_threads

_VOLUME_LIMITS = ((3, "1d"), (2, "1d"), (1, "1d"), (3, "7d"), (1, "7d"))
_FEWEST_MESSAGES_HELD = 0.02
_SMALLEST_TESTED_CHANGE = 0.01


def users_per_arm(change: float, user_spread: float) -> int | None:
    """The size of an A/B test that detects a relative change in clicks, with 80% power at the 5% level."""
    return math.ceil(2 * 2.8**2 * user_spread / change**2) if abs(change) > 1e-4 else None


def is_worthwhile(change: Estimate) -> bool:
    """Whether to suggest a change: it should gain, and be at least about four times likelier to than not."""
    return change.low is not None and change.value >= max(SMALLEST_GAIN, -0.75 * change.low)


class PolicySearch:
    """The replays of one log. Use `of` to make it.

    Attributes:
        choosing: Forecasts on the users that rules are chosen on.
        forecasting: Forecasts on the other users.
    """

    def __init__(
        self, fitted: FittedLog, sample: ReplaySample, tiring: Mapping[str, Estimate], user_spread: float
    ):
        self._fitted, self._sample, self._tiring, self._user_spread = fitted, sample, tiring, user_spread
        self._candidates = RankedCandidates.of(sample)
        doubt = self._fatigue_range(
            {key: (rate, fitted.estimates[key].table) for key, rate in tiring.items()}
        )
        self.choosing = self._forecaster(list(tiring), doubt, chooses=True)
        self.forecasting = self._forecaster(list(tiring), doubt, chooses=False)
        both = self.choosing, self.forecasting
        slates = np.concatenate([each.replayer.slates for each in both])
        freshness = np.concatenate([each.log_freshness(each.logged) for each in both])
        self.choosing.sessions = self.forecasting.sessions = SessionResponse.of(sample, slates, freshness)

    @classmethod
    def of(
        cls, fitted: FittedLog, tiring: Mapping[str, Estimate], user_spread: float
    ) -> "PolicySearch | None":
        """Prepare the replays. Returns None if the log has too few users to split.

        Args:
            fitted: The click model and its rows.
            tiring: The pooled rate of each key, other than volume, whose fatigue the replays should follow.
            user_spread: The squared coefficient of variation of the users' clicks, which sizes A/B tests.
        """
        groups = [key.name for key in fitted.model.plan.keys if key.name in {*tiring, "similar"} - {ITEM}]
        sample = ReplaySample.of(fitted, [ITEM, *groups])
        if sample is None or not 0 < sample.choosing_users < sample.users:
            return None
        return cls(fitted, sample, tiring, user_spread)

    def advice(self, keys: Sequence[str], volume_rates: Mapping[int, Estimate]) -> PolicyAdvice:
        """Search for rules by `keys`, and weigh limits on sent messages.

        `volume_rates` has the pooled rate of volume on each surface that has one, by the surface's index.
        """
        sample, forecaster, sent = self._sample, self.forecasting, self._sent_surfaces()
        with_volume = self._volume_forecaster(sent, volume_rates)
        limits = list(self._volume_limits(with_volume, sent))
        advice = PolicyAdvice(
            session_elasticity=forecaster.sessions.elasticity,
            replacements_measured=forecaster.valuation.measured,
            replayed_days=sample.days,
            choosing_users=sample.choosing_users,
            forecast_users=sample.users - sample.choosing_users,
            volume_limits=tuple(limits),
            production_caps=tuple(production_caps(sample, sent)),
        )
        space = self._space(keys)
        rules = choose_rules(space, self.choosing.gain) if space.windows else []
        # A limit that gains clicks at once is rare, so it must do so beyond doubt.
        if gaining := [each for each in limits if each.expected_change.above(SMALLEST_GAIN)]:
            rules.append(max(gaining, key=lambda each: each.expected_change.value).rule)
            forecaster = with_volume
        if not rules:
            return advice
        replayed = forecaster.replayer.replay(rules)
        whole = forecaster.forecast(replayed)
        if not is_worthwhile(whole.clicks):
            return advice

        def suggested(rule: Rule) -> SuggestedRule:
            others = [each for each in rules if each is not rule]
            own = forecaster.forecast(replayed, forecaster.replayer.replay(others)) if others else whole
            return SuggestedRule(
                **SuggestedRule.fields_of(rule),
                impressions_held=float(own.held.mean()),
                impressions_change=own.impressions,
                expected_change=own.clicks,
                outcome_changes=own.outcomes,
                through_taste=rule.by != VOLUME
                and self._fitted.estimates[ITEM].taste_if_withdrawn is not None,
            )

        surfaces = sample.plan.segments.reported().get("surface", ())
        return replace(
            advice,
            rules=tuple(map(suggested, rules)),
            expected_change=whole.clicks,
            surface_changes=dict(zip(surfaces, whole.clicks_by_surface.tolist(), strict=False)),
            impressions_held=float(whole.held.mean()),
            outcome_changes=whole.outcomes,
            users_per_arm=users_per_arm(whole.clicks.value, self._user_spread),
        )

    def _forecaster(self, keys: Sequence[str], doubt: tuple[float, float], *, chooses: bool) -> Forecaster:
        sample, adjustments = self._sample, self._fitted.adjustments
        users = range(sample.choosing_users) if chooses else range(sample.choosing_users, sample.users)
        return Forecaster(
            Replayer(sample, self._candidates, self._fitted.model, keys, users),
            adjustments["position"][..., 0].ravel() if "position" in adjustments else None,
            doubt,
            knows_taste="base_score" in adjustments,
            observed=not chooses,
        )

    def _volume_forecaster(self, sent: np.ndarray, rates: Mapping[int, Estimate]) -> Forecaster:
        """A forecaster that follows volume too, which only rules that drop messages can change."""
        measured = [surface for surface in rates if sent[surface]]
        if not measured:
            return self.forecasting
        table = self._fitted.estimates[VOLUME].table
        surface = max(measured, key=lambda each: table.clicks[table.surface == each].sum())
        doubt = self._fatigue_range({VOLUME: (rates[surface], table.take(table.surface == surface))})
        forecaster = self._forecaster([*self._tiring, VOLUME], doubt, chooses=False)
        forecaster.sessions = self.forecasting.sessions
        return forecaster

    def _fatigue_range(self, repeats: Mapping[str, tuple[Estimate, RepeatTable]]) -> tuple[float, float]:
        """The intervals of some keys' pooled rates, as factors on the log of all their fatigue together."""
        total, variances = 0.0, np.zeros(2)
        for name, (rate, table) in repeats.items():
            effect = self._fitted.model.effects[name]
            value, high, low = np.log(np.maximum([rate.value, rate.high or 1, rate.low or 0], 0.01))
            total += table.clicks @ np.abs(np.log(table.multipliers(effect)))
            variances += (table.clicks.sum() * np.array([high - value, value - low])) ** 2
        less, more = np.minimum(np.sqrt(variances) / max(total, 1e-9), 2)
        return 1 - float(less), 1 + float(more)

    def _space(self, keys: Sequence[str]) -> SearchSpace:
        plan = self._sample.plan
        segments, longest = plan.segments, min(plan.retention, plan.span[1] - plan.span[0] + DAY)
        windows = [window for window in WINDOWS if plan.clock_tick <= microseconds(window) <= longest]
        by_rows = np.argsort(
            -np.bincount(self._sample.surface, minlength=len(segments.surfaces)), kind="stable"
        )
        surfaces = [
            segments.surfaces.labels[index] for index in by_rows if index < len(segments.surfaces.keys)
        ]

        sample, slots = self._sample, self.choosing.replayer.slots
        ordered = {}
        for column in segments.by:
            index = segments.index(column.name, sample.surface[slots], sample.combination[slots])
            weights = self.choosing.logged.log_fatigue, None
            fatigue, rows = (np.bincount(index, each, len(column))[: len(column.keys)] for each in weights)
            least_tired = np.argsort(-fatigue / np.maximum(rows, 1), kind="stable")
            ordered[column.name] = [column.labels[index] for index in least_tired]
        return SearchSpace(keys, windows, surfaces, ordered)

    def _sent_surfaces(self) -> np.ndarray:
        """bool for each surface: whether it sends messages: single items, not in quick succession."""
        sample, segments = self._sample, self._sample.plan.segments
        sent = (sample.slate_lengths == 1) & ~segments.triggered
        for index, label in enumerate(segments.surfaces.labels):
            ours = sample.slate_surface == index
            gaps = np.diff(sample.slate_time[ours])[np.diff(sample.slate_user[ours]) == 0]
            is_spaced = not sample.plan.clock_tick and np.sum(gaps < 10 * MINUTE) < 0.2 * len(gaps)
            is_named = index < len(segments.surfaces.keys) or len(segments.surfaces) == 1
            sent[index] &= is_named and (is_spaced or bool(re.search(MESSAGE_SURFACES, label)))
        return sent

    def _volume_limits(self, forecaster: Forecaster, sent: np.ndarray) -> Iterator[VolumeLimit]:
        sample, surfaces = self._sample, self._sample.plan.segments.surfaces
        slots = forecaster.replayer.slots
        # From the forecast's users and the replayed days, to all users and a week.
        scale = 7 / sample.days / sample.share * np.count_nonzero(sample.time >= sample.start) / len(slots)

        def weighed(option: tuple[int, int, str]) -> VolumeLimit:
            surface, limit, per = option
            scope = {"surface": [surfaces.labels[surface]]} if len(surfaces.keys) else {}
            rule = Rule(
                by=VOLUME, max=limit, per=per, where=scope, count=scope, action="drop", on_outage="drop"
            )
            found = forecaster.forecast(forecaster.replayer.replay([rule]))
            totals = {name: scale * float(sample.outcomes[name][slots].sum()) for name in found.outcomes}
            return VolumeLimit(
                **VolumeLimit.fields_of(rule),
                messages_held=float(
                    found.held.sum() / max(np.sum(forecaster.replayer.surface == surface), 1)
                ),
                surface_change=float(found.clicks_by_surface[surface]),
                expected_change=found.clicks,
                clicks_given_up=-found.clicks.value * scale * float(sample.clicked[slots].sum()),
                outcome_changes=found.outcomes,
                outcomes_saved={
                    name: -change.value * totals[name] for name, change in found.outcomes.items()
                },
                users_per_arm=users_per_arm(
                    max(abs(found.clicks.value), _SMALLEST_TESTED_CHANGE), self._user_spread
                ),
                experiment_days=round((sample.plan.span[1] - sample.plan.span[0]) / DAY, 1),
            )

        options = [(surface, *size) for surface in np.flatnonzero(sent).tolist() for size in _VOLUME_LIMITS]
        return (each for each in in_threads(weighed, options) if each.messages_held >= _FEWEST_MESSAGES_HELD)
