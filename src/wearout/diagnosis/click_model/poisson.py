"""A rate that is a product of effects, one for the user and one for each factor, fitted over buckets.

The users' effects are solved for exactly inside each bucket and never leave it. What remains is a conditional
likelihood, which stays consistent however few rows a user has.

Intervals come from a multiplier bootstrap. Each replicate gives every user a random sign, and one linear
solve carries all the replicates through the fit, so each fitted effect's uncertainty reaches every result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from wearout.diagnosis.click_model.design import Design
from wearout.diagnosis.click_model.prior import LowRank, Prior, add_scaled
from wearout.runtime.partitions import Partitions
from wearout.runtime.progress import notes
from wearout.runtime.sums import Sparse

_MOST_PASSES = 400


@dataclass(frozen=True, eq=False)
class Fit:
    """The arrays [levels, 1 + replicates] hold replicated numbers, for each level of each factor."""

    multipliers: np.ndarray
    """Of all the effects; 0 for a cell without events."""
    log_effects: np.ndarray
    observed: np.ndarray
    expected: np.ndarray

    def relative(self, levels: slice) -> np.ndarray:
        """A factor's multipliers over that of its first level, replicated."""
        logs = self.log_effects[levels] - self.log_effects[levels][0]
        return np.exp(logs[:, :1]) * np.column_stack([np.ones(len(logs)), logs[:, 1:]])

    def expected_at_first_level(self, levels: slice) -> np.ndarray:
        """The events that each level's rows would have had at the factor's first level, replicated."""
        expected, logs = self.expected[levels], self.log_effects[levels] - self.log_effects[levels][0]
        moves = expected[:, 1:] - expected[:, :1] * logs[:, 1:]
        return np.column_stack([expected[:, 0], moves]) * np.exp(-logs[:, :1])


def fit(
    designs: Partitions[Design], covariances: Sequence[LowRank], cells: int, studied: int, lanes: int
) -> Fit:
    """Fit the effects, with `lanes - 1` replicates (`lanes` is 16, 32 or 64).

    The first `studied` factors are those whose levels will be compared with their first.
    """
    levels = sum(map(len, covariances))
    observed, rows = designs.reduce(lambda design: design.margins(levels + cells)).dense().T
    # A user or a cell without events has the effect 0, and its rows say nothing about the rest. Such cells
    # get no number, so in a long tail of items they take no memory.
    live = np.flatnonzero(observed[levels:])
    numbers = np.append(np.arange(levels), levels + live)
    observed, rows = observed[numbers].astype(np.float64), rows[numbers]
    designs = designs.map(lambda design: _informative(design, live)).persist()
    prior = Prior(covariances, observed)
    start = np.log(np.maximum(observed, 1) / np.maximum(rows, 1))
    start[:levels] = 0
    logs = _maximise(designs, prior, observed, start)
    multipliers = np.exp(logs)
    weighted = designs.map(lambda design: (design, design.fitted(multipliers))).persist()
    replicated = _replicate(weighted, prior, logs, studied, lanes, 2 * observed[levels:].sum())
    return Fit(Sparse(levels + cells, numbers, multipliers).dense(), *replicated)


def _informative(design: Design, live: np.ndarray) -> Design:
    """The rows of users with events in the `live` cells, which are numbered by their place among those."""
    places = np.searchsorted(live, design.cells)
    found = np.append(np.zeros(design.levels, bool), np.append(live, -1)[places] == design.cells)
    rows = found[design.effects[:, -1]] & design.by_user(design.user_events > 0)
    return replace(design, cells=places).take(rows)


