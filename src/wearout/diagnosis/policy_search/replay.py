"""Replays some users' slates under rules: which candidate fills each slot, and how tired the user is of it.

Each user comes at the logged times and looks at the logged number of slots. A held item's slot goes to the
next candidate, and what is shown in the replay is what later rules and later fatigue count.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import int64

from wearout.data.log import MINUTE
from wearout.diagnosis.click_model.model import ClickModel
from wearout.diagnosis.exposure import RECENT_WINDOWS, VOLUME, states_of
from wearout.diagnosis.policy_search.candidates import RankedCandidates
from wearout.diagnosis.policy_search.sample import ReplaySample
from wearout.policies.durations import microseconds
from wearout.policies.rule import Rule
from wearout.runtime.compiled import kernel, reads, subroutine, writes

_RULE = np.dtype([(name, np.int64) for name in ("key", "max", "per", "drops")])
_SHORT_WINDOW, _LONG_WINDOW = (minutes * MINUTE for minutes in RECENT_WINDOWS)
_MOST_COUNTED = 26
"""The click model's bins tell no higher counts in a window apart."""
_ENTRY = np.dtype([(name, np.int64) for name in ("time", "value", "item", "previous", "count")])
"""An impression in one value's history: the entry before it or -1, and how many there are up to it."""


@dataclass(frozen=True, eq=False)
class Replayed:
    """The arrays have one entry for each of `Replayer.slots`."""

    rank: np.ndarray
    """The rank, from 0, that production gave the candidate in the slot; -1 if the slot stays empty."""
    log_fatigue: np.ndarray
    """The log of what the user's exposure multiplies that candidate's click rate by."""
    held: np.ndarray
    """Whether a rule held the item that the log has in the slot."""
    volume: np.ndarray | None
    """The user's recent slates on the slot's surface, if the replay follows volume."""


class Replayer:
    """Replays a range of a sample's users. Volume rules count their own surface; others count everything.

    Attributes:
        slots: The replayed rows of the sample.
        slates: The replayed slates.
        surface: Each slot's surface.
        is_first: Whether the log has a first impression in each slot.
    """

    def __init__(
        self,
        sample: ReplaySample,
        candidates: RankedCandidates,
        model: ClickModel,
        tiring: Sequence[str],
        users: range,
    ):
        """`tiring` names the keys whose fatigue the replay follows."""
        self.sample, self._candidates, self._model, self.users = sample, candidates, model, users
        self._keys = [*sample.keys, VOLUME]
        self._tiring = [key for key in model.plan.keys if key.name in tiring]
        self._user_slates = sample.user_slates[users.start : users.stop + 1]
        is_ours = (sample.slate_user >= users.start) & (sample.slate_user < users.stop)
        is_replayed = is_ours & (sample.slate_time >= sample.start)
        self.slates = np.flatnonzero(is_replayed)
        self.slots = np.flatnonzero(np.repeat(is_replayed, sample.slate_sizes))
        self.surface, self.is_first = sample.surface[self.slots], candidates.is_first[self.slots]
        values_per_item = np.diff(sample.value_offsets[:: len(sample.keys)]).max()
        self._most_candidates = int(np.diff(candidates.offsets).max())
        self._most_entries = int(np.diff(sample.user_offsets).max() * (values_per_item + 1))

    def replay(self, rules: Sequence[Rule]) -> Replayed:
        sample, segments, count = self.sample, self.sample.plan.segments, len(self.slots)
        records = [(self._keys.index(r.by), r.max, microseconds(r.per), r.action == "drop") for r in rules]
        applies = np.ones((len(rules), len(segments.surfaces), np.prod(segments.shape)), bool)
        surface, combination = np.meshgrid(*map(np.arange, applies.shape[1:]), indexing="ij")
        for number, rule in enumerate(rules):
            for column, labels in rule.where.items():
                listed = np.isin(segments.reported()[column], labels)
                applies[number] &= listed[segments.index(column, surface, combination)]

        rank, held = np.full(count, -1, np.int32), np.zeros(count, bool)
        combinations = np.zeros(count, np.int16)
        exposure = np.zeros((len(self._tiring), 3, count), np.float32)
        followed = np.array([self._keys.index(key.name) for key in self._tiring], np.int64)
        volume_window = next(key.window for key in sample.plan.keys if key.name == VOLUME)
        _replay(
            np.array(records, _RULE), applies, self._user_slates, sample.slate_offsets, sample.start,
            sample.time, sample.item, sample.surface, sample.combination, sample.item_combination,
            self._candidates.offsets, self._candidates.rows, sample.value_offsets, sample.values,
            len(sample.keys), followed, volume_window, self._most_candidates,
            np.empty(self._most_entries, _ENTRY), rank, held, combinations, exposure,
        )  # fmt: skip
        multipliers = np.ones(count)
        for key, counted in zip(self._tiring, exposure, strict=True):
            states = states_of(key, *counted)
            multipliers *= self._model.effects[key.name].multipliers(self.surface, combinations, states)
        volume = exposure[-1, 0] if self._tiring and self._tiring[-1].name == VOLUME else None
        return Replayed(rank, np.log(multipliers.astype(np.float32)), held, volume)


@subroutine
def _append(entries: Any, newest: Any, used: int, value: int, time: int, item: int) -> int:
    entry, previous = entries[used], newest[value]
    entry.time, entry.value, entry.item, entry.previous = time, value, item, previous
    entry.count = 1 if previous < 0 else entries[previous].count + 1
    newest[value] = used
    return used + 1


