"""The findings for every key and segment: as sentences for the terminal, and as tables for the report."""

from collections.abc import Iterator

from wearout.diagnosis.fatigue.members import Wear, WearLists
from wearout.diagnosis.fatigue.tallies import NOT_RETURNING, RETURN_DAYS
from wearout.diagnosis.results import DiagnosisResults, Fatigue, Overview, SegmentResults, by_key
from wearout.metrics.intervals import Estimate
from wearout.report.blocks import Block, Section, Sentence, TableBlock
from wearout.report.wording import (
    MINUS,
    change,
    counted,
    listed,
    number,
    percent,
    period,
    quoted,
    roughly,
    short,
    signed,
    with_interval,
)

_KEY_TITLES = {"item": "Same item", "similar": "Near-duplicates", "user": "Volume"}
_NAMED_IN_A_SENTENCE = 3


def key_title(key: str) -> str:
    return _KEY_TITLES.get(key) or f"Same {short(key)}"


def sentences(findings: DiagnosisResults) -> Iterator[str]:
    """What the headline leaves out: other keys, segments that differ, trends, the total cost and caveats."""
    if findings.item_fatigue.verdict is None:
        return
    for key, fatigue in by_key(findings).items():
        details = list(_details(findings, key, fatigue))
        if key != "item" and fatigue.pooled and fatigue.verdict != "too little data":
            details.insert(
                0, f"{_verdict_in_words(fatigue)}, {with_interval(fatigue.pooled, change)} in click rate."
            )
        elif key != "item":
            details.insert(0, "there is too little data to tell.")
        if details:
            text = " ".join(details)
            yield f"{key_title(key)}: {text[0].lower()}{text[1:]}"
    tiring = sum(fatigue.verdict == "fatigue" for fatigue in by_key(findings).values())
    if tiring and (lost := findings.clicks_lost_to_all):
        yield f"Clicks lost to fatigue in this log: about {with_interval(lost, _amount)}."
    yield from caveats(findings.log)


def caveats(log: Overview) -> Iterator[str]:
    """What the log's clock and the retention keep the diagnosis from seeing."""
    if log.clock_minutes:
        tick = period(round(log.clock_minutes))
        yield (
            f"The log's times are coarse, with a resolution of {tick}. Slates that share a time are in an "
            "unknown order, so fatigue is understated, and no shorter rest or cap is weighed."
        )
    if log.forgotten_repeats > 0.005 * log.rows:
        yield (
            f"{counted(log.forgotten_repeats, 'impression')} repeat an item last shown over "
            f"{log.retention_days:g} days before, and count as first ones. --retention-days sets that limit."
        )


def sections(findings: DiagnosisResults) -> Iterator[Section]:
    if not any(fatigue.pooled for fatigue in by_key(findings).values()):
        return
    yield Section("Where users tire", [_overview(findings), *_segments(findings), *_lists(findings)])
    if costs := [*_costs(findings), *_associations(findings)]:
        yield Section("Cost", costs)


def _verdict_in_words(fatigue: Fatigue) -> str:
    if fatigue.verdict == "confounded":
        return "clicks decide what is shown, so fatigue cannot be told from taste"
    return "users tire" if fatigue.verdict == "fatigue" else "little or no fatigue on the whole"


def _details(findings: DiagnosisResults, key: str, fatigue: Fatigue) -> Iterator[str]:
    for column, segments in findings.segments.items():
        rates = {name: each for name, segment in segments.items() if (each := by_key(segment)[key]).pooled}
        tiring = {
            name: each.pooled for name, each in rates.items() if each.verdict == "fatigue" and each.pooled
        }
        if column == "week" or not tiring:
            continue
        worst = min(tiring, key=lambda name: tiring[name].value)
        if any(each.pooled and each.pooled.above(tiring[worst]) for each in rates.values()):
            yield f"Worst for {short(column)} {quoted(worst)}: {with_interval(tiring[worst], change)}."
    if fatigue.trend and fatigue.trend.verdict != "no clear trend" and fatigue.verdict == "fatigue":
        yield f"It is {fatigue.trend.verdict}: {with_interval(fatigue.trend.per_week, signed)} a week."
    fastest, wanted = fatigue.fastest_wearing, fatigue.wanted_again
    if key == "item":
        fastest, wanted = findings.fastest_wearing.items, findings.wanted_again.items
    for title, members in (("Wearing out fastest", fastest), ("Wanted again", wanted)):
        if members:
            more = ["others"] if len(members) > _NAMED_IN_A_SENTENCE else []
            names = [quoted(each.name) for each in members[:_NAMED_IN_A_SENTENCE]]
            yield f"{title}: {listed(names + more)}."


def _overview(findings: DiagnosisResults) -> TableBlock:
    rows = [
        (
            key_title(key),
            str(fatigue.verdict),
            *(
                with_interval(rate, change)
                for rate in (fatigue.pooled, fatigue.across_users, fatigue.within_users)
            ),
            with_interval(fatigue.trend.per_week if fatigue.trend else None, signed),
        )
        for key, fatigue in by_key(findings).items()
    ]
    header = (
        "Exposure to",
        "Verdict",
        "Change in click rate",
        "Across users",
        "Within users",
        "Trend a week",
    )
    note = (
        "The change is for all repeats together, favourites included. A feed shows people more of what they "
        "like, which biases the comparison across users. The comparison within each user's own history is "
        "free of that, but is noisier. The change combines the two, and its interval includes what they "
        "leave in doubt. Groups count other items only. Volume is the slates on the same surface in the "
        "last three days. The trend is at equal exposure."
    )
    return TableBlock("What users tire of", header, rows, note)


