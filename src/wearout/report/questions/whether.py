"""The section "Do users tire?": the answer for every key, with the curves of those that tire users."""

from collections.abc import Iterator

from wearout.report.blocks import Block, Section, Sentence, TableBlock
from wearout.report.questions.answers import Answer, Answers, KeyFinding
from wearout.report.questions.curves import exposure_chart, recovery_chart
from wearout.report.wording import UNKNOWN, change, listed, signed, with_interval

_IN_A_TABLE: dict[Answer, str] = {
    "yes": "Yes",
    "in places": "In places",
    "slightly": "Hardly",
    "no": "No",
    "confounded": "Needs a test",
    "unknown": UNKNOWN,
}


def section(answers: Answers) -> Section:
    return Section("Do users tire?", list(_blocks(answers)))


def trend_in_words(finding: KeyFinding) -> str | None:
    """The weekly trend of a key that tires users over the whole log. None if it has no clear direction."""
    trend = finding.fatigue.trend
    if finding.answer != "yes" or trend is None or trend.verdict == "no clear trend":
        return None
    return f"{trend.verdict}, by {with_interval(trend.per_week, signed)} in click rate a week"


def _blocks(answers: Answers) -> Iterator[Block]:
    if answers.clicks_only:
        yield Sentence("Unknown: without the impressions that users ignored, there is no click rate.")
        return
    yield _table(answers)
    # The leading key's curve is on the first screen.
    charts = [recovery_chart(answers.lead), *(exposure_chart(each) for each in answers.tiring[1:])]
    yield from filter(None, charts)
    if answers.results.category_fatigue is None:
        yield Sentence("Fatigue with a category needs a 'category' column.", "note")


def _table(answers: Answers) -> TableBlock:
    rows = [
        (each.title, _IN_A_TABLE[each.answer], with_interval(each.fatigue.pooled, change), _trend_cell(each))
        for each in answers.findings
    ]
    note = (
        "Each change is an average over all impressions that follow such exposure, favourites included, with "
        "the other kinds of exposure held equal. Near-duplicates and groups count other items only. "
        "Volume is the number of slates or messages on the same surface in the last three days."
    )
    if adjusted_for := answers.results.item_fatigue.adjusted_for:
        note += f" Impressions are compared with others that are alike in {listed(adjusted_for)}."
    if any(each.answer == "confounded" for each in answers.findings):
        note += " 'Needs a test' means that fatigue cannot be told from how the feed chooses what to show."
    bold = [(row, 1) for row, each in enumerate(answers.findings) if each.tires]
    header = ("Exposure to", "Do users tire?", "Change in click rate", "Weekly trend")
    columns = None if any(each.answer == "yes" and each.fatigue.trend for each in answers.findings) else -1
    return TableBlock(
        "What users may tire of", header[:columns], [row[:columns] for row in rows], note, bold=bold
    )


def _trend_cell(finding: KeyFinding) -> str:
    trend = finding.fatigue.trend
    if finding.answer != "yes" or trend is None:
        return with_interval(None)
    if trend.verdict == "no clear trend":
        return "No clear trend"
    return f"{trend.verdict.capitalize()}, {with_interval(trend.per_week, signed)}"
