"""A normal prior on a model's log effects, and the rough Newton step that goes with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from wearout.runtime.threads import row_spans

_CELL_PRECISION = 0.01
"""Just enough of a prior to keep every cell's effect finite."""


@dataclass(frozen=True, eq=False)
class LowRank:
    """The matrix `diag(diagonal) + factors @ core @ factors.T`, which is quick to invert and to apply."""

    diagonal: np.ndarray
    factors: np.ndarray
    core: np.ndarray

    @classmethod
    def covariance(cls, variances: np.ndarray, *shared: np.ndarray) -> "LowRank":
        """Of levels with their own `variances`. Each column of `shared` loads them on a common term."""
        factors = np.column_stack([np.zeros((len(variances), 0)), *shared])
        return cls(variances, factors, np.eye(factors.shape[1]))

    def __len__(self) -> int:
        return len(self.diagonal)

    def __matmul__(self, columns: np.ndarray) -> np.ndarray:
        return (self.diagonal * columns.T).T + self.factors @ (self.core @ (self.factors.T @ columns))

    def times(self, scale: float) -> "LowRank":
        return LowRank(self.diagonal * scale, self.factors, self.core * scale)

    def inverse(self) -> "LowRank":
        """By Woodbury's identity."""
        scaled = self.factors / self.diagonal[:, None]
        inner = np.eye(len(self.core)) + self.core @ self.factors.T @ scaled
        return LowRank(1 / self.diagonal, scaled, -np.linalg.solve(inner, self.core))

    def dense(self) -> np.ndarray:
        return np.diag(self.diagonal) + self.factors @ self.core @ self.factors.T


class Prior:
    """It has a covariance for each factor's levels. The cells follow those, and are independent."""

    def __init__(self, covariances: Sequence[LowRank], observed: np.ndarray):
        bounds = np.cumsum([0, *map(len, covariances)])
        self.levels, self.blocks = int(bounds[-1]), list(map(slice, bounds[:-1], bounds[1:]))
        self._precisions = [covariance.inverse() for covariance in covariances]
        # At the optimum the likelihood's curvature is close to a diagonal of the observed events.
        self._cell_steps = 1 / (observed[self.levels :] + _CELL_PRECISION)
        self._steps = [
            replace(precision, diagonal=precision.diagonal + observed[at]).inverse()
            for at, precision in zip(self.blocks, self._precisions, strict=True)
        ]

    def pull(self, logs: np.ndarray, onto: np.ndarray) -> np.ndarray:
        """Add the prior's gradient at `logs`, or at each of its columns."""
        for at, precision in zip(self.blocks, self._precisions, strict=True):
            onto[at] += precision @ logs[at]
        add_scaled(onto[self.levels :], _CELL_PRECISION, logs[self.levels :])
        return onto

    def precondition(self, gradient: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Roughly the Newton step for one gradient, or for one in each column."""
        out = np.empty_like(gradient) if out is None else out
        for at, step in zip(self.blocks, self._steps, strict=True):
            out[at] = step @ gradient[at]
        np.multiply(self._cell_steps, gradient[self.levels :].T, out=out[self.levels :].T)
        return out

    def noise(self, count: int) -> np.ndarray:
        """Draws that leave an effect as uncertain as its prior where the log cannot tell it from others."""
        draws = np.random.default_rng(0).standard_normal((self.levels, count))
        roots = (np.linalg.cholesky(precision.dense()) for precision in self._precisions)
        return np.concatenate([root @ draws[at] for at, root in zip(self.blocks, roots, strict=True)])


def add_scaled(target: np.ndarray, scale: float, term: np.ndarray) -> None:
    """In place and in pieces: with millions of cells, a temporary copy would set the peak of memory."""
    for rows in row_spans(len(target), 2048):
        target[rows] += scale * term[rows]
