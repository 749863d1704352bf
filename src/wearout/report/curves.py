"""Turns the diagnosis's curves into charts, each with a caption that says what it shows."""

from collections.abc import Iterable, Sequence

from wearout.diagnosis.fatigue.curves import Curve, PositionCurve, Recovery
from wearout.diagnosis.raw.breakdowns import ALL_USERS, Breakdown, Line, Point
from wearout.diagnosis.results import Fatigue
from wearout.metrics.intervals import Estimate
from wearout.report.blocks import Chart, Mark, Series, Terms
from wearout.report.wording import change, counted, listed, needs, percent, quoted, short, with_interval

_RELATIVE = "Click rate against a first view"
_TOO_FEW = "There are too few rows to show a trend."


def adjusted_chart(fatigue: Fatigue, title: str, x_title: str) -> Chart:
    """The adjusted curve of all users, beside the raw one."""
    marks = _marks(fatigue)
    raw = [Mark(m.x, y, detail=m.detail) for m, y in zip(marks, fatigue.raw, strict=True) if not m.faint]
    series = [Series("Adjusted", marks), Series("Raw", raw, dashed=True)]
    sentence = _TOO_FEW
    if (last := quoted_point(fatigue)) is not None:
        sentence = (
            f"After {_views(fatigue.labels[last])}, raw click rates show {change(fatigue.raw[last])}. "
            f"Comparing like with like, it is {with_interval(fatigue.at(last), change)}."
        )
    return Chart(title, sentence, fatigue.labels, {"": series}, x_title, _RELATIVE, reference=1)


def user_group_chart(fatigue: Fatigue, title: str, x_title: str) -> Chart:
    curves = {name: curve for name, curve in fatigue.by_user_group.items() if len(curve.views) > 1}
    sure = [
        {c.labels[i] for i in range(1, len(c.views)) if not _too_wide(c, i) and c.views[i] <= 5}
        for c in curves.values()
    ]
    shared = [label for label in fatigue.labels if sure and all(label in labels for labels in sure)]
    sentence = "There are too few repeats to compare the groups."
    if shared and len(curves) > 1:
        rates = {name: curve.at(curve.labels.index(shared[-1])) for name, curve in curves.items()}
        differ = any(one.above(other) for one in rates.values() for other in rates.values())
        each = listed([f"{change(rate.value)} for {name} users" for name, rate in rates.items()])
        sentence = f"After {_views(shared[-1])}: {each}. " + (
            "The groups differ." if differ else "Their intervals overlap."
        )
    series = [Series(name.capitalize(), _marks(curve)) for name, curve in curves.items()]
    note = "Light, medium and heavy users each make a third of all clicks."
    return Chart(title, sentence, fatigue.labels, {"": series}, x_title, _RELATIVE, reference=1, note=note)


def recovery_chart(recovery: Recovery, title: str) -> Chart:
    points = recovery.points
    marks = [_mark(p.label, p.rate, _sizes(p.rows, p.users)) for p in points]
    sentence = "No length of rest leaves the click rate clearly below that of a first view."
    if deepest := recovery.deepest:
        later = recovery.half_recovered or points[-1]
        sentence = (
            f"After a rest of {deepest.label} the rate is {with_interval(deepest.rate)} of a first view's"
        )
        sentence += "." if later is deepest else f"; after {later.label}, {with_interval(later.rate)}."
    note = "Each point is for the same mix of users and earlier views."
    series = {"": [Series("Adjusted", marks)]}
    return Chart(
        title,
        sentence,
        [p.label for p in points],
        series,
        "Time since the last view",
        _RELATIVE,
        reference=1,
        note=note,
    )


def why_no_chart(breakdown: Breakdown) -> str | None:
    """The reason that a breakdown cannot be charted, or None if it can."""
    if breakdown.missing:
        return needs(breakdown.missing)
    if not breakdown.lines:
        return "the log has no such rows"
    return None if any(line.solid for line in breakdown.lines) else "too few rows or users"


def not_drawn(breakdowns: Iterable[Breakdown]) -> list[Terms]:
    """A list of the charts that cannot be drawn, grouped by the reason."""
    titles: dict[str, list[str]] = {}
    for each in breakdowns:
        if reason := why_no_chart(each):
            titles.setdefault(reason, []).append(each.title + (f" ({each.source})" if each.source else ""))
    meanings = {reason: "; ".join(named) for reason, named in titles.items()}
    return [Terms("Charts that this log cannot give", meanings)] if meanings else []


