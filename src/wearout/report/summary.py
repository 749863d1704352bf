"""The first screen of a diagnosis's report: the verdict, what it costs, and what to do."""

from collections.abc import Iterator

from wearout.diagnosis.results import DiagnosisResults, ItemFatigue
from wearout.diagnosis.verdict import NONE_ABOVE
from wearout.report.blocks import Block, Card, Headline, Sentence, Stat, Stats
from wearout.report.curves import adjusted_chart, breakdown_chart, quoted_point, why_no_chart
from wearout.report.keys import caveats
from wearout.report.wording import (
    cap_in_words,
    change,
    counted,
    interval,
    number,
    percent,
    roughly,
    signed,
    with_interval,
)

_UNKNOWN = "Unknown"


def headline(findings: DiagnosisResults) -> Headline:
    fatigue, pooled = findings.item_fatigue, findings.item_fatigue.pooled
    if fatigue.verdict is None:
        return Headline(
            "This log holds clicks only, so it cannot show fatigue.",
            "A verdict needs the items that were shown and ignored too, marked by 'clicked' or 'event'.",
            "unsure",
        )
    if pooled is None or fatigue.verdict == "too little data":
        return Headline(
            "There is too little data to tell whether users tire.", _what_is_lacking(findings), "unsure"
        )
    fall = (
        f"A repeat gets {percent(1 - pooled.value)} fewer clicks than a first view, other things being equal "
        f"(95% interval {interval(pooled.complement())})."
    )
    if fatigue.verdict == "fatigue":
        return Headline("Users tire of repeats.", fall, "bad")
    if fatigue.verdict == "confounded" and fatigue.pooled_without_taste is None:
        return Headline(
            "This log cannot tell fatigue from taste.",
            f"A repeat gets anywhere from {interval(pooled)} of the clicks of a first view. What users like "
            "decides what they are shown again, in ways that the log does not record. An experiment with a "
            "randomised 'arm' would settle it.",
            "unsure",
        )
    if fatigue.verdict == "confounded":
        return Headline(
            "Repeats do worse, but it may be disinterest rather than tiredness.",
            f"{fall} This feed withdraws clicked items, so the ones that repeat are less loved. "
            f"{_without_taste(fatigue)} The fall is real and worth ranking on; an experiment with a "
            "randomised 'arm' would settle its cause.",
            "unsure",
        )
    text = (
        f"A repeat gets {percent(pooled.value)} of the clicks "
        f"of a first view (95% interval {interval(pooled)})."
    )
    late = [views for views, high in zip(fatigue.views, fatigue.high, strict=True) if high < NONE_ABOVE]
    if late:
        return Headline(
            "Repeats do no harm on the whole, but late ones do.",
            f"{text} Interest is clearly down after {counted(late[0], 'earlier view')}.",
            "unsure",
        )
    if pooled.below(1):
        return Headline("Repeats do only slightly worse, too little to call fatigue.", text, "good")
    return Headline("Users do not tire of repeats.", text, "good")


def _without_taste(fatigue: ItemFatigue) -> str:
    left = 1 - (fatigue.pooled_without_taste or 1)
    if left < 0.005:
        return "That could explain all of it."
    return (
        f"Allowing for that as far as a log can leaves a fall of {percent(left)}; the truth may be smaller."
    )


def summary(findings: DiagnosisResults) -> Iterator[Block]:
    """The blocks of the first screen, except for the recommendation cards."""
    fatigue = findings.item_fatigue
    yield headline(findings)
    if findings.sampled:
        yield Sentence(findings.sampled, "warning")
    yield from (Sentence(text, "warning") for text in caveats(findings.log) if fatigue.verdict)
    yield from outlier_warning(findings.log.outsized_users, findings.log.outsized_rows)
    if fatigue.verdict is None:
        yield Stats(list(_click_figures(findings)))
        if (repeats := findings.analyses.get("repeat_consumption")) and not why_no_chart(repeats):
            yield breakdown_chart(repeats)
        return
    if fatigue.understated and fatigue.verdict != "too little data":
        yield Sentence(
            "The feed repeats what users like, which hides some fatigue: any true fall is likely to be "
            "steeper. A 'base_score' column with the recommender's own score would allow for that.",
            "warning",
        )
    if fatigue.entangled:
        yield Sentence(
            "Later lists hold hardly any new items, so tiring of an item cannot be told from tiring of its "
            "category or of the whole feed. All of it is counted as item fatigue.",
            "warning",
        )
    yield Stats([_speed(fatigue), _recovery(fatigue), _repeats(findings), _cost(findings)])
    if len(fatigue.views) > 1:
        yield adjusted_chart(fatigue, "Clicks by earlier views of the item", "Earlier views of the item")


def outlier_warning(users: int, rows: int) -> Iterator[Sentence]:
    """The warning about outsized users, if there were any."""
    if users:
        yield Sentence(
            f"Left out: {counted(users, 'user')} with {counted(rows, 'row')}, so busy that they would decide "
            "the result alone. They may be bots or a shared guest id.",
            "warning",
        )


