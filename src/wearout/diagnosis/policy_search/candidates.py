"""Stand-ins for the candidates that production ranked below each slate, which no log records.

They are real items, so a rule can hold them and a user can tire of them. A stand-in comes back from the
user's earlier slates as often as the slate's own last items do. Otherwise it is an item that the same
surface showed to someone else at about that time, and that this user has not met, if there is one. It is a
near-duplicate of something that the user has seen as often as the slate's last new items are.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from wearout.data.log import HOUR
from wearout.data.schema import SIMILAR
from wearout.diagnosis.policy_search.sample import ReplaySample
from wearout.metrics.fatigue import previous_rows
from wearout.runtime.compiled import kernel, reads, writes

_DEPTH_FACTOR, _LEAST_DEPTH, _MOST_STAND_INS = 4, 24, 100
_POOL_REACH = 12 * HOUR
_RANK_SPREAD = 0.6
"""The standard deviation of the log of the ratio between an item's ranks in two slates."""
_TRIES, _TRIES_FOR_A_STORY = 6, 30


@dataclass(frozen=True, eq=False)
class RankedCandidates:
    """The candidates of a sample's slates, best first: the logged rows, then the stand-ins."""

    offsets: np.ndarray
    """Slate `s` has `rows[offsets[s] : offsets[s + 1]]`. A slate that is not replayed has no stand-ins."""
    rows: np.ndarray
    """int32: a row of the sample that shows the candidate's item; -1 where no stand-in could be found."""
    is_first: np.ndarray
    """For each row of the sample, whether it is the user's first impression of the item."""

    @classmethod
    def of(cls, sample: ReplaySample) -> "RankedCandidates":
        sizes, surface, time = sample.slate_sizes, sample.slate_surface, sample.slate_time
        full = np.maximum(sizes, sample.slate_lengths[surface])
        depths = np.where(time >= sample.start, candidate_depth(full), sizes)
        offsets = np.append(0, np.cumsum(depths))

        # The pool is in order of surface and time. Each slate draws from the part that is near it.
        def place(surfaces: np.ndarray, times: np.ndarray) -> np.ndarray:
            return (surfaces.astype(np.int64) << 40) + (times - sample.start) // 10**6

        pool = np.flatnonzero(sample.time >= sample.start - _POOL_REACH)
        places = place(sample.surface[pool], sample.time[pool])
        order = np.argsort(places, kind="stable")
        bounds = np.array(
            [
                np.searchsorted(places[order], place(surface, time - _POOL_REACH), "left"),
                np.searchsorted(places[order], place(surface, time + _POOL_REACH), "right"),
            ]
        )
        slate = np.repeat(np.arange(len(sizes)), sizes)
        previous = previous_rows(sample.user_offsets, sample.item, slate)
        random = np.random.default_rng(0)
        draws = random.random(1 << 16), np.exp(_RANK_SPREAD * random.standard_normal(1 << 12))
        rows = np.full(offsets[-1], -1, np.int32)
        slates = sample.user_slates, sample.slate_offsets, np.where(previous < 0, -1, slate[previous])
        story = sample.first_values(SIMILAR) if SIMILAR in sample.keys else sample.item
        _fill(*slates, sample.item, story, pool[order], bounds, *draws, offsets, rows)
        return cls(offsets, rows, previous < 0)


def candidate_depth(slate_length: np.ndarray) -> np.ndarray:
    """How many candidates a slate is taken to have, its own items included."""
    return np.clip(_DEPTH_FACTOR * slate_length, _LEAST_DEPTH, slate_length + _MOST_STAND_INS)


@kernel(
    *(reads(np.int64), reads(np.int64), reads(np.int64), reads(np.int32), reads(np.int32)),
    *(reads(np.int64), reads(np.int64, 2)),
    *(reads(np.float64), reads(np.float64), reads(np.int64), writes(np.int32)),
)
def _fill(
    user_slates: Any, slate_offsets: Any, previous_slate: Any, item: Any, story: Any, pool: Any,
    pool_bounds: Any, uniforms: Any, rank_ratios: Any, offsets: Any, out: Any,
) -> None:  # fmt: skip
    """Write `RankedCandidates.rows`.

    `previous_slate` is where each row's user last saw its item, or -1. `story` is each row's cluster of
    near-duplicates.
    """
    last_shown = np.full(story.max() + 2, -1, np.int64)
    last_offered = np.full(item.max() + 1, -1, np.int64)
    draw = 0
    for user in range(len(user_slates) - 1):
        begin = user_slates[user]
        for slate in range(begin, user_slates[user + 1]):
            first, size = slate_offsets[slate], slate_offsets[slate + 1] - slate_offsets[slate]
            for rank in range(size):
                out[offsets[slate] + rank] = first + rank
                last_offered[item[first + rank]] = slate
            low, high = pool_bounds[0, slate], pool_bounds[1, slate]
            for rank in range(size, offsets[slate + 1] - offsets[slate]):
                draw += 1
                template = first + size - 1 - int(uniforms[draw % len(uniforms)] * size / 2)
                source, found = previous_slate[template], -1
                for _ in range(_TRIES if source >= 0 else 0):
                    draw += 1
                    at = offsets[source] + int((rank + 0.5) * rank_ratios[draw % len(rank_ratios)])
                    if at < offsets[source + 1] and out[at] >= 0 and last_offered[item[out[at]]] != slate:
                        found = out[at]
                        break
                is_retold, best_fit = source < 0 and last_shown[story[template]] >= begin, 0
                for _ in range(0 if found >= 0 else _TRIES_FOR_A_STORY if is_retold else _TRIES):
                    draw += 1
                    row = pool[low + int(uniforms[draw % len(uniforms)] * (high - low))]
                    is_new = last_offered[item[row]] < begin
                    is_like_template = (last_shown[story[row]] >= begin) == is_retold
                    fit = 2 * is_new + is_like_template
                    if last_offered[item[row]] != slate and fit >= best_fit:
                        found, best_fit = row, fit
                        if is_new and is_like_template:
                            break
                if found >= 0:
                    out[offsets[slate] + rank] = found
                    last_offered[item[found]] = slate
            for row in range(first, first + size):
                last_shown[story[row]] = slate
