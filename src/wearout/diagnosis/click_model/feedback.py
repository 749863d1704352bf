"""Measures whether clicks change what is shown next, and how much that alone would move the click rate.

If clicked items are withdrawn, only the unloved ones repeat, and their click rate falls though nobody tires.
If a click brings more of the same, the opposite happens.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from wearout.data.log import run_offsets
from wearout.diagnosis.bins import VIEWS
from wearout.diagnosis.click_model.design import Design
from wearout.diagnosis.click_model.effects import variance
from wearout.diagnosis.click_model.factors import adjustment_priors, adjustment_sizes
from wearout.diagnosis.click_model.model_rows import ModelRows, adjustment_levels
from wearout.diagnosis.click_model.poisson import fit
from wearout.diagnosis.click_model.prior import LowRank
from wearout.diagnosis.exposure import FIRST, ITEM, STATE_VIEWS, VOLUME, Histories
from wearout.diagnosis.plan import Plan
from wearout.metrics.fatigue import previous_rows
from wearout.metrics.intervals import FEWEST_USERS, Estimate, t_quantile
from wearout.runtime.draws import signs
from wearout.runtime.partitions import Partitions

WITHDRAWN_BELOW, RETARGETED_ABOVE = 0.8, 2.0
"""Reshow ratios beyond these mean that clicks decide what repeats. Taste alone gives 1 to about 1.8."""
_LANES = 16
_NOTABLE_SCORE_CHANGE = 2
"""In bins of `base_score`, each of which holds about 2% of a surface's rows."""
_MOST_TASTE = 2.0
"""The largest variance of users' relative taste for items that is allowed for, where a log cannot show it."""


def reshow_designs(sample: Partitions[ModelRows], plan: Plan) -> Partitions[Design]:
    """First impressions outside triggered surfaces. The event is that the item is shown again."""

    def design(rows: ModelRows) -> Design:
        timeline, ordinary = rows.timeline, ~plan.segments.triggered[rows.surface]
        items = np.where(ordinary, timeline.item, np.int32(-1))
        shown_again = np.zeros(len(rows) + 1, bool)
        shown_again[previous_rows(timeline.user_offsets, items, timeline.time)] = True
        users = rows.histories[VOLUME]
        users = users.take((ordinary & (rows.states[ITEM] == FIRST))[users.rows])
        factors = [
            (rows.clicked[users.rows], 2),
            *adjustment_levels(plan, rows.adjustments, users.rows)[: _held_equal(plan)],
        ]
        return rows.design(users, shown_again[users.rows], factors, rows.period[users.rows])

    return sample.map(design)


def reshow_ratio(designs: Partitions[Design], plan: Plan) -> Estimate | None:
    """P(shown again | clicked) / P(shown again | ignored), for equal user, item, time and position."""
    priors = [LowRank.covariance(np.full(2, 25.0)), *adjustment_priors(plan)[: _held_equal(plan)]]

    def counts(design: Design) -> np.ndarray:
        clicked = design.levels[:, 0] == 1
        users = np.unique(design.by_stratum(design.user_keys)[clicked])
        return np.array([len(users), *np.bincount(clicked, design.events, 2)])

    def ratio(designs: Partitions[Design]) -> Estimate | None:
        users, after_ignoring, after_clicking = designs.reduce(counts)
        if not after_ignoring or not users:
            return None
        fitted = fit(
            designs, priors, len(plan.periods), lanes=_LANES, contrast=lambda _: [np.array([-1.0, 1.0])]
        )
        log_ratio = fitted.log_effects[0][1] - fitted.log_effects[0][0]
        value = math.exp(log_ratio[0]) if after_clicking else 0.0
        if users < FEWEST_USERS or not fitted.expected[0][1]:
            return Estimate(value)
        if not after_clicking:  # With no events, a Poisson mean is under 3.69.
            return Estimate(0.0, 0.0, float(3.69 * math.exp(log_ratio[0]) / fitted.expected[0][1]))
        error = math.sqrt(max(variance(log_ratio), (after_clicking < 20) / after_clicking))
        spread = math.exp(min(t_quantile(min(len(log_ratio), users) - 1) * error, 10))
        return Estimate(value, value / spread, value * spread)

    def half_of_users(sign: int) -> Partitions[Design]:
        # The replicates use a user's first signs, so the halves use the next one.
        return designs.map(lambda d: d.take(d.by_stratum(signs(d.user_keys, _LANES + 1)[:, -1] == sign)))

    whole = ratio(designs)
    if not (whole and whole.value and clicks_decide(whole)):
        return whole
    return _jackknifed(whole, [half.value if (half := ratio(half_of_users(sign))) else 0 for sign in (-1, 1)])


def _held_equal(plan: Plan) -> int:
    """How many adjustments the reshow ratio uses: only the position, which comes first if the log has it."""
    return int("position" in adjustment_sizes(plan))


def clicks_decide(reshow: Estimate | None) -> bool:
    """Whether a click clearly changes an item's chance of being shown again, by more than taste could."""
    if reshow is None:
        return False
    return (reshow.below(1) and reshow.value < WITHDRAWN_BELOW) or reshow.above(RETARGETED_ABOVE)


