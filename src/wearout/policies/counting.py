"""The kernel that evaluates all of a policy's rules in one pass over users' events and slates.

Each value that a user's candidates have gets a *slot*. A rule lists the events that it counts in time order,
and slides its window along that list from slate to slate, so the time is linear in events plus candidates.
"""

from typing import Any

import numpy as np
from numba import boolean, int64

from wearout.data.labels import NO_KEY
from wearout.data.log import NEVER
from wearout.features.sweep import MAX_EVENTS
from wearout.runtime.compiled import kernel, reads, sort_along, subroutine, writes

RULE = np.dtype([(name, np.int64) for name in ("key", "source", "max", "per", "where", "count", "stop")])
"""A rule as the kernel reads it. `key` is its column, and `source` its row of the events' times.

Its `where` is the conditions `[where, count)`, and its `count` the conditions `[count, stop)`.
"""
CONDITION = np.dtype([(name, np.int64) for name in ("column", "first", "stop")])
"""A row meets it if it has one of the ascending `allowed[first:stop]` in the column."""
IMPRESSIONS = 0
"""The `source` of a rule that counts impressions."""


@subroutine
def _entries(offsets: Any, layout: Any, column: int, first_row: int, stop_row: int) -> tuple[int, int]:
    """Where the values of a run of rows lie in `keys`."""
    start, at = layout[column, 0], layout[column, 1]
    if at < 0:
        return start + first_row, start + stop_row
    return start + offsets[at + first_row], start + offsets[at + stop_row]


@subroutine
def _first_at_least(values: Any, low: int, high: int, wanted: int) -> int:
    while low < high:
        middle = (low + high) // 2
        if values[middle] < wanted:
            low = middle + 1
        else:
            high = middle
    return low


@subroutine
def _meets(
    conditions: Any, first: int, stop: int, allowed: Any, keys: Any, offsets: Any, layout: Any, row: int
) -> bool:
    for number in range(first, stop):
        condition, found = conditions[number], False
        start, end = _entries(offsets, layout, condition.column, row, row + 1)
        for entry in range(start, end):
            place = _first_at_least(allowed, condition.first, condition.stop - 1, keys[entry])
            found |= allowed[place] == keys[entry]
        if not found:
            return False
    return True


@subroutine
def _probe(table: Any, key: int) -> int:
    """The row that holds `key`, or would, in a hash table of (key, slot) whose size is a power of two."""
    place = key & (len(table) - 1)
    while table[place, 0] != key and table[place, 0] != NO_KEY:
        place = (place + 1) & (len(table) - 1)
    return place