def cap_card(findings: DiagnosisResults) -> Card | None:
    best, verdict = findings.caps.suggested, findings.item_fatigue.verdict
    if best:
        cooldown = "" if best.cap.cooldown_minutes else ", with no cooldown"
        return Card(
            "Suggested cap",
            cap_in_words(best.cap) + cooldown,
            f"It frees {percent(best.impressions_freed)} of impressions. Expected change in clicks: "
            f"{with_interval(best.gain, signed)}. Confirm it with about {roughly(best.users_per_arm or 0)} "
            "users in each arm of an A/B test.",
        )
    reasons = {
        "none": "Repeats earn their place, so there is no call for a cap.",
        "too little data": "This log cannot show that one would help.",
    }
    if verdict is None:
        return None
    reason = reasons.get(verdict, "No cap clearly gains clicks: the items shown instead would do no better.")
    return Card("Suggested cap", "No cap and no cooldown", reason)


def _what_is_lacking(findings: DiagnosisResults) -> str:
    fatigue, log = findings.item_fatigue, findings.log
    if not fatigue.repeats:
        return (
            "No user saw an item twice. A verdict needs a few "
            "hundred clicks on repeats, from 30 users or more."
        )
    if not log.clicks:
        return (
            "The log has no clicks. A verdict needs a few hundred clicks on repeats, from 30 users or more."
        )
    text = (
        f"The log has {counted(fatigue.repeats, 'repeat')}, seen by {counted(fatigue.repeat_users, 'user')}, "
        f"with {counted(fatigue.repeat_clicks, 'click')} on them."
    )
    pooled = fatigue.pooled
    if (
        pooled
        and pooled.low
        and pooled.high
        and pooled.high > 10 * pooled.low
        and fatigue.repeat_clicks > 100
    ):
        return (
            f"{text} But repeats hardly ever share an item, a "
            "time and a position with first views, so there is "
            "nothing to compare them with. More users of the same "
            "kind will not help; some randomised traffic would."
        )
    if pooled and pooled.low is not None:
        text += f" A repeat gets anywhere from {interval(pooled)} of the clicks of a first view."
    if fatigue.data_needed:
        text += f" About {roughly(fatigue.data_needed)} times as many users would probably settle it."
    return text


def _speed(fatigue: ItemFatigue) -> Stat:
    label = "How fast interest falls"
    if (place := quoted_point(fatigue)) is None:
        return Stat(label, _UNKNOWN, "Too few clicks on repeats.")
    rate, views = fatigue.at(place), counted(fatigue.views[place], "earlier view")
    if rate.below(1):
        return Stat(label, change(rate.value), f"in click rate after {views} ({interval(rate, change)})")
    detail = f"After {views}, the click rate changes by {with_interval(rate, change)}."
    return Stat(label, "No fall" if rate.above(1) else "No clear fall", detail)


def _recovery(fatigue: ItemFatigue) -> Stat:
    label, deepest = "How long it takes to return", fatigue.recovery.deepest
    if fatigue.verdict == "none":
        return Stat(label, "No loss", "to recover from, over all repeats.")
    if deepest is None or fatigue.verdict == "too little data":
        return Stat(label, _UNKNOWN, "This log cannot tell.")
    if half := fatigue.recovery.half_recovered:
        detail = f"of rest wins back half or more. The rate is then {with_interval(half.rate)}."
        return Stat(label, half.label[0].upper() + half.label[1:], detail)
    last = fatigue.recovery.points[-1]
    return Stat(
        label,
        "No return" if last.rate.below((1 + deepest.rate.value) / 2) else "Unclear",
        f"After a rest of {last.label}, the rate is {with_interval(last.rate)} of a first view's.",
    )


def _repeats(findings: DiagnosisResults) -> Stat:
    label, rate = "Impressions that are repeats", findings.metrics.repeat_rate
    if rate is None:
        return Stat(label, _UNKNOWN, "Nothing was shown.")
    return Stat(label, percent(rate.value), f"show a user an item that they have seen ({interval(rate)})")


def _cost(findings: DiagnosisResults) -> Stat:
    label, lost = "What that costs", findings.metrics.clicks_lost
    if lost is None:
        return Stat(label, _UNKNOWN, "Too few clicks on repeats.")
    if lost.below(0):
        return Stat(label, "No loss", "Repeats get more clicks than they would as first views.")
    if not lost.above(0):
        return Stat(label, "No clear loss", f"At most {percent(max(lost.high or 0, 0.0001))} of clicks.")
    clicks = roughly(findings.clicks_lost or 0)
    return Stat(
        label, percent(lost.value), f"of possible clicks ({interval(lost)}): about {clicks} in this log"
    )


def _click_figures(findings: DiagnosisResults) -> Iterator[Stat]:
    metrics = findings.metrics
    if rate := metrics.repeat_rate:
        yield Stat("Clicks that are repeats", percent(rate.value), f"go back to an item ({interval(rate)})")
    if each := metrics.categories_clicked:
        yield Stat("Categories per user", number(each.value), f"are clicked ({interval(each, number)})")
    if each := metrics.concentration:
        detail = f"of six clicks in a row repeat a category ({interval(each, number)})"
        yield Stat("Concentration", number(each.value), detail)
