"""The report's first screen: the verdict, the decision, four figures and one chart."""

from collections.abc import Iterator

from wearout.diagnosis.results import DiagnosisResults
from wearout.report.blocks import Block, Card, Headline, Sentence, Stat, Stats, Tone
from wearout.report.questions.answers import Answer, Answers, KeyFinding, lacks_comparison
from wearout.report.questions.cost import cost_stat
from wearout.report.questions.curves import exposure_chart, quoted_point
from wearout.report.questions.decision import Decision
from wearout.report.raw_charts import breakdown_chart, why_no_chart
from wearout.report.wording import (
    UNKNOWN,
    capitalized,
    change,
    counted,
    interval,
    listed,
    number,
    outlier_warning,
    percent,
    period,
    quoted,
    short,
    with_interval,
)

_TONES: dict[Answer, Tone] = {"yes": "bad", "in places": "bad", "slightly": "good", "no": "good"}
_LONG_REST = 1440
"""In minutes. Shorter rests cannot show that interest does not recover."""
_ENOUGH = "A verdict needs a few hundred clicks on repeats, from 30 users or more."


def blocks(answers: Answers, decision: Decision) -> Iterator[Block]:
    yield headline(answers)
    yield from (Sentence(text, "warning") for text in warnings(answers))
    yield Card("What to do now", decision.title, points=decision.points, command=decision.command())
    if answers.clicks_only:
        yield Stats(list(_click_stats(answers.results)))
        if (repeats := answers.results.analyses.get("repeat_consumption")) and not why_no_chart(repeats):
            yield breakdown_chart(repeats)
        return
    lead = answers.lead
    yield Stats(
        [_speed(lead), _recovery(lead), _worst(lead) or _repeats(answers.results), cost_stat(answers)]
    )
    if chart := exposure_chart(lead):
        yield chart


def headline(answers: Answers) -> Headline:
    """The answer for the leading key, with a word on the others."""
    if answers.clicks_only:
        return Headline(
            "This log holds clicks only, so it cannot show fatigue.",
            "A verdict needs the items that were shown and ignored too, marked by 'clicked' or 'event'.",
            "unsure",
        )
    lead = answers.lead
    sentences = [lead.evidence, *_why_open(answers), *_other_keys(answers)]
    return Headline(lead.verdict, " ".join(filter(None, sentences)), _TONES.get(lead.answer, "unsure"))


def warnings(answers: Answers) -> Iterator[str]:
    """What limits the findings: sampling, outliers, the log's clock, the retention and selection."""
    log, item = answers.results.log, answers.results.item_fatigue
    if answers.results.sampled:
        yield answers.results.sampled
    if log.outsized_users:
        yield outlier_warning(log.outsized_users, log.outsized_rows)
    if answers.clicks_only:
        return
    if log.clock_minutes:
        yield (
            f"The log's times are coarse, with a resolution of {period(round(log.clock_minutes))}. "
            "Slates that share a time are in an unknown order, so no shorter rest or cap is weighed."
        )
    if log.forgotten_repeats > 0.005 * log.rows:
        yield (
            f"{counted(log.forgotten_repeats, 'impression')} repeat an item last shown over "
            f"{log.retention_days:g} days before, and count as first ones. --retention-days sets that limit."
        )
    if item.understated and answers.item.tires:
        yield (
            "The feed repeats what users like, which hides some fatigue: the true fall is likely to be "
            "steeper. A 'base_score' column with the recommender's own score would allow for that."
        )
    if item.entangled and answers.item.tires:
        yield (
            "Later slates hold hardly any new items, so tiring of an item cannot be told from tiring of its "
            "category or of the whole feed. All of it is counted as fatigue with repeats."
        )


def _other_keys(answers: Answers) -> Iterator[str]:
    lead = answers.lead
    others = [each for each in answers.findings if each is not lead]
    if everywhere := [each.subject for each in others if each.answer == "yes"]:
        yield f"They also tire of {listed(everywhere)}."
    if partly := [each.subject for each in others if each.answer == "in places"]:
        yield f"In places, they also tire of {listed(partly)}."
    if lead is not answers.item and not answers.item.tires:
        yield answers.item.verdict
    if lead.is_open and (settled := [each.subject for each in others if not each.is_open]):
        yield f"There is little or no fatigue with {listed(settled, 'or')}."
    if not (lead.tires or lead.is_open) and (unsure := [each.subject for each in others if each.is_open]):
        yield f"For {listed(unsure)}, this log cannot tell."


