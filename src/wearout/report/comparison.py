"""The report's section on how the rankers compare."""

from collections.abc import Iterator

from wearout.evaluation import results
from wearout.evaluation.results import ComparisonResults, metric_title
from wearout.report.blocks import (
    Block,
    Card,
    Chart,
    Headline,
    Mark,
    Section,
    Sentence,
    Series,
    TableBlock,
    Terms,
)
from wearout.report.glossary import feature_in_words, metrics_in_words, rankers_in_words
from wearout.report.wording import counted, percent, short

_FEATURES_SHOWN = 10


def headline(comparison: ComparisonResults) -> Headline:
    title = _verdict(comparison) if comparison.baseline_role else "How the rankers compare"
    return Headline(title, _explanation(comparison))


def ranker_card(comparison: ComparisonResults) -> Card:
    return Card("What a trained ranker adds", _verdict(comparison), _explanation(comparison))


def rankers(comparison: ComparisonResults) -> Section:
    blocks: list[Block] = [*_choice(comparison), *_due_to_fatigue(comparison)]
    blocks += [*_scores(comparison), *_importance(comparison)]
    blocks += [table_block(table, comparison.chosen) for table in comparison.tables]
    blocks += [Sentence(note, "note") for note in comparison.notes]
    measured = (name for model in comparison.models.values() for name in model.metrics)
    explained = {
        "The rankers": rankers_in_words(comparison.models),
        "The metrics": metrics_in_words(measured),
    }
    blocks += [Terms(title, meanings) for title, meanings in explained.items() if meanings]
    return Section("Rankers", blocks)


def tested_on(split: results.SplitSummary) -> str:
    rows, clicks = counted(split.test_rows, "row"), counted(split.test_clicks, "click")
    return f"Tested on {rows} with {clicks}, from {counted(split.test_users, 'user')}"


def table_block(table: results.ResultsTable, chosen: str | None = None) -> TableBlock:
    """A table of results as a block, with the row of the `chosen` model highlighted."""
    marked = next((place for place, row in enumerate(table.rows) if row[0] == chosen), None)
    return TableBlock(
        table.title,
        table.header,
        table.rows,
        table.note,
        marked,
        bold=table.bold,
        underlined=table.underlined,
    )


def _choice(comparison: ComparisonResults) -> Iterator[Sentence]:
    if comparison.chosen:
        yield Sentence(
            f"'{comparison.chosen}' was chosen on the validation rows. The figures here are from the test "
            "rows, which had no say in that, so another ranker may come out ahead."
        )


def _verdict(comparison: ComparisonResults) -> str:
    """The leading model's gain over the baseline, in a few words."""
    if not comparison.beats_baseline:
        return "Keep production"
    baseline = "production"
    if comparison.baseline_role == "stand-in":
        baseline = f"'{comparison.baseline}', a stand-in for production"
    if comparison.has_forecast:
        return f"{percent(comparison.expected_change.value)} more clicks than {baseline}"
    return f"Chooses items better than {baseline}"


def _explanation(comparison: ComparisonResults) -> str:
    return f"{comparison.conclusion} {comparison.covers}".strip()


def _due_to_fatigue(comparison: ComparisonResults) -> Iterator[Sentence]:
    gain = comparison.fatigue_gain
    if gain is None or gain.relative is None:
        return
    ends = (gain.difference.low, gain.difference.high)
    bounds = "" if None in ends else " (95% interval {:+.4f} to {:+.4f})".format(*ends)
    unclear = "" if gain.is_clear else ", which is no clear difference"
    yield Sentence(
        "The part due to fatigue: against the same model without the impressions that users ignored, "
        f"'{comparison.chosen}' differs by {gain.difference.value:+.4f} "
        f"in {metric_title(comparison.headline)}{bounds}{unclear}. "
        "Ignored impressions also reveal taste, so this can be positive where nobody tires."
    )


def _scores(comparison: ComparisonResults) -> Iterator[Chart]:
    metric, split = comparison.headline, comparison.split
    if marks := _marks(comparison, metric):
        title = metric_title(metric)
        sentence = f"{tested_on(split)}. Higher is better."
        note = "All are tested on the same users, so two can differ clearly even where intervals overlap."
        views = {"": [Series(title, marks)]}
        if metric == "mrr" and (debiased := _marks(comparison, "debiased_rr")):
            views[""].append(Series(metric_title("debiased_rr"), debiased))
            note += " MRR flatters the order that was shown, so Debiased RR is the fairer guide."
        names = [mark.x for mark in marks]
        yield Chart(f"{title} of each ranker", sentence, names, views, "", title, "number", "dots", note=note)


def _marks(comparison: ComparisonResults, metric: str) -> list[Mark]:
    return [
        Mark(name, value, *(model.intervals.get(metric) or (None, None)))
        for name, model in comparison.models.items()
        if (value := model.metrics.get(metric)) is not None
    ]


def _importance(comparison: ComparisonResults) -> Iterator[Chart]:
    largest = list(comparison.importance.items())[:_FEATURES_SHOWN]
    marks = [Mark(feature_in_words(name), share, detail=short(name)) for name, share in largest if share]
    if marks:
        title = "Share of the effect"
        yield Chart(
            "What the chosen ranker goes by",
            f"{marks[0].x} matters most, with {percent(marks[0].y)} of the effect on its scores.",
            [mark.x for mark in marks],
            {"": [Series("Share", marks)]},
            y_title=title,
            kind="bars",
            note="A feature's effect is how far the scores move when it is shuffled among the test rows.",
        )
