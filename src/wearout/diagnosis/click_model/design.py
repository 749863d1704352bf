"""The design matrix of a conditional Poisson regression, and the compiled passes over its rows.

A row's rate is a product of *effects*: one for its stratum (such as its user), one level of each factor,
and one for its cell (a factor with very many levels, such as an item's period).

A fit's iterations can magnify the last bit of a sum into a visible difference. So each row's term is first
rounded to a grid on which every sum is exact, and the fit is the same however the users are partitioned.
The `bound` that sets the grid must be at least the sum of the terms' absolute values over all partitions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
    """One partition's rows, with each stratum's together.

    The model numbers its effects: first each factor's levels, then the cells. A design numbers only the cells
    that it has, so its work does not grow with the catalogue. Methods take and return the model's numbers.
    """

    user_keys: np.ndarray
    """The user of each stratum. Strata of one user are resampled together."""
    offsets: np.ndarray
    """Stratum `s` has the rows `[offsets[s], offsets[s + 1])`."""
    events: np.ndarray
    """float32: each row's outcome, a multiple of 1/1024 so that sums are exact."""
    levels: np.ndarray
    """uint16 [rows, factors]: each row's level of each factor."""
    starts: np.ndarray
    """uint32: the number of each factor's first effect, and last that of the first cell."""
    cell: np.ndarray
    """uint32: each row's index in `cells`."""
    cells: np.ndarray
    """Ascending: the model's cells that the rows have."""

    @classmethod
    def of(
        cls,
        user_keys: np.ndarray,
        offsets: np.ndarray,
        events: np.ndarray,
        factors: Sequence[tuple[np.ndarray, int]],
        cell: np.ndarray,
    ) -> "Design":
        """`factors` holds, for each factor, the rows' levels and the number of levels that it has."""
        levels = np.empty((len(events), len(factors)), np.uint16)
        for column, (level, _) in enumerate(factors):
            levels[:, column] = level
        starts = np.cumsum([0, *(count for _, count in factors)], dtype=np.uint32)
        events = np.rint(events * np.float32(1024), dtype=np.float32) / np.float32(1024)
        return cls(user_keys, offsets.astype(np.int64), events, levels, starts, *_renumbered(cell))

    @classmethod
    def joined(cls, designs: Sequence["Design"]) -> "Design":
        """The rows of several partitions as one design."""
        user_keys, events, levels = (
            np.concatenate([getattr(design, name) for design in designs])
            for name in ("user_keys", "events", "levels")
        )
        offsets = np.cumsum(np.concatenate([[0], *(np.diff(design.offsets) for design in designs)]))
        cell = np.concatenate([design.cells[design.cell] for design in designs])
        return cls(user_keys, offsets, events, levels, designs[0].starts, *_renumbered(cell))

    def take(self, rows: np.ndarray) -> "Design":
        """The masked rows, without the strata and cells that are left empty."""
        sizes = user_sums(self.offsets, rows).astype(np.int64)
        cell, used = _renumbered(self.cell[rows])
        return replace(
            self,
            user_keys=self.user_keys[sizes > 0],
            offsets=np.append(0, np.cumsum(sizes[sizes > 0])),
            events=self.events[rows],
            levels=self.levels.compress(rows, 0),
            cell=cell,
            cells=self.cells[used],
        )

    def by_stratum(self, values: np.ndarray) -> np.ndarray:
        """One value for each stratum, repeated for each of its rows."""
        return np.repeat(values, np.diff(self.offsets))

    @cached_property
    def stratum_events(self) -> np.ndarray:
        return user_sums(self.offsets, self.events)

    def fitted(self, multipliers: np.ndarray) -> np.ndarray:
        """Each row's expected events, given the multiplier of each of the model's effects."""
        rates = np.empty(len(self.events))
        _expect(*self._rows, self.stratum_events, multipliers[self._numbers], rates, np.empty(0), True, 0.0)
        return rates

    def expect(self, multipliers: np.ndarray, bound: float) -> tuple[Sparse, float]:
        """The expected events of each effect, and the log of the likelihood's normalising constant."""
        own, sums = multipliers[self._numbers], np.zeros(len(self._numbers))
        scratch = np.empty(self._longest)
        normaliser = _expect(*self._rows, self.stratum_events, own, scratch, sums, False, _rounder(bound))
        return Sparse(len(multipliers), self._numbers, sums), normaliser

    def margins(self, size: int) -> Sparse:
        """[effects, 2]: the events of each effect, and the rows of each cell."""
        rows, first_cell = np.flatnonzero(self.events), int(self.starts[-1])
        effects = np.column_stack([self.levels[rows], self.cell[rows]]) + self.starts
        weights = np.repeat(self.events[rows], effects.shape[1])
        events = np.bincount(effects.ravel(), weights, len(self._numbers))
        cell_rows = np.append(np.zeros(first_cell), np.bincount(self.cell, minlength=len(self.cells)))
        return Sparse(size, self._numbers, np.column_stack([events, cell_rows]))

    def signed_residuals(self, rates: np.ndarray, size: int, lanes: int, bound: float) -> Sparse:
        """[effects, lanes]: each effect's events less its expected `rates`, times each user's random signs.

        In the first lane every sign is +1.
        """
        weights = _aligned_zeros(len(self.user_keys), lanes)
        weights[:] = signs(self.user_keys, lanes)
        weights[:, 0] = 1
        sums, rounder = _aligned_zeros(len(self._numbers), lanes), _rounder(bound)
        _spread(*self._rows, self.events - rates + rounder - rounder, weights, sums)
        return Sparse(size, self._numbers, sums)

    def hessian_times(self, rates: np.ndarray, directions: np.ndarray, bound: float) -> Sparse:
        """The likelihood's Hessian times each column of `directions`, as [effects, blocks, `LANES`].

        That is how the expected events move along each direction, once the strata's effects have followed.
        """
        size, blocks = len(self._numbers), directions.shape[1] // LANES
        along, scratch = _aligned_zeros(size, LANES), _aligned_zeros(self._longest, LANES)
        moved = _aligned_zeros(blocks * size, LANES).reshape(blocks, size, LANES)
        for block in range(blocks):  # One block of lanes at a time fits the cache better.
            along[:] = directions[self._numbers, block * LANES : (block + 1) * LANES]
            _hessian_times(*self._rows, rates, _rounder(bound), along, scratch, moved[block])
        return Sparse(len(directions), self._numbers, moved.swapaxes(0, 1))

    @property
    def _rows(self) -> tuple[np.ndarray, ...]:
        return self.offsets, self.levels, self.starts, self.cell

    @cached_property
    def _numbers(self) -> np.ndarray:
        """The model's number for each of the design's effects."""
        first_cell = int(self.starts[-1])
        return np.append(np.arange(first_cell), first_cell + self.cells)

    @cached_property
    def _longest(self) -> int:
        return int(np.diff(self.offsets).max(initial=0))


