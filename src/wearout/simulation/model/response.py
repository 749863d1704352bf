"""What a simulated user does with a slate: scroll, click, buy, hide, tire, and stay or leave."""

from typing import Any

import numpy as np

from wearout.runtime.compiled import subroutine
from wearout.simulation.model.draws import (
    AUTHOR,
    CLICK,
    FOLLOW,
    HIDE,
    LEAVE,
    PAUSE,
    PURCHASE,
    READING,
    SCROLL,
    STAY,
    derive,
    normal,
    uniform,
    visit_key,
)
from wearout.simulation.model.records import (
    DAY,
    HOME,
    MAX_PRODUCTION_CAP,
    MAX_TAGS,
    MINUTE,
    NONE,
    PUSH,
    RELATED,
    SECOND,
)
from wearout.simulation.model.schedule import move_to_next_visit, schedule_push, schedule_session

FATIGUE_FLOOR = 0.15
EARLY_RISE = 0.35
PUSH_HALF_LIFE, ANNOYANCE_HALF_LIFE = DAY, 7 * DAY
PUSH_ANNOYANCE = 5.0
"""An unwanted push annoys as much as this many unwanted rows of a slate."""
PURCHASE_RATE = 0.2


@subroutine
def respond(
    parameters: Any, items: Any, user: Any, state: Any, memory: Any, slate: Any, count: int, out: Any
) -> None:
    """Show the first `count` candidates of `slate`, write their rows, and move on to the next visit."""
    visit, time, surface = visit_key(user, state), state.time, state.surface
    if parameters.pushes_per_day or parameters.annoyance:
        state.push_load *= np.exp2((state.decayed_at - time) / PUSH_HALF_LIFE)
        state.annoyance *= np.exp2((state.decayed_at - time) / ANNOYANCE_HALF_LIFE)
        state.decayed_at = time
    tiring = user.tiring * (1 + parameters.fatigue_growth * time / (7 * DAY))
    viewed, first_click = True, NONE
    with_fatigue, without_fatigue = 1e-30, 1e-30
    for slot in range(count):
        candidate, row = slate[slot], out[slot]
        item = items[candidate.item]
        if slot > 0 and surface == HOME and viewed:
            viewed = uniform(derive(visit, SCROLL, slot)) < parameters.scroll_rate
        row.time, row.user, row.visit, row.item = time, user.id, state.visits, candidate.item
        row.position, row.surface, row.viewed, row.base_score = (
            slot + 1,
            surface,
            viewed,
            candidate.base_score,
        )

        fatigue = _fatigue(parameters, item, tiring, state, memory, row)
        # Interest is capped, and not the probability, so that fatigue and position stay exact multipliers.
        most = 1 + (parameters.favourite_boost if item.is_music else parameters.early_rise)
        interest = min(np.exp(candidate.interest), 1 / most)
        attention = (slot + 1.0) ** -parameters.position_bias[surface] if viewed else 0.0
        row.position_free = interest * fatigue
        row.probability = interest * fatigue * attention
        with_fatigue += interest * attention * fatigue
        without_fatigue += interest * attention

        _act(parameters, item, user, state, derive(visit, CLICK, candidate.item), fatigue, row)
        if row.click_delay and first_click == NONE:
            first_click = candidate.item
    # Memory changes afterwards, since the items of one slate do not tire the user of each other.
    for slot in range(count):
        if out[slot].viewed:
            _remember(items[slate[slot].item], memory, out[slot])

    state.visits += 1
    if surface == PUSH:
        state.push_load += count
        schedule_push(parameters, user, state)
    elif surface == HOME:
        odds = parameters.stay_odds * (0.9 if first_click == NONE else 1.2) * with_fatigue / without_fatigue
        _stay_or_leave(parameters, user, state, visit, odds if count else 0.0)
        follows = first_click != NONE and uniform(derive(visit, FOLLOW, 0)) < parameters.related_rate
        if follows and time + MINUTE < parameters.end:
            state.time, state.surface, state.anchor = time + MINUTE, RELATED, first_click
            return
    move_to_next_visit(parameters, user, state)