@kernel(
    *(reads(RULE), reads(CONDITION), reads(np.int64), int64),
    *(reads(np.int64), reads(np.int64), reads(np.int64, 2)),
    *(reads(np.int64), reads(np.int64, 2), reads(np.int64), reads(np.int64), reads(np.int64)),
    *(reads(np.int64), reads(np.int64), reads(np.int64), reads(np.int64), boolean),
    *(writes(np.bool_, 2), writes(np.int64, 2)),
)
def evaluate_rules(
    rules: Any, conditions: Any, allowed: Any, key_columns: int,
    keys: Any, offsets: Any, layout: Any,
    past_time: Any, event_times: Any, past_start: Any, past_stop: Any, reserved_time: Any,
    user_offsets: Any, slate_offsets: Any, candidate_time: Any, order: Any, within_slates: bool,
    held: Any, tiredness: Any,
) -> int:  # fmt: skip
    """Find the rules that hold each candidate, and return how many candidates are held.

    Args:
        rules, conditions, allowed: The policy. Its keys are the first `key_columns` columns.
        keys, offsets, layout: The packed columns of the past rows, the reserved rows and the candidates.
        past_time, past_start, past_stop, user_offsets, candidate_time: As in a `Batch`.
        event_times: [source, past row]: when the row was shown or had an outcome, or `NEVER`.
        reserved_time: The reservations of a batch of one user. They count whatever their time.
        slate_offsets: Where each slate starts among the candidates, and among `order`.
        order: The candidates of each slate, best first.
        within_slates: Whether better candidates that are not held count as impressions.
        held: Receives [candidate, rule].
        tiredness: Receives [2, candidate]: a held candidate's count, and the time of its newest event.
    """
    first_candidate = len(past_time) + len(reserved_time)
    slots = np.empty(layout[key_columns, 0] if key_columns < len(layout) else len(keys), np.int32)
    # Rule `r`'s listed events end at `stops[r]`, and those in its window are `[tails[r], heads[r])`.
    heads, tails, stops = np.empty((3, len(rules)), np.int64)
    counted = np.empty(len(rules), np.int64)
    held_candidates, slate = 0, 0
    for user in range(len(user_offsets) - 1):
        first, stop = user_offsets[user], user_offsets[user + 1]
        if first == stop:
            continue
        oldest, newest = past_start[user], past_stop[user]
        event_rows = ((oldest, newest), (len(past_time), first_candidate))
        slot_count, room = _assign_slots(
            rules, key_columns, keys, offsets, layout,
            first_candidate + first, first_candidate + stop, event_rows, slots,
        )  # fmt: skip

        times, event_slots, listed = np.empty(room, np.int64), np.empty(room, np.int32), 0
        for number in range(len(rules)):
            heads[number] = tails[number] = listed
            listed = stops[number] = _list_events(
                rules[number], conditions, allowed, keys, offsets, layout, slots,
                past_time, event_times, oldest, newest, reserved_time, candidate_time[first],
                times, event_slots, listed,
            )  # fmt: skip

        counts, in_slate = np.zeros((2, len(rules), slot_count), np.int32)
        latest = np.empty((len(rules), slot_count), np.int64)
        while slate + 1 < len(slate_offsets) and slate_offsets[slate] < stop:
            slate_start, slate_stop = slate_offsets[slate], slate_offsets[slate + 1]
            slate += 1
            now = candidate_time[slate_start]
            newest_unseen = _first_at_least(past_time, oldest, newest, now) - MAX_EVENTS - 1
            for number in range(len(rules)):
                cutoff = now - rules[number].per
                if newest_unseen >= oldest:
                    cutoff = max(cutoff, past_time[newest_unseen])
                head, tail = heads[number], tails[number]
                while head < stops[number] and times[head] < now:
                    counts[number, event_slots[head]] += 1
                    latest[number, event_slots[head]] = times[head]
                    head += 1
                while tail < head and times[tail] <= cutoff:
                    counts[number, event_slots[tail]] -= 1
                    tail += 1
                heads[number], tails[number] = head, tail

            for place in range(slate_start, slate_stop):
                candidate = order[place]
                row, is_held, last_time = first_candidate + candidate, False, -NEVER
                for number in range(len(rules)):
                    rule, most, newest_time = rules[number], 0, -NEVER
                    start, end = _entries(offsets, layout, rule.key, row, row + 1)
                    for entry in range(start, end):
                        slot = slots[entry]
                        if slot >= 0:
                            most = max(most, counts[number, slot] + in_slate[number, slot])
                            if counts[number, slot]:
                                newest_time = max(newest_time, latest[number, slot])
                    counted[number] = most
                    if most >= rule.max and _meets(
                        conditions, rule.where, rule.count, allowed, keys, offsets, layout, row
                    ):
                        held[candidate, number] = is_held = True
                        last_time = max(last_time, newest_time)
                if is_held:
                    held_candidates += 1
                    tiredness[0, candidate] = _highest_count(rules, counted, held, candidate)
                    tiredness[1, candidate] = last_time
                elif within_slates:
                    _count_in_slate(rules, conditions, allowed, keys, offsets, layout, slots, row, in_slate)

            first_row, stop_row = first_candidate + slate_start, first_candidate + slate_stop
            for number in range(len(rules)):
                start, end = _entries(offsets, layout, rules[number].key, first_row, stop_row)
                for entry in range(start, end):
                    if slots[entry] >= 0:
                        in_slate[number, slots[entry]] = 0
    return held_candidates


