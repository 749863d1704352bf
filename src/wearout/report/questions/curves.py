"""The adjusted curves as charts. Each function gives None if it has no line of two points to draw."""

from collections.abc import Sequence

from wearout.diagnosis.exposure import ITEM, VOLUME
from wearout.diagnosis.fatigue.curves import Curve, PositionCurve
from wearout.diagnosis.raw.breakdowns import ALL_USERS, Breakdown
from wearout.metrics.intervals import Estimate
from wearout.report.blocks import Chart, Mark, Series
from wearout.report.questions.answers import KeyFinding, is_precise
from wearout.report.wording import change, counted, listed, sample_size, short, with_interval

_RELATIVE = "Relative click rate"
_QUOTED_UP_TO = 5
"""Captions quote a point within this many earlier impressions."""
_MOST_LINES = 6


def exposure_chart(finding: KeyFinding) -> Chart | None:
    """The key's curve. If users tire of it, the reader can also see it by user group and by segment."""
    fatigue, marks = finding.fatigue, _marks(finding.fatigue)
    if len(marks) < 2:
        return None
    views = {ALL_USERS: [Series("Adjusted", marks)]}
    caption, captions = f"{finding.verdict} {finding.evidence}", {}
    if finding.answer == "confounded":
        caption = "Any fall here may be taste and not fatigue."
    elif finding.answer == "unknown":
        caption = "These points give no verdict, so read no fatigue into their shape."
    elif finding.answer == "yes" and (place := quoted_point(fatigue)) and fatigue.at(place).below(1):
        raw = dict(zip(fatigue.labels, fatigue.raw, strict=True))
        views[ALL_USERS].append(Series("Raw", [Mark(m.x, raw[m.x], detail=m.detail) for m in marks], True))
        caption = (
            f"After {counted(fatigue.labels[place], finding.exposure)}, raw click rates show "
            f"{change(fatigue.raw[place])}. Comparing like with like, it is "
            f"{with_interval(fatigue.at(place), change)}."
        )
    for name, curves in _splits(finding).items():
        drawn = {label: curve for label, curve in curves.items() if len(_marks(curve)) > 1}
        drawn = dict(list(drawn.items())[:_MOST_LINES])
        if len(drawn) > 1:
            views[name] = [Series(label, _marks(curve)) for label, curve in drawn.items()]
            captions[name] = _compared(finding, drawn)
    counts = {ITEM: "impressions of the item", VOLUME: "slates on the surface, in three days"}
    return Chart(
        f"{finding.title}: clicks by exposure",
        caption,
        _labels_drawn(finding, [series for view in views.values() for series in view]),
        views,
        "Earlier " + counts.get(finding.key, "impressions of the other items"),
        _RELATIVE,
        reference=1,
        captions=captions,
    )


def recovery_chart(finding: KeyFinding) -> Chart | None:
    """The click rate by the time since the last exposure, for a key that tires users over the whole log."""
    recovery = finding.fatigue.recovery
    points = [point for point in recovery.points if is_precise(point.rate)]
    if finding.answer != "yes" or recovery.deepest not in points or len(points) < 2:
        return None
    deepest, later = recovery.deepest, recovery.half_recovered or points[-1]
    caption = f"After a rest of {deepest.label}, the click rate is {with_interval(deepest.rate)} of the usual"
    caption += "." if later is deepest else f"; after {later.label}, {with_interval(later.rate)}."
    marks = [_mark(point.label, point.rate, sample_size(point.rows, point.users)) for point in points]
    return Chart(
        f"Recovery from {finding.subject}",
        caption,
        [point.label for point in recovery.points],
        {"": [Series("Adjusted", marks)]},
        "Time since the last impression",
        _RELATIVE,
        reference=1,
        note="Each point is for the same mix of users and earlier impressions.",
    )


def position_chart(bias: PositionCurve, raw: Breakdown | None) -> Chart | None:
    """The position bias. `raw` is the raw position curve, which supplies the sample sizes."""
    points = raw.lines[0].points if raw and raw.lines else ()
    sizes = {point.x: sample_size(point.rows, point.users) for point in points}
    rates = zip(bias.labels, map(Estimate, bias.multipliers, bias.low, bias.high), strict=True)
    precise = {label: rate for label, rate in rates if is_precise(rate)}
    if len(precise) < 2:
        return None
    first, *_, last = precise
    return Chart(
        "Position bias alone",
        f"At position {last}, the same item gets {with_interval(precise[last])} of the clicks that it would "
        f"get at position {first}.",
        bias.labels,
        {"": [Series("Adjusted", [_mark(x, rate, sizes.get(x, "")) for x, rate in precise.items()])]},
        "Position",
        _RELATIVE,
        reference=1,
    )


def quoted_point(curve: Curve) -> int | None:
    """The index of the point that sentences quote: the last precise one within five earlier impressions."""
    return max(_quotable(curve).values(), default=None)


def _splits(finding: KeyFinding) -> dict[str, dict[str, Curve]]:
    """The curves by user group and by each column's segments, under the name of their view."""
    splits: dict[str, dict[str, Curve]] = {}
    if finding.answer == "yes":
        by_group = finding.fatigue.by_user_group
        splits["By user group"] = {name.capitalize(): curve for name, curve in by_group.items()}
    for place in finding.places if finding.tires else ():
        if place.rate:
            splits.setdefault(f"By {short(place.column)}", {})[short(place.value)] = place.fatigue
    return splits


def _compared(finding: KeyFinding, curves: dict[str, Curve]) -> str:
    """A caption that compares curves at one exposure, the highest at which all of them are precise."""
    quotable = {name: _quotable(curve) for name, curve in curves.items()}
    shared = set.intersection(*map(set, quotable.values()))
    if not shared:
        return "There are too few repeats to compare these lines at one point."
    places = {name: quotable[name][max(shared)] for name in curves}
    label = next(curves[name].labels[place] for name, place in places.items())
    each = [f"{change(curves[name].adjusted[place])} for '{name}'" for name, place in places.items()]
    return f"After {counted(label, finding.exposure)}, the click rate changes by {listed(each)}."


def _quotable(curve: Curve) -> dict[int, int]:
    """The index of each point that is precise enough to quote, by its number of earlier impressions."""
    return {
        views: place
        for place, views in enumerate(curve.views)
        if 0 < views <= _QUOTED_UP_TO
        and curve.high[place] - curve.low[place] < 0.5 * max(curve.adjusted[place], 1)
        and is_precise(curve.at(place))
    }


def _labels_drawn(finding: KeyFinding, series: Sequence[Series]) -> list[str]:
    """The axis, up to the last label that has a mark. Labels in between stay, so that a gap shows."""
    curves = [finding.fatigue, *(curve for split in _splits(finding).values() for curve in split.values())]
    starts = {
        label: views for curve in curves for label, views in zip(curve.labels, curve.views, strict=True)
    }
    last = max(starts[mark.x] for each in series for mark in each.marks)
    return sorted((label for label, views in starts.items() if views <= last), key=starts.__getitem__)


def _marks(curve: Curve) -> list[Mark]:
    return [
        _mark(label, curve.at(place), sample_size(curve.rows[place], curve.users[place]))
        for place, label in enumerate(curve.labels)
        if is_precise(curve.at(place))
    ]


def _mark(label: str, rate: Estimate, detail: str) -> Mark:
    return Mark(label, rate.value, rate.low, rate.high, detail)
