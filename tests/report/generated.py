"""Random results of every verdict, which keep only the relations that the diagnosis itself guarantees."""

import math
from dataclasses import replace

import numpy as np

from wearout.diagnosis.bins import GAPS, VIEWS
from wearout.diagnosis.fatigue.cost import OutcomePoint, amount_lost, lost_together
from wearout.diagnosis.fatigue.curves import Curve, PositionCurve, Recovery, Rest
from wearout.diagnosis.fatigue.members import Wear, WearLists
from wearout.diagnosis.fatigue.trend import Trend
from wearout.diagnosis.policy_search.results import PolicyAdvice, SuggestedRule, VolumeLimit
from wearout.diagnosis.raw.analyses import ANALYSES
from wearout.diagnosis.raw.breakdowns import ALL_USERS, Breakdown
from wearout.diagnosis.repetition import FatigueMetrics
from wearout.diagnosis.results import DiagnosisResults, Fatigue, ItemFatigue, Overview, SegmentResults
from wearout.diagnosis.verdict import verdict_on
from wearout.evaluation.production import wording
from wearout.evaluation.results import ComparisonResults, Gain, ModelResult, SplitSummary
from wearout.metrics.groups import GROUP_NAMES
from wearout.metrics.intervals import Estimate, moments_of

CLICKS = 20_000
_BY_CATEGORY = next(each for each in ANALYSES if each.name == "item_views_by_category")


