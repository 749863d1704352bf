"""The section "What does it cost?": clicks and outcomes lost, and the outcomes that rise with exposure."""

from collections.abc import Iterator

from wearout.diagnosis.exposure import VOLUME
from wearout.diagnosis.fatigue.cost import OutcomePoint
from wearout.diagnosis.fatigue.tallies import NOT_RETURNING, RETURN_DAYS
from wearout.diagnosis.results import Fatigue
from wearout.metrics.intervals import Estimate
from wearout.report.blocks import Block, Section, Sentence, Stat, TableBlock
from wearout.report.questions.answers import Answers
from wearout.report.wording import (
    UNKNOWN,
    capitalized,
    counted,
    interval,
    listed,
    number,
    percent,
    quoted,
    roughly,
    with_interval,
)

_COMMON = 0.05
"""An exposure is quoted only if it has this share of the key's exposed impressions."""


def section(answers: Answers) -> Section:
    stat = cost_stat(answers)
    opening = Sentence(f"{stat.value}{'.' if stat.detail[0].isupper() else ''} {stat.detail}")
    return Section(
        "What does it cost?", [opening, *_losses(answers), *_associations(answers), *_metrics(answers)]
    )


def cost_stat(answers: Answers) -> Stat:
    """The whole cost in clicks, as a value and a detail that read on as one sentence or two."""
    label, results, lead = "What it costs", answers.results, answers.lead
    if lead.answer == "yes" and (lost := results.clicks_lost_to_all):
        detail = f"were lost to fatigue ({interval(lost, roughly)}). The log has {results.log.clicks:,}."
        return Stat(label, f"{roughly(lost.value)} clicks", detail)
    if lead.tiring_places and (lost := lead.tiring_places[0].fatigue.clicks_lost):
        detail = f"were lost to {lead.subject} for {lead.tiring_places[0].name} ({interval(lost, roughly)})."
        return Stat(label, f"{roughly(lost.value)} clicks", detail)
    if lead.tires:
        return Stat(label, UNKNOWN, "This log cannot put a number on it.")
    if (most := answers.cost_of_rare_repeats) is not None:
        return Stat(
            label, "Very little", f"Repeats are so rare that they cost at most {percent(most)} of clicks."
        )
    if lead.is_open:
        return Stat(label, UNKNOWN, "This log cannot tell.")
    lost = results.metrics.clicks_lost
    if lost and lost.high is not None and lost.high > 0:
        return Stat(
            label, "Little or nothing", f"Repeats cost at most {percent(max(lost.high, 1e-4))} of clicks."
        )
    return Stat(label, "Little or nothing", "Repeats lose no measurable share of clicks.")


def _losses(answers: Answers) -> Iterator[TableBlock]:
    outcomes = list(answers.results.item_fatigue.outcomes_lost)

    def row(title: str, fatigue: Fatigue) -> tuple[str, ...]:
        lost = (fatigue.clicks_lost, *(fatigue.outcomes_lost.get(name) for name in outcomes))
        return title, *(with_interval(each, roughly) for each in lost)

    rows: list[tuple[str, ...]] = []
    bold = []
    for finding in answers.tiring:
        if finding.answer == "yes":
            bold.append((len(rows), 0))
            rows.append(row(finding.title, finding.fatigue))
        # The segments of several columns overlap, so a key that tires overall is split by surface alone.
        places = [p for p in finding.tiring_places if p.column == "surface" or finding.answer != "yes"]
        rows += [row(f"{finding.title}, for {place.name}", place.fatigue) for place in places]
    note = (
        "Each loss is what these impressions would have earned without the earlier exposure, less what they "
        "did earn. Only part of it can be won back."
    )
    if any(each.key == VOLUME for each in answers.tiring):
        note += " Showing less eases volume, but gives up the clicks on what is not shown."
    falling = [each for each in answers.findings if each.fatigue.pooled and each.fatigue.pooled.below(1)]
    if bold and len(falling) > 1:
        bold.append((len(rows), 0))
        rows.append(
            ("In all", with_interval(answers.results.clicks_lost_to_all, roughly), *[""] * len(outcomes))
        )
        note += " The total joins every kind of exposure whose click rate is clearly down"
        if small := [each.subject for each in falling if each.answer != "yes"]:
            note += f", including {listed(small)}, where that is not enough for a verdict"
        note += ". Their effects multiply, so it can exceed their sum."
    if outcomes:
        note += " A lost click is taken to be worth as much as the others on such impressions."
    if rows:
        yield TableBlock(
            "Lost in this log", ("Lost to", "Clicks", *map(quoted, outcomes)), rows, note, bold=bold
        )


