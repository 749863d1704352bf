"""One bucket's rows in a multiplicative model, and the passes over them that a fit is made of.

A fit's iterations can magnify the last bit of a sum into a visible difference. So each row's term is first
rounded to a grid on which every sum is exact, and the fit is the same however the users are bucketed. The
`bound` that sets the grid is at least the sum of the terms' sizes over all buckets.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numba import types

from wearout.metrics.fatigue import user_sums
from wearout.runtime.compiled import kernel, prefetch, step
from wearout.runtime.draws import signs
from wearout.runtime.simd import LANES, doubles_of, empty_vectors, splat64
from wearout.runtime.sums import Sparse


@dataclass(frozen=True, eq=False)
class Design:
    """One bucket's rows.

    A model numbers its effects: first each factor's levels, then the cells. A bucket numbers only the cells
    that it has, so its work does not grow with the catalogue. Methods take and give the model's numbers.
    """

    user_keys: np.ndarray
    offsets: np.ndarray
    effects: np.ndarray
    """int32 [rows, factors + 1]: the bucket's number for each effect on the row. The cell's comes last."""
    events: np.ndarray
    """bool: the outcome."""
    levels: int
    cells: np.ndarray
    """Ascending: which of the model's cells the rows have."""

    @classmethod
    def of(
        cls,
        user_keys: np.ndarray,
        offsets: np.ndarray,
        events: np.ndarray,
        factors: Sequence[tuple[np.ndarray, int]],
        cell: np.ndarray,
    ) -> "Design":
        """`factors` holds, for each factor, the rows' levels and how many levels it has."""
        effects, levels = np.empty((len(events), len(factors) + 1), np.int32), 0
        for column, (level, count) in enumerate(factors):
            np.add(level, np.int32(levels), out=effects[:, column])
            levels += count
        cells, effects[:, -1] = _renumbered(cell, levels)
        return cls(user_keys, offsets, effects, events, levels, cells)

    def take(self, rows: np.ndarray) -> "Design":
        """The masked rows."""
        sizes = user_sums(self.offsets, rows).astype(np.int64)
        offsets, effects = np.append(0, np.cumsum(sizes[sizes > 0])), self.effects.compress(rows, 0)
        used, effects[:, -1] = _renumbered(effects[:, -1], self.levels)
        cells = self.cells[used - self.levels]
        return Design(self.user_keys[sizes > 0], offsets, effects, self.events[rows], self.levels, cells)

    def by_user(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, np.diff(self.offsets))

    @property
    def cell(self) -> np.ndarray:
        """Each row's cell in the model."""
        return self.numbers[self.effects[:, -1]] - self.levels

    @cached_property
    def numbers(self) -> np.ndarray:
        """The model's number for each of the bucket's effects."""
        return np.append(np.arange(self.levels), self.levels + self.cells)

    @cached_property
    def user_events(self) -> np.ndarray:
        return user_sums(self.offsets, self.events)

    def fitted(self, multipliers: np.ndarray, floor: float = 0) -> np.ndarray:
        """Each row's expected events, with no multiplier under `floor`."""
        return self._expected(np.maximum(multipliers[self.numbers], floor), None)[0]

    def expect(self, multipliers: np.ndarray, bound: float) -> tuple[Sparse, float]:
        """The expected events of each effect, and the likelihood's log normaliser."""
        _, sums, normaliser = self._expected(multipliers[self.numbers], bound)
        return Sparse(len(multipliers), self.numbers, sums), normaliser

    def _expected(self, multipliers: np.ndarray, bound: float | None) -> tuple[np.ndarray, np.ndarray, float]:
        """By row without a `bound`, and by effect with one."""
        by_row, rows = bound is None, (self.offsets, self.effects, self.user_events)
        rates, sums = np.empty(len(self.events) if by_row else self._longest), np.zeros(len(multipliers))
        return rates, sums, _expect(*rows, multipliers, rates, sums, by_row, _rounder(bound or 0))

    @cached_property
    def _longest(self) -> int:
        return int(np.diff(self.offsets).max(initial=0))

    def margins(self, size: int) -> Sparse:
        """[effects, 2]: the events of each effect, and the rows of each cell."""
        counted = self.effects.compress(self.events, 0).ravel(), self.effects[:, -1]
        counts = [np.bincount(each, minlength=len(self.numbers)) for each in counted]
        return Sparse(size, self.numbers, np.column_stack(counts))

    def signed_sums(
        self, rates: np.ndarray, size: int, lanes: int, bound: float
    ) -> tuple[np.ndarray, Sparse]:
        """The events of each level, and those of each effect less the expected.

        They are plain in the first lane, and carry the users' signs in the rest.
        """
        weights = aligned_zeros(len(self.user_keys), lanes)
        weights[:] = signs(self.user_keys, lanes)
        weights[:, 0] = 1
        observed, surplus = (aligned_zeros(len(self.numbers), lanes) for _ in range(2))
        _spread(self.offsets, self.effects, self.events.astype(np.float64), weights, observed)
        rounder = _rounder(bound)
        _spread(self.offsets, self.effects, self.events - rates + rounder - rounder, weights, surplus)
        return observed[: self.levels].copy(), Sparse(size, self.numbers, surplus)

    def curvature(self, rates: np.ndarray, directions: np.ndarray, bound: float) -> Sparse:
        """How the expected events move along each lane's direction, once the users' effects have followed.

        The lanes come back in blocks, as [effects, blocks, `LANES`].
        """
        size, blocks = len(self.numbers), directions.shape[1] // LANES
        along, kept = aligned_zeros(size, LANES), aligned_zeros(self._longest, LANES)
        moved = aligned_zeros(blocks * size, LANES).reshape(blocks, size, LANES)
        for block in range(blocks):  # One at a time and packed, they fit the cache better.
            along[:] = directions[self.numbers, block * LANES : (block + 1) * LANES]
            _curve(self.offsets, self.effects, rates, _rounder(bound), along, kept, moved[block])
        return Sparse(len(directions), self.numbers, moved.swapaxes(0, 1))


