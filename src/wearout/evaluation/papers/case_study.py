"""The FRec paper's Figure 6: one slate, as each model orders it."""

import numpy as np
import polars as pl

from wearout.data.labels import Labels, keys_of
from wearout.data.log import DAY, HOUR, MINUTE
from wearout.errors import InputError
from wearout.evaluation.compare import Comparison
from wearout.evaluation.papers.figures import StudyFigure, StudyResults
from wearout.evaluation.papers.proxy import ProxySlates, proxy_notes
from wearout.evaluation.results import ResultsTable
from wearout.evaluation.summary import split_note
from wearout.metrics.intervals import Estimate

_HISTORY_SHOWN = 15
_ITEMS_CHARTED = 50


def choose_case(comparison: Comparison, slates: ProxySlates, user: str | int | None) -> int:
    """The test slate with the highest m, of one user or of all. The choice does not depend on any model."""
    m, log = slates.proxy(), comparison.log
    if user is not None:
        m[log.user[slates.row[slates.offsets[:-1]]].keys() != keys_of([str(user)])[0]] = np.nan
    if np.isnan(m).all():
        whose = "There is no" if user is None else f"The user '{user}' has no"
        raise InputError(
            f"{whose} test slate with both a click and a non-click. "
            + ("Use more of the log." if user is None else "Name another --user, or none.")
        )
    return int(np.nanargmax(m))


def case(comparison: Comparison, slates: ProxySlates, chosen: int) -> StudyResults:
    """One slate as each model orders it, beside what its user had just clicked."""
    log, found = comparison.log, comparison.results()
    assert log.category is not None
    span = slice(*slates.offsets[chosen : chosen + 2])
    row, source = slates.row[span][0], slates.source[span]
    clicked, recent = slates.clicked[span], slates.recent[span]
    ranks = {
        label: pl.Series(runs[0].scores.ravel()[span]).rank("average", descending=True).to_numpy()
        for label, runs in comparison.runs.items()
    }
    items, categories = _names(log.item[source]), _names(log.category[source])
    order = np.argsort(next(iter(ranks.values())), kind="stable")
    ranking = ResultsTable(
        "The slate, and each model's ranks",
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
    figure = StudyFigure(
        "Each item's rank under each model",
        "",
        "Rank (1 is the top)",
        tuple(
            # A sampler may draw an item twice, so the place makes the name unique.
            f"{place}. {categories[i][:24]}, {recent[i]} recent" + (", clicked" if clicked[i] else "")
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
    history = ResultsTable(
        "The user's latest clicks before the slate",
        ("Item", "Category", "How long before"),
        tuple(zip(_names(log.item[past]), _names(log.category[past]), ages, strict=True)),
    )

    def best_ranks(among: np.ndarray) -> str:
        return ", ".join(f"{label} {rank[among].min():g}" for label, rank in ranks.items())

    (user,) = _names(log.user[np.array([row])])
    worn = int(np.where(clicked, -1, recent).argmax())  # The ignored item whose category had most clicks.
    conclusion = f"The best rank of what user {user} clicked is: {best_ranks(clicked)}."
    if recent[worn]:
        tired = ~clicked & (log.category.codes[source] == log.category.codes[source[worn]])
        conclusion = (
            f"User {user} had made {recent[worn]:,} click{'s' if recent[worn] > 1 else ''} in "
            f"{categories[worn]} within three hours. The best rank of an unclicked item of that category is: "
            f"{best_ranks(tired)}. That of what they clicked is: {best_ranks(clicked)}."
        )
    note = (
        f"This is the test slate with the highest m ({slates.proxy()[chosen]:.0f}), whatever the models make "
        "of it. One case illustrates and proves nothing: 'wearout study proxy' measures them all."
    )
    notes = (note, *proxy_notes(comparison), *found.notes)
    return StudyResults("One user's ranking", conclusion, (figure,), (ranking, history), found, notes)


def _names(labels: Labels) -> list[str]:
    return labels.decode().cast(pl.String).fill_null("none").to_list()


def _duration(microseconds: int) -> str:
    units = (("days", DAY), ("hours", HOUR), ("minutes", MINUTE), ("seconds", MINUTE // 60))
    name, length = next((unit for unit in units if microseconds >= 2 * unit[1]), units[-1])
    return f"{round(microseconds / length):,} {name}"
