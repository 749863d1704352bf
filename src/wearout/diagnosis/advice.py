"""Adds the advice to a diagnosis: the plain caps, and the policy that the search finds."""

from dataclasses import replace

from wearout.diagnosis.caps import advise
from wearout.diagnosis.click_model.model import FittedLog
from wearout.diagnosis.click_model.model_rows import smaller_sample
from wearout.diagnosis.exposure import ITEM, VOLUME
from wearout.diagnosis.log_counts import LogCounts
from wearout.diagnosis.policy_search.planner import PolicySearch
from wearout.diagnosis.results import DiagnosisResults, by_key
from wearout.diagnosis.verdict import NONE_ABOVE
from wearout.metrics.intervals import Estimate
from wearout.runtime.progress import task

_ROWS_FOR_CAPS = 400_000
"""Enough to tell what share of the impressions each cap blocks."""


def add_advice(
    results: DiagnosisResults, fitted: FittedLog, counts: LogCounts, *, brief: bool
) -> DiagnosisResults:
    """Rules are sought only for keys that users clearly tire of. With `brief`, only the caps are weighed."""
    if not results.log.clicks:
        return results
    rates = {key: each.pooled for key, each in by_key(results).items() if each.pooled and each.pooled.high}
    # A key may tire users in one place only, or be netted out by favourites elsewhere.
    places = [
        each for column, values in results.segments.items() if column != "week" for each in values.values()
    ]
    somewhere = {key for place in places for key, each in by_key(place).items() if each.verdict == "fatigue"}
    tiring = [key for key, rate in rates.items() if key != VOLUME and (rate.below(1) or key in somewhere)]
    # Interest may rise before it falls, so that repeats do well on the whole and late ones badly.
    if ITEM in rates and ITEM not in tiring and min(results.item_fatigue.high, default=1) < NONE_ABOVE:
        tiring.insert(0, ITEM)
    # Whoever tires of an item probably tires of its near-duplicates, so weaker evidence will do for them.
    if ITEM in tiring and "similar" in rates.keys() - tiring and rates["similar"].value < 1:
        tiring.append("similar")

    with task("Trying rules"):
        followed = {key: rate for key, rate in rates.items() if key in (ITEM, *tiring)}
        search = PolicySearch.of(fitted, followed, counts.user_spread())
        if search is None:
            return results
        if results.clicks_lost is not None:
            rows = smaller_sample(fitted.rows.map(lambda pair: pair[0]), fitted.share, _ROWS_FOR_CAPS)
            caps = advise(rows, fitted.model.plan, search, counts.user_spread(), tiring=ITEM in tiring)
            results = replace(results, caps=caps)
        if brief:
            return results
        advice = search.advice(tiring, _volume_rates(results, fitted))
    if results.near_duplicates and any(rule.by == "similar" for rule in advice.rules):
        advice = replace(advice, similar_threshold=results.near_duplicates.threshold)
    return replace(results, policy=advice)


def _volume_rates(results: DiagnosisResults, fitted: FittedLog) -> dict[int, Estimate]:
    """The pooled rate of volume on each surface that has one, by the surface's index."""
    by_surface = results.segments.get("surface")
    rates = {}
    for index, label in enumerate(fitted.model.plan.segments.surfaces.labels):
        found = by_surface.get(label) if by_surface else results
        if found and found.volume_fatigue and found.volume_fatigue.pooled:
            rates[index] = found.volume_fatigue.pooled
    return rates
