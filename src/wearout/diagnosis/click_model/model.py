"""The click model: what each impression was expected to earn, and what each key took from that.

    click rate = user on a surface x item in a period x position x slate size x base_score x item age
                 x the user's tenure x the fatigue of each key

One fit across all users gives the expected clicks. Unless the log shows that taste has no say in what
repeats, each key is then fitted again within users' histories, from the narrowest to the widest, and
`selection_bias` combines the two into the key's effect.
"""

from dataclasses import dataclass, replace

import numpy as np

from wearout.diagnosis.click_model.design import Design
from wearout.diagnosis.click_model.effects import KeyEffect, RepeatTable, variance
from wearout.diagnosis.click_model.factors import (
    adjustment_priors,
    adjustment_sizes,
    fatigue_contrast,
    fatigue_priors,
    segment_levels,
    state_levels,
)
from wearout.diagnosis.click_model.feedback import (
    ClickSelection,
    clicks_decide,
    reshow_designs,
    reshow_ratio,
    score_reacts,
    small_sample_bias,
)
from wearout.diagnosis.click_model.model_rows import ModelRows, adjustment_levels
from wearout.diagnosis.click_model.personalisation import is_impersonal
from wearout.diagnosis.click_model.poisson import Fit, fit, gathered
from wearout.diagnosis.click_model.prior import LowRank
from wearout.diagnosis.click_model.selection_bias import KeyEstimate, combine
from wearout.diagnosis.click_model.within import UntriggeredRows, fit_within
from wearout.diagnosis.exposure import IS_REPEAT, ITEM, STATE_VIEWS, VOLUME, FatigueKey
from wearout.diagnosis.log_counts import LogCounts
from wearout.diagnosis.plan import Plan
from wearout.metrics.intervals import COUNT, TOTAL, USERS, Estimate
from wearout.runtime.partitions import Partitions
from wearout.runtime.progress import task
from wearout.runtime.sums import Keyed

_SAMPLE = np.array([2_000_000, 80_000, 300_000, 2000])
"""A larger log is fitted on a sample of its users with about this many rows, clicks, repeats and users, or
more. Beyond that size, the intervals' width comes more from selection than from chance."""
_LEAST_SHARE = 0.2
"""The sample still grows with the log, so that a very large one can resolve small segments."""
_GRID = 2.0**20
"""Expected clicks are multiples of one over this, so that their sums are exact in any order."""


@dataclass(frozen=True, eq=False)
class ClickModel:
    """The fitted model. It is small enough to send to partitions, and its methods take one partition's rows.

    A row's expected clicks without a key's effect are `expected_clicks(rows) / multipliers(rows, key)`. To
    ask what other exposure would do, count it with `Histories.states`, and pass the result as `states`.
    """

    plan: Plan
    keys: tuple[FatigueKey, ...]
    """The plan's keys; or the item alone, if its fatigue cannot be told from that of the others."""
    effect_multipliers: np.ndarray
    """Of the fit across users, in the numbering of `Design`."""
    effects: dict[str, KeyEffect]
    """Each key's effect, with selection removed and without replicates."""

    def expected_clicks(self, rows: ModelRows, *, floor: float = 0) -> np.ndarray:
        """The clicks expected of each row as it was shown, with every key's effect.

        They are 0 in an item's period that had no clicks, unless `floor` keeps its multiplier above that.
        """
        expected = np.empty(len(rows))
        multipliers = np.maximum(self.effect_multipliers, floor)
        expected[rows.histories[VOLUME].rows] = _design(rows, self.plan, self.keys).fitted(multipliers)
        return expected

    def multipliers(self, rows: ModelRows, key: str, states: np.ndarray | None = None) -> np.ndarray:
        """A key's multiplier on each row's click rate: as logged, or in other `states` of exposure."""
        states = rows.states[key] if states is None else states
        return self.effects[key].multipliers(rows.surface, rows.combination, states)

    def item_appeal(self, rows: ModelRows, *, floor: float = 0) -> np.ndarray:
        """The part of `expected_clicks` that would change with the item: its period, age and `base_score`."""
        starts = np.cumsum([0, *map(len, _priors(self.plan, self.keys))])[2 * len(self.keys) :]
        multipliers = np.maximum(self.effect_multipliers, floor)
        appeal = multipliers[starts[-1] + rows.period]
        for name, start in zip(adjustment_sizes(self.plan), starts, strict=False):
            if name in ("item age", "base_score"):
                appeal *= multipliers[start + rows.adjustments[name]]
        return appeal


@dataclass(frozen=True, eq=False)
class FittedLog:
    """The click model, with the estimates and the rows that the findings are read from."""

    model: ClickModel
    estimates: dict[str, KeyEstimate]
    adjustments: dict[str, np.ndarray]
    """Each adjustment's replicated log effects, as [surface, level, lanes]."""
    reshow_ratio: Estimate | None
    share: float
    """The share of users whose rows the model was fitted on. It is 1 up to two million rows."""
    rows: Partitions[tuple[ModelRows, np.ndarray]]
    """Those rows, with their expected clicks."""
    untriggered: Partitions[UntriggeredRows]


def share_to_fit(counts: LogCounts) -> float:
    """The share of a log's users that the model needs."""
    sizes = [counts.users[COUNT], counts.users[TOTAL], counts.repeats, counts.users[USERS]]
    return float(np.clip((_SAMPLE / np.maximum(sizes, 1)).max(), _LEAST_SHARE, 1))


