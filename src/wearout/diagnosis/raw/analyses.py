"""The raw analyses of FAR (Ma et al., WWW 2016) and FRec (Li et al., SIGIR 2024).

To add an analysis, write one function that yields the `Cut`s of a chart from a partition's impressions, and
decorate it with `@analysis`.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from wearout.diagnosis.bins import GAPS, VIEWS, WIDER_VIEWS, Bins, counts, duration, durations
from wearout.diagnosis.impressions import Impressions, streak_lengths
from wearout.diagnosis.raw.breakdowns import Analysis, Axis, Cut
from wearout.diagnosis.segments import places
from wearout.features.sweep import WINDOWS
from wearout.metrics.fatigue import category_counts, previous_rows, user_sums

ANALYSES: list[Analysis] = []

CLICKS = counts(0, 1, 2, 3, 4, 5)
CATEGORY_CLICKS = counts(0, 1, 2, 3, 4, 6, 10, 20, 50)
_RECENT = counts(0, 1, 2, 3, 4, 5, 7, 10)
_AGES = Bins((0, 21, 41), ("20 or under", "21 to 40", "41 or over"))
_ITEM_AGES = durations(120, 360, 720, 1440, 2880, 10_080)
_FEW_VIEWS = Bins(
    (0, 1, 2, 4),
    ("First impression", "1 earlier impression", "2-3 earlier impressions", "4+ earlier impressions"),
)
_SHARES = Bins((0, 1e-6, 0.2, 0.4, 0.6, 0.8), ("none", "under 20%", "20-40%", "40-60%", "60-80%", "80-100%"))

_REPEATS, _CATEGORIES, _POSITION, _TIME, _SLATES = "Repeats", "Categories", "Position", "Timing", "Slates"
# Each x axis has a title, and a phrase with which a caption names a point on it.
_VIEWS = "Earlier impressions of the item", "after {} impressions"
_CLICKS = "Earlier clicks on the item", "after {} clicks"
_CATEGORY_VIEWS = "Earlier impressions of the category", "after {} impressions"
_FIRST_POSITION = "Position the first time", "if first shown at {}"
_BY_CATEGORY, _BY_POSITION = ("clicked", "category"), ("clicked", "position")

Cuts = Callable[[Impressions], Iterable[Cut]]


def analysis(
    topic: str, title: str, source: str, x: tuple[str, str], **details: Any
) -> Callable[[Cuts], Cuts]:
    """A decorator that adds a function to `ANALYSES`. `details` are further fields of `Analysis`."""

    def register(cuts: Cuts) -> Cuts:
        ANALYSES.append(Analysis(cuts.__name__, topic, title, source, *x, cuts=cuts, **details))
        return cuts

    return register


def _views(rows: Impressions) -> Axis:
    return Axis(rows.views, VIEWS.labels)


@analysis(_REPEATS, "Seeing an item again", "FAR fig. 3", _VIEWS)
def item_views(rows: Impressions) -> Iterator[Cut]:
    yield Cut(_views(rows))


@analysis(_REPEATS, "Seeing it again after a click", "FAR fig. 4", _VIEWS)
def item_views_after_a_click(rows: Impressions) -> Iterator[Cut]:
    yield Cut(_views(rows), Axis.where(rows.item["clicks_before"] > 0, "Clicked before"))
    yield Cut(_views(rows), "All impressions")


@analysis(_REPEATS, "Clicking an item again", "FAR fig. 5", _CLICKS)
def item_clicks(rows: Impressions) -> Iterator[Cut]:
    yield Cut(Axis.binned(CLICKS, rows.item["clicks_before"]), "In all")
    streak = streak_lengths(rows.previous, rows.last_view_clicked)
    yield Cut(Axis.binned(CLICKS, streak), "In a row")


@analysis(_REPEATS, "Repeats by gender", "FAR fig. 6", _VIEWS, needs=("clicked", "gender"))
def gender(rows: Impressions) -> Iterator[Cut]:
    assert rows.log.gender is not None
    genders = rows.plan.genders
    yield Cut(
        _views(rows), Axis(places(rows.log.gender, genders["key"].to_numpy()), genders["name"].to_list())
    )


@analysis(_REPEATS, "Repeats by age", "FAR fig. 6", _VIEWS, needs=("clicked", "age"))
def age(rows: Impressions) -> Iterator[Cut]:
    yield Cut(_views(rows), Axis.binned(_AGES, rows.log.age))


@analysis(_CATEGORIES, "Seeing a category again", "FAR fig. 7", _CATEGORY_VIEWS, needs=_BY_CATEGORY)
def category_views(rows: Impressions) -> Iterator[Cut]:
    past = rows.category
    views = Axis.binned(WIDER_VIEWS, past["views_before"])
    yield Cut(views, "All impressions")
    yield Cut(views, Axis.where(past["clicks_before"] > 0, "Clicked before"))


@analysis(_CATEGORIES, "Repeats within the largest categories", "FAR fig. 8", _VIEWS, needs=_BY_CATEGORY)
def item_views_by_category(rows: Impressions) -> Iterator[Cut]:
    assert rows.log.category is not None
    largest = rows.plan.categories
    yield Cut(
        _views(rows), Axis(places(rows.log.category, largest["key"].to_numpy()), largest["name"].to_list())
    )


@analysis(
    _CATEGORIES,
    "A much-clicked category against its neighbours",
    "FRec fig. 1",
    ("Earlier clicks in the category", "after {} clicks"),
    needs=_BY_CATEGORY,
    caution="Neighbours are the items of other categories shown straight before or after.",
)
def category_against_neighbours(rows: Impressions) -> Iterator[Cut]:
    assert rows.log.category is not None
    clicks = Axis.binned(CATEGORY_CLICKS, rows.category["clicks_before"])
    yield Cut(clicks, "That category")
    # Even rows take the next row as their neighbour and odd rows the previous, so position bias cancels out.
    row, user, category = np.arange(len(rows)), rows.log.user.codes, rows.log.category.codes
    turn = row - rows.by_user(rows.offsets[:-1])
    neighbour = np.minimum(row + 1 - 2 * (turn & 1), len(rows) - 1)
    other = (user[neighbour] == user) & (category[neighbour] != category) & (category[neighbour] >= 0)
    yield Cut(clicks, Axis.where(other, "Its neighbours"), rows.clicks[neighbour])


@analysis(
    _POSITION,
    "Position bias",
    "FAR fig. 9",
    ("Position", "at position {}"),
    needs=_BY_POSITION,
    caution="Unless slates were shuffled, this also shows the ranker's skill at putting better items first.",
)
def position(rows: Impressions) -> Iterator[Cut]:
    yield Cut(Axis.binned(rows.plan.positions, rows.log.position))


@analysis(
    _POSITION, "Second impressions, by both positions", "FAR fig. 10", _FIRST_POSITION, needs=_BY_POSITION
)
def first_and_second_position(rows: Impressions) -> Iterator[Cut]:
    bins = rows.plan.coarse_positions
    now = np.where(rows.views == 1, Axis.binned(bins, rows.log.position).codes, np.int16(-1))
    yield Cut(
        Axis.binned(bins, rows.item["last_view_position"]), Axis(now, [f"Now at {at}" for at in bins.labels])
    )


@analysis(_POSITION, "Second impressions in the top slot", "FAR fig. 11", _FIRST_POSITION, needs=_BY_POSITION)
def previous_position_when_first(rows: Impressions) -> Iterator[Cut]:
    bins = rows.plan.positions
    counted = (rows.views == 1) & (rows.log.position == bins.starts[0])
    yield Cut(Axis.binned(bins, np.where(counted, rows.item["last_view_position"], np.float32(np.nan))))


@analysis(
    _TIME,
    "Recent impressions",
    "FAR fig. 12",
    ("Impressions of the item within the period", "after {} impressions"),
)
def recent_views(rows: Impressions) -> Iterator[Cut]:
    for minutes in WINDOWS:
        yield Cut(Axis.binned(_RECENT, rows.item[f"views_in_{minutes}"]), f"Last {duration(minutes)}")


@analysis(_TIME, "Recent clicks", "FAR fig. 13", ("Clicks on the item within the period", "after {} clicks"))
def recent_clicks(rows: Impressions) -> Iterator[Cut]:
    for minutes in WINDOWS:
        yield Cut(Axis.binned(CLICKS, rows.item[f"clicks_in_{minutes}"]), f"Last {duration(minutes)}")


@analysis(
    _TIME, "Time away from an item", "FAR fig. 14 and 15", ("Time since the last impression", "after {}")
)
def time_since_last_view(rows: Impressions) -> Iterator[Cut]:
    gap = Axis(rows.gap, GAPS.labels)
    yield Cut(gap, "All repeats")
    yield Cut(gap, Axis(rows.last_view_clicked, ("Ignored last time", "Clicked last time")))


@analysis(_TIME, "Item age", "FAR fig. 16", ("Age of the item", "when {} old"))
def item_age(rows: Impressions) -> Iterator[Cut]:
    yield Cut(Axis.binned(_ITEM_AGES, rows.item_age), Axis.binned(_FEW_VIEWS, rows.item["views_before"]))


@analysis(
    _SLATES,
    "Overlap of consecutive slates",
    "FAR fig. 2",
    ("Time since the last slate", "after {}"),
    y_title="Share of items also in the last slate",
)
def overlap_by_gap(rows: Impressions) -> Iterator[Cut]:
    yield Cut(Axis(rows.by_slate(GAPS(rows.slate_gaps)), GAPS.labels), values=rows.in_last_slate)


@analysis(
    _SLATES,
    "Slates that repeat the last one",
    "FAR section 3.7",
    ("Share of the slate that was in the last one", "with {} repeated"),
)
def overlap(rows: Impressions) -> Iterator[Cut]:
    share = user_sums(rows.slate_offsets, rows.in_last_slate) / rows.slate_sizes
    share[np.isnan(rows.slate_gaps)] = np.nan
    yield Cut(Axis(rows.by_slate(_SHARES(share)), _SHARES.labels))


@analysis(
    _SLATES,
    "Variety within a slate",
    "FAR section 3.7",
    ("Categories in the slate", "with {} categories"),
    needs=_BY_CATEGORY,
)
def diversity(rows: Impressions) -> Iterator[Cut]:
    assert rows.log.category is not None
    bins = counts(1, 2, 3, 4, 5, 6, 7, 8, 10, 15)
    distinct = category_counts(rows.slate_offsets, rows.log.category.codes, rows.log.shown)
    yield Cut(Axis(rows.by_slate(bins(distinct)), bins.labels))


@analysis(
    _REPEATS,
    "Going back to an item",
    "",
    _CLICKS,
    needs=(),
    y_title="Share clicked again later",
    clicks_only=True,
)
def repeat_consumption(rows: Impressions) -> Iterator[Cut]:
    again = np.zeros(len(rows) + 1, bool)
    again[rows.previous] = True
    yield Cut(_views(rows), values=again[:-1])


@analysis(
    _CATEGORIES,
    "Runs in one category",
    "",
    ("Clicks in a row in the category", "after {} clicks"),
    needs=("category",),
    y_title="Share of next clicks that stay in it",
    clicks_only=True,
)
def category_runs(rows: Impressions) -> Iterator[Cut]:
    assert rows.log.category is not None
    bins, row = counts(1, 2, 3, 4, 5, 6, 8, 12), np.arange(len(rows), dtype=np.int32)
    stays = (previous_rows(rows.offsets, rows.log.category.codes) == row - 1) & (row > 0)
    run = np.roll(streak_lengths(row - 1, stays) + 1, 1)
    run[np.roll(rows.log.category.codes, 1) < 0] = run[rows.offsets[:-1]] = np.nan
    yield Cut(Axis.binned(bins, run), values=stays)
