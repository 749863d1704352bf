"""Applying a policy: from a ranker's scores to the order of each slate, and to the items that are held."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from wearout.data.labels import NO_KEY, keys_of
from wearout.data.log import run_offsets
from wearout.features.batch import Batch, Candidates
from wearout.policies.columns import Reserved, event_times, members_of, pack
from wearout.policies.counting import CONDITION, RULE, evaluate_rules
from wearout.policies.durations import microseconds
from wearout.policies.policy import Policy
from wearout.policies.rule import Filter

_UNSCORED = -1e9
"""What a ranker gives a row that it can only put last."""
_NO_TIMES = np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class Ordering:
    """The arrays have one entry for each candidate, in the batch's order."""

    scores: np.ndarray
    """float64. Within a slate, a better rank never has a lower score."""
    ranks: np.ndarray
    """int64, from 1 in each slate. Dropped candidates have the last ranks."""
    held: np.ndarray
    """bool [candidate, rule]: the rules that hold it, in the order of `PolicyEngine.names`."""
    dropped: np.ndarray
    decayed: np.ndarray


class PolicyEngine:
    """A policy in the form that the counting kernel reads. Make it once, and apply it to many batches.

    Attributes:
        names: The rules' names.
        columns: The columns that the rules read, their keys first.
    """

    def __init__(self, policy: Policy):
        self.policy, self.names = policy, list(policy.named_rules)
        rules = policy.named_rules.values()
        keys = dict.fromkeys(rule.by for rule in rules)
        self.columns = list(keys | {name: None for rule in rules for name in (*rule.where, *rule.count)})
        self._sources = list(dict.fromkeys([None, *(rule.of for rule in rules)]))
        self._drops = np.array([rule.action == "drop" for rule in rules], bool)

        records: list[tuple[int, ...]] = []
        conditions: list[tuple[int, ...]] = []
        allowed: list[int] = []
        for rule in rules:
            bounds = [len(conditions)]
            for part in (rule.where, rule.count):
                for name, values in part.items():
                    first = len(allowed)
                    allowed += _value_keys(values).tolist()
                    conditions.append((self.columns.index(name), first, len(allowed)))
                bounds.append(len(conditions))
            key, source = self.columns.index(rule.by), self._sources.index(rule.of)
            records.append((key, source, rule.max, microseconds(rule.per), *bounds))
        tables = np.array(records, RULE), np.array(conditions, CONDITION), np.array(allowed, np.int64)
        self._tables = (*tables, len(keys))

    def apply(
        self,
        batch: Batch,
        offsets: np.ndarray,
        scores: np.ndarray,
        *,
        reserved: Reserved | None = None,
        outage: bool = False,
    ) -> Ordering:
        """Rank each slate `[offsets[i], offsets[i + 1])` of the batch's candidates.

        Demoted items go after all others, the least tired first: the lowest count, then the longest rest.
        Equal scores are ordered by `base_score`, then by the item's key, so the order of the candidates
        decides nothing.

        Args:
            batch: The candidates and their users' past.
            offsets: Where each slate starts, then the number of candidates.
            scores: The ranker's scores.
            reserved: Further impressions, for a batch of one user.
            outage: The past is unknown. Only rules with `on_outage="drop"` then hold anything.
        """
        if len(offsets) == 2:  # As in every live request.
            slates = starts = np.zeros(len(scores), np.int64)
        else:
            slates = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
            starts = offsets[slates]
        decayed = np.zeros(len(scores), bool)
        known_slates = None if outage else offsets
        order = _best_first(batch.candidates, slates, scores)
        if self.policy.decay is not None and len(scores):
            held, _ = self.evaluate(batch, known_slates, order, reserved, within_slates=False)
            allowed = np.count_nonzero(held, axis=1) == 0
            lowered = self._decayed(batch.candidates, slates, starts, order[allowed[order]], scores)
            decayed, scores = lowered < scores, np.minimum(lowered, scores)
            order = order[np.lexsort((-scores[order], slates[order]))]

        held, tiredness = self.evaluate(batch, known_slates, order, reserved, within_slates=True)
        dropped: np.ndarray = np.zeros(len(scores), bool)
        if tiredness is not None:
            dropped = held @ (self._drops | outage)
            columns = (tiredness[1], tiredness[0], dropped, slates)
            order = order[np.lexsort([column[order] for column in columns])]
        ranks = np.empty(len(scores), np.int64)
        ranks[order] = np.arange(1, len(scores) + 1) - starts
        if tiredness is not None:
            scores = np.where(tiredness[0] > 0, np.minimum(_lowest(scores, starts), 0) - ranks, scores)
        return Ordering(scores, ranks, held, dropped, decayed)

    def evaluate(
        self,
        batch: Batch,
        offsets: np.ndarray | None,
        order: np.ndarray,
        reserved: Reserved | None,
        within_slates: bool,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """`evaluate_rules`'s `held` and `tiredness`; None if nothing is held. No `offsets` is an outage."""
        held = np.zeros((len(batch), len(self.names)), bool)
        if not held.size:
            return held, None
        past, candidates, tiredness = batch.past, batch.candidates, np.zeros((2, len(batch)), np.int64)
        if offsets is None:
            for number, rule in enumerate(self.policy.named_rules.values()):
                held[:, number] = rule.on_outage == "drop" and _may_match(candidates, rule.where)
            tiredness[0] = held.any(axis=1)
            return held, tiredness
        columns = pack((past, reserved, candidates) if reserved else (past, candidates), self.columns)
        times = np.array([event_times(past, source) for source in self._sources])
        events = past.time, times, batch.past_start, batch.past_stop, reserved.time if reserved else _NO_TIMES
        slates = batch.offsets, offsets, candidates.time, order, within_slates
        found = evaluate_rules(*self._tables, *columns, *events, *slates, held, tiredness)
        return held, tiredness if found else None

    def held_by(self, held: np.ndarray) -> list[list[str]]:
        """The names of the rules that hold each of some rows of `Ordering.held`."""
        names: list[list[str]] = [[] for _ in range(len(held))]
        if held.size:
            rows, rules = held.nonzero()
            for row, rule in zip(rows.tolist(), rules.tolist(), strict=True):
                names[row].append(self.names[rule])
        return names

    def _decayed(
        self,
        candidates: Candidates,
        slates: np.ndarray,
        starts: np.ndarray,
        rows: np.ndarray,
        scores: np.ndarray,
    ) -> np.ndarray:
        """The scores after the decay. `rows` are the candidates that it applies to, best first."""
        assert self.policy.decay is not None
        kinds = candidates.labels(self.policy.decay_by)
        rows = rows[kinds[rows] != NO_KEY]
        rows = rows[np.lexsort((kinds[rows], slates[rows]))]
        runs = run_offsets(slates[rows], kinds[rows])
        better_alike = np.zeros(len(kinds), np.int64)
        better_alike[rows] = np.arange(len(rows)) - np.repeat(runs[:-1], np.diff(runs))
        # Scores can be negative, so what shrinks is the lead over zero or the slate's lowest score.
        floor = np.minimum(_lowest(np.where(scores > _UNSCORED, scores, 0), starts), 0)
        return np.where(better_alike > 0, floor + (scores - floor) * self.policy.decay**better_alike, scores)


def _value_keys(values: Iterable[str]) -> np.ndarray:
    """The ascending keys of a filter's values. Groups have composed accents; other labels may not."""
    return np.unique(
        keys_of(text for value in values for text in (value, unicodedata.normalize("NFC", value)))
    )


def _may_match(candidates: Candidates, conditions: Filter) -> np.ndarray:
    """Which candidates a filter may cover, while the store and the attributes in it are out of reach."""
    matches = np.ones(len(candidates), bool)
    for name, values in conditions.items():
        offsets, keys = members_of(candidates, name)
        rows = np.arange(len(candidates)).repeat(1 if offsets is None else np.diff(offsets))
        found, known = np.zeros((2, len(candidates)), bool)
        found[rows[np.isin(keys, _value_keys(values))]] = True
        known[rows[keys != NO_KEY]] = True
        matches &= found if name == "surface" else found | ~known
    return matches


def _best_first(candidates: Candidates, slates: np.ndarray, scores: np.ndarray) -> np.ndarray:
    order = np.lexsort((-scores, slates)) if len(slates) and slates[-1] else (-scores).argsort(kind="stable")
    ranked = scores[order]
    if np.count_nonzero(ranked[1:] == ranked[:-1]):
        order = np.lexsort((candidates.item, -candidates.base_score, -scores, slates))
    return order


def _lowest(scores: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The lowest score of each candidate's slate. For a single slate it is one number."""
    if not starts[-1]:
        return scores.min()
    runs = run_offsets(starts)
    return np.repeat(np.minimum.reduceat(scores, runs[:-1]), np.diff(runs))
