"""The sections below the first screen of a diagnosis."""

from collections.abc import Iterator
from dataclasses import replace

from wearout.diagnosis.results import DiagnosisResults, Fatigue
from wearout.report.blocks import Block, Chart, Section, Sentence, TableBlock
from wearout.report.curves import (
    adjusted_chart,
    breakdown_chart,
    not_drawn,
    position_chart,
    recovery_chart,
    user_group_chart,
    why_no_chart,
)
from wearout.report.wording import (
    cap_in_words,
    change,
    listed,
    number,
    percent,
    roughly,
    short,
    signed,
    with_interval,
)

_VERDICTS = {
    "fatigue": "Users tire of it",
    "none": "Users tire of it little or not at all",
    "confounded": "Clicks decide what is shown, so fatigue cannot be told from taste",
    "too little data": "There is too little data to tell",
}

_SMALLEST_CAP = 0.001
"""A cap that blocks a smaller share of impressions is not listed: its effect could not be measured."""


def caps(findings: DiagnosisResults) -> Iterator[Section]:
    advice = findings.caps
    options = [o for o in advice.options if o.impressions_freed >= _SMALLEST_CAP or o is advice.suggested]
    if not options:
        return
    shown = [each for place, each in enumerate(options) if place < 10 or each is advice.suggested]
    rows = [
        (
            cap_in_words(each.cap),
            with_interval(each.gain, signed),
            percent(each.impressions_freed),
            percent(each.clicks_at_risk),
            percent(each.replacement_quality),
            roughly(users) if (users := each.users_per_arm) and users <= 10**8 else "too many",
        )
        for each in shown
    ]
    source = (
        "That strength is projected from how the items in this log's lists weaken towards the end."
        if advice.replacements_measured
        else (
            "The log's positions cannot show that strength, so it is "
            "assumed: 80% of the average item's, and less as more is blocked."
        )
    )
    note = (
        "Each cap is for one user and one item. A blocked slot goes to an item from beyond the end of the "
        "list, which tires users as the remaining showings do. Its strength is its click rate against that "
        f"of the item it replaces, both being fresh. {source} The intervals cover the fatigue curve, not "
        "this assumption, so test a cap before you keep it. The test runs as long as this log, with 80% "
        "power at the 5% level."
    )
    header = (
        "Cap",
        "Change in clicks",
        "Impressions freed",
        "Clicks at risk",
        "Strength of items shown instead",
        "Users per arm to confirm it",
    )
    marked = shown.index(advice.suggested) if advice.suggested else None
    title = f"The best {len(shown)} of {len(options)} caps" if len(shown) < len(options) else "Possible caps"
    yield Section("Caps", [TableBlock(f"{title}, replayed on the log", header, rows, note, marked)])


def adjusted(findings: DiagnosisResults) -> Iterator[Section]:
    item = findings.item_fatigue
    blocks: list[Block] = []
    if any(len(curve.views) > 1 for curve in item.by_user_group.values()):
        blocks.append(user_group_chart(item, "Item fatigue by user group", "Earlier views of the item"))
    if len(item.recovery.points) > 1:
        blocks.append(recovery_chart(item.recovery, "Recovery from an item"))
    if findings.category_fatigue is None:
        blocks.append(Sentence("Category fatigue: needs a 'category' column.", "note"))
    wider = {"category": findings.category_fatigue, **findings.group_fatigue}
    for name, fatigue in wider.items():
        blocks += _wider(short(name), fatigue) if fatigue else []
    blocks += _volume(findings)
    if findings.position_bias.starts:
        blocks.append(position_chart(findings.position_bias, findings.analyses.get("position")))
    if any(isinstance(block, Chart) for block in blocks):
        opening = Sentence(
            f"These curves compare impressions that are alike in {listed(item.adjusted_for)}. "
            "Each kind of fatigue is measured with the others held equal."
        )
        yield Section("Adjusted curves", [opening, *sorted(blocks, key=lambda b: isinstance(b, Sentence))])


