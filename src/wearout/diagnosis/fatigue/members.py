"""Which items, creators, tags or other values wear out fastest, and which ones users want again.

Each value gets a score test: do its repeats fall more or less than the model expects, against its own first
impressions in the same periods? A value is listed only if it passes a false discovery test, so that noise
alone makes no list.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl
from scipy.special import ndtr

from wearout.data.labels import Labels
from wearout.data.log import Log
from wearout.diagnosis.bins import GAPS, WIDER_VIEWS
from wearout.diagnosis.click_model.effects import KeyEffect
from wearout.diagnosis.click_model.factors import DOSES, STATE_DOSES
from wearout.diagnosis.click_model.model import FittedLog
from wearout.diagnosis.click_model.model_rows import ModelRows
from wearout.diagnosis.exposure import IS_REPEAT, ITEM, STATE_GAPS, STATE_RECENT, STATE_VIEWS, Histories
from wearout.diagnosis.log_counts import LogCounts, group_columns
from wearout.diagnosis.segments import WEEK_AXIS
from wearout.metrics.intervals import Estimate
from wearout.runtime.draws import signs
from wearout.runtime.partitions import Partitions
from wearout.runtime.sums import Keyed

_LISTED = 20
_FALSE_ALARM_RATE, _FALSE_DISCOVERY_RATE = 0.02, 0.1
"""A list is made only if some value passes at the first rate. It then takes those that pass at the second."""
_LEAST_INFORMATION = 4
"""In clicks. With less, one ignored repeat could list a value."""
_SELECTION_SPREAD = 0.03
"""A standard deviation for how much selection by taste differs between values, which no test can tell."""
_UNUSUAL = 2.5
"""Values that lie this many standard errors out do not count towards what is usual."""


@dataclass(frozen=True)
class Wear:
    """How the repeats of one value do."""

    name: str
    rate: Estimate
    """Their click rate, relative to a first impression."""
    against_usual: float
    """That rate over the usual rate of repeats that come as often and as soon."""
    repeats: int


@dataclass(frozen=True)
class WearLists:
    """Lists about repeats of the *same item*: by item, by its category, and by each of its groups."""

    items: tuple[Wear, ...] = ()
    categories: tuple[Wear, ...] = ()
    groups: dict[str, tuple[Wear, ...]] = field(default_factory=dict)


Extremes = tuple[tuple[Wear, ...], tuple[Wear, ...]]
"""The values that wear out fastest, and those that users want again."""


def _recent_doses() -> np.ndarray:
    """For each state, a dose from 0 to 1 that grows with earlier impressions and fades with rest."""
    older = np.maximum(np.array(WIDER_VIEWS.starts)[STATE_VIEWS] - STATE_RECENT, 0)
    days = 1.5 * np.array(GAPS.starts)[STATE_GAPS] / 1440  # About the middle of the bin.
    load = (STATE_RECENT + 0.4 * older) * 0.5 ** (days / 3)
    return np.ceil(32 * -np.expm1(-load / 4)) / 32 * IS_REPEAT  # Rounded, so that sums are exact.


def item_scores(fitted: FittedLog) -> pl.DataFrame:
    """The `score` and `information` of each item's repeats in each of its periods, with the mean `week`."""
    effects, weeks = _own_and_usual(fitted, ITEM), fitted.model.plan.segments.grid()[WEEK_AXIS]

    def sums(pair: tuple[ModelRows, np.ndarray]) -> Keyed:
        histories = pair[0].histories[ITEM]
        states = pair[0].states[ITEM][histories.rows]
        return _period_sums(*pair, effects, histories, states, 1.0 * IS_REPEAT, weeks)

    return _scores(fitted.rows.reduce(sums).table)


def item_extremes(
    logs: Partitions[Log], scores: pl.DataFrame, counts: LogCounts
) -> tuple[WearLists, WearLists]:
    """From the `item_scores`. `logs` are read only for the names of the values that are listed."""
    items = _summed_by_value(scores)
    found = {ITEM: _extremes(items, logs, lambda log: log.item)}
    for name, pairs in counts.item_values.items():
        by_value = items.rename({"value": "item"}).join(pairs.table, on="item").drop("item")
        found[name] = _extremes(_summed_by_value(by_value), logs, _column(name))
    groups = [name for name in counts.item_values if name != "category"]
    fastest, wanted = (
        WearLists(
            found[ITEM][side],
            found.get("category", ((), ()))[side],
            {name: found[name][side] for name in groups},
        )
        for side in (0, 1)
    )
    return fastest, wanted


