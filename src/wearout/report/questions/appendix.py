"""The report's two appendices: what the findings rest on, and the papers' raw analyses."""

from collections.abc import Iterator
from dataclasses import replace

from wearout.diagnosis.log_counts import NearDuplicates
from wearout.evaluation.results import ComparisonResults
from wearout.report import comparison
from wearout.report.blocks import Block, Section, Sentence, TableBlock
from wearout.report.questions.actions import limits_worth_testing, volume_table
from wearout.report.questions.answers import Answers
from wearout.report.questions.curves import exposure_chart, position_chart
from wearout.report.questions.where import category_sentence
from wearout.report.raw_charts import breakdown_chart, not_drawn, why_no_chart
from wearout.report.wording import change, counted, percent, short, uncapitalized, with_interval


def sections(answers: Answers, found: ComparisonResults | None) -> Iterator[Section]:
    if details := [*_method(answers), *(comparison.details(found) if found else ())]:
        yield Section("Appendix: details", details, folded=True)
    if raw := list(_raw(answers)):
        yield Section("Appendix: raw analyses", raw, folded=True)


def _method(answers: Answers) -> Iterator[Block]:
    if answers.clicks_only:
        return
    results = answers.results
    yield _estimates(answers)
    if results.near_duplicates:
        yield _near_duplicates(results.near_duplicates)
    worth_testing = limits_worth_testing(answers)
    if limits := [each for each in results.policy.volume_limits if each not in worth_testing]:
        yield volume_table("What other limits on volume would give up", limits)
    charts = [
        exposure_chart(each) for each in answers.findings if not each.tires and each is not answers.lead
    ]
    yield from filter(
        None, [*charts, position_chart(results.position_bias, results.analyses.get("position"))]
    )


def _estimates(answers: Answers) -> TableBlock:
    results, rows = answers.results, []
    for finding in answers.findings:
        fatigue = finding.fatigue
        rates = (fatigue.pooled, fatigue.across_users, fatigue.within_users)
        sizes = (f"{fatigue.repeats:,}", f"{fatigue.repeat_clicks:,}")
        rows.append((finding.title, *(with_interval(rate, change) for rate in rates), *sizes))
    header = ("Exposure to", "Change in click rate", "Across users", "Within users", "Impressions", "Clicks")
    note = (
        "Go by the change in click rate, as either comparison alone can mislead. The one across users is "
        "biased if the feed shows people more of what they like. The one within each user's history is "
        "noisier, and biased if a click changes what is shown next. The change combines the two, and its "
        "interval includes what they leave in doubt. The answer is 'yes' if the fall is clearly over 5%, and "
        "'no' or 'hardly' if it is clearly under 10%. An impression is remembered for "
        f"{results.log.retention_days:g} days."
    )
    if any(each.fatigue.pooled and not each.fatigue.within_users for each in answers.findings):
        note += (
            " The comparison within users is left out where the feed is not personalised, and so needs none, "
            "and where clicks decide what is repeated."
        )
    if reshow := results.item_fatigue.reshow_ratio:
        note += f" A clicked item's chance of a repeat is {with_interval(reshow)} of an ignored one's."
    if results.log.share_fitted < 1:
        note += f" The click model was fitted on {percent(results.log.share_fitted)} of the users."
    return TableBlock("What the answers rest on", header, rows, note)


def _near_duplicates(found: NearDuplicates) -> Block:
    source = "chosen from the data" if found.threshold_chosen else "given"
    text = (
        f"Two items are near-duplicates from a cosine similarity of {found.threshold:.3f}, which was "
        f"{source}. That puts {counted(found.grouped_items, 'item')} in {counted(found.clusters, 'set')}, "
        "each called a story and named after one of its items. --similar-threshold sets another limit."
    )
    rows = [
        (f"{short(pair.item)} and {short(pair.other)}", f"{pair.similarity:.3f}", linked)
        for linked, pairs in (("Yes", found.examples), ("No", found.nearest_misses))
        for pair in pairs
    ]
    if not rows:
        return Sentence(text, "note")
    header = ("Items", "Similarity", "Near-duplicates?")
    return TableBlock("What counts as a near-duplicate", header, rows, text, narrow=True)


def _raw(answers: Answers) -> Iterator[Block]:
    analyses = answers.results.analyses.values()
    charts = []
    for breakdown in analyses:
        # A log of clicks alone has `repeat_consumption` on its first screen.
        if why_no_chart(breakdown) or breakdown.name == "repeat_consumption":
            continue
        chart = breakdown_chart(breakdown)
        if breakdown.name == "item_views_by_category":
            chart = replace(chart, note=f"After adjustment: {uncapitalized(category_sentence(answers))}")
        charts.append(chart)
    if charts:
        yield Sentence(
            "These are raw rates, as in the papers. They describe the feed and do not show fatigue: frequent "
            "visitors click less per slate, and repeated items are older and sit lower. Where they differ "
            "from the answers above, believe the answers.",
            "warning",
        )
    yield from charts
    yield from not_drawn(analyses)