def _jackknifed(whole: Estimate, halves: list[float]) -> Estimate:
    """The ratio after a split-half jackknife, which matters where users and periods both have few rows.

    The periods' effects then take up a share s of the information, which inflates the log of the ratio by
    1 / (1 - s). With half the users s doubles, and that tells its size.
    """
    if not (all(halves) and whole.low and whole.high):
        return whole
    log, log_in_halves = math.log(whole.value), float(np.log(halves).mean())
    if log_in_halves / log <= 1:
        return whole
    corrected = log / (2 - max(log / log_in_halves, 0.5))
    # The correction is itself rough, so half of it is added to the uncertainty.
    margin = math.hypot(math.log(whole.high / whole.value), (log - corrected) / 2)
    return Estimate(*(math.exp(corrected + side * margin) for side in (0, -1, 1)))


@dataclass(frozen=True, eq=False)
class ClickSelection:
    """How far a key's repeats are selected by the user's earlier clicks on the same value.

    A row's *surprise* is (C - H) / (1 + H), where its history has had C clicks and the model expected H. If
    clicks have no say in what is shown, and the feed knows nothing of taste, its mean over repeats is 0.
    The arrays are sums by [surface, bin of earlier impressions], weighted by expected clicks.
    """

    clicks: np.ndarray
    surprise: np.ndarray
    squared_surprise: np.ndarray
    residual: np.ndarray
    """Observed less expected clicks, unweighted."""
    residual_times_surprise: np.ndarray
    after_a_click: np.ndarray
    """The expected clicks on the rows whose history has had a click."""
    residual_after_a_click: np.ndarray
    first_impressions: np.ndarray
    """Over first impressions, where n measures how often the value is shown later: the sums of expected
    clicks times 1, n and n squared, and of observed less expected clicks times 1 and n."""
    score_changes: np.ndarray
    """By [ignored, clicked]: the number, sum and sum of squares of the changes in the bin of `base_score`,
    from the entry before a row in its history to the entry after it."""

    @classmethod
    def of(cls, rows: ModelRows, expected: np.ndarray, key: str, plan: Plan) -> "ClickSelection":
        histories, surfaces = rows.histories[key], len(plan.segments.surfaces)
        entries = histories.rows
        time, clicked, weight = rows.timeline.time[entries], rows.clicked[entries], expected[entries]
        clicks, hazard = (histories.earlier_sums(values, time) for values in (clicked, weight))
        surprise = np.rint(256 * (clicks - hazard) / (1 + hazard)) / 256  # Rounded, so that sums are exact.
        cell = rows.surface[entries].astype(np.intp) * len(VIEWS) + STATE_VIEWS[rows.states[key][entries]]
        residual, after = clicked - weight, clicks > 0
        terms = [weight, weight * surprise, weight * surprise**2, residual, residual * surprise]
        sums = [
            np.bincount(cell, term, surfaces * len(VIEWS)).astype(np.float64).reshape(surfaces, -1)
            for term in (*terms, weight * after, residual * after)
        ]
        sums += [_first_impressions(rows, expected, histories, plan), _score_changes(rows, histories, plan)]
        return cls(*sums)

    def room_for_selection(self) -> float:
        """About how large the selection bias could be, on a log scale.

        A feed that selects on taste repeats the values whose first impression did better than expected.
        Feedback from clicks looks the same, so this only bounds the bias, and is never used to correct it.
        """
        return math.hypot(*self._first_impression_lift())

    def favours_good_starts(self) -> bool:
        """Whether a click on a value's first impression clearly predicts how often it is repeated."""
        lift, error = self._first_impression_lift()
        return abs(lift) > 3 * error

    def _first_impression_lift(self) -> tuple[float, float]:
        """How much better first impressions do when weighted by their repeats, and its standard error."""
        clicks, later, later_squared, residual, residual_later = self.first_impressions
        if not later:
            return 0.0, 0.0
        return residual_later / later - residual / clicks, math.sqrt(
            max(later_squared / later**2 - 1 / clicks, 0)
        )

    def click_moves_score(self) -> bool:
        """Whether a click clearly moves the `base_score` of the value's later impressions."""
        count, total, squares = self.score_changes.T
        if count.min() < 30:
            return False
        mean = total / count
        error = math.sqrt(((squares / count - mean**2) / count).sum())
        return bool(abs(mean[1] - mean[0]) > max(4 * error, _NOTABLE_SCORE_CHANGE))

    def log_overreaction(self) -> np.ndarray:
        """[surface, bin]: how much worse repeats look than they are, because `base_score` overrates a click.

        Taste would make the rows after a click do better than the model expects. If they do worse, the score
        has risen by more than the click deserved.
        """
        share = self.after_a_click / np.maximum(self.clicks, 1e-9)
        score = (self.residual_after_a_click - share * self.residual).sum()
        information = (self.after_a_click * (1 - share) + 1).sum()
        return max(-score / information, 0) * (share - share[:, :1])

    def log_lift(self) -> np.ndarray:
        """[surface, bin]: how much earlier clicks raise the log click rate over a first impression's.

        This is for a taste with variance 1, and is to be multiplied by the real variance.
        """
        logs = np.log1p(self.surprise / (self.clicks + 5))
        return logs - logs[:, :1]

    @property
    def shows_taste(self) -> bool:
        """Whether enough repeats follow a click for `taste` to be measured."""
        return bool(self.after_a_click.sum() >= 30)

    def taste(self) -> Estimate:
        """The variance of taste that the model leaves unexplained: the slope of clicks on surprise.

        It comes out negative if users have few rows, since a click then raises what is expected of their
        other rows. The same bias is in the fit, so the negative slope still corrects it. If hardly any
        repeats follow a click, the variance is assumed.
        """
        if not self.shows_taste:
            return Estimate(_MOST_TASTE / 2, 0, _MOST_TASTE)
        mean = self.surprise / np.maximum(self.clicks, 1e-9)
        information = max((self.squared_surprise - mean * self.surprise).sum(), 1e-9)
        slope = (self.residual_times_surprise - mean * self.residual).sum() / information
        ends = (slope + side * 2 / math.sqrt(information) for side in (0, -1, 1))
        return Estimate(*(float(np.clip(end, -1, _MOST_TASTE)) for end in ends))


