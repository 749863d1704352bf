"""The normal prior on a Poisson regression's log effects, and the preconditioner that goes with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from wearout.runtime.threads import row_spans


@dataclass(frozen=True, eq=False)
class LowRank:
    """The matrix `diag(diagonal) + loadings @ core @ loadings.T`, which is quick to invert and to apply."""

    diagonal: np.ndarray
    loadings: sparse.csr_array
    core: sparse.csr_array

    @classmethod
    def covariance(cls, variances: np.ndarray, *shared: tuple[np.ndarray, np.ndarray | float]) -> "LowRank":
        """The covariance of levels that each have their own variance, and that share some random terms.

        Each of `shared` is a pair: a group number for each level, and a scale. The levels of one group share
        a standard normal term, times the scale. Group -1 shares none.
        """
        columns = [sparse.csr_array((len(variances), 0))]
        for groups, scale in shared:
            members = np.flatnonzero(groups >= 0)
            scales = np.broadcast_to(scale, groups.shape)[members].astype(np.float64)
            shape = len(variances), int(groups.max()) + 1
            columns.append(sparse.csr_array((scales, (members, groups[members])), shape))
        loadings = sparse.hstack(columns, "csr")
        return cls(variances, loadings, sparse.eye_array(loadings.shape[1], format="csr"))

    @classmethod
    def block_diagonal(cls, blocks: Sequence["LowRank"]) -> "LowRank":
        return cls(
            np.concatenate([block.diagonal for block in blocks]),
            sparse.block_diag([block.loadings for block in blocks], "csr"),
            sparse.block_diag([block.core for block in blocks], "csr"),
        )

    def __len__(self) -> int:
        return len(self.diagonal)

    def __matmul__(self, columns: np.ndarray) -> np.ndarray:
        return (self.diagonal * columns.T).T + self.loadings @ (self.core @ (self._transposed @ columns))

    @cached_property
    def _transposed(self) -> sparse.csr_array:
        return self.loadings.T.tocsr()

    @cached_property
    def inverse(self) -> "LowRank":
        """By Woodbury's identity."""
        if not self.loadings.shape[1]:
            return replace(self, diagonal=1 / self.diagonal)
        scaled, core = (self.loadings / self.diagonal[:, None]).tocsr(), self.core.toarray()
        inner = np.eye(len(core)) + core @ (self._transposed @ scaled).toarray()
        return LowRank(1 / self.diagonal, scaled, sparse.csr_array(-np.linalg.solve(inner, core)))


class Prior:
    """A covariance for each factor's levels, and one precision for all the cells, which follow them."""

    def __init__(self, covariances: Sequence[LowRank], cell_precision: float, observed: np.ndarray):
        """`observed` holds the events of each effect."""
        bounds = np.cumsum([0, *map(len, covariances)])
        self.levels, self._cell_precision = int(bounds[-1]), cell_precision
        self._covariances = covariances
        precisions = [covariance.inverse for covariance in covariances]
        self._precision = LowRank.block_diagonal(precisions)
        # At the optimum, the likelihood's Hessian is close to a diagonal matrix of the observed events.
        hessians = (
            replace(precision, diagonal=precision.diagonal + events)
            for precision, events in zip(precisions, np.split(observed, bounds[1:]), strict=False)
        )
        self._level_steps = LowRank.block_diagonal([hessian.inverse for hessian in hessians])
        self._cell_steps = 1 / (observed[self.levels :] + cell_precision)

    def add_gradient(self, logs: np.ndarray, onto: np.ndarray) -> np.ndarray:
        """Add the gradient of the negative log prior at `logs`, or at each of its columns. Returns `onto`."""
        onto[: self.levels] += self._precision @ logs[: self.levels]
        add_scaled(onto[self.levels :], self._cell_precision, logs[self.levels :])
        return onto

    def precondition(self, gradient: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """An approximate Newton step for one gradient, or for one in each column."""
        out = np.empty_like(gradient) if out is None else out
        out[: self.levels] = self._level_steps @ gradient[: self.levels]
        np.multiply(self._cell_steps, gradient[self.levels :].T, out=out[self.levels :].T)
        return out

    def noise(self, count: int, seed: int) -> np.ndarray:
        """`count` random gradients of the prior, for the levels.

        Added to the bootstrap's, they leave an effect as uncertain as its prior where the data cannot tell it
        from other effects.
        """
        random, covariance = np.random.default_rng(seed), LowRank.block_diagonal(self._covariances)
        own = np.sqrt(covariance.diagonal)[:, None] * random.standard_normal((self.levels, count))
        shared = covariance.loadings @ random.standard_normal((covariance.loadings.shape[1], count))
        return self._precision @ (own + shared)


def add_scaled(target: np.ndarray, scale: float, term: np.ndarray) -> None:
    """`target += scale * term`, in pieces: with millions of cells, a temporary copy would set peak memory."""
    for rows in row_spans(len(target), 2048):
        target[rows] += scale * term[rows]
