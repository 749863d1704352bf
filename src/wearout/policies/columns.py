"""The columns of labels that rules read, packed into the flat arrays that the counting kernel takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from wearout.data.labels import NO_KEY
from wearout.data.log import NEVER
from wearout.features.batch import Candidates, Past
from wearout.policies.rule import CLICK, USER

Members = tuple[np.ndarray | None, np.ndarray]
"""A column's offsets and keys. Row `r` has `keys[offsets[r] : offsets[r + 1]]`, or `keys[r]` if None."""

_ONE_VALUE = np.ones(1, np.int64)


@dataclass(frozen=True, eq=False)
class Reserved:
    """Items that earlier ranks returned to one user, and that count as impressions for now."""

    time: np.ndarray
    columns: Mapping[str, Members]

    def members(self, name: str) -> Members:
        return self.columns.get(name) or (None, np.full(len(self.time), NO_KEY))


def members_of(rows: Past | Candidates | Reserved, name: str) -> Members:
    """Each row's values in a column. For the key `user`, all rows have the same."""
    if name == USER:
        return None, _ONE_VALUE.repeat(len(rows.time))
    if isinstance(rows, Reserved):
        return rows.members(name)
    if name not in rows.lists:
        return None, rows.labels(name)
    offsets, keys = rows.members(name)
    if name in rows.groups:
        return offsets, keys
    # A segment such as `a|b` is matched by each of its values, and also as it stands.
    return offsets + np.arange(len(offsets)), np.insert(keys, offsets[:-1], rows.labels(name))


def event_times(past: Past, outcome: str | None) -> np.ndarray:
    """When each past row had an outcome, or was shown if `outcome` is None. `NEVER` if it did not."""
    if outcome == CLICK:
        return past.click_time
    if outcome is None:
        return np.where(past.shown, past.time, NEVER)
    return past.outcome_times[outcome] if outcome in past.outcome_times else np.full(len(past.time), NEVER)


def pack(blocks: Sequence[Past | Candidates | Reserved], names: Sequence[str]) -> tuple[np.ndarray, ...]:
    """The named columns of several blocks of rows, which are numbered one after the other.

    Returns:
        `keys`, `offsets` and `layout`. Column `c` starts at `keys[layout[c, 0]]`. If it has one value a row,
        `layout[c, 1]` is -1. Otherwise its rows' offsets from that start begin at `offsets[layout[c, 1]]`.
    """
    keys: list[np.ndarray] = []
    offsets, layout, key_count, offset_count = [np.zeros(0, np.int64)], [], 0, 0
    for name in names:
        parts = [members_of(block, name) for block in blocks]
        is_ragged = any(own_offsets is not None for own_offsets, _ in parts)
        layout.append((key_count, offset_count if is_ragged else -1))
        size = 0
        for own_offsets, own_keys in parts:
            if is_ragged:
                offsets.append(size + (np.arange(len(own_keys)) if own_offsets is None else own_offsets[:-1]))
                offset_count += len(offsets[-1])
            keys.append(own_keys)
            size += len(own_keys)
        if is_ragged:
            offsets.append(np.array([size]))
            offset_count += 1
        key_count += size
    return np.concatenate(keys), np.concatenate(offsets), np.array(layout)
