"""The FRec paper's proxy m for where fatigue should matter, and accuracy by it (Figure 7)."""

from dataclasses import dataclass

import numpy as np

from wearout.data.log import HOUR
from wearout.data.sampling import item_rows
from wearout.errors import InputError
from wearout.evaluation.catalogue import offering
from wearout.evaluation.compare import Comparison
from wearout.evaluation.evaluators import SampledEvaluator, ShownEvaluator
from wearout.evaluation.papers.figures import Figure, Findings
from wearout.evaluation.results import ResultsTable, metric_title
from wearout.evaluation.significance import scorecards
from wearout.evaluation.summary import STAR, estimate, percent, split_note, with_margin
from wearout.features.batch import Candidates
from wearout.features.sweep import columns, exposure
from wearout.metrics.intervals import Estimate
from wearout.metrics.users import FEWEST_TEST_USERS

RECENT = 3 * HOUR
GROUPS = {"-10 or less": -np.inf, "-9 to -1": -9, "0": 0, "1 to 4": 1, "5 to 9": 5, "10 or more": 10}
"""Each with its least m, rounded."""

_POSITIVE = "All above 0"
_MEANING = (
    "m sums, over the items that a click is ranked against, how many more of the user's clicks in the last "
    "three hours share their category than share the clicked item's. A high m means that the user passed "
    "over what they had just been clicking."
)
_SAMPLED = "Lists hold one item, so each test click is ranked against sampled items."


@dataclass(frozen=True, eq=False)
class Lists:
    """A contest's test lists. The arrays have an entry for each candidate, in the order of its answers."""

    offsets: np.ndarray
    row: np.ndarray
    """The row of the log that gives the candidate its user and time."""
    source: np.ndarray
    """The row of the log that describes its item."""
    clicked: np.ndarray
    recent: np.ndarray
    """The user's clicks in its category over the last three hours."""

    @classmethod
    def of(cls, contest: Comparison) -> "Lists":
        """Call it before any model enters: where lists hold one item, it gives the contest sampled ones."""
        log, exam = contest.log, contest.exam
        if log.category is None:
            raise InputError(
                "This study counts clicks by category. Name that column with --column category=NAME."
            )
        if contest.protocol.catalogue:
            raise InputError("This study ranks each click against a few other items: leave out --catalogue.")
        if not exam.clicked.any():
            raise InputError("The test rows have no click. Use more of the log, or another --split.")
        if isinstance(exam, ShownEvaluator) and not exam.listwise:
            exam = contest.exam = SampledEvaluator(exam.history, exam.rows[exam.clicked], contest.protocol)
        batch = exam.history.own(exam.rows)
        if isinstance(exam, ShownEvaluator):
            offsets, row, source, clicked = exam.offsets, exam.rows, exam.rows, exam.clicked
        else:
            assert isinstance(exam, SampledEvaluator)
            size = 1 + contest.protocol.negatives
            items = exam.items().ravel()
            offsets, row = np.arange(len(exam.rows) + 1) * size, np.repeat(exam.rows, size)
            source, clicked = item_rows(log)[items], np.arange(len(items)) % size == 0
            batch = offering(batch, slice(0, len(exam.rows)), Candidates.of(log), source.reshape(-1, size))
        met = exposure(batch, batch.past.category, batch.candidates.category, RECENT)
        recent = np.nan_to_num(met[:, columns().index("clicks_before")]).astype(np.int64)
        return cls(offsets, row, source, clicked, recent)

    def proxy(self) -> np.ndarray:
        """Each list's m (equation 14), averaged over its clicks. NaN without both a click and a non-click."""
        clicks, others, of_clicks, of_others = (
            np.add.reduceat(part, self.offsets[:-1], dtype=np.int64)
            for part in (self.clicked, ~self.clicked, self.recent * self.clicked, self.recent * ~self.clicked)
        )
        return np.where(
            (clicks > 0) & (others > 0), of_others - others * of_clicks / np.maximum(clicks, 1), np.nan
        )


def by_proxy(contest: Comparison, lists: Lists) -> Findings:
    """Each model's accuracy on the lists of each group of m.

    Intervals are over users even with several seeds: in a small group, the users matter far more.
    """
    found, m = contest.comparison(), np.round(lists.proxy())
    ends = [*GROUPS.values(), np.inf]
    groups = {name: (ends[i] <= m) & (m < ends[i + 1]) for i, name in enumerate(GROUPS)} | {_POSITIVE: m > 0}
    sizes = np.diff(lists.offsets) if isinstance(contest.exam, ShownEvaluator) else 1
    challenger, rival = found.challenger or "", found.best_baselines.get("mrr")
    cards = {
        name: scorecards(contest.marks(np.repeat(among, sizes)), [rival] if rival else [])
        for name, among in groups.items()
        if among.any()
    }
    gains = {name: cards[name][challenger].gains[rival]["mrr"] for name in cards} if rival else {}
    charted = tuple(name for name in cards if name in GROUPS)
    note = "With 95% intervals over users."

    def point(name: str, label: str, metric: str) -> Estimate:
        return estimate(cards[name][label], metric, over_seeds=False)

    figures = tuple(
        Figure(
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
    table = ResultsTable(
        "MRR by m",
        ("m", "Lists", *found.models, *[f"{challenger} over {rival}"] * bool(gains)),
        tuple(
            (
                *(name, f"{groups[name].sum():,}"),
                *(with_margin(point(name, label, "mrr")) for label in found.models),
                *([percent(gains[name])] if gains else []),
            )
            for name in cards
        ),
        f"{note} {STAR} {split_note(found)}",
    )
    conclusion = (
        "No test list has an m above 0: nobody passed over a category that they had just been clicking."
    )
    if _POSITIVE in cards:
        values = ", ".join(f"{label} {card.metrics['mrr']:.3f}" for label, card in cards[_POSITIVE].items())
        conclusion = f"On the {groups[_POSITIVE].sum():,} test lists with m above 0, MRR is: {values}."
        if gain := gains.get(_POSITIVE):
            side = "ahead of" if gain.difference.value > 0 else "behind"
            verdict = f"clearly {side}" if gain.is_clear else "not clearly apart from"
            conclusion += f" There, '{challenger}' is {verdict} '{rival}', the best baseline over all lists."
    notes = (*proxy_notes(contest), *found.notes)
    return Findings("Accuracy where fatigue should matter", conclusion, figures, (table,), found, notes)


def proxy_notes(contest: Comparison) -> list[str]:
    sampled = contest.log.has_non_clicks and isinstance(contest.exam, SampledEvaluator)
    return [_MEANING, _SAMPLED] if sampled else [_MEANING]
