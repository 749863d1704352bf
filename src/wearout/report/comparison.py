"""The report's blocks on how the rankers compare."""

from collections.abc import Iterator

from wearout.evaluation import results, summary
from wearout.evaluation.production.wording import baseline_in_words
from wearout.evaluation.results import ComparisonResults, metric_title
from wearout.metrics.intervals import Estimate
from wearout.report.blocks import (
    Block,
    Chart,
    Headline,
    Mark,
    Sentence,
    Series,
    TableBlock,
    Terms,
)
from wearout.report.glossary import feature_in_words, metrics_in_words, rankers_in_words
from wearout.report.wording import counted, listed, percent, quoted, short

_FEATURES_SHOWN = 10


def headline(comparison: ComparisonResults) -> Headline:
    title = _verdict(comparison) if comparison.baseline_role else "How the rankers compare"
    return Headline(title, f"{comparison.conclusion} {comparison.covers}".strip())


def gain_charts(comparison: ComparisonResults) -> Iterator[Chart]:
    """Each ranker against the baseline: in clicks if there is a forecast, or else in the headline metric."""
    charts = [_clicks_chart(comparison), _surface_chart(comparison)]
    yield from filter(None, charts if comparison.has_forecast else [_metric_chart(comparison)])


def details(comparison: ComparisonResults) -> Iterator[Block]:
    """The tables of metrics, what the chosen ranker goes by, and what the names mean."""
    yield from (table_block(table, comparison.chosen) for table in comparison.tables)
    yield from _ignored_impressions(comparison)
    yield from (Sentence(note, "note") for note in comparison.notes)
    yield from _importance(comparison)
    measured = (name for model in comparison.models.values() for name in model.metrics)
    explained = {
        "The rankers": rankers_in_words(comparison.models),
        "The metrics": metrics_in_words(measured),
    }
    yield from (Terms(title, meanings) for title, meanings in explained.items() if meanings)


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


def _ignored_impressions(comparison: ComparisonResults) -> Iterator[Sentence]:
    gain = comparison.fatigue_gain
    if gain is None or gain.relative is None:
        return
    unclear = "" if gain.is_clear else ", which is no clear difference"
    yield Sentence(
        f"Knowing which impressions each user ignored changes the {metric_title(comparison.headline)} of "
        f"'{comparison.chosen}' by {summary.with_interval(gain.difference, '+.4f')}{unclear}. Ignored "
        "impressions reveal taste too, so this is no measure of fatigue.",
        "note",
    )


def _clicks_chart(comparison: ComparisonResults) -> Chart | None:
    changes = {
        _label(comparison, name): model.expected_change
        for name, model in _contenders(comparison).items()
        if name != comparison.baseline
    }
    note = ""
    if comparison.chosen:
        note = "The choice was made on the validation rows, so another ranker may come out ahead here."
    sentence = f"Each ranker against {baseline_in_words(comparison)}. {tested_on(comparison.split)}."
    return _change_chart("Clicks against today's ranking", sentence, changes, note)


def _surface_chart(comparison: ComparisonResults) -> Chart | None:
    if len(comparison.surfaces) < 2 or comparison.leader == comparison.baseline:
        return None
    changes = {short(name): surface.expected_change for name, surface in comparison.surfaces.items()}
    alone = [quoted(name) for name, surface in comparison.surfaces.items() if surface.metric == "item_auc"]
    note = f"Slates hold one item on {listed(alone)}, so there is nothing to reorder." if alone else ""
    sentence = f"{comparison.leader} against {baseline_in_words(comparison)}."
    return _change_chart("The ranker on each surface", sentence, changes, note)


def _change_chart(title: str, sentence: str, changes: dict[str, Estimate], note: str) -> Chart | None:
    marks = [Mark(x, each.value, each.low, each.high) for x, each in changes.items() if each.low is not None]
    if not marks:
        return None
    y_title = "Expected change in clicks"
    views = {"": [Series(y_title, marks)]}
    return Chart(
        title, sentence, [m.x for m in marks], views, "", y_title, kind="dots", reference=0, note=note
    )


def _metric_chart(comparison: ComparisonResults) -> Chart | None:
    metric, title = comparison.headline, metric_title(comparison.headline)
    marks = [
        Mark(_label(comparison, name), value, *(model.intervals.get(metric) or (None, None)))
        for name, model in _contenders(comparison).items()
        if (value := model.metrics.get(metric)) is not None
    ]
    if not marks:
        return None
    return Chart(
        f"{title} of each ranker",
        f"{tested_on(comparison.split)}. Higher is better, and the line marks the baseline.",
        [mark.x for mark in marks],
        {"": [Series(title, marks)]},
        y_title=title,
        unit="number",
        kind="dots",
        reference=comparison.models[comparison.baseline].metrics.get(metric),
        note="All are tested on the same users, so two can differ clearly even where intervals overlap.",
    )


def _contenders(comparison: ComparisonResults) -> dict[str, results.ModelResult]:
    """The models, but for the chosen one's ablation, which nobody would serve."""
    ablation = f"{comparison.chosen} without fatigue"
    return {name: model for name, model in comparison.models.items() if name != ablation}


def _label(comparison: ComparisonResults, name: str) -> str:
    """A ranker's name, with its part in the comparison or what it does."""
    if name == comparison.baseline and comparison.baseline_role:
        meaning: str | None = comparison.baseline_role
    else:
        meaning = "chosen" if name == comparison.chosen else rankers_in_words([name]).get(name)
    return f"{short(name)} ({meaning})" if meaning else short(name)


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