@subroutine
def _assign_slots(
    rules: Any, key_columns: int, keys: Any, offsets: Any, layout: Any,
    first_row: int, stop_row: int, event_rows: Any, slots: Any,
) -> tuple[int, int]:  # fmt: skip
    """Give each value of one user's candidate rows a slot, and write each entry's into `slots`, or else -1.

    Returns the number of slots, and the most events that all rules together can list.
    """
    size, values = 16, 0
    for column in range(key_columns):
        start, end = _entries(offsets, layout, column, first_row, stop_row)
        values += end - start
    while size < 4 * values:
        size *= 2
    table, slot_count, room = np.zeros((size, 2), np.int64), 0, 0
    for column in range(key_columns):
        start, end = _entries(offsets, layout, column, first_row, stop_row)
        for entry in range(start, end):
            place = _probe(table, keys[entry])
            if table[place, 0] != keys[entry]:
                slot_count += 1
                table[place, 0], table[place, 1] = keys[entry], slot_count
            slots[entry] = table[place, 1] - 1
        found = 0
        for first_event, stop_event in event_rows:
            start, end = _entries(offsets, layout, column, first_event, stop_event)
            for entry in range(start, end):
                slots[entry] = table[_probe(table, keys[entry]), 1] - 1
                found += slots[entry] >= 0
        for number in range(len(rules)):
            if rules[number].key == column:
                room += found
    return slot_count, room


@subroutine
def _list_events(
    rule: Any, conditions: Any, allowed: Any, keys: Any, offsets: Any, layout: Any, slots: Any,
    past_time: Any, event_times: Any, oldest: int, newest: int, reserved_time: Any, first_slate_time: int,
    times: Any, event_slots: Any, first: int,
) -> int:  # fmt: skip
    """List one user's events that a rule counts, in time order from index `first`. Returns their end."""
    first_reserved, reserved_count = len(past_time), 0
    if rule.source == IMPRESSIONS:  # An outcome may lie in the window although its impression does not.
        oldest = _first_at_least(past_time, oldest, newest, first_slate_time - rule.per)
        reserved_count = len(reserved_time)
    listed, is_sorted = first, True
    for index in range(oldest, newest + reserved_count):
        if index < newest:
            row, time = index, event_times[rule.source, index]
        else:
            row = first_reserved + index - newest
            time = min(reserved_time[index - newest], first_slate_time - 1)
        if time == NEVER:
            continue
        start, end = _entries(offsets, layout, rule.key, row, row + 1)
        for entry in range(start, end):
            if slots[entry] >= 0 and _meets(
                conditions, rule.count, rule.stop, allowed, keys, offsets, layout, row
            ):
                is_sorted &= listed == first or times[listed - 1] <= time
                times[listed], event_slots[listed] = time, slots[entry]
                listed += 1
    if not is_sorted:
        sort_along(times, event_slots, first, listed)
    return listed


@subroutine
def _count_in_slate(
    rules: Any, conditions: Any, allowed: Any, keys: Any, offsets: Any, layout: Any, slots: Any,
    row: int, in_slate: Any,
) -> None:  # fmt: skip
    """Count a candidate as an impression for the rest of its slate."""
    for number in range(len(rules)):
        rule = rules[number]
        if rule.source == IMPRESSIONS and _meets(
            conditions, rule.count, rule.stop, allowed, keys, offsets, layout, row
        ):
            start, end = _entries(offsets, layout, rule.key, row, row + 1)
            for entry in range(start, end):
                if slots[entry] >= 0:
                    in_slate[number, slots[entry]] += 1


@subroutine
def _highest_count(rules: Any, counted: Any, held: Any, candidate: int) -> int:
    """The highest count of any rule that has the same key as one that holds the candidate."""
    highest = 0
    for holding in range(len(rules)):
        if held[candidate, holding]:
            for number in range(len(rules)):
                if rules[number].key == rules[holding].key:
                    highest = max(highest, counted[number])
    return highest