def fit_click_model(
    rows: Partitions[ModelRows], plan: Plan, share: float = 1.0, *, item_only: bool = False
) -> FittedLog:
    """Fit the model to the rows of a `sampled` share of the log's users.

    With `item_only`, the other keys are held equal but get no estimate.
    """
    row_count = int(rows.reduce(len))
    lanes = 32 if row_count < 1_500_000 else 16
    with task("Fitting the click model"):
        keys, fitted = _fit_across_users(rows, plan, lanes)
        model = ClickModel(plan, keys, fitted.multipliers, {})
        expected = rows.map(lambda part: np.rint(model.expected_clicks(part) * _GRID) / _GRID).persist()
    weighted, studied = rows.zip(expected), keys[:1] if item_only else keys
    with task("Checking what is shown again"):
        reshow = reshow_ratio(gathered(reshow_designs(rows, plan), row_count), plan)
        decided = clicks_decide(reshow)
        selection = weighted.reduce(
            lambda pair: {k.name: ClickSelection.of(*pair, k.name, plan) for k in keys}
        )
        unselected = not decided and _is_unselected(rows, plan, share, selection)
        untriggered = weighted.map(lambda pair: UntriggeredRows.of(*pair, plan, first_only=decided))
        if not unselected:  # Otherwise they are read once at most for each key, and are quick to make.
            untriggered = untriggered.persist()

    estimates: dict[str, KeyEstimate] = {}
    with task("Comparing within each user's history"):
        tables = weighted.reduce(lambda pair: {key.name: _repeats(*pair, key.name) for key in studied})
        for index, key in enumerate(studied):
            decides = decided and key.name == ITEM
            within = None
            if not (decides or unselected):
                narrower = {name: (each.effect, each.table) for name, each in estimates.items()}
                wider = [each.name for each in keys[index + 1 :]]
                within = fit_within(
                    untriggered,
                    plan,
                    key,
                    narrower,
                    wider,
                    lanes,
                    use_score=not score_reacts(selection, key.name),
                )
            across = KeyEffect.of(*fitted.log_effects[2 * index : 2 * index + 2])
            # Where taste can be measured, the measure includes this bias.
            if decides and not selection[ITEM].shows_taste:
                bias = small_sample_bias(weighted, plan)[STATE_VIEWS]
                # The correction is only of first order, so the replicates vary it by its own size.
                replicated = np.append(-1, np.resize([1, -1], across.lanes - 1))
                across = across.shifted_by_state(np.outer(bias, replicated))
            estimates[key.name] = combine(
                key,
                across,
                RepeatTable.of(tables[key.name], plan.contents.outcomes),
                within,
                selection,
                plan,
                narrower=estimates,
                clicks_decide=decides,
                unselected=unselected,
            )
    effects = {name: estimate.effect.without_replicates() for name, estimate in estimates.items()}
    adjustments = {
        name: logs.reshape(len(plan.segments.surfaces), -1, lanes - 1)
        for name, logs in zip(adjustment_sizes(plan), fitted.log_effects[2 * len(keys) :], strict=True)
    }
    return FittedLog(
        replace(model, effects=effects), estimates, adjustments, reshow, share, weighted, untriggered
    )


def _is_unselected(
    rows: Partitions[ModelRows], plan: Plan, share: float, selection: dict[str, ClickSelection]
) -> bool:
    """Whether the log shows that taste has no say in what repeats."""
    favours_taste = any(each.favours_good_starts() for key, each in selection.items() if key != VOLUME)
    if favours_taste or plan.segments.triggered.any():
        return False
    return is_impersonal(rows, plan, share)


def _repeats(rows: ModelRows, expected: np.ndarray, key: str) -> Keyed:
    return RepeatTable.summed(
        rows.surface, rows.combination, rows.states[key], [expected, *rows.outcomes.values()]
    )


def _priors(plan: Plan, keys: tuple[FatigueKey, ...]) -> list[LowRank]:
    return [*fatigue_priors(plan) * len(keys), *adjustment_priors(plan)]


def _design(rows: ModelRows, plan: Plan, keys: tuple[FatigueKey, ...]) -> Design:
    """The design across users. Its strata are each user's rows on one surface."""
    strata = rows.histories[VOLUME]
    entries = strata.rows
    surface, combination = rows.surface[entries], rows.combination[entries]
    factors = []
    for key in keys:
        states = rows.states[key.name][entries]
        factors += [state_levels(plan, surface, states), segment_levels(plan, combination, states)]
    factors += adjustment_levels(plan, rows.adjustments, entries)
    return rows.design(strata, rows.clicked[entries], factors, rows.period[entries])


def _fit_across_users(
    rows: Partitions[ModelRows], plan: Plan, lanes: int
) -> tuple[tuple[FatigueKey, ...], Fit]:
    """Fit all keys; or the item alone, if it is the others that keep its fatigue from being measured."""

    def fit_with(keys: tuple[FatigueKey, ...]) -> Fit:
        return fit(
            rows.map(lambda part: _design(part, plan, keys)),
            _priors(plan, keys),
            len(plan.periods),
            lanes=lanes,
            contrast=lambda expected: fatigue_contrast(expected[: 2 * len(keys)]),
        )

    fitted = fit_with(plan.keys)
    if _is_mimicked(fitted) and not _is_mimicked(alone := fit_with(plan.keys[:1])):
        return plan.keys[:1], alone
    return plan.keys, fitted


def _is_mimicked(fitted: Fit) -> bool:
    """Whether other effects mimic item fatigue, making it far less certain than its clicks would allow."""
    clicks = fitted.expected[0].sum()
    on_repeats = fitted.expected[0].reshape(-1, len(IS_REPEAT))[:, IS_REPEAT].sum()
    if min(on_repeats, clicks - on_repeats) < 1:
        return False
    weights = fatigue_contrast(fitted.expected[:2])
    fatigue = weights[0] @ fitted.log_effects[0] + weights[1] @ fitted.log_effects[1]
    return bool(variance(fatigue) > max(16 / on_repeats + 16 / (clicks - on_repeats), 0.05**2))