def metrics(findings: DiagnosisResults) -> Iterator[Section]:
    columns = {"The log": findings.metrics}
    note = "Concentration is six consecutive rows less the categories among them, so lower is more varied."
    if findings.ranked_metrics:
        columns[f"The ranked top {findings.ranked_top}"] = findings.ranked_metrics
        note += " Ranked rows are judged against the log's past, and each counts the same in the clicks lost."
    described = (
        ("Repeat rate", "repeat_rate", percent),
        ("Share of clicks lost to item fatigue", "clicks_lost", percent),
        ("Concentration", "concentration", number),
        ("#Category: categories clicked per user", "categories_clicked", number),
        *[("Categories shown per user", "categories_shown", number)] * findings.log.has_non_clicks,
    )
    rows = [
        (title, *(with_interval(getattr(each, name), spell) for each in columns.values()))
        for title, name, spell in described
        if any(getattr(each, name) for each in columns.values())
    ]
    if findings.metrics.categories_shown is None:
        note = "Concentration and #Category need a 'category' column."
    yield Section(
        "Metrics",
        [
            TableBlock("How repetitive the feed is", ("Metric", *columns), rows, note, narrow=True),
            *_method(findings),
        ],
    )


def raw(findings: DiagnosisResults) -> Iterator[Section]:
    topics: dict[str, list[Block]] = {}
    for breakdown in findings.analyses.values():
        if (
            not why_no_chart(breakdown) and breakdown.name != "repeat_consumption"
        ):  # That is on the first screen.
            topics.setdefault(breakdown.topic, []).append(breakdown_chart(breakdown))
    if topics and findings.log.has_non_clicks:
        text = (
            "From here on, rates are raw, as in the papers. They describe the feed but do not show "
            "causes: frequent visitors click less per list, and repeated items are older and sit lower."
        )
        next(iter(topics.values())).insert(0, Sentence(text))
    yield from (Section(*each) for each in topics.items())
    if lines := not_drawn(findings.analyses.values()):
        yield Section("Not shown", lines)


def _wider(name: str, fatigue: Fatigue) -> Iterator[Block]:
    if len(fatigue.views) < 2 or fatigue.verdict is None:
        yield Sentence(f"Fatigue with the same {name}: the log cannot measure it.", "note")
        return
    chart = adjusted_chart(fatigue, f"Seeing the same {name}", "Earlier views of its other items")
    groups = user_group_chart(fatigue, "", "")
    yield replace(
        chart,
        sentence=_verdict_sentence(fatigue),
        views={"All users": chart.views[""], "By user group": groups.views[""]},
    )
    if fatigue.recovery.deepest and len(fatigue.recovery.points) > 1:
        yield recovery_chart(fatigue.recovery, f"Recovery from the same {name}")


def _volume(findings: DiagnosisResults) -> Iterator[Chart]:
    """What the nth slate earns, on each surface."""
    surfaces = findings.segments.get("surface", {})
    curves: dict[str, Fatigue | None] = {
        f" on {short(name)}": each.volume_fatigue for name, each in surfaces.items()
    }
    for place, fatigue in (curves or {"": findings.volume_fatigue}).items():
        if fatigue and fatigue.verdict and len(fatigue.views) > 1:
            chart = adjusted_chart(
                fatigue, f"What one more slate earns{place}", "Earlier slates in three days"
            )
            yield replace(chart, sentence=_verdict_sentence(fatigue))


def _verdict_sentence(fatigue: Fatigue) -> str:
    return (
        f"{_VERDICTS[fatigue.verdict or 'too little data']}: over all repeats, the click "
        f"rate changes by {with_interval(fatigue.pooled, change)}."
    )


def _method(findings: DiagnosisResults) -> Iterator[Block]:
    item = findings.item_fatigue
    if item.verdict is None:
        return
    rows = [
        ("Verdict", item.verdict),
        ("Adjusted click rate of all repeats, against first views", with_interval(item.pooled)),
        ("Chance of being shown again if clicked, against if ignored", with_interval(item.reshow_ratio)),
        ("Repeats, and clicks on them", f"{item.repeats:,} and {item.repeat_clicks:,}"),
        ("A view is remembered for", f"{findings.log.retention_days:g} days"),
    ]
    note = (
        "The verdict is 'fatigue' if that rate is clearly under 95%, and 'none' if it is clearly over 90%. "
        "It is 'confounded' if repeats do worse in a feed that withdraws clicked items, or if clicks decide "
        "so much of what is shown that more data would not settle it."
    )
    yield TableBlock("What the verdict rests on", ("", "Value"), rows, note, narrow=True)
