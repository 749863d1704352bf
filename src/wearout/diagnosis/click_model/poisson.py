"""Fits a conditional Poisson regression over partitions, with bootstrap replicates of every effect.

The strata's effects are solved for exactly inside each partition and never leave it. What remains is a
conditional likelihood, which stays consistent however few rows a stratum has.

Uncertainty comes from a multiplier bootstrap. Each replicate gives every user a random sign, and one linear
solve carries all the replicates through the fit. A *replicated* number is an array over *lanes*: its value,
and then how far each replicate moves it, to first order. Sums and multiples of replicated numbers are
replicated numbers, and since a user's signs are the same in every fit, so are differences between fits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from wearout.diagnosis.click_model.design import Design
from wearout.diagnosis.click_model.prior import LowRank, Prior
from wearout.runtime.partitions import MemoryPartitions, Partitions
from wearout.runtime.progress import notes
from wearout.runtime.sums import Sparse
from wearout.runtime.threads import group_spans

PINNED = 1e-8
"""A prior variance that holds a level's log effect at 0."""

_MOST_PASSES = 600
_CELL_PRECISION = 0.03
"""Just enough of a prior to keep a cell's effect finite."""
_NEAR_OPTIMUM = 5e-5
"""L-BFGS hands over to a Newton step at this size of the gradient, in squared standard errors per effect."""
_SOLVED, _CONTRAST_SOLVED = 5e-3, 3e-3
"""Conjugate gradients stop when the squared residuals have shrunk by this much, on average and for the
contrast. Standard errors are then within about 1% of their limit."""
_MOST_GATHERED, _ROWS_PER_THREAD = 3_000_000, 400_000


@dataclass(frozen=True, eq=False)
class Fit:
    """A fitted regression. Its lists have an array for each factor, with a row for each level."""

    multipliers: np.ndarray
    """The multiplier of each of the model's effects; 0 for a cell without events."""
    log_effects: list[np.ndarray]
    """Replicated."""
    residuals: list[np.ndarray]
    """Replicated: the observed events less the expected. They are near 0 unless the levels are pinned."""
    expected: list[np.ndarray]
    shortfall: float
    """The contrast's standard error under the Poisson model, over its standard error in the replicates.

    Where effects are many and events few, the residuals understate the noise, and this exceeds 1.
    """


def fit(
    designs: Partitions[Design],
    covariances: Sequence[LowRank],
    cells: int,
    *,
    lanes: int,
    contrast: Callable[[list[np.ndarray]], Sequence[np.ndarray]],
    offset_errors: np.ndarray | None = None,
    seed: int = 0,
) -> Fit:
    """Fit the effects by penalised maximum likelihood.

    Args:
        designs: The rows. They are read twice, and only those that carry information are kept.
        covariances: The prior covariance of each factor's log effects.
        cells: The number of cells in the model.
        lanes: Two more than the number of replicates: 16, 32 or 64. Results have one lane fewer.
        contrast: The linear combination of log effects that matters most. It takes each factor's expected
            events by level, and returns weights for the levels of the first few factors.
        offset_errors: Replicated errors of the last few levels, which must be pinned. They stand for
            effects that another fit has estimated, and whose uncertainty should reach this one.
        seed: Seeds the prior's share of the replicates.
    """
    bounds = np.cumsum([len(covariance) for covariance in covariances])
    levels = int(bounds[-1])
    observed, rows = designs.reduce(lambda design: design.margins(levels + cells)).dense().T
    # A stratum or a cell without events has the effect 0, and its rows say nothing about the rest. Such cells
    # get no number, so that a long tail of items takes no memory.
    live = np.flatnonzero(observed[levels:])
    numbers = np.append(np.arange(levels), levels + live)
    observed, rows = observed[numbers], rows[numbers]
    designs = designs.map(lambda design: _informative(design, live)).persist()
    prior = Prior(covariances, _CELL_PRECISION, observed)
    start = np.zeros(len(numbers))
    start[levels:] = np.log(observed[levels:] / rows[levels:])
    logs = _maximise(designs, prior, observed, start)

    multipliers, bound = np.exp(logs), 2 * observed[levels:].sum()
    fitted = designs.map(lambda design: (design, design.fitted(multipliers))).persist()
    scores = fitted.reduce(lambda pair: pair[0].signed_residuals(pair[1], len(logs), lanes, bound)).dense()
    expected = np.split(np.maximum(observed[:levels] - scores[:levels, 0], 0), bounds[:-1])

    def hessian_times(directions: np.ndarray) -> np.ndarray:
        size = bound * (len(covariances) + 1) * max(directions.max(), -directions.min())
        moved = fitted.reduce(lambda pair: pair[0].hessian_times(pair[1], directions, size))
        return moved.dense().reshape(directions.shape)

    if offset_errors is not None:
        errors = np.zeros_like(scores)
        errors[levels - len(offset_errors) : levels, 1:-1] = offset_errors[:, 1:]
        scores -= hessian_times(errors)
    residuals = scores[:levels].copy()
    scores[:levels, 1:] += prior.noise(lanes - 1, seed)
    # The first lane takes the fit's own last step. The last lane solves for the contrast, which gives its
    # variance under the model, and keeps the solver going however nearly other effects mimic it.
    scores[:, 0] -= prior.add_gradient(logs - start, np.zeros(len(logs)))
    weights = np.concatenate(contrast(expected))
    scores[:, -1] = np.append(weights, np.zeros(len(logs) - len(weights)))
    steps, refitted, last_step = _solve(hessian_times, prior, scores)
    logs = logs + last_step / max(np.abs(last_step[:levels]).max(), 1)
    steps[:, 0] = logs[:levels]
    *errors_of_contrast, model_variance = weights @ steps[: len(weights), 1:]
    variance = np.mean(np.square(errors_of_contrast))
    return Fit(
        multipliers=Sparse(levels + cells, numbers, np.exp(logs)).dense(),
        log_effects=np.split(steps[:, :-1], bounds[:-1]),
        residuals=np.split((residuals - refitted)[:, :-1], bounds[:-1]),
        expected=expected,
        shortfall=float(np.sqrt(max(model_variance, 0) / variance)) if variance else 1.0,
    )


