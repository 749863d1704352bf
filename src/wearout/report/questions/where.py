"""The section "Where?": the segments in which users tire, and the values that wear out fastest."""

from collections.abc import Iterator, Sequence

from wearout.diagnosis.fatigue.members import Wear
from wearout.report.blocks import Block, Bullets, Chart, Mark, Section, Sentence, Series, TableBlock
from wearout.report.questions.answers import Answers, KeyFinding, Place, Standouts
from wearout.report.wording import (
    UNKNOWN,
    change,
    counted,
    listed,
    quoted,
    short,
    uncapitalized,
    with_interval,
)

_NAMED_IN_A_SENTENCE, _LISTED_IN_A_TABLE = 3, 5
_MOST_DOTS = 16
_WANTED_ABOVE = 1.05
_NO_WORST = "No segment with clear fatigue is clearly worse than another."


def section(answers: Answers) -> Section:
    return Section("Where?", list(_blocks(answers)))


def place_sentences(finding: KeyFinding) -> Iterator[str]:
    """For a key that tires users: each column's worst segment, or else a segment where they tire."""
    for place in finding.worst_places:
        rate = with_interval(place.rate, change)
        yield f"The worst {short(place.column)} is {quoted(place.value)}, with {rate}."
    if finding.answer == "in places" and finding.tiring_places and not finding.worst_places:
        place = finding.tiring_places[0]
        yield f"It shows for {place.name}, with {with_interval(place.rate, change)}."


def hints(answers: Answers) -> Iterator[str]:
    """The segments where repeats are welcome, and those where a fall is too unsure for a verdict."""
    if all(each.is_open for each in answers.findings):
        return
    for place in () if answers.item.is_open else answers.item.places:
        if place.rate and place.rate.above(_WANTED_ABOVE):
            yield f"Repeats are wanted again for {place.name}: {with_interval(place.rate, change)}."
    for finding in (each for each in answers.findings if each.answer != "yes"):
        for place in filter(is_worth_watching, finding.places):
            doubt = "short of a verdict"
            if place.fatigue.verdict == "fatigue":
                doubt = "it may be chance among so many segments"
            yield (
                f"Worth watching, though {doubt}: {finding.subject} for {place.name}, with "
                f"{with_interval(place.rate, change)}."
            )


def is_worth_watching(place: Place) -> bool:
    """Whether a segment's click rate is down, though not surely enough to say that users tire there."""
    if place.fatigue.verdict == "too little data":
        return place.column == "surface" and place.rate is not None and place.rate.below(1)
    return place.fatigue.verdict == "fatigue" and not place.tires


def category_sentence(answers: Answers) -> str:
    """Which categories' repeats wear out fastest, or that none does, or that the log cannot tell."""
    by_category = next((each for each in answers.item.standouts if each.column == "category"), None)
    if by_category is None or answers.item.is_open:
        return "This log cannot tell which categories wear out fastest."
    if by_category.worn:
        return f"The categories whose repeats wear out fastest: {names(by_category.worn)}."
    return "No category measurably wears out faster than the rest."


def about(finding: KeyFinding, sentences: Sequence[str]) -> str:
    """Sentences, after the name of the key that they are about."""
    return f"{finding.title}: {uncapitalized(' '.join(sentences))}"


def names(values: Sequence[Wear]) -> str:
    """The first few values of a list, and how many more it has."""
    more = len(values) - _NAMED_IN_A_SENTENCE
    return listed(
        [*(quoted(each.name) for each in values[:_NAMED_IN_A_SENTENCE]), *[f"{more} more"] * (more > 0)]
    )


def _blocks(answers: Answers) -> Iterator[Block]:
    settled = [each for each in answers.findings if not each.is_open]
    if answers.clicks_only or not settled:
        yield Sentence("Unknown: this log does not show whether users tire, so it cannot show where.")
        return
    yield Bullets("", list(_sentences(answers)))
    if chart := _segment_chart(answers):
        yield chart
    standouts = [each for finding in settled for each in finding.standouts]
    yield from _standout_table("Wearing out fastest", [(each, each.worn) for each in standouts])
    yield from _standout_table("Wanted again", [(each, each.wanted) for each in standouts])
    yield from _segment_table(answers, settled)


