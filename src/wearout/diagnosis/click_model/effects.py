"""A key's fitted effect on clicks, and the pooled rate that it gives for any set of repeats."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from scipy import sparse

from wearout.diagnosis.click_model.factors import DOSES, STATE_DOSES
from wearout.diagnosis.exposure import FIRST, IS_REPEAT, MISSING, STATE_GAPS, STATE_VIEWS, STATES
from wearout.runtime.sums import Keyed


@dataclass(frozen=True, eq=False)
class KeyEffect:
    """The log of the multiplier that one key puts on the click rate. It is 0 unless the row is a repeat.

    The multiplier is the product of two parts. Both are replicated: lane 0 holds the value, and the other
    lanes its bootstrap errors.
    """

    by_state: np.ndarray
    """[surface, state, lanes]."""
    by_segment: np.ndarray
    """[combination of segments, dose, lanes]."""

    @classmethod
    def of(cls, state_effects: np.ndarray, segment_effects: np.ndarray) -> "KeyEffect":
        """From the replicated log effects of the key's two factors."""
        lanes = state_effects.shape[1]
        by_state, by_segment = (
            state_effects.reshape(-1, STATES, lanes),
            segment_effects.reshape(-1, DOSES, lanes),
        )
        by_state = by_state - by_state[:, [FIRST]]
        by_state[:, MISSING] = 0
        return cls(by_state, by_segment - by_segment[:, :1])

    @property
    def lanes(self) -> int:
        return self.by_state.shape[-1]

    def multipliers(self, surface: np.ndarray, combination: np.ndarray, states: np.ndarray) -> np.ndarray:
        """The multiplier for rows on these surfaces, in these segments and in these states of exposure."""
        by_state, by_segment = np.exp(self.by_state[..., 0]), np.exp(self.by_segment[..., 0])
        return by_state[surface, states] * by_segment[combination, STATE_DOSES[states]]

    def without_replicates(self) -> "KeyEffect":
        """A much smaller copy, to send to partitions."""
        return KeyEffect(self.by_state[..., :1].copy(), self.by_segment[..., :1].copy())

    def shifted_by_state(self, shift: np.ndarray) -> "KeyEffect":
        """With a replicated amount added to repeats. It must broadcast to [surface, state, lanes]."""
        return replace(self, by_state=self.by_state + shift * IS_REPEAT[:, None])

    def shifted_by_segment(self, shift: np.ndarray) -> "KeyEffect":
        """With a replicated amount [combination, lanes] added to repeats."""
        return replace(self, by_segment=self.by_segment + shift[:, None] * (np.arange(DOSES) > 0)[:, None])


@dataclass(frozen=True, eq=False)
class RepeatTable:
    """A key's repeats, summed by surface, combination of segments and state, in parallel arrays."""

    surface: np.ndarray
    combination: np.ndarray
    state: np.ndarray
    clicks: np.ndarray
    """The clicks that the model expects, which are a smoother weight than those observed."""
    outcomes: dict[str, np.ndarray]

    @staticmethod
    def summed(
        surface: np.ndarray, combination: np.ndarray, states: np.ndarray, columns: list[np.ndarray]
    ) -> Keyed:
        """One partition's sums of `columns`: the expected clicks, then each outcome."""
        rows = np.flatnonzero(IS_REPEAT[states])
        code = (combination[rows].astype(np.int32) << 16) + surface[rows] * np.int16(STATES) + states[rows]
        sums = {str(index): column[rows].astype(np.float64) for index, column in enumerate(columns)}
        return Keyed(pl.DataFrame({"code": code, **sums}), ("code",), tuple(sums)).merged()

    @classmethod
    def of(cls, sums: Keyed, outcomes: tuple[str, ...] = ()) -> "RepeatTable":
        code, clicks, *others = (column.to_numpy() for column in sums.table.sort("code"))
        surface, state = np.divmod(code & 0xFFFF, STATES)
        return cls(surface, code >> 16, state, clicks, dict(zip(outcomes, others, strict=True)))

    @property
    def views(self) -> np.ndarray:
        return STATE_VIEWS[self.state]

    @property
    def gap(self) -> np.ndarray:
        return STATE_GAPS[self.state]

    def take(self, rows: np.ndarray) -> "RepeatTable":
        outcomes = {name: column[rows] for name, column in self.outcomes.items()}
        return RepeatTable(
            self.surface[rows], self.combination[rows], self.state[rows], self.clicks[rows], outcomes
        )

    def multipliers(self, effect: KeyEffect) -> np.ndarray:
        return effect.multipliers(self.surface, self.combination, self.state)

    def log_rates(self, effect: KeyEffect, group: np.ndarray, groups: int) -> np.ndarray:
        """Replicated [groups, lanes]: the log of each group's clicks over those expected without the effect.

        It is 0 for a group in which no clicks are expected.
        """
        rested = self.clicks / self.multipliers(effect)
        totals = np.bincount(group, rested, groups)
        shares = rested / np.maximum(totals, 1e-300)[group]
        rates = np.zeros((groups, effect.lanes))
        for logs, level in (
            (effect.by_state, self.surface * STATES + self.state),
            (effect.by_segment, self.combination * DOSES + STATE_DOSES[self.state]),
        ):
            logs = logs.reshape(-1, effect.lanes)
            rates += sparse.csr_array((shares, (group, level)), (groups, len(logs))) @ logs
        clicks = np.bincount(group, self.clicks, groups)
        rates[:, 0] = np.log(np.divide(clicks, totals, out=np.ones(groups), where=totals > 0))
        return rates

    def log_rate(self, effect: KeyEffect) -> np.ndarray:
        """`log_rates` for all the repeats together."""
        return self.log_rates(effect, np.zeros(len(self.state), np.intp), 1)[0]

    def mean(self, values: np.ndarray) -> float:
        """The mean of a value for each row of the table, weighted by clicks."""
        return float(self.clicks @ values / max(self.clicks.sum(), 1e-300))


def variance(replicated: np.ndarray) -> np.ndarray:
    """The bootstrap variance of replicated numbers."""
    return np.mean(replicated[..., 1:] ** 2, axis=-1)