def breakdown_chart(breakdown: Breakdown) -> Chart:
    """Chart a raw breakdown. Uncertain points are grey, and those without an interval are left out."""
    views: dict[str, list[Series]] = {}
    for line in breakdown.lines:
        marks = [
            Mark(p.x, p.mean.value, p.mean.low, p.mean.high, _sizes(p.rows, p.users), p.thin)
            for p in line.points
            if p.mean.low is not None
        ]
        group = ALL_USERS if line.user_group == "all" else line.user_group.capitalize()
        view, name = ("", group) if line.name == ALL_USERS else (group, short(line.name))
        if marks:
            views.setdefault(view, []).append(Series(name, marks))
    drawn = {mark.x for view in views.values() for series in view for mark in series.marks}
    return Chart(
        title=breakdown.title,
        sentence=_trend(breakdown),
        x=[label for label in breakdown.x if label in drawn],
        views=views,
        x_title=breakdown.x_title,
        y_title=breakdown.y_title,
        source=breakdown.source,
        note=breakdown.caution,
    )


def _trend(breakdown: Breakdown) -> str:
    """A caption that describes the lines. Of more than two, it takes those that fall most and least."""
    lines = [line for line in breakdown.lines if line.user_group == "all"]
    told = [(line.name, _reliable_points(line)) for line in lines if line.solid]
    if not told:
        return _TOO_FEW
    if len(told) > 2:
        told = [pair for pair in told if len(pair[1]) > 1] or told
        told.sort(key=lambda pair: pair[1][-1].mean.value / max(pair[1][0].mean.value, 1e-9))
        del told[1:-1]
    if told[0][0] == ALL_USERS:
        return f"The {breakdown.y_title.lower()} {_describe_line(told[0][1], breakdown)}."
    return " ".join(f"{quoted(name)} {_describe_line(points, breakdown)}." for name, points in told)


def _reliable_points(line: Line) -> Sequence[Point]:
    """The points that a caption may quote: the precise ones if there are two, or else all usable ones."""
    precise = [
        p for p in line.solid if (p.mean.high or 0) - (p.mean.low or 0) < 0.6 * p.mean.value or p.rows > 5000
    ]
    return precise if len(precise) > 1 else line.solid


def _describe_line(points: Sequence[Point], breakdown: Breakdown) -> str:
    first, last, peak = points[0], points[-1], max(points, key=lambda point: point.mean.low or 0)
    start, end, top = (
        f"{percent(point.mean.value)} {_at(breakdown, point)}" for point in (first, last, peak)
    )
    if first is last:
        return f"is {start}"
    if peak.mean.above(first.mean.times(1.05)) and peak.mean.above(last.mean):
        return f"rises from {start} to {top}, then falls to {end}"
    if first.mean.above(last.mean) or last.mean.above(first.mean):
        return f"{'falls' if first.mean.above(last.mean) else 'rises'} from {start} to {end}"
    return f"is {start} and {end}, with no clear difference"


def _at(breakdown: Breakdown, point: Point) -> str:
    place = breakdown.at.format(point.x)
    return place.replace("categories", "category").removesuffix("s") if point.x == "1" else place


def position_chart(bias: PositionCurve, raw: Breakdown | None) -> Chart:
    """Chart the position bias. `raw` is the raw position curve, which supplies the sample sizes."""
    sizes = {p.x: _sizes(p.rows, p.users) for p in raw.lines[0].points} if raw and raw.lines else {}
    columns = zip(bias.labels, bias.multipliers, bias.low, bias.high, strict=True)
    marks = [_mark(x, Estimate(*rate), sizes.get(x, "")) for x, *rate in columns]
    last = next(mark for mark in reversed(marks) if not mark.faint)
    sentence = _TOO_FEW
    if last is not marks[0]:
        rate = with_interval(Estimate(last.y, last.low, last.high))
        sentence = (
            f"At position {last.x}, the same item gets {rate} "
            f"of the clicks that it would get at position {marks[0].x}."
        )
    series = {"": [Series("Adjusted", marks)]}
    return Chart(
        "Position bias alone",
        sentence,
        bias.labels,
        series,
        "Position",
        "Click rate against the top",
        reference=1,
    )


def _mark(label: str, rate: Estimate, sizes: str) -> Mark:
    return Mark(label, rate.value, rate.low, rate.high, sizes, (rate.high or 0) > 3 * (rate.low or 0))


def _marks(curve: Curve) -> list[Mark]:
    return [
        Mark(
            label,
            curve.adjusted[i],
            curve.low[i],
            curve.high[i],
            _sizes(curve.rows[i], curve.users[i]),
            _too_wide(curve, i),
        )
        for i, label in enumerate(curve.labels)
    ]


def _too_wide(curve: Curve, place: int) -> bool:
    low, high = curve.low[place], curve.high[place]
    return high > 2.5 * low and high - low > 0.25


def quoted_point(curve: Curve) -> int | None:
    """The index of the point that captions quote: the last precise one within five earlier impressions."""
    places = range(len(curve.views) - 1, 0, -1)
    sure = (i for i in places if curve.high[i] - curve.low[i] < 0.5 * max(curve.adjusted[i], 1))
    return next((i for i in sure if curve.views[i] <= 5), None)


def _views(label: str) -> str:
    return f"{label} earlier view{'' if label == '1' else 's'}"


def _sizes(rows: int, users: int) -> str:
    return f"{counted(rows, 'row')}, {counted(users, 'user')}"
