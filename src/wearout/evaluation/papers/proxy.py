"""The FRec paper's proxy m for where fatigue should matter, and accuracy by it (Figure 7)."""

from dataclasses import dataclass

import numpy as np

from wearout.data.log import HOUR
from wearout.data.sampling import item_rows
from wearout.errors import InputError
from wearout.evaluation.catalogue import offering
from wearout.evaluation.compare import Comparison
from wearout.evaluation.evaluators import SampledEvaluator, ShownEvaluator
from wearout.evaluation.papers.figures import StudyFigure, StudyResults
from wearout.evaluation.results import ResultsTable, metric_title
from wearout.evaluation.significance import scorecards
from wearout.evaluation.summary import STAR, estimate, percent, split_note, with_margin
from wearout.features.batch import Candidates
from wearout.features.sweep import columns, exposure
from wearout.metrics.intervals import Estimate
from wearout.metrics.users import FEWEST_TEST_USERS

RECENT = 3 * HOUR
GROUPS = {"-10 or less": -np.inf, "-9 to -1": -9, "0": 0, "1 to 4": 1, "5 to 9": 5, "10 or more": 10}
"""The label of each group of slates, and its lowest m after rounding."""

_POSITIVE = "All above 0"
_MEANING = (
    "m sums, over the items that a click is ranked against, how many more of the user's clicks in the last "
    "three hours share their category than share the clicked item's. A high m means that the user passed "
    "over what they had just been clicking."
)
_SAMPLED = "Slates hold one item, so each test click is ranked against sampled items."


@dataclass(frozen=True, eq=False)
class ProxySlates:
    """A comparison's test slates. The arrays have an entry for each candidate, in the order of the scores."""

    offsets: np.ndarray
    row: np.ndarray
    """The row of the log that gives the candidate its user and time."""
    source: np.ndarray
    """The row of the log that describes its item."""
    clicked: np.ndarray
    recent: np.ndarray
    """The user's clicks in its category over the last three hours."""

    @classmethod
    def of(cls, comparison: Comparison) -> "ProxySlates":
        """Call it before adding models: where slates hold one item, it switches to sampled negatives."""
        log, evaluator = comparison.log, comparison.evaluator
        if log.category is None:
            raise InputError(
                "This study counts clicks by category. Name that column with --column category=NAME."
            )
        if comparison.protocol.catalogue:
            raise InputError("This study ranks each click against a few other items: leave out --catalogue.")
        if not evaluator.clicked.any():
            raise InputError("The test rows have no click. Use more of the log, or another --split.")
        if isinstance(evaluator, ShownEvaluator) and not evaluator.listwise:
            evaluator = comparison.evaluator = SampledEvaluator(
                evaluator.history, evaluator.rows[evaluator.clicked], comparison.protocol
            )
        batch = evaluator.history.own(evaluator.rows)
        if isinstance(evaluator, ShownEvaluator):
            offsets, row, source, clicked = (
                evaluator.offsets,
                evaluator.rows,
                evaluator.rows,
                evaluator.clicked,
            )
        else:
            assert isinstance(evaluator, SampledEvaluator)
            size = 1 + comparison.protocol.negatives
            items = evaluator.items().ravel()
            offsets, row = np.arange(len(evaluator.rows) + 1) * size, np.repeat(evaluator.rows, size)
            source, clicked = item_rows(log)[items], np.arange(len(items)) % size == 0
            batch = offering(
                batch, slice(0, len(evaluator.rows)), Candidates.of(log), source.reshape(-1, size)
            )
        counts = exposure(batch, batch.past.category, batch.candidates.category, RECENT)
        recent = np.nan_to_num(counts[:, columns().index("clicks_before")]).astype(np.int64)
        return cls(offsets, row, source, clicked, recent)

    def proxy(self) -> np.ndarray:
        """Each slate's m (equation 14), averaged over its clicks. NaN unless it has both outcomes."""
        clicks, others, of_clicks, of_others = (
            np.add.reduceat(part, self.offsets[:-1], dtype=np.int64)
            for part in (self.clicked, ~self.clicked, self.recent * self.clicked, self.recent * ~self.clicked)
        )
        return np.where(
            (clicks > 0) & (others > 0), of_others - others * of_clicks / np.maximum(clicks, 1), np.nan
        )


def by_proxy(comparison: Comparison, slates: ProxySlates) -> StudyResults:
    """Each model's accuracy on the slates of each group of m.

    Intervals are over users even with several seeds: in a small group, the users matter far more.
    """
    found, m = comparison.results(), np.round(slates.proxy())
    ends = [*GROUPS.values(), np.inf]
    groups = {name: (ends[i] <= m) & (m < ends[i + 1]) for i, name in enumerate(GROUPS)} | {_POSITIVE: m > 0}
    sizes = np.diff(slates.offsets) if isinstance(comparison.evaluator, ShownEvaluator) else 1
    challenger, rival = found.challenger or "", found.best_baselines.get("mrr")
    cards = {
        name: scorecards(comparison.metrics(np.repeat(among, sizes)), [rival] if rival else [])
        for name, among in groups.items()
        if among.any()
    }
    gains = {name: cards[name][challenger].gains[rival]["mrr"] for name in cards} if rival else {}
    charted = tuple(name for name in cards if name in GROUPS)
    note = "With 95% intervals over users."

    def point(name: str, label: str, metric: str) -> Estimate:
        return estimate(cards[name][label], metric, over_seeds=False)

    figures = tuple(
        StudyFigure(
            f"{metric_title(metric)} by m",
            "m",
            metric_title(metric),
            charted,
            {label: tuple(point(name, label, metric) for name in charted) for label in found.models},
            "lines",
            f"{note} A point without one rests on fewer than {FEWEST_TEST_USERS} users.",
        )
        for metric in ("mrr", "list_auc")
    )

    def row(name: str) -> tuple[str, ...]:
        values = [with_margin(point(name, label, "mrr")) for label in found.models]
        gain = [percent(gains[name])] if gains else []
        return name, f"{groups[name].sum():,}", *values, *gain

    gain_title = [f"{challenger} over {rival}"] if gains else []
    header = ("m", "Slates", *found.models, *gain_title)
    table = ResultsTable("MRR by m", header, tuple(map(row, cards)), f"{note} {STAR} {split_note(found)}")
    conclusion = (
        "No test slate has an m above 0: nobody passed over a category that they had just been clicking."
    )
    if _POSITIVE in cards:
        values = ", ".join(f"{label} {card.metrics['mrr']:.3f}" for label, card in cards[_POSITIVE].items())
        conclusion = f"On the {groups[_POSITIVE].sum():,} test slates with m above 0, MRR is: {values}."
        if gain := gains.get(_POSITIVE):
            side = "ahead of" if gain.difference.value > 0 else "behind"
            verdict = f"clearly {side}" if gain.is_clear else "not clearly apart from"
            conclusion += f" There, '{challenger}' is {verdict} '{rival}', the best baseline over all slates."
    notes = (*proxy_notes(comparison), *found.notes)
    return StudyResults("Accuracy where fatigue should matter", conclusion, figures, (table,), found, notes)


def proxy_notes(comparison: Comparison) -> list[str]:
    sampled = comparison.log.has_non_clicks and isinstance(comparison.evaluator, SampledEvaluator)
    return [_MEANING, _SAMPLED] if sampled else [_MEANING]
