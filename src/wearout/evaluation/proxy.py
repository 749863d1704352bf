"""The FRec paper's proxy m for where fatigue should matter: Figures 7 (accuracy) and 6 (one case)."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from wearout.errors import InputError
from wearout.evaluation.catalogue import offering
from wearout.evaluation.compare import Contest
from wearout.evaluation.exams import SampledExam, ShownExam
from wearout.evaluation.figures import Figure, Findings
from wearout.evaluation.results import Table, metric_title
from wearout.evaluation.significance import scorecards
from wearout.evaluation.summary import STAR, percent, split_note, with_margin
from wearout.features.batch import Candidates
from wearout.features.sweep import columns, exposure
from wearout.logs.labels import Labels, keys_of
from wearout.logs.log import DAY, HOUR, MINUTE
from wearout.logs.sampling import item_rows
from wearout.metrics.users import FEWEST_USERS, Estimate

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
_HISTORY_SHOWN = 15
_ITEMS_CHARTED = 50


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
    def of(cls, contest: Contest) -> "Lists":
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
        if isinstance(exam, ShownExam) and not exam.listwise:
            exam = contest.exam = SampledExam(exam.history, exam.rows[exam.clicked], contest.protocol)
        batch = exam.history.own(exam.rows)
        if isinstance(exam, ShownExam):
            offsets, row, source, clicked = exam.offsets, exam.rows, exam.rows, exam.clicked
        else:
            assert isinstance(exam, SampledExam)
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


def by_proxy(contest: Contest, lists: Lists) -> Findings:
    """Each model's accuracy on the lists of each group of m.

    Intervals are over users even with several seeds: in a small group, the users matter far more.
    """
    found, m = contest.comparison(), np.round(lists.proxy())
    ends = [*GROUPS.values(), np.inf]
    groups = {name: (ends[i] <= m) & (m < ends[i + 1]) for i, name in enumerate(GROUPS)} | {_POSITIVE: m > 0}
    sizes = np.diff(lists.offsets) if isinstance(contest.exam, ShownExam) else 1
    challenger, rival = found.challenger or "", found.best_baselines.get("mrr")
    cards = {
        name: scorecards(contest.marks(np.repeat(among, sizes)), [rival] if rival else [])
        for name, among in groups.items()
        if among.any()
    }
    gains = {name: cards[name][challenger].gains[rival]["mrr"] for name in cards} if rival else {}
    charted, note = (
        tuple(name for name in cards if name in GROUPS),
        "With 95% intervals from resampling users.",
    )

    def point(name: str, label: str, metric: str) -> Estimate:
        return Estimate(cards[name][label].metrics[metric], *cards[name][label].intervals[metric] or ())

    figures = tuple(
        Figure(
            f"{metric_title(metric)} by m",
            "m",
            metric_title(metric),
            charted,
            {label: tuple(point(name, label, metric) for name in charted) for label in found.models},
            "lines",
            f"{note} A point without one rests on fewer than {FEWEST_USERS} users.",
        )
        for metric in ("mrr", "list_auc")
    )
    table = Table(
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
            side = "ahead of" if (gain.difference.value or 0) > 0 else "behind"
            verdict = f"clearly {side}" if gain.is_clear else "not clearly apart from"
            conclusion += f" There, '{challenger}' is {verdict} '{rival}', the best baseline over all lists."
    notes = (_MEANING, *_sampled_note(contest), *found.notes)
    return Findings("Accuracy where fatigue should matter", conclusion, figures, (table,), found, notes)


def choose_case(contest: Contest, lists: Lists, user: str | int | None) -> int:
    """The test list with the highest m, of one user or of all. No model has a say in it."""
    m, log = lists.proxy(), contest.log
    if user is not None:
        m[log.user[lists.row[lists.offsets[:-1]]].keys() != keys_of([str(user)])[0]] = np.nan
    if np.isnan(m).all():
        whose = "There is no" if user is None else f"The user '{user}' has no"
        raise InputError(
            f"{whose} test list with both a click and a non-click. "
            + ("Use more of the log." if user is None else "Name another --user, or none.")
        )
    return int(np.nanargmax(m))


def case(contest: Contest, lists: Lists, chosen: int) -> Findings:
    """One list as each model orders it, beside what its user had just clicked."""
    log, found = contest.log, contest.comparison()
    assert log.category is not None
    span = slice(*lists.offsets[chosen : chosen + 2])
    row, source, clicked, recent = (
        lists.row[span][0],
        lists.source[span],
        lists.clicked[span],
        lists.recent[span],
    )
    ranks = {
        label: pl.Series(trials[0].answers.ravel()[span]).rank("average", descending=True).to_numpy()
        for label, trials in contest.trials.items()
    }
    items, categories = _names(log.item[source]), _names(log.category[source])
    order = np.argsort(next(iter(ranks.values())), kind="stable")
    ranking = Table(
        "The list, and each model's ranks",
        ("Item", "Category", "Clicks in its category, last 3 hours", "Outcome", *ranks),
        tuple(
            (
                *(items[i], categories[i], str(recent[i]), "clicked" if clicked[i] else ""),
                *(f"{rank[i]:g}" for rank in ranks.values()),
            )
            for i in order
        ),
        f"Rank 1 is the top, and ties share their mean rank. {split_note(found)}",
    )
    figure = Figure(
        "Each item's rank under each model",
        "",
        "Rank (1 is the top)",
        tuple(
            # A sampler may draw an item twice, so the place makes the name unique.
            f"{place}. {categories[i][:24]}, {recent[i]} recent" + ", clicked" * int(clicked[i])
            for place, i in enumerate(order[:_ITEMS_CHARTED], 1)
        ),
        {
            label: tuple(Estimate(float(r)) for r in rank[order[:_ITEMS_CHARTED]])
            for label, rank in ranks.items()
        },
        "dots",
        "'Recent' counts the user's clicks in the item's category over the last three hours.",
    )
    past = np.flatnonzero((log.user.codes == log.user.codes[row]) & (log.click_time < log.time[row]))
    past = past[np.argsort(-log.click_time[past], kind="stable")][:_HISTORY_SHOWN]
    ages = [_duration(int(age)) for age in log.time[row] - log.click_time[past]]
    history = Table(
        "The user's latest clicks before the list",
        ("Item", "Category", "How long before"),
        tuple(zip(_names(log.item[past]), _names(log.category[past]), ages, strict=True)),
    )

    def places(among: np.ndarray) -> str:
        return ", ".join(f"{label} {rank[among].min():g}" for label, rank in ranks.items())

    (user,), worn = _names(log.user[np.array([row])]), int(np.where(clicked, -1, recent).argmax())
    conclusion = f"The best rank of what user {user} clicked is: {places(clicked)}."
    if recent[worn]:
        tired = ~clicked & (log.category.codes[source] == log.category.codes[source[worn]])
        conclusion = (
            f"User {user} had made {recent[worn]:,} click{'s' * int(recent[worn] > 1)} in {categories[worn]} "
            f"within three hours. The best rank of an unclicked item of that category is: {places(tired)}. "
            f"That of what they clicked is: {places(clicked)}."
        )
    note = (
        f"This is the test list with the highest m ({lists.proxy()[chosen]:.0f}), whatever the models make "
        "of it. One case illustrates and proves nothing: 'wearout study proxy' measures them all."
    )
    notes = (note, _MEANING, *_sampled_note(contest), *found.notes)
    return Findings("One user's ranking", conclusion, (figure,), (ranking, history), found, notes)


def _sampled_note(contest: Contest) -> list[str]:
    return [_SAMPLED] if contest.log.has_non_clicks and isinstance(contest.exam, SampledExam) else []


def _names(labels: Labels) -> list[str]:
    return labels.decode().cast(pl.String).fill_null("none").to_list()


def _duration(microseconds: int) -> str:
    units = (("days", DAY), ("hours", HOUR), ("minutes", MINUTE), ("seconds", MINUTE // 60))
    name, length = next((unit for unit in units if microseconds >= 2 * unit[1]), units[-1])
    return f"{round(microseconds / length):,} {name}"