@subroutine
def _fatigue(parameters: Any, item: Any, tiring: float, state: Any, memory: Any, row: Any) -> float:
    """Write each key's true multiplier into `row`, and return their product."""
    time, half_life = state.time, parameters.item_recovery
    own = _claim(memory[item.slot], row.item)
    load = _decayed_load(own, time, half_life)
    if item.is_music:
        row.item_fatigue = 1 + parameters.favourite_boost if own.clicked else 1.0
    else:
        row.item_fatigue = _multiplier(parameters.item_strength * tiring * load)
        if parameters.early_rise > 0:
            row.item_fatigue *= 1 + parameters.early_rise * load * np.exp(1 - load)
    category_load = _decayed_load(memory[item.category_slot], time, parameters.category_recovery)
    row.category_fatigue = _multiplier(parameters.category_strength * tiring * category_load)
    row.similar_fatigue = row.author_fatigue = row.tags_fatigue = row.volume_fatigue = 1.0
    if item.story_slot != NONE:
        # These keys count other items only, so the item's own load comes off each.
        story_load = _decayed_load(_claim(memory[item.story_slot], item.story), time, half_life) - load
        row.similar_fatigue = _multiplier(parameters.similar_strength * tiring * story_load)
        author_load = _decayed_load(memory[item.author_slot], time, half_life) - load
        if item.has_tiring_author:
            row.author_fatigue = _multiplier(parameters.author_strength * tiring * author_load)
        tag_load = 0.0
        for place in range(MAX_TAGS):
            if item.tags[place] != NONE:
                tag_load += _decayed_load(memory[item.tag_slots[place]], time, half_life) - load
        row.tags_fatigue = _multiplier(parameters.tag_strength * tiring * tag_load)
        if state.surface == PUSH:
            row.volume_fatigue = _multiplier(parameters.push_strength * tiring * state.push_load)
    others = row.similar_fatigue * row.author_fatigue * row.tags_fatigue * row.volume_fatigue
    return row.item_fatigue * row.category_fatigue * others


@subroutine
def _multiplier(dose: float) -> float:
    # Subtracting two equal loads can leave a rounding error, which is no exposure.
    return 1 + (1 - FATIGUE_FLOOR) * (np.exp(-dose) - 1) if dose > 1e-12 else 1.0


@subroutine
def _decayed_load(exposure: Any, time: int, half_life: float) -> float:
    """Bring the exposure's load up to `time`, and return it."""
    if exposure.time != time:
        exposure.load *= np.exp2((exposure.time - time) / half_life)
        exposure.time = time
    return exposure.load


@subroutine
def _claim(exposure: Any, owner: int) -> Any:
    """The memory slot for `owner`, cleared if it still holds a retired item or story."""
    if exposure.owner != owner:
        forget(exposure)
        exposure.owner = owner
    return exposure


@subroutine
def forget(exposure: Any) -> None:
    """Make a memory slot that of a new user."""
    exposure.time, exposure.load, exposure.owner, exposure.clicked = 0, 0.0, 0, False
    for place in range(MAX_PRODUCTION_CAP):
        exposure.recent[place] = 0


@subroutine
def _act(parameters: Any, item: Any, user: Any, state: Any, luck: Any, fatigue: float, row: Any) -> None:
    """Draw the click and the outcomes of one row. A tiresome row that is ignored annoys the user."""
    row.click_delay, row.dwell, row.revenue, row.hide, row.unsubscribe = 0, 0.0, 0.0, False, False
    if uniform(luck) < row.probability:
        row.click_delay = 1000 * int(2000 + 48_000 * uniform(derive(luck, PAUSE, 0)))
        row.dwell = np.rint(400 * np.sqrt(fatigue) * np.exp(0.6 * normal(derive(luck, READING, 0)))) / 10
        if uniform(derive(luck, PURCHASE, 0)) < PURCHASE_RATE:
            row.revenue = item.price
    elif row.viewed:
        weariness = max(1 - fatigue, 0.0)
        state.annoyance += weariness * (PUSH_ANNOYANCE if state.surface == PUSH else 1.0)
        if parameters.hide_rate:
            dislike = np.exp(-normal(derive(user.key, AUTHOR, item.author)))
            chance = parameters.hide_rate * dislike * (1 + 8 * weariness)
            row.hide = uniform(derive(luck, HIDE, 0)) < chance
        if state.surface == PUSH:
            chance = parameters.unsubscribe_rate * (1 + 8 * weariness)
            row.unsubscribe = uniform(derive(luck, LEAVE, 0)) < chance
            state.unsubscribed |= row.unsubscribe


@subroutine
def _remember(item: Any, memory: Any, row: Any) -> None:
    """Add one impression to each of the item's keys. `_fatigue` has brought their loads up to date."""
    own = memory[item.slot]
    own.load += 1
    own.clicked |= row.click_delay > 0
    memory[item.category_slot].load += 1
    if item.story_slot != NONE:
        for place in range(MAX_PRODUCTION_CAP - 1, 0, -1):
            own.recent[place] = own.recent[place - 1]
        own.recent[0] = row.time // SECOND
        memory[item.story_slot].load += 1
        memory[item.author_slot].load += 1
        memory[item.author_slot].clicked |= row.click_delay > 0
        for place in range(MAX_TAGS):
            if item.tags[place] != NONE:
                memory[item.tag_slots[place]].load += 1


@subroutine
def _stay_or_leave(parameters: Any, user: Any, state: Any, visit: Any, odds: float) -> None:
    """Schedule the session's next home slate, at the given odds, or else the next session."""
    pause = MINUTE - int(3 * MINUTE * np.log(uniform(derive(visit, PAUSE, 0)))) // 1000 * 1000
    if uniform(derive(visit, STAY, 0)) * (1 + odds) < odds and state.time + pause < parameters.end:
        state.home_time, state.depth = state.time + pause, state.depth + 1
    else:
        schedule_session(parameters, user, state)