def _segments(findings: DiagnosisResults) -> Iterator[TableBlock]:
    keys = list(by_key(findings))
    for column, segments in findings.segments.items():
        if len(segments) < 2:
            continue
        found = [list(by_key(segment).values()) for segment in segments.values()]
        rows = [
            (short(name), f"{segment.rows:,}", *(with_interval(each.pooled, change) for each in fatigues))
            for (name, segment), fatigues in zip(segments.items(), found, strict=True)
        ]
        bold = [
            (row, 2 + place)
            for row, fatigues in enumerate(found)
            for place, each in enumerate(fatigues)
            if each.verdict == "fatigue"
        ]
        note = "The change in click rate on repeats. Bold marks the verdict 'fatigue'."
        if column == "week":
            note += (
                " Earlier impressions pile up after a log's start, so read the trend above, not these rows."
            )
        if column == "surface" and (triggered := findings.log.triggered_surfaces):
            names = listed([quoted(name) for name in triggered])
            note += f" Clicks trigger {names}, so the rates there lean on those of the other surfaces."
        yield TableBlock(
            f"By {short(column)}",
            (short(column), "Impressions", *map(key_title, keys)),
            rows,
            note,
            bold=bold,
        )


def _lists(findings: DiagnosisResults) -> Iterator[Block]:
    def of_items(lists: WearLists) -> dict[str, tuple[Wear, ...]]:
        groups = {"category": lists.categories, **lists.groups}
        return {"repeats of an item": lists.items} | {
            f"repeats of an item, by {short(name)}": members for name, members in groups.items()
        }

    others = {f"other items, by {short(key)}": fatigue for key, fatigue in by_key(findings).items()}
    sides = {
        "Wearing out fastest": of_items(findings.fastest_wearing)
        | {k: f.fastest_wearing for k, f in others.items()},
        "Wanted again": of_items(findings.wanted_again) | {k: f.wanted_again for k, f in others.items()},
    }
    header = ("Name", "Change in click rate", "Against the usual", "Repeats")
    note = "About one in ten of those listed may be there by chance."
    for side, lists in sides.items():
        for title, members in lists.items():
            rows = [
                (short(m.name), with_interval(m.rate, change), change(m.against_usual), f"{m.repeats:,}")
                for m in members
            ]
            if rows:
                yield TableBlock(f"{side}: {title}", header, rows, note, narrow=True)
        if findings.clicks_lost is not None and not any(lists.values()):
            yield Sentence(f"{side}: no single item or group measurably stands out.", "note")


def _costs(findings: DiagnosisResults) -> Iterator[TableBlock]:
    surfaces = findings.segments.get("surface", {})
    places: dict[str, DiagnosisResults | SegmentResults] = {"": findings}
    places |= {f", on {short(name)}": segment for name, segment in surfaces.items() if len(surfaces) > 1}
    outcomes = list(findings.item_fatigue.outcomes_lost)
    rows = []
    for place, results in places.items():
        tiring = {key: fatigue for key, fatigue in by_key(results).items() if fatigue.verdict == "fatigue"}
        for key, fatigue in tiring.items():
            lost = (fatigue.clicks_lost, *(fatigue.outcomes_lost.get(name) for name in outcomes))
            rows.append((key_title(key) + place, *(with_interval(each, _amount) for each in lost)))
        if len(tiring) > 1:
            rows.append(
                (
                    f"All of these{place}",
                    with_interval(results.clicks_lost_to_all, _amount),
                    *[""] * len(outcomes),
                )
            )
    note = (
        "Only where the verdict is 'fatigue'. Each loss is against repeats that did as well as first "
        "impressions, so no rule wins all of it back. A lost click is taken to be worth as much as the "
        "others on such repeats."
    )
    if rows:
        yield TableBlock("Lost in this log", ("To", "Clicks", *map(short, outcomes)), rows, note)


def _associations(findings: DiagnosisResults) -> Iterator[TableBlock]:
    """Each outcome that does not follow a click: on first impressions, and at the highest common exposure."""
    surfaces = findings.segments.get("surface", {})
    places = {f", on {short(name)}": by_key(segment) for name, segment in surfaces.items()} or {
        "": by_key(findings)
    }
    item = findings.item_fatigue
    for outcome in (name for name in item.outcomes_by_exposure if name not in item.outcomes_lost):
        rows = []
        for place, keys in places.items():
            for key, fatigue in keys.items():
                points = fatigue.outcomes_by_exposure.get(outcome, ())
                common = [
                    point for point in points[1:] if point.rows >= 0.05 * fatigue.repeats and point.mean.high
                ]
                if common and points[0].views == 0:
                    means = (_mean(point.mean) for point in (points[0], common[-1]))
                    rows.append((key_title(key) + place, *means, common[-1].label))
        title = f"Not coming back within {RETURN_DAYS} days" if outcome == NOT_RETURNING else quoted(outcome)
        header = ("Exposure to", "First impressions", "Most exposed", "Their earlier impressions")
        note = "These are only associations: users who are shown more differ in other ways too."
        if rows:
            yield TableBlock(f"{title}, by exposure", header, rows, note)


def _mean(mean: Estimate) -> str:
    return with_interval(mean, percent if 0 <= mean.value < 1 else number)


def _amount(value: float, extra_digits: int = 0) -> str:
    return MINUS * (value <= -0.5) + roughly(abs(value))
