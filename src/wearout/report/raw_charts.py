"""Raw rates as charts. Their captions give figures, and never name a cause."""

from collections.abc import Iterable, Sequence

from wearout.diagnosis.raw.breakdowns import ALL_USERS, Breakdown, Line
from wearout.report.blocks import Chart, Mark, Series, Terms
from wearout.report.wording import needs, percent, sample_size, short

_EVERYONE = "all"
_GREY_HEADROOM = 1.5
"""A grey point is left out if it is this many times the highest solid one, which it would flatten."""


def why_no_chart(breakdown: Breakdown) -> str | None:
    """The reason that a breakdown cannot be charted, or None if it can."""
    if breakdown.missing:
        return needs(breakdown.missing)
    if not breakdown.lines:
        return "the log has no such rows"
    if not any(line.user_group == _EVERYONE and _is_a_line(line) for line in breakdown.lines):
        return "too few rows or users"
    return None


def not_drawn(breakdowns: Iterable[Breakdown]) -> list[Terms]:
    """A list of the charts that cannot be drawn, grouped by the reason."""
    titles: dict[str, list[str]] = {}
    for each in breakdowns:
        if reason := why_no_chart(each):
            titles.setdefault(reason, []).append(each.title + (f" ({each.source})" if each.source else ""))
    meanings = {reason: "; ".join(named) for reason, named in titles.items()}
    return [Terms("Charts that this log cannot give", meanings)] if meanings else []


def breakdown_chart(breakdown: Breakdown) -> Chart:
    """Chart a breakdown that passes `why_no_chart`, with a view for each user group that has a line."""
    groups: dict[str, list[Line]] = {_EVERYONE: []}
    for line in filter(_is_a_line, breakdown.lines):
        groups.setdefault(line.user_group, []).append(line)
    views = {
        ALL_USERS if group == _EVERYONE else f"{group.capitalize()} users": _series(lines)
        for group, lines in groups.items()
    }
    captions = {name: _caption(breakdown, name, series) for name, series in views.items()}
    drawn = [breakdown.x.index(mark.x) for view in views.values() for each in view for mark in each.marks]
    return Chart(
        title=breakdown.title,
        sentence=captions[ALL_USERS],
        x=breakdown.x[min(drawn) : max(drawn) + 1],
        views=views,
        x_title=breakdown.x_title,
        y_title=breakdown.y_title,
        source=breakdown.source,
        note=breakdown.caution,
        captions=captions,
        raw=True,
    )


def _is_a_line(line: Line) -> bool:
    return len(line.solid) > 1


def _series(lines: Sequence[Line]) -> list[Series]:
    ceiling = _GREY_HEADROOM * max(point.mean.value for line in lines for point in line.solid)
    return [
        Series(
            "Raw" if line.name == ALL_USERS else short(line.name),
            [
                Mark(p.x, p.mean.value, p.mean.low, p.mean.high, sample_size(p.rows, p.users), p.thin)
                for p in line.points
                if p.mean.low is not None and p.mean.value <= ceiling
            ],
        )
        for line in lines
    ]


def _caption(breakdown: Breakdown, users: str, series: Sequence[Series]) -> str:
    """The ends of a single line, or the lowest and highest of several lines at one point."""
    opening = f"For {users.lower()}, the raw {breakdown.y_title.lower()} is"
    solid = {each.name: {mark.x: mark.y for mark in each.marks if not mark.faint} for each in series}
    lines_at = {x: [name for name, rates in solid.items() if x in rates] for x in breakdown.x}
    # The last of the points that most lines share, up to the middle of the axis, where samples are larger.
    early = breakdown.x[: len(breakdown.x) // 2 + 1]
    x = max(breakdown.x, key=lambda x: (len(lines_at[x]), x in early, breakdown.x.index(x)))
    if len(lines_at[x]) > 1:
        low, *_, high = sorted(lines_at[x], key=lambda name: solid[name][x])
        ends = (f"{percent(solid[name][x])} for '{name}'" for name in (low, high))
        pattern = "{} and {}" if len(lines_at[x]) == 2 else "between {} and {}"
        return f"{opening} {pattern.format(*ends)}, {_at(breakdown, x)}."
    name, rates = next(iter(solid.items()))
    first, *_, last = (f"{percent(rate)} {_at(breakdown, x)}" for x, rate in rates.items())
    line = "" if name == "Raw" else f", for '{name}'"
    return f"{opening} {first} and {last}{line}."


def _at(breakdown: Breakdown, x: str) -> str:
    place = breakdown.at.format(x)
    return place.replace("categories", "category").removesuffix("s") if x == "1" else place