def key_extremes(logs: Partitions[Log], fitted: FittedLog, key: str) -> Extremes:
    """By earlier impressions of the value's *other* items, on the surfaces that clicks do not trigger."""
    effects, weeks = _own_and_usual(fitted, key), fitted.model.plan.segments.grid()[WEEK_AXIS]
    sums = fitted.untriggered.reduce(
        lambda part: _period_sums(
            part.rows, part.expected, effects, part.histories[key], part.states[key], _recent_doses(), weeks
        )
    )
    return _extremes(_summed_by_value(_scores(sums.table)), logs, _column(key))


def _own_and_usual(fitted: FittedLog, key: str) -> tuple[KeyEffect, KeyEffect]:
    """A key's effect, and the same with every segment's part replaced by the mean over the log."""
    effect, table = fitted.model.effects[key], fitted.estimates[key].table
    dose = STATE_DOSES[table.state]
    sums = np.bincount(dose, table.clicks * effect.by_segment[table.combination, dose, 0], DOSES)
    mean = sums / np.maximum(np.bincount(dose, table.clicks, DOSES), 1e-9)
    return effect, replace(effect, by_segment=np.tile(mean[:, None], (len(effect.by_segment), 1, 1)))


def _column(name: str) -> Callable[[Log], Labels]:
    return lambda log: group_columns(log)[name]


def _period_sums(
    rows: ModelRows,
    expected: np.ndarray,
    effects: tuple[KeyEffect, KeyEffect],
    histories: Histories,
    states: np.ndarray,
    doses: np.ndarray,
    weeks: np.ndarray,
) -> Keyed:
    """Sums by value and item period. A `split` sum has each user's terms added or subtracted at random.

    `doses` has an entry for each state, and `weeks` for each combination of segments.
    """
    entries = histories.rows
    own, usual = (
        each.multipliers(rows.surface[entries], rows.combination[entries], states) for each in effects
    )
    columns = {
        "code": (histories.spread(histories.values).astype(np.int64) << 32) + rows.period[entries],
        "expected": expected[entries],
        "clicked": rows.clicked[entries],
        "dose": doses[states],
        "week": weeks[rows.combination[entries]],
        "sign": rows.by_user(signs(rows.user_keys, 1)[:, 0])[entries],
        "multiplier": own,
        "usual_multiplier": usual,
    }
    weight, dose, sign = pl.col("expected"), pl.col("dose"), pl.col("sign")
    residual, repeat = pl.col("clicked") - weight, dose > 0
    terms = {
        "residual": residual,
        "residual_dose": residual * dose,
        "split": residual * sign,
        "split_dose": residual * sign * dose,
        "weight": weight,
        "weight_week": weight * pl.col("week"),
        "weight_dose": weight * dose,
        "weight_dose_squared": weight * dose * dose,
        "repeats": repeat.cast(pl.Int64),
        "repeat_clicks": weight * repeat,
        "rested_clicks": weight * repeat / pl.col("multiplier"),
        "usually_rested_clicks": weight * repeat / pl.col("usual_multiplier"),
    }
    table = pl.DataFrame(columns).select("code", **terms).group_by("code").sum()
    code = table["code"].to_numpy()
    keys = pl.DataFrame({"value": histories.value_keys[code >> 32], "period": code & 0xFFFFFFFF})
    return Keyed(keys.hstack(table.drop("code")), ("value", "period"), tuple(terms))