@subroutine
def _count_since(entries: Any, at: int, since: int, most: int, other_than: int) -> int:
    """How many entries from `at` back are later than a time and not of one item, up to `most`."""
    count = 0
    while at >= 0 and count < most and entries[at].time > since:
        count += entries[at].item != other_than
        at = entries[at].previous
    return count


@subroutine
def _total(entries: Any, at: int) -> int:
    return 0 if at < 0 else entries[at].count


@kernel(
    *(reads(_RULE), reads(np.bool_, 3), reads(np.int64), reads(np.int64), int64),
    *(reads(np.int64), reads(np.int32), reads(np.int16), reads(np.int16), reads(np.int16)),
    *(reads(np.int64), reads(np.int32), reads(np.int64), reads(np.int32)),
    *(int64, reads(np.int64), int64, int64, writes(_ENTRY)),
    *(writes(np.int32), writes(np.bool_), writes(np.int16), writes(np.float32, 3)),
)
def _replay(
    rules: Any, applies: Any, user_slates: Any, slate_offsets: Any, start: int,
    time: Any, item: Any, surface: Any, combination: Any, item_combination: Any,
    candidate_offsets: Any, candidate_rows: Any, value_offsets: Any, values: Any,
    keys: int, followed: Any, volume_window: int, most_candidates: int, entries: Any,
    ranks: Any, held: Any, combinations: Any, exposure: Any,
) -> None:  # fmt: skip
    """Fill the slots of the users' slates from `start` on.

    Key number `keys` is volume, whose values are the surfaces. `applies` is by rule, surface and
    combination. `exposure` receives the arguments of `states_of` for each `followed` key.
    """
    first_surface = values.max() + 1
    newest = np.full(first_surface + applies.shape[1], -1, np.int64)
    in_slate = np.zeros(len(newest), np.int64)
    demoted_counts = np.empty(most_candidates, np.int64)
    slot = 0
    for user in range(len(user_slates) - 1):
        used = 0
        for slate in range(user_slates[user], user_slates[user + 1]):
            first, size = slate_offsets[slate], slate_offsets[slate + 1] - slate_offsets[slate]
            now, place, candidates = time[first], surface[first], candidate_offsets[slate]
            volume, filled = first_surface + place, size
            if now >= start:
                # Take the candidates that no rule holds, and then the least seen of those that are demoted.
                depth, filled = candidate_offsets[slate + 1] - candidates, 0
                of_request = combination[first] - item_combination[first]
                for rank in range(depth):
                    row, demoted_counts[rank] = candidate_rows[candidates + rank], -1
                    if row < 0:
                        continue
                    own, cells = item[row], item[row] * keys
                    segments, is_held, is_dropped = of_request + item_combination[row], False, False
                    for number in range(len(rules)):
                        rule = rules[number]
                        if not applies[number, place, segments]:
                            continue
                        is_volume = rule.key == keys
                        low = 0 if is_volume else value_offsets[cells + rule.key]
                        for index in range(low, 1 if is_volume else value_offsets[cells + rule.key + 1]):
                            value = volume if is_volume else values[index]
                            room = rule.max - (filled if is_volume else in_slate[value])
                            if _count_since(entries, newest[value], now - rule.per, room, -1) >= room:
                                is_held, is_dropped = True, is_dropped or rule.drops == 1
                    if is_held:
                        demoted_counts[rank] = -1 if is_dropped else _total(entries, newest[own])
                        if rank < size:
                            held[slot + rank] = True
                        continue
                    for index in range(value_offsets[cells], value_offsets[cells + keys]):
                        in_slate[values[index]] += 1
                    ranks[slot + filled] = rank
                    filled += 1
                    if filled == size:
                        break
                while filled < size:
                    best = -1
                    for rank in range(depth):
                        if demoted_counts[rank] >= 0 and (
                            best < 0 or demoted_counts[rank] < demoted_counts[best]
                        ):
                            best = rank
                    if best < 0:
                        break
                    ranks[slot + filled], demoted_counts[best] = best, -1
                    filled += 1

                for at in range(slot, slot + filled):
                    row = candidate_rows[candidates + ranks[at]]
                    own, combinations[at] = item[row], of_request + item_combination[row]
                    for number in range(len(followed)):
                        key, count, last, other_than = followed[number], 0, -1, -1
                        if key == keys:
                            last = newest[volume]
                            count = _count_since(entries, last, now - volume_window - 1, _MOST_COUNTED, -1)
                        else:
                            # A wider key counts other items only. Of several values, the first seen counts.
                            other_than = own if key else -1
                            own_count = _total(entries, newest[own]) if key else 0
                            for index in range(
                                value_offsets[own * keys + key], value_offsets[own * keys + key + 1]
                            ):
                                last = newest[values[index]]
                                count = _total(entries, last) - own_count
                                if count:
                                    break
                        if count:
                            while entries[last].item == other_than:
                                last = entries[last].previous
                            rest = now - entries[last].time
                            since = now - 1 - (_SHORT_WINDOW if rest < _SHORT_WINDOW else _LONG_WINDOW)
                            exposure[number, 0, at], exposure[number, 1, at] = count, rest / MINUTE
                            exposure[number, 2, at] = _count_since(
                                entries, last, since, _MOST_COUNTED, other_than
                            )

            for shown in range(filled):
                own = item[candidate_rows[candidates + (ranks[slot + shown] if now >= start else shown)]]
                for index in range(value_offsets[own * keys], value_offsets[(own + 1) * keys]):
                    used = _append(entries, newest, used, values[index], now, own)
                    in_slate[values[index]] = 0
            if filled:
                used = _append(entries, newest, used, volume, now, -2)
            slot += size if now >= start else 0
        for index in range(used):
            newest[entries[index].value] = -1