def _sentences(answers: Answers) -> Iterator[str]:
    if not answers.tiring:
        settled = [each.subject for each in answers.findings if not each.is_open]
        if answers.item.is_open:
            yield "For repeats, this log cannot tell."
        yield f"No part of the feed shows clear fatigue with {listed(settled, 'or')}."
    for finding in answers.tiring:
        found = list(place_sentences(finding))
        if finding.answer == "yes" and not found:
            found.append(_NO_WORST if finding.places else "It shows over the whole log.")
        if finding.late_from:
            found.append(
                f"The click rate is clearly down after {counted(finding.late_from, finding.exposure)}."
            )
        worn = (each for each in finding.standouts if each.worn)
        found += [f"Wearing out fastest, by {short(each.column)}: {names(each.worn)}." for each in worn]
        yield about(finding, found)
    yield from hints(answers)
    if answers.results.category_fatigue and not answers.item.is_open:
        yield category_sentence(answers)
    if not answers.item.places:
        yield "To compare surfaces, add a 'surface' column. For countries or the like, use --by COLUMN."


def _segment_chart(answers: Answers) -> Chart | None:
    """The tiring keys' rates in the largest segments, with a view for each key."""
    results = answers.results
    by_size = sorted(answers.item.places, key=lambda place: -results.segments[place.column][place.value].rows)
    largest = {_label(place) for place in by_size[:_MOST_DOTS]}
    views, captions = {}, {}
    for finding in answers.tiring:
        marks = [
            Mark(_label(place), rate.value - 1, rate.low - 1, rate.high - 1)
            for place in finding.places
            if _label(place) in largest and (rate := place.rate) and rate.low is not None and rate.high
        ]
        if len(marks) > 1:
            views[finding.title] = [Series(finding.title, marks)]
            captions[finding.title] = about(finding, list(place_sentences(finding)) or [_NO_WORST])
    if not views:
        return None
    drawn = {mark.x for (series,) in views.values() for mark in series.marks}
    return Chart(
        "Fatigue by segment",
        next(iter(captions.values())),
        [label for label in dict.fromkeys(map(_label, answers.item.places)) if label in drawn],
        views,
        y_title="Change in click rate",
        kind="dots",
        reference=0,
        captions=captions,
    )


def _segment_table(answers: Answers, findings: Sequence[KeyFinding]) -> Iterator[TableBlock]:
    segments = list(zip(*(finding.places for finding in findings), strict=True))
    known = [places for places in segments if any(place.rate for place in places)]
    if not known:
        return
    rows, bold = [], []
    for row, places in enumerate(known):
        impressions = answers.results.segments[places[0].column][places[0].value].rows
        rows.append((_label(places[0]), f"{impressions:,}", *map(_cell, places)))
        bold += [(row, column) for column, place in enumerate(places, 2) if place.tires]
    note = (
        "The change in click rate. Bold marks clear fatigue. A star marks a change with no verdict, because "
        "it may be chance or taste."
    )
    if too_small := len(segments) - len(known):
        note += f" Left out, with too little data: {counted(too_small, 'segment')}."
    if triggered := answers.results.log.triggered_surfaces:
        surfaces = listed([quoted(name) for name in triggered])
        note += f" Clicks trigger {surfaces}, so the rates there lean on those of the other surfaces."
    header = ("Segment", "Impressions", *(finding.title for finding in findings))
    yield TableBlock("Each segment", header, rows, note, bold=bold)


def _cell(place: Place) -> str:
    if place.rate is None:
        return UNKNOWN
    text = with_interval(place.rate, change)
    return text if place.tires or place.fatigue.verdict == "none" else text.replace(" (", "* (")


def _label(place: Place) -> str:
    return f"{short(place.column)}: {short(place.value)}"


def _standout_table(title: str, lists: Sequence[tuple[Standouts, Sequence[Wear]]]) -> Iterator[TableBlock]:
    rows = [
        (f"{standouts.title}: {short(each.name)}", with_interval(each.rate, change), f"{each.repeats:,}")
        for standouts, values in lists
        for each in values[:_LISTED_IN_A_TABLE]
    ]
    note = (
        f"Up to {_LISTED_IN_A_TABLE} of each kind; diagnosis.json has more. About one in ten may be here by "
        "chance."
    )
    if rows:
        yield TableBlock(title, ("", "Change in click rate", "Impressions"), rows, note, narrow=True)