def _associations(answers: Answers) -> Iterator[Block]:
    """The outcomes, such as hides, that are clearly more frequent after exposure to a tiring key."""
    rows, outcomes = [], set()
    for finding in answers.tiring:
        # An outcome's rate differs between surfaces, so they are compared one at a time.
        surfaces = {f", for {p.name}": p.fatigue for p in finding.places if p.column == "surface"}
        for place, fatigue in (surfaces or {"": finding.fatigue}).items():
            for outcome, points in fatigue.outcomes_by_exposure.items():
                if outcome in answers.results.item_fatigue.outcomes_lost:
                    continue
                outcomes.add(outcome)
                if last := _clear_rise(points, fatigue.repeats):
                    title = f"{capitalized(_outcome_title(outcome))}, after {finding.subject}{place}"
                    exposure = counted(last.label, finding.exposure)
                    rows.append((title, _mean(points[0].mean), _mean(last.mean), exposure))
    if rows:
        header = ("Outcome", "With no exposure", "With exposure", "Exposure")
        note = "Raw means for each impression. Users who are shown more differ in other ways too."
        yield TableBlock("What else rises with exposure (associations only)", header, sorted(rows), note)
    elif outcomes:
        titles = "; ".join(sorted(map(_outcome_title, outcomes)))
        yield Sentence(f"These do not clearly rise with exposure: {titles}.", "note")


def _clear_rise(points: tuple[OutcomePoint, ...], exposed_rows: int) -> OutcomePoint | None:
    """The highest common exposure, if the outcome is clearly more frequent there than with no exposure."""
    common = [point for point in points[1:] if point.rows >= _COMMON * exposed_rows]
    return common[-1] if common and points[0].views == 0 and common[-1].mean.above(points[0].mean) else None


def _outcome_title(outcome: str) -> str:
    return f"not coming back within {RETURN_DAYS} days" if outcome == NOT_RETURNING else quoted(outcome)


def _mean(mean: Estimate) -> str:
    return with_interval(mean, percent if 0 <= mean.value < 1 else number)


def _metrics(answers: Answers) -> Iterator[TableBlock]:
    results = answers.results
    columns = {"The log": results.metrics}
    note = "Concentration is how many of six consecutive rows repeat a category, so lower is more varied."
    if results.metrics.categories_shown is None:
        note = "Concentration and #Category need a 'category' column."
    if results.ranked_metrics:
        columns[f"The ranked top {results.ranked_top}"] = results.ranked_metrics
        note += " Ranked rows are judged against the log's past, and each counts the same in the clicks lost."
    described = (
        ("Repeat rate", "repeat_rate", percent),
        *[("Share of possible clicks lost to repeats", "clicks_lost", percent)]
        * (answers.item.answer == "yes"),
        ("Concentration", "concentration", number),
        ("#Category: categories clicked per user", "categories_clicked", number),
        *[("Categories shown per user", "categories_shown", number)] * results.log.has_non_clicks,
    )
    rows = [
        (title, *(with_interval(getattr(each, name), formatter) for each in columns.values()))
        for title, name, formatter in described
        if any(getattr(each, name) for each in columns.values())
    ]
    if rows:
        yield TableBlock("How repetitive the feed is", ("Metric", *columns), rows, note, narrow=True)
