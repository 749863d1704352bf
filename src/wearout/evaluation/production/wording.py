"""The verdict against production, in sentences and tables."""

from collections.abc import Collection, Iterator

from wearout.evaluation import summary
from wearout.evaluation.results import ComparisonResults, ResultsTable, SurfaceResult, metric_title
from wearout.evaluation.summary import change_with_interval, number
from wearout.metrics.intervals import Estimate

_BASELINES = {"upstream": "production's base_score", "logged": "the order that production showed"}


def baseline_in_words(found: ComparisonResults) -> str:
    """The baseline as a noun phrase, which says if it is only a stand-in."""
    if found.baseline_role == "stand-in":
        return f"{found.baseline} (a stand-in for production)"
    return _BASELINES.get(found.baseline, found.baseline)


def conclusion(found: ComparisonResults, trained_on_test_rows: Collection[str]) -> str:
    """Whether the leading model beats production, and by how much."""
    advice = "Keep production. " if found.chosen and not found.beats_baseline else ""
    if found.chosen == found.baseline:
        if found.split.test_clicks < summary.FEW_CLICKS:
            return f"{advice}The log has too few clicks to tell any ranker from {baseline_in_words(found)}."
        return f"{advice}No ranker beat {baseline_in_words(found)} on the validation rows."
    if found.has_forecast and found.leader != found.baseline:
        sentence = _change_in_clicks(found)
    else:
        sentence = summary.conclusion(found, baseline_in_words(found))
    if found.baseline == "popular" != found.leader and summary.handicaps_popular(found):
        sentence += " The negatives were drawn by popularity, which handicaps popular."
    for label in (found.leader, found.baseline):
        if label in trained_on_test_rows:
            sentence += f" But {label} was trained on the test rows, which flatters it: test on a newer log."
    return advice + sentence


def _change_in_clicks(found: ComparisonResults) -> str:
    leader, baseline, change = found.leader, baseline_in_words(found), found.expected_change
    clicks = found.split.test_clicks
    if change.low is None or change.high is None:
        lacking = "clicks" if clicks < summary.FEW_CLICKS else "users"
        return f"The test rows have too few {lacking} to tell {leader} from {baseline}."
    interval = f"95% interval {change.low:+.1%} to {change.high:+.1%}"
    if change.above(0) or change.below(0):
        side = "more" if change.value > 0 else "fewer"
        return (
            f"By reordering the slates that were shown, {leader} is expected to get "
            f"{abs(change.value):.1%} {side} clicks than {baseline} ({interval})."
        )
    figures = f"reordering the slates that were shown changes clicks by {change.value:+.1%} ({interval})"
    if clicks < summary.FEW_CLICKS:
        return f"The test rows have too few clicks ({clicks:,}) to tell {leader} from {baseline}: {figures}."
    return f"{leader} is not clearly better than {baseline}: {figures}."


def coverage(found: ComparisonResults, assumes_attention: bool, spans_logged_order: bool) -> str:
    """What the expected change in clicks covers, or why there is none."""
    if not found.has_forecast:
        return "Without clicked slates to reorder, only an experiment can show the change in clicks."
    sentences = [
        "This covers only the order of the items that were on screen. A gain from other items, even ones "
        "served but never scrolled to, or from users who stay longer, takes an experiment."
    ]
    if assumes_attention:
        sentences.append("Where the log has no positions, attention is assumed to fall like DCG's discount.")
    if spans_logged_order:
        sentences.append(
            "The order shown was not always that of base_score, so the interval spans the gain over both."
        )
    return " ".join(sentences)


def surface_in_words(surface: SurfaceResult) -> str:
    """How the leading model does against the baseline on one surface."""
    if surface.metric != "item_auc":
        return f"{change_with_interval(surface.expected_change)} in clicks"
    if surface.gain is None or surface.gain.relative is None:
        return "one item at a time, so there is nothing to reorder"
    return f"one item at a time; {_with_interval(surface.gain.difference, '+.3f')} in item AUC"


def surface_tables(found: ComparisonResults) -> Iterator[ResultsTable]:
    """The leading model on each surface, and whom it would send to where slates hold one item."""
    leader, baseline = found.leader or "", found.baseline
    if len(found.surfaces) > 1 and leader != baseline:
        yield ResultsTable(
            f"{leader} on each surface",
            ("Surface", "Test clicks", "Expected clicks", "Metric", leader, baseline, "Difference"),
            tuple(
                (
                    name,
                    f"{own.clicks:,}",
                    change_with_interval(own.expected_change),
                    metric_title(own.metric),
                    number(own.values[leader]),
                    number(own.values[baseline]),
                    _with_interval(own.gain.difference if own.gain else None, "+.4f"),
                )
                for name, own in found.surfaces.items()
            ),
            "A slate of one cannot be reordered, so it counts as unchanged in the overall forecast.",
        )
    whom = {name: own.targeting for name, own in found.surfaces.items() if own.targeting}
    if whom:
        yield ResultsTable(
            f"Whom to send to, by {leader}",
            ("Surface", "AUC", "AUC of the user's own click rate", "Clicks over predicted clicks"),
            tuple(
                (name, *(_with_interval(each) for each in (own.auc, own.user_rate_auc, own.over_predicted)))
                for name, own in whom.items()
            ),
            "AUC over all rows mostly rewards knowing who clicks. It says nothing about which item to send.",
        )
    calibration = tuple(
        (name, f"{each.predicted:.2%}", f"{each.observed:.2%}", f"{each.rows:,}")
        for name, own in whom.items()
        for each in own.calibration
    )
    if calibration:
        header = ("Surface", "Predicted click rate", "Click rate", "Rows")
        yield ResultsTable(
            f"Calibration of {leader}", header, calibration, "Rows are in fifths by prediction."
        )


def _with_interval(estimate: Estimate | None, form: str = ".3f") -> str:
    return "n/a" if estimate is None else summary.with_interval(estimate, form)