def _scores(sums: pl.DataFrame) -> pl.DataFrame:
    """Each period's score and information. The dose is centred in a period, whose own effect is fitted."""
    mean = pl.col("weight_dose") / pl.col("weight")
    return (
        sums.filter(pl.col("weight_dose") > 0)
        .sort("value", "period")
        .select(
            "value",
            "weight_dose",
            "repeats",
            "repeat_clicks",
            "rested_clicks",
            "usually_rested_clicks",
            week=pl.col("weight_week") / pl.col("weight"),
            score=pl.col("residual_dose") - mean * pl.col("residual"),
            split_score=pl.col("split_dose") - mean * pl.col("split"),
            information=pl.col("weight_dose_squared") - mean * pl.col("weight_dose"),
        )
    )


def _summed_by_value(table: pl.DataFrame) -> pl.DataFrame:
    return table.drop("week", strict=False).group_by("value").sum().sort("value")


def _extremes(scores: pl.DataFrame, logs: Partitions[Log], column: Callable[[Log], Labels]) -> Extremes:
    scores = scores.filter(pl.col("information") > 1e-6)
    mean_dose = (scores["weight_dose"] / scores["repeat_clicks"]).to_numpy()
    score, split, information = (scores[name].to_numpy() for name in ("score", "split_score", "information"))
    tested = np.flatnonzero(information >= _LEAST_INFORMATION * mean_dose**2)
    if len(tested) < 2:
        return (), ()
    # The split scores hold no signal, so they measure how much noisier than Poisson the users are.
    noise = max((split**2).sum() / information.sum(), 0.9)
    slope = score / information
    is_usual = np.abs(slope - np.average(slope, weights=information)) < _UNUSUAL * np.sqrt(
        noise / information
    )
    usual_slope = np.average(slope, weights=information * is_usual if is_usual.mean() > 0.8 else information)
    shift = ((slope - usual_slope) * mean_dose)[tested]
    # The model has explained what a value shares with its segments, such as being music. That counts too.
    shift += np.log((scores["usually_rested_clicks"] / scores["rested_clicks"]).to_numpy()[tested])
    sampling_error = (np.sqrt(noise / information) * mean_dose)[tested]
    error = np.hypot(sampling_error, _SELECTION_SPREAD)
    sides = [ndtr(side * shift / error) for side in (1, -1)]
    passed = [_discoveries(p, _FALSE_DISCOVERY_RATE) for p in sides if _discoveries(p, _FALSE_ALARM_RATE)]
    clear = np.array([index for side in passed for index in side], np.intp)
    scores, shift, error = scores[tested[clear]], shift[clear], error[clear]
    shift *= 1 - (error / shift) ** 2  # Those that pass a test were lucky too, on average.
    usual = (scores["repeat_clicks"] / scores["usually_rested_clicks"]).to_numpy()
    rates = usual[:, None] * np.exp(shift[:, None] + 1.96 * error[:, None] * np.array([0, -1, 1]))
    order = np.argsort(rates[:, 0], kind="stable")
    fastest = [index for index in order if shift[index] < 0 and rates[index, 0] < 1][:_LISTED]
    wanted = [index for index in order[::-1] if shift[index] > 0 and rates[index, 0] > 1][:_LISTED]
    keys = scores["value"].to_numpy()
    names = _names(logs, column, keys[fastest + wanted]) if fastest or wanted else {}

    def wear(index: int) -> Wear:
        repeats = scores["repeats"][int(index)]
        return Wear(
            names[keys[index]], Estimate(*rates[index].tolist()), float(np.exp(shift[index])), repeats
        )

    return tuple(map(wear, fastest)), tuple(map(wear, wanted))


def _discoveries(p_values: np.ndarray, rate: float) -> list[int]:
    """The indices that pass the Benjamini-Hochberg procedure."""
    order = np.argsort(p_values, kind="stable")
    passes = p_values[order] <= rate * np.arange(1, len(order) + 1) / len(order)
    return order[: np.flatnonzero(passes).max(initial=-1) + 1].tolist()


def _names(logs: Partitions[Log], column: Callable[[Log], Labels], keys: np.ndarray) -> dict[int, str]:
    def known(log: Log) -> Keyed:
        vocabulary = column(log).members()[2]
        codes = vocabulary.codes_of(keys)
        names = vocabulary.values.gather(codes[codes >= 0]).cast(pl.String)
        return Keyed(pl.DataFrame({"key": keys[codes >= 0], "name": names}), ("key",), ())

    return dict(logs.reduce(known).table.rows())