class RandomResults:
    """Makes one log's results. `name` is put in every value that would come from the log."""

    def __init__(self, seed, name="x", *, centre=None, spread=None):
        self.random, self.name = np.random.default_rng(seed), name
        self.centre = centre or self.pick(0.7, 0.93, 1.0, 1.1)
        self.spread = spread or self.pick(0.01, 0.03, 0.15, 0.8)
        self.scatter = self.pick(0, 0, 0.1)
        self.withdraws, self.driven = (not centre and self.chance(0.15) for _ in range(2))

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def chance(self, probability):
        return self.random.random() < probability

    def rate(self, centre=None, widening=1):
        spread = self.spread * widening
        value = (centre or self.centre) * math.exp(self.random.normal(0, self.scatter + spread / 4))
        return Estimate(value, value * math.exp(-spread), value * math.exp(spread))

    def gain(self):
        value, margin = self.pick(-0.03, 0.002, 0.08), self.pick(0.01, 0.1)
        return Estimate(value, value - margin, value + margin)

    def curve(self):
        places = [0, *(place for place in range(1, self.pick(1, 2, 11, 11, 11)) if self.chance(0.85))]
        rates = [
            self.rate(widening=self.pick(1, 1, 2, 6)) if place else Estimate(1, 1, 1) for place in places
        ]
        return Curve(
            tuple(int(VIEWS.starts[place]) for place in places),
            tuple(VIEWS.labels[place] for place in places),
            tuple(self.random.uniform(0.2, 3, len(places)).tolist()),
            *zip(*((rate.value, rate.low, rate.high) for rate in rates), strict=True),
            *[(500,) * len(places)] * 3,
        )

    def standouts(self, centre):
        count = self.pick(0, 0, 0, 0, 0, 0, 1, 7)
        return tuple(Wear(f"{self.name}{n}", self.rate(centre), centre, 900) for n in range(count))

    def fatigue(self):
        """The fields that a segment has."""
        if self.chance(0.04):
            return Fatigue(verdict="too little data")
        pooled = self.rate()
        withdrawn = pooled if self.withdraws else None
        verdict = verdict_on(pooled, 2000, clicks_drive_exposure=self.driven, withdrawn=withdrawn)
        hides = [OutcomePoint(n, str(n), self.rate(0.01 * (1 + n)), 5000, 100) for n in range(3)]
        return Fatigue(
            **vars(self.curve()),
            verdict=verdict,
            repeats=9000,
            repeat_clicks=2000,
            repeat_users=100,
            pooled=pooled,
            data_needed=self.pick(4.0, 4.0, None) if verdict == "too little data" else None,
            clicks_lost=amount_lost(2000, 2000 / pooled.value, pooled),
            outcomes_by_exposure={f"{self.name} hide": tuple(hides)},
        )

    def whole(self):
        """With the fields that only the whole log has."""
        fatigue = self.fatigue()
        if fatigue.pooled is None:
            return fatigue
        rests = zip(GAPS.labels, GAPS.starts, strict=True)
        points = tuple(Rest(*rest, self.rate(widening=2), 100, 50) for rest in rests if self.chance(0.6))
        deepest = min((p for p in points if p.rate.below(1)), key=lambda p: p.rate.high, default=None)
        return replace(
            fatigue,
            trend=Trend(self.pick("worsening", "improving", "no clear trend"), self.gain()),
            fastest_wearing=self.standouts(0.5),
            wanted_again=self.standouts(1.6),
            by_user_group={name: self.curve() for name in GROUP_NAMES},
            recovery=Recovery(points, deepest),
        )

    def keys(self, make):
        item, category, volume, similar = found = [make() for _ in range(4)]
        losses = (each.clicks_lost for each in found if each.pooled and each.pooled.below(1))
        return {
            "item_fatigue": item,
            "category_fatigue": category,
            "volume_fatigue": volume,
            "group_fatigue": {"similar": similar},
            "clicks_lost_to_all": lost_together(CLICKS, losses),
        }

    def breakdown(self):
        names = self.pick([ALL_USERS], [f"{self.name}{n}" for n in range(3)])

        def cell():
            rows = self.pick(1, 20, 20)
            clicks = self.random.binomial(rows, self.pick(0.02, 0.05, 0.6), self.pick(0, 3, 8, 200))
            return moments_of(clicks, rows)

        groups = ("all", "heavy")
        moments = {group: np.array([[cell() for _ in range(4)] for _ in names]) for group in groups}
        moments["all"] += moments["heavy"]
        return Breakdown.of(_BY_CATEGORY, VIEWS.labels[:4], names, moments)

    def policy(self, rules):
        where = {"surface": [self.name]}
        rule = ("item", 2, "7d", where, {}, "demote", "allow")
        gain, outcomes = Estimate(0.05, self.pick(0.01, -0.02), 0.09), {self.name: self.gain()}
        suggested = SuggestedRule(*rule, 0.1, 0.0, gain, outcomes, self.withdraws)
        limit = VolumeLimit(*rule, 0.3, -0.1, self.gain(), 40.0, outcomes, {self.name: 3.0}, 9000, 28.0)
        advice = PolicyAdvice(volume_limits=(limit,) * self.pick(0, 1))
        return replace(advice, rules=(suggested,) * rules, expected_change=gain) if rules else advice

    def diagnosis(self, rules=None):
        log = Overview(10**6, 900, 50, 10**5, CLICKS, None, None, True, 28)
        metrics = FatigueMetrics(10**6, Estimate(0.4, 0.39, 0.41), None, None, None, None)
        analyses = {_BY_CATEGORY.name: self.breakdown()}
        if rules is None and self.chance(0.04):
            return DiagnosisResults(replace(log, has_non_clicks=False), ItemFatigue(), metrics, analyses)
        keys = self.keys(self.whole)
        item = keys["item_fatigue"] = ItemFatigue(
            **vars(keys["item_fatigue"]),
            understated=keys["item_fatigue"].verdict != "none" and self.chance(0.3),
            entangled=self.chance(0.1),
        )
        segments = {
            column: {
                f"{self.name}{n}": SegmentResults(
                    5000, 300, position_bias=PositionCurve(), **self.keys(self.fatigue)
                )
                for n in range(self.pick(1, 3))
            }
            for column in self.pick(["week"], ["surface", "week"])
        }
        lost = item.clicks_lost and item.clicks_lost.times(1 / CLICKS)
        return DiagnosisResults(
            log,
            metrics=replace(metrics, clicks_lost=lost),
            analyses=analyses,
            segments=segments,
            fastest_wearing=WearLists(self.standouts(0.5), self.standouts(0.5)) if lost else WearLists(),
            wanted_again=WearLists(self.standouts(1.6)) if lost else WearLists(),
            policy=self.policy(self.pick(0, 0, 1, 2) if rules is None else rules),
            **keys,
        )

    def comparison(self, gain=None):
        """A run's comparison, which chose far-plus or production itself."""
        chosen = "far-plus" if gain else self.pick("far-plus", "far-plus", "upstream")
        changes = {"upstream": Estimate(0.0, 0.0, 0.0), "ctr": self.gain(), "far-plus": gain or self.gain()}
        models = {
            name: ModelResult(
                {"mrr": 0.4}, {"mrr": None}, {}, {}, {}, 1.0, None, None, None, [], name, {}, change
            )
            for name, change in changes.items()
        }
        found = ComparisonResults(
            models,
            "mrr",
            "upstream",
            "",
            SplitSummary("time", 8000, 1000, 1000, 2000, 100, 100, {}, "the slate", None),
            chosen,
            fatigue_gain=Gain(self.gain(), 0.1, 0.01),
            baseline_role="production" if gain else self.pick("production", "stand-in"),
            leader=chosen,
            expected_change=changes[chosen],
            beats_baseline=changes[chosen].above(0),
        )
        return replace(
            found, conclusion=wording.conclusion(found, ()), covers=wording.coverage(found, False, False)
        )