def small_sample_bias(rows: Partitions[tuple[ModelRows, np.ndarray]], plan: Plan) -> np.ndarray:
    """By bin of earlier impressions: how much too high the item's log rate is if clicked items are withdrawn.

    The earlier impressions of a repeat then have no clicks. That pulls down the effects of its user and of
    its item's period, against which the repeat looks too good (Nickell's bias). It matters where they have
    few clicks. `rows` come with their expected clicks.
    """
    periods = len(plan.periods)
    period_clicks = rows.reduce(lambda pair: np.bincount(pair[0].period[pair[0].clicked], minlength=periods))

    def sums(pair: tuple[ModelRows, np.ndarray]) -> np.ndarray:
        part, histories, users = pair[0], pair[0].histories[ITEM], pair[0].histories[VOLUME]
        entries, user_clicks = histories.rows, np.empty(len(part))
        user_clicks[users.rows] = users.spread(users.sums(part.clicked[users.rows]))
        time, clicked, weight = part.timeline.time[entries], part.clicked[entries], pair[1][entries]
        by_period = run_offsets(histories.spread(histories.offsets[:-1]), part.period[entries])
        pull = np.zeros(len(entries))
        for shared, total in (
            (histories, user_clicks[entries]),
            (replace(histories, offsets=by_period), period_clicks[part.period[entries]]),
        ):
            clicks, expected = (shared.earlier_sums(values, time) for values in (clicked, weight))
            pull += (expected - clicks) / np.maximum(total - expected, weight + 1e-9)
        views, pull = STATE_VIEWS[part.states[ITEM][entries]], np.rint(256 * pull) / 256  # For exact sums.
        return np.array(
            [np.bincount(views, term, len(VIEWS)) for term in (weight, weight * pull)], np.float64
        )

    clicks, pulls = rows.reduce(sums)
    return np.log(np.clip(1 + pulls / (clicks + 1), 0.3, 3))


def score_reacts(selection: dict[str, ClickSelection], key: str) -> bool:
    """Whether clicks move `base_score` within a key's histories, or within the items' that those hold."""
    return selection[ITEM].click_moves_score() or (key != VOLUME and selection[key].click_moves_score())


def _first_impressions(rows: ModelRows, expected: np.ndarray, histories: Histories, plan: Plan) -> np.ndarray:
    histories = histories.take(~plan.segments.triggered[rows.surface[histories.rows]])
    firsts, activity = histories.rows[histories.offsets[:-1]], np.diff(rows.timeline.user_offsets)
    # Busy users see more of everything, so the later impressions count as a share of the user's.
    later = np.rint(1024 * (np.diff(histories.offsets) - 1) / (rows.by_user(activity)[firsts] + 100))
    weight, residual = expected[firsts], rows.clicked[firsts] - expected[firsts]
    return np.array([weight.sum(), weight @ later, weight @ later**2, residual.sum(), residual @ later])


def _score_changes(rows: ModelRows, histories: Histories, plan: Plan) -> np.ndarray:
    if "base_score" not in rows.adjustments:
        return np.zeros((2, 3))
    histories = histories.take(~plan.segments.triggered[rows.surface[histories.rows]])
    history = histories.spread(np.arange(len(histories.values)))
    before, middle, after = histories.rows[:-2], histories.rows[1:-1], histories.rows[2:]
    time, score = rows.timeline.time, rows.adjustments["base_score"]
    usable = (history[:-2] == history[2:]) & (rows.surface[before] == rows.surface[after])
    usable &= (time[before] < time[middle]) & (time[middle] < time[after])
    change, clicked = (score[after] - score[before])[usable].astype(np.float64), rows.clicked[middle[usable]]
    return np.array([np.bincount(clicked, change**power, 2) for power in range(3)], np.float64).T