def _maximise(
    designs: Partitions[Design], prior: Prior, observed: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """L-BFGS around iterative scaling. SciPy's takes no preconditioner, and each step costs a pass."""
    bound = 2 * observed[prior.levels :].sum()

    def measure(logs: np.ndarray) -> tuple[float, np.ndarray]:
        multipliers, pull = np.exp(logs), prior.pull(logs - start, np.zeros(len(logs)))
        expected, normaliser = designs.reduce(lambda design: design.expect(multipliers, bound))
        return normaliser - observed @ logs + (logs - start) @ pull / 2, expected.dense() - observed + pull

    logs, history = start, list[tuple[np.ndarray, np.ndarray, float]]()
    loss, gradient = measure(logs)
    for _ in range(_MOST_PASSES):
        # In squared standard errors, summed over all the effects.
        if gradient @ prior.precondition(gradient) < 1e-3:
            return logs
        direction, weights = -gradient, []
        for move, change, scale in reversed(history):
            weights.append(scale * (move @ direction))
            direction = direction - weights[-1] * change
        direction = prior.precondition(direction) * (0.7 if history else 0.4)
        for (move, change, scale), weight in zip(history, reversed(weights), strict=True):
            direction += (weight - scale * (change @ direction)) * move
        direction /= max(np.abs(direction).max() / 3, 1)
        while True:
            new_loss, new_gradient = measure(logs + direction)
            # The loss is convex, so it has also fallen if it is still falling; that test survives rounding.
            if new_loss <= loss or new_gradient @ direction <= 0:
                break
            direction /= 3
        if (curvature := direction @ (new_gradient - gradient)) > 0:
            history = [*history[-19:], (direction, new_gradient - gradient, 1 / curvature)]
        logs, loss, gradient = logs + direction, new_loss, new_gradient
    notes.warning("The click model stopped after %d passes, short of its usual precision.", _MOST_PASSES)
    return logs


def _replicate(
    weighted: Partitions[tuple[Design, np.ndarray]],
    prior: Prior,
    logs: np.ndarray,
    studied: int,
    lanes: int,
    bound: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The levels' log effects, observed events and expected events, replicated.

    `bound` is twice the number of events.
    """
    levels = prior.levels
    observed, surplus = weighted.reduce(lambda pair: pair[0].signed_sums(pair[1], len(logs), lanes, bound))
    residual = surplus.dense()
    expected = observed - residual[:levels]
    del surplus
    residual[:levels] += prior.noise(lanes)
    # The first lane needs no replicate, so it solves for the studied contrasts themselves. All lanes take the
    # same steps, so they go on until those are resolved, however nearly the other effects mimic them.
    probe = np.zeros(len(logs))
    for block in prior.blocks[:studied]:
        if events := expected[block, 0][1:].sum():
            contrast = np.concatenate(([-1], expected[block, 0][1:] / events))
            probe[block] = contrast / np.sqrt(1 / events + 1 / (expected[block, 0][0] + 1))
    residual[:, 0] = 0
    size = np.vdot(residual, prior.precondition(residual))
    residual[:, 0] = probe * np.sqrt(size / (probe @ prior.precondition(probe) or 1))

    moves, refit = np.zeros((levels, lanes)), np.zeros((levels, lanes))
    direction = prior.precondition(residual)
    size = first_size = np.vdot(residual, direction)
    for _ in range(_MOST_PASSES):  # Conjugate gradients.
        if size <= (4e-4 if lanes == 16 else 1e-4) * first_size:  # Fewer replicates need less precision.
            break
        largest_move = (len(prior.blocks) + 1) * max(direction.max(), -direction.min())
        curved = _curvature(weighted, direction, bound * largest_move)
        of_levels = curved[:levels].copy()
        length = size / np.vdot(direction, prior.pull(direction, curved))
        moves += length * direction[:levels]
        refit += length * of_levels
        add_scaled(residual, -length, curved)
        size, last_size = np.vdot(residual, prior.precondition(residual, curved)), size
        direction *= size / last_size
        direction += curved
        del curved  # Before the next is made.
    moves[:, 0], refit[:, 0] = logs[:levels], 0
    return moves, observed, expected + refit


def _curvature(
    weighted: Partitions[tuple[Design, np.ndarray]], directions: np.ndarray, bound: float
) -> np.ndarray:
    moved = weighted.reduce(lambda pair: pair[0].curvature(pair[1], directions, bound))
    return moved.dense().reshape(directions.shape)