def aligned_zeros(rows: int, lanes: int) -> np.ndarray:
    """float64 zeros [rows, lanes] that kernels can read as SIMD vectors."""
    zeros = empty_vectors(rows, lanes // LANES, dtype=np.float64).reshape(rows, lanes)
    zeros.fill(0)
    return zeros


def _rounder(bound: float) -> float:
    """Adding this and taking it away again rounds a number to the grid."""
    return math.ldexp(3, math.frexp(bound)[1])


def _renumbered(codes: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct codes, and each row's place among them from `first` on. It needs no sort."""
    table = np.zeros(codes.max(initial=0) + 1, np.int32)
    table[codes] = 1
    distinct = np.flatnonzero(table)
    table[distinct] = np.arange(first, first + len(distinct))
    return distinct, table[codes]


_VECTOR, _MATRIX = types.float64[::1], types.float64[:, ::1]
_ROWS = (types.int64[::1], types.int32[:, ::1], _VECTOR)


@kernel(*_ROWS, _VECTOR, _VECTOR, _VECTOR, types.boolean, types.float64)
def _expect(
    offsets: np.ndarray,
    effects: np.ndarray,
    user_events: np.ndarray,
    multipliers: np.ndarray,
    rates: np.ndarray,
    sums: np.ndarray,
    by_row: bool,
    rounder: float,
) -> float:
    """Fill either `rates` or `sums`. For the sums, `rates` is room for one user's rows."""
    normaliser = 0.0
    for user in range(len(offsets) - 1):
        # Unsigned, so that no index needs a check for counting from the end.
        rows = range(np.uint64(offsets[user]), np.uint64(offsets[user + 1]))
        base, total = np.uint64(0 if by_row else offsets[user]), 0.0
        for row in rows:
            rate = 1.0
            for factor in range(effects.shape[1]):
                rate *= multipliers[np.uint32(effects[row, factor])]
            rates[row - base] = rate
            total += rate
        scale = 0.0
        if user_events[user] > 0:
            scale = user_events[user] / total
            normaliser += user_events[user] * np.log(total)
        for row in rows:
            rate = rates[row - base] = rates[row - base] * scale
            rate = rate + rounder - rounder
            for factor in range(0 if by_row else effects.shape[1]):
                sums[np.uint32(effects[row, factor])] += rate
    return normaliser


@kernel(*_ROWS, _MATRIX, _MATRIX)
def _spread(
    offsets: np.ndarray, effects: np.ndarray, values: np.ndarray, weights: np.ndarray, sums: np.ndarray
) -> None:
    blocks, weight_vectors, sum_vectors = sums.shape[1] // LANES, doubles_of(weights), doubles_of(sums)
    for block in range(blocks):
        for user in range(len(offsets) - 1):
            weight = weight_vectors[user * blocks + block]
            for row in range(np.uint64(offsets[user]), np.uint64(offsets[user + 1])):
                term = values[row] * weight
                for factor in range(effects.shape[1] if values[row] else 0):
                    sum_vectors[effects[row, factor] * blocks + block] += term


@step
def _fetch_cell(table: np.ndarray, effects: Any, row: Any) -> None:
    """Start loading the cell of a row that is soon to come, since there may be too many for the cache."""
    place = effects[min(np.int64(row) + 12, len(effects) - 1), -1] * LANES
    prefetch(table, place)
    prefetch(table, place + LANES // 2)


@kernel(*_ROWS, types.float64, _MATRIX, _MATRIX, _MATRIX)
def _curve(
    offsets: np.ndarray,
    effects: np.ndarray,
    rates: np.ndarray,
    rounder: float,
    directions: np.ndarray,
    scratch: np.ndarray,
    moved: np.ndarray,
) -> None:
    along, kept, sums = doubles_of(directions), doubles_of(scratch), doubles_of(moved)
    for user in range(len(offsets) - 1):
        first = np.uint64(offsets[user])
        rows = range(first, np.uint64(offsets[user + 1]))
        weighted, total = splat64(0.0), 0.0
        for row in rows:
            _fetch_cell(directions, effects, row)
            move = splat64(0.0)
            for factor in range(effects.shape[1]):
                move += along[effects[row, factor]]
            kept[row - first] = move
            weighted, total = weighted + rates[row] * move, total + rates[row]
        mean = weighted * (1 / total)
        for row in rows:
            _fetch_cell(moved, effects, row)
            term = rates[row] * (kept[row - first] - mean) + rounder - rounder
            for factor in range(effects.shape[1]):
                sums[effects[row, factor]] += term