def _aligned_zeros(rows: int, lanes: int) -> np.ndarray:
    """float64 zeros [rows, lanes] that kernels can read as SIMD vectors."""
    zeros = empty_vectors(rows, lanes // LANES, dtype=np.float64).reshape(rows, lanes)
    zeros.fill(0)
    return zeros


def _rounder(bound: float) -> float:
    """Adding this and taking it away again rounds a number to the grid."""
    return math.ldexp(3, math.frexp(bound)[1])


def _renumbered(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's index among the distinct codes, and those codes. Unlike `np.unique`, it needs no sort."""
    table = np.zeros(int(codes.max(initial=0)) + 1, np.uint32)
    table[codes] = 1
    distinct = np.flatnonzero(table)
    table[distinct] = np.arange(len(distinct))
    return table[codes], distinct


# Indices are unsigned throughout, so that Numba adds no check for counting from the end.
_VECTOR, _MATRIX = types.float64[::1], types.float64[:, ::1]
_ROWS = (types.int64[::1], types.uint16[:, ::1], types.uint32[::1], types.uint32[::1])


@kernel(*_ROWS, _VECTOR, _VECTOR, _VECTOR, _VECTOR, types.boolean, types.float64)
def _expect(
    offsets: np.ndarray,
    levels: np.ndarray,
    starts: np.ndarray,
    cell: np.ndarray,
    stratum_events: np.ndarray,
    multipliers: np.ndarray,
    rates: np.ndarray,
    sums: np.ndarray,
    by_row: bool,
    rounder: float,
) -> float:
    """Fill `rates` if `by_row`. Otherwise fill `sums`, with `rates` as scratch space for one stratum."""
    normaliser, first_cell = 0.0, starts[-1]
    for stratum in range(len(offsets) - 1):
        rows = range(np.uint64(offsets[stratum]), np.uint64(offsets[stratum + 1]))
        base, total = np.uint64(0 if by_row else offsets[stratum]), 0.0
        for row in rows:
            rate = multipliers[first_cell + cell[row]]
            for factor in range(levels.shape[1]):
                rate *= multipliers[starts[factor] + levels[row, factor]]
            rates[row - base] = rate
            total += rate
        scale = 0.0
        if stratum_events[stratum] > 0:
            scale = stratum_events[stratum] / total
            normaliser += stratum_events[stratum] * np.log(total)
        for row in rows:
            rate = rates[row - base] = rates[row - base] * scale
            if not by_row:
                rate = rate + rounder - rounder
                sums[first_cell + cell[row]] += rate
                for factor in range(levels.shape[1]):
                    sums[starts[factor] + levels[row, factor]] += rate
    return normaliser


@kernel(*_ROWS, _VECTOR, _MATRIX, _MATRIX)
def _spread(
    offsets: np.ndarray,
    levels: np.ndarray,
    starts: np.ndarray,
    cell: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add each row's value, times its stratum's weight in each lane, to the sums of the row's effects."""
    blocks, weight_vectors, sum_vectors = sums.shape[1] // LANES, doubles_of(weights), doubles_of(sums)
    for block in range(blocks):
        for stratum in range(len(offsets) - 1):
            weight = weight_vectors[stratum * blocks + block]
            for row in range(np.uint64(offsets[stratum]), np.uint64(offsets[stratum + 1])):
                term = values[row] * weight
                sum_vectors[np.int64(starts[-1] + cell[row]) * blocks + block] += term
                for factor in range(levels.shape[1]):
                    sum_vectors[np.int64(starts[factor] + levels[row, factor]) * blocks + block] += term


@step
def _prefetch_cell(table: np.ndarray, first_cell: Any, cell: np.ndarray, row: Any) -> None:
    """Start loading the cell of a row that is soon to come, since there may be too many for the cache."""
    ahead: Any = min(np.int64(row) + 12, len(cell) - 1)
    place = np.int64(first_cell + cell[ahead]) * LANES
    prefetch(table, place)
    prefetch(table, place + LANES // 2)


@kernel(*_ROWS, _VECTOR, types.float64, _MATRIX, _MATRIX, _MATRIX)
def _hessian_times(
    offsets: np.ndarray,
    levels: np.ndarray,
    starts: np.ndarray,
    cell: np.ndarray,
    rates: np.ndarray,
    rounder: float,
    directions: np.ndarray,
    scratch: np.ndarray,
    moved: np.ndarray,
) -> None:
    """Add to `moved` each row's rate times its move along `directions`, less its stratum's mean move."""
    along, moves, sums, first_cell = (
        doubles_of(directions),
        doubles_of(scratch),
        doubles_of(moved),
        starts[-1],
    )
    for stratum in range(len(offsets) - 1):
        first = np.uint64(offsets[stratum])
        rows = range(first, np.uint64(offsets[stratum + 1]))
        weighted, total = splat64(0.0), 0.0
        for row in rows:
            _prefetch_cell(directions, first_cell, cell, row)
            move = along[first_cell + cell[row]]
            for factor in range(levels.shape[1]):
                move += along[starts[factor] + levels[row, factor]]
            moves[row - first] = move
            weighted, total = weighted + rates[row] * move, total + rates[row]
        mean = weighted * (1 / total)
        for row in rows:
            _prefetch_cell(moved, first_cell, cell, row)
            term = rates[row] * (moves[row - first] - mean) + rounder - rounder
            sums[first_cell + cell[row]] += term
            for factor in range(levels.shape[1]):
                sums[starts[factor] + levels[row, factor]] += term