def _why_open(answers: Answers) -> Iterator[str]:
    """Why the log gives no answer for the item, if the headline says that it gives none."""
    item = answers.results.item_fatigue
    if answers.lead.answer == "unknown":
        yield _what_is_lacking(answers.results)
    elif answers.lead.answer != "confounded":
        return
    elif lacks_comparison(item):
        yield (
            "Repeats hardly ever share an item, a time and a position with first impressions, so there is "
            "nothing to compare them with."
        )
    elif item.pooled_without_taste is not None:
        yield (
            "A fall may be taste and not fatigue: this feed withdraws clicked items, so those that repeat "
            "are the ones that users like less."
        )
    elif item.understated:
        yield (
            "The feed repeats what users like, which could hide a fall. A 'base_score' column with the "
            "recommender's own score would allow for that."
        )
    else:
        yield "What users like decides what they are shown again, in ways that the log does not record."


def _what_is_lacking(results: DiagnosisResults) -> str:
    item = results.item_fatigue
    if not item.repeats:
        return f"No user saw an item twice. {_ENOUGH}"
    if not results.log.clicks:
        return f"The log has no clicks. {_ENOUGH}"
    return (
        f"The log has {counted(item.repeats, 'repeat')}, seen by {counted(item.repeat_users, 'user')}, "
        f"with {counted(item.repeat_clicks, 'click')} on them."
    )


def _speed(finding: KeyFinding) -> Stat:
    label, fatigue = "How fast interest falls", finding.fatigue
    if finding.is_open:
        return Stat(label, UNKNOWN, "This log cannot tell.")
    if finding.answer == "no":
        return Stat(label, "No fall", "The click rate holds up after earlier impressions.")
    place = quoted_point(fatigue)
    if finding.answer == "yes" and place is not None and (rate := fatigue.at(place)).below(1):
        exposure = counted(fatigue.labels[place], finding.exposure)
        return Stat(label, change(rate.value), f"in click rate after {exposure} ({interval(rate, change)})")
    if finding.answer == "in places" and finding.tiring_places and (local := finding.tiring_places[0].rate):
        detail = f"in click rate for {finding.tiring_places[0].name} ({interval(local, change)})"
        return Stat(label, change(local.value), detail)
    if finding.answer == "in places" or fatigue.pooled is None:
        return Stat(label, "In places", "See 'Where?' below.")
    detail = f"in click rate on average ({interval(fatigue.pooled, change)})"
    return Stat(label, change(fatigue.pooled.value), detail)


def _recovery(finding: KeyFinding) -> Stat:
    label, recovery = "How long it takes to recover", finding.fatigue.recovery
    if finding.answer in ("no", "slightly"):
        return Stat(label, "No rest needed", "There is little or nothing to recover from.")
    if finding.answer != "yes" or recovery.deepest is None:
        return Stat(label, UNKNOWN, "This log cannot tell.")
    if half := recovery.half_recovered:
        detail = f"of rest wins back half or more, to {with_interval(half.rate)} of the usual click rate"
        return Stat(label, capitalized(half.label), detail)
    last = recovery.points[-1]
    if last.minutes < _LONG_REST:
        return Stat(label, UNKNOWN, "Too few users rested for a day or more.")
    stays_low = last.rate.below((1 + recovery.deepest.rate.value) / 2)
    return Stat(
        label,
        "No recovery" if stays_low else "Unclear",
        f"After a rest of {last.label}, the click rate is {with_interval(last.rate)} of the usual.",
    )


def _worst(finding: KeyFinding) -> Stat | None:
    if not (finding.answer == "yes" and finding.worst_places and (rate := finding.worst_places[0].rate)):
        return None
    place = finding.worst_places[0]
    detail = f"in click rate for {quoted(place.value)} ({interval(rate, change)})"
    return Stat(f"The worst {short(place.column)}", change(rate.value), detail)


def _repeats(results: DiagnosisResults) -> Stat:
    label, rate = "Impressions that are repeats", results.metrics.repeat_rate
    if rate is None:
        return Stat(label, UNKNOWN, "Nothing was shown.")
    return Stat(label, percent(rate.value), f"show a user an item that they have seen ({interval(rate)})")


def _click_stats(results: DiagnosisResults) -> Iterator[Stat]:
    metrics = results.metrics
    if rate := metrics.repeat_rate:
        yield Stat("Clicks that are repeats", percent(rate.value), f"go back to an item ({interval(rate)})")
    if each := metrics.categories_clicked:
        yield Stat("Categories per user", number(each.value), f"are clicked ({interval(each, number)})")
    if each := metrics.concentration:
        detail = f"of six clicks in a row repeat a category ({interval(each, number)})"
        yield Stat("Concentration", number(each.value), detail)
