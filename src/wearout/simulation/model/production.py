"""The simulated feed's own recommender: it retrieves candidates for a visit and scores them."""

from typing import Any

import numpy as np

from wearout.runtime.compiled import subroutine
from wearout.simulation.model.draws import (
    AUTHOR,
    CATEGORY,
    ESTIMATE,
    LASTING_ERROR,
    ORDER,
    STRATUM,
    TAG,
    derive,
    normal,
    uniform,
    visit_key,
)
from wearout.simulation.model.records import (
    DAY,
    MAX_TAGS,
    NONE,
    POPULAR,
    RANDOM,
    RELATED,
    SECOND,
    TASTE_DIMENSIONS,
)

CATEGORY_TASTE, AUTHOR_TASTE, TAG_TASTE, ITEM_TASTE = 0.35, 0.2, 0.15, 0.3
"""Standard deviations of the log of interest."""
BASE_SCORE_NOISE = 0.1
RELATED_POOL = 500
"""A related carousel draws on this many of the most popular items."""
CAP_PENALTY = 20.0
"""Enough to put an item that production's cap holds behind all others."""


@subroutine
def retrieve(
    parameters: Any, items: Any, stock: Any, strata: Any, user: Any, state: Any, memory: Any, out: Any
) -> int:
    """Write the scored candidates for the user's next visit into `out`, and return their number.

    Home and push draw one item from each stratum of the live items. A related carousel takes the most
    popular items that share the category or the author of the item that was clicked.
    """
    visit, period, live = visit_key(user, state), state.time // parameters.stock_period, stock.shape[1]
    is_related = state.surface == RELATED
    rotation = int(uniform(visit) * live) if parameters.ranker == RANDOM else 0
    count = 0
    for draw in range(min(live, RELATED_POOL) if is_related else len(strata) - 1):
        place = draw
        if not is_related:
            width = strata[draw + 1] - strata[draw]
            place = rotation + strata[draw] + int(uniform(derive(visit, STRATUM, draw)) * width)
        stocked = stock[period, place - live if place >= live else place]
        item = items[stocked.item]
        if is_related:
            anchor = items[state.anchor]
            alike = item.category == anchor.category or item.author == anchor.author
            if not alike or stocked.item == state.anchor or count == len(out):
                continue
        exposure = memory[item.slot]
        if parameters.withdraw_clicked and exposure.clicked and exposure.owner == stocked.item:
            continue
        candidate = out[count]
        candidate.item = stocked.item
        level = parameters.level + parameters.surface_level[state.surface] + user.level
        candidate.interest = level + stocked.appeal + parameters.taste * _taste(user, item)
        _score(parameters, item, stocked, user, visit, memory, candidate)
        if parameters.production_cap and exposure.owner == stocked.item:
            oldest_counted = exposure.recent[parameters.production_cap - 1]
            if oldest_counted and state.time - oldest_counted * SECOND < DAY:
                candidate.score -= CAP_PENALTY
        count += 1
    return count


@subroutine
def _taste(user: Any, item: Any) -> float:
    taste = CATEGORY_TASTE * normal(derive(user.key, CATEGORY, item.category))
    taste += AUTHOR_TASTE * normal(derive(user.key, AUTHOR, item.author))
    for dimension in range(TASTE_DIMENSIONS):
        taste += ITEM_TASTE * user.vector[dimension] * item.vector[dimension]
    for place in range(MAX_TAGS):
        if item.tags[place] != NONE:
            taste += TAG_TASTE * normal(derive(user.key, TAG, item.tags[place]))
    return taste


@subroutine
def _score(
    parameters: Any, item: Any, stocked: Any, user: Any, visit: Any, memory: Any, candidate: Any
) -> None:
    noise = derive(visit, ORDER, stocked.item)
    if parameters.ranker == RANDOM:
        candidate.score = uniform(noise)
    elif parameters.ranker == POPULAR:
        candidate.score = stocked.popularity + parameters.ranker_noise * normal(noise)
    else:
        estimate = candidate.interest + BASE_SCORE_NOISE * normal(derive(visit, ESTIMATE, stocked.item))
        if parameters.ranker_error:
            estimate += parameters.ranker_error * normal(derive(user.key, LASTING_ERROR, item.story))
        if parameters.click_feedback and memory[item.author_slot].clicked:
            estimate += parameters.click_feedback
        candidate.base_score = np.exp(estimate)
        candidate.score = estimate + parameters.ranker_noise * normal(noise)


@subroutine
def sort_best_first(candidates: Any, count: int, wanted: int) -> None:
    """Move the `wanted` best of the first `count` candidates to the front, in order."""
    for slot in range(wanted):
        best, top = slot, candidates[slot].score
        for other in range(slot + 1, count):
            if candidates[other].score > top:
                best, top = other, candidates[other].score
        a, b = candidates[slot], candidates[best]
        a.score, b.score = b.score, a.score
        a.item, b.item = b.item, a.item
        a.interest, b.interest = b.interest, a.interest
        a.base_score, b.base_score = b.base_score, a.base_score