def gathered(designs: Partitions[Design], rows: float) -> Partitions[Design]:
    """Store a design of about `rows` rows: if it is small, in this process, where a pass starts no job."""
    if rows > _MOST_GATHERED:
        return designs.persist()
    whole = Design.joined(list(designs))
    row = np.arange(len(whole.events))
    size = max(min(len(row) // 2 + 1, _ROWS_PER_THREAD), _ROWS_PER_THREAD // 4)
    spans = [whole.offsets[[first, stop]] for first, stop in group_spans(whole.offsets, size)]
    return MemoryPartitions.of(whole.take((start <= row) & (row < end)) for start, end in spans)


def _informative(design: Design, live: np.ndarray) -> Design:
    """The rows of strata with events that lie in the `live` cells, which are renumbered from 0."""
    places = np.searchsorted(live, design.cells)
    is_live = np.append(live, -1)[places] == design.cells
    rows = is_live[design.cell] & design.by_stratum(design.stratum_events > 0)
    return replace(design, cells=places).take(rows)


def _maximise(
    designs: Partitions[Design], prior: Prior, observed: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """The log effects, by L-BFGS from `start`, which is also the prior's mean.

    SciPy's L-BFGS takes no preconditioner, and would need many more passes over the rows.
    """
    bound = 2 * observed[prior.levels :].sum()

    def loss_and_gradient(logs: np.ndarray) -> tuple[float, np.ndarray]:
        multipliers, pull = np.exp(logs), prior.add_gradient(logs - start, np.zeros(len(logs)))
        expected, normaliser = designs.reduce(lambda design: design.expect(multipliers, bound))
        return normaliser - observed @ logs + (logs - start) @ pull / 2, expected.dense() - observed + pull

    logs, history = start, list[tuple[np.ndarray, np.ndarray, float]]()
    loss, gradient = loss_and_gradient(logs)
    step_size = 0.3
    for _ in range(_MOST_PASSES):
        if gradient @ prior.precondition(gradient) < _NEAR_OPTIMUM * len(logs):
            return logs
        direction, weights = -gradient, []
        for move, change, scale in reversed(history):
            weights.append(scale * (move @ direction))
            direction -= weights[-1] * change
        direction = prior.precondition(direction) * step_size
        for (move, change, scale), weight in zip(history, reversed(weights), strict=True):
            direction += (weight - scale * (change @ direction)) * move
        direction /= max(np.abs(direction).max() / 3, 1)
        while True:
            new_loss, new_gradient = loss_and_gradient(logs + direction)
            # The loss is convex, so it has fallen if it is still falling. That test survives rounding.
            if new_loss <= loss or new_gradient @ direction <= 0:
                break
            direction /= 3
        if (curvature := direction @ (new_gradient - gradient)) > 0:
            history = [*history[-19:], (direction, new_gradient - gradient, 1 / curvature)]
        logs, loss, gradient, step_size = logs + direction, new_loss, new_gradient, 0.7
    notes.warning("The click model stopped after %d passes, short of its usual precision.", _MOST_PASSES)
    return logs


def _solve(
    hessian_times: Callable[[np.ndarray], np.ndarray], prior: Prior, gradients: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Take a Newton step for each column of `gradients`, which is overwritten, by block conjugate gradients.

    Solving all columns together finds the few slow directions, in which effects mimic one another, in a
    fraction of the passes. Returns the steps of the levels, how far those move the levels' expected events,
    and the first column's step for every effect.
    """
    levels, residual = prior.levels, gradients
    direction = prior.precondition(residual)
    scales = np.sqrt(np.einsum("ij,ij->j", residual, direction)) + 1e-30
    residual /= scales
    direction /= scales
    steps, refitted = np.zeros((2, levels, len(scales)))
    first_step = np.zeros(len(residual))
    for _ in range(_MOST_PASSES):
        curved = hessian_times(direction)
        of_levels = curved[:levels].copy()
        inverse = np.linalg.pinv(direction.T @ prior.add_gradient(direction, curved), 1e-10, hermitian=True)
        lengths = inverse @ (direction.T @ residual)
        steps += direction[:levels] @ lengths
        refitted += of_levels @ lengths
        first_step += direction @ lengths[:, 0]
        residual -= curved @ lengths
        preconditioned = prior.precondition(residual)
        sizes = np.einsum("ij,ij->j", residual, preconditioned)
        if sizes.mean() < _SOLVED and sizes[-1] < _CONTRAST_SOLVED:
            break
        preconditioned -= direction @ (inverse @ (curved.T @ preconditioned))
        direction = preconditioned / np.sqrt(sizes + 1e-30)
        del curved, preconditioned  # Freed before the next are made, to keep peak memory down.
    return steps * scales, refitted * scales, first_step * scales[0]
