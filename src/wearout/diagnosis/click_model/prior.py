"""The normal prior on a Poisson regression's log effects, and the preconditioner that goes with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
from scipy import sparse

from wearout.runtime.threads import row_spans


@dataclass(frozen=True, eq=False)
class LowRank:
    """The matrix `diag(diagonal) + loadings @ core @ loadings.T`, which is quick to invert and to apply."""

    diagonal: np.ndarray
    loadings: sparse.csr_array
    cores: tuple[np.ndarray, ...]
    """The core is block diagonal, and these are its blocks. No row has loadings on more than one block."""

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
        return cls(variances, loadings, (np.eye(loadings.shape[1]),))

    @classmethod
    def block_diagonal(cls, blocks: Sequence["LowRank"]) -> "LowRank":
        parts = [block.loadings for block in blocks]
        starts = np.cumsum([0, *(part.shape[1] for part in parts)])
        # `sparse.block_diag` gives the same, but takes longer than the whole fit of a small log.
        values = np.concatenate([part.data for part in parts])
        columns = np.concatenate([part.indices + start for part, start in zip(parts, starts, strict=False)])
        offsets = np.cumsum(np.concatenate([[0], *(np.diff(part.indptr) for part in parts)]))
        return cls(
            np.concatenate([block.diagonal for block in blocks]),
            sparse.csr_array((values, columns, offsets), (len(offsets) - 1, starts[-1])),
            tuple(core for block in blocks for core in block.cores),
        )

    def __len__(self) -> int:
        return len(self.diagonal)

    def __matmul__(self, columns: np.ndarray) -> np.ndarray:
        terms = self._transposed @ columns
        for core, span in zip(self.cores, self._spans, strict=True):
            terms[span] = core @ terms[span]
        return (self.diagonal * columns.T).T + self.loadings @ terms

    @cached_property
    def _spans(self) -> list[slice]:
        """The columns of `loadings` that each block of the core has."""
        return [slice(*ends) for ends in pairwise(accumulate(map(len, self.cores), initial=0))]

    @cached_property
    def _transposed(self) -> sparse.csr_array:
        return self.loadings.T.tocsr()

    @cached_property
    def inverse(self) -> "LowRank":
        """By Woodbury's identity."""
        scaled = self.loadings.copy()
        scaled.data /= np.repeat(self.diagonal, np.diff(scaled.indptr))
        gram = self._transposed @ scaled
        cores = (
            -np.linalg.solve(np.eye(len(core)) + core @ gram[span, span].toarray(), core)
            for core, span in zip(self.cores, self._spans, strict=True)
        )
        return LowRank(1 / self.diagonal, scaled, tuple(cores))


class Prior:
    """A covariance for each factor's levels, and one precision for all the cells, which follow them."""

    def __init__(self, covariances: Sequence[LowRank], cell_precision: float, observed: np.ndarray):
        """`observed` holds the events of each effect."""
        self.levels, self._cell_precision = sum(map(len, covariances)), cell_precision
        self._covariances = covariances
        self._precision = LowRank.block_diagonal([covariance.inverse for covariance in covariances])
        # At the optimum, the likelihood's Hessian is close to a diagonal matrix of the observed events.
        hessian = replace(self._precision, diagonal=self._precision.diagonal + observed[: self.levels])
        self._level_steps = hessian.inverse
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
