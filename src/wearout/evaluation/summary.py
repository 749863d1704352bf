"""A comparison in words and tables."""

import math

from wearout.evaluation.results import (
    ComparisonResults,
    Gain,
    ModelResult,
    ResultsTable,
    Scorecard,
    metric_title,
)
from wearout.metrics.groups import GROUP_NAMES
from wearout.metrics.intervals import Estimate

FEW_CLICKS = 1000
"""With fewer test clicks than this, an unclear result is put down to the size of the log."""

_SHOWN = ("mrr", "debiased_rr", "map", "ndcg@4", "hr@4", "item_auc", "auc", "gauc", "list_auc", "log_loss")


def number(value: float | None) -> str:
    return "n/a" if value is None or math.isnan(value) else f"{value:.4f}"


def p_value(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}" if value >= 0.001 else f"{max(value, 1e-300):.1e}"


def estimate(card: Scorecard, metric: str, *, over_seeds: bool = True) -> Estimate:
    """A metric with its interval: over the seeds if there are several, as in FRec's paper, or over users."""
    value = card.metrics[metric]
    interval = (card.seed_intervals[metric] if over_seeds else None) or card.intervals[metric] or (None, None)
    return Estimate(math.nan if value is None else value, *interval)


def with_margin(found: Estimate) -> str:
    if found.low is None or found.high is None:
        return number(found.value)
    return f"{number(found.value)} ± {(found.high - found.low) / 2:.4f}"


def interval_note(found: ComparisonResults) -> str:
    """What the interval of an `estimate` stands for."""
    seeds = len(found.split.seeds)
    if seeds == 1:
        return "One seed, with 95% intervals over users."
    return f"Means of {seeds} seeds, with 95% intervals over the seeds."


def percent(gain: Gain | None) -> str:
    """A relative gain, starred if it is clear and the paired t-test gives p < 0.01."""
    if gain is None or gain.relative is None:
        return ""
    starred = gain.is_clear and gain.p_value is not None and gain.p_value < 0.01
    return f"{gain.relative:+.2%}{'*' if starred else ''}"


STAR = "* marks p < 0.01 in a paired t-test, with users as the unit."


def with_interval(found: Estimate, form: str) -> str:
    """A value and its interval, each in the format `form`."""
    if math.isnan(found.value):
        return "n/a"
    interval = "" if found.low is None else f" ({found.low:{form}} to {found.high:{form}})"
    return f"{found.value:{form}}{interval}"


def change_with_interval(change: Estimate) -> str:
    return with_interval(change, "+.1%")


def leading_model(found: ComparisonResults) -> str:
    """The model to set against the baseline: the chosen one, else the best. The baseline if it is alone."""
    models, metric = found.models, found.headline
    others = [label for label in models if label != found.baseline]
    if found.chosen in others:
        return found.chosen
    # `logged` cannot be deployed, and position bias flatters it.
    contenders = [label for label in others if label != "logged"] or others or [found.baseline]
    if found.has_forecast:
        return max(contenders, key=lambda label: models[label].expected_change.value)
    if found.challenger in contenders and found.best_baselines.get(metric) == found.baseline:
        return found.challenger
    return max(contenders, key=lambda label: models[label].metrics[metric] or 0)


def conclusion(found: ComparisonResults, baseline_in_words: str | None = None) -> str:
    """How the leading model did against the baseline, in the headline metric."""
    metric, clicks, label = found.headline, found.split.test_clicks, leading_model(found)
    title, baseline = metric_title(metric), baseline_in_words or found.baseline
    ours, theirs = (found.models[name].metrics[metric] for name in (label, found.baseline))
    if ours is None or theirs is None:
        if not clicks:
            return "There are too few clicks to tell the rankers apart: the test rows have none."
        return "No user both clicked and ignored test rows, so the choice of item cannot be judged."
    if label == found.baseline:
        return f"{label} reaches {title} {ours:.3f} on the test rows."
    gain = found.models[label].gains[found.baseline][metric]
    change = gain.difference
    values = figures = f"{title} {ours:.3f} against {theirs:.3f}"
    if change.low is not None:
        figures += f" ({change.value:+.3f}, 95% interval {change.low:+.3f} to {change.high:+.3f})"
    if gain.is_clear:
        share = "" if gain.relative is None else f"{abs(gain.relative):.1%} "
        side = "better" if change.value > 0 else "worse"
        return f"{label} ranks {share}{side} than {baseline} on the test rows: {figures}."
    if change.low is None and clicks >= FEW_CLICKS:
        return f"There are too few users with test clicks to tell {label} from {baseline}: {figures}."
    if gain.within_seed_noise and not (change.low or 0) <= 0 <= (change.high or 0):
        p = p_value(gain.seed_p_value)
        return f"{label} and {baseline} differ by no more than their seeds do (p = {p}): {values}."
    if clicks < FEW_CLICKS:
        return f"The test rows have too few clicks ({clicks:,}) to tell {label} from {baseline}: {figures}."
    return f"No clear difference between {label} and {baseline} on the test rows: {figures}."


def standard_tables(found: ComparisonResults) -> tuple[ResultsTable, ...]:
    """Every model's metrics, and its headline metric by user group."""
    headline, baseline, models = found.headline, found.baseline, found.models
    title = metric_title(headline)
    others = [name for name in _SHOWN if name != headline and any(name in m.metrics for m in models.values())]

    # MRR flatters an order that resembles the one shown, so groups are compared without position bias.
    fair = "debiased_rr" if found.has_forecast and "debiased_rr" in models[baseline].metrics else headline

    def gain(card: Scorecard, metric: str) -> str:
        return percent(card.gains.get(baseline, {}).get(metric))

    def over_baseline(label: str, model: ModelResult) -> str:
        if found.has_forecast and label != baseline:
            return change_with_interval(model.expected_change)
        return gain(model, headline)

    def overall_row(label: str, model: ModelResult) -> tuple[str, ...]:
        interval = " to ".join(map(number, model.intervals[headline] or ())) or "n/a"
        headline_cells = number(model.metrics[headline]), interval, over_baseline(label, model)
        other_cells = [number(model.metrics.get(name)) for name in others]
        return label, *headline_cells, *other_cells, f"{model.fit_seconds:.1f}"

    def group_row(label: str, model: ModelResult) -> tuple[str, ...]:
        cells = [label]
        for card in model.groups.values():
            cells += [number(card.metrics[fair]), gain(card, fair)]
        return tuple(cells)

    over = f"Clicks over {baseline}" if found.has_forecast else f"Over {baseline}"
    overall = ResultsTable(
        "Rankers on the test rows",
        ("Model", title, "95% interval", over, *map(metric_title, others), "Fit, s"),
        tuple(overall_row(label, model) for label, model in models.items()),
        " ".join(filter(None, (split_note(found), None if found.has_forecast else STAR, _bias_note(found)))),
    )
    by_group = ResultsTable(
        f"{metric_title(fair)} by user group",
        ("Model", *(head for name in GROUP_NAMES for head in (name.capitalize(), f"Over {baseline}"))),
        tuple(group_row(label, model) for label, model in models.items()),
        f"Light, medium and heavy users each make a third of all clicks. {STAR}",
    )
    return overall, by_group


def split_note(found: ComparisonResults) -> str:
    """A sentence that states the split and the negatives, to print under a table."""
    split = found.split
    core = f" of the {split.core}-core" if split.core else ""
    caveat = f" {split.caveat}" if split.caveat else ""
    return (
        f"Split '{split.name}'{core}: {split.train_rows:,} rows to train, {split.validation_rows:,} to "
        f"validate and {split.test_rows:,} to test, with {split.test_clicks:,} clicks. "
        f"Clicks are ranked against {split.negatives}.{caveat}"
    )


def handicaps_popular(found: ComparisonResults) -> bool:
    """Whether `popular` was tested against negatives that were drawn by popularity."""
    return "popular" in found.models and "popularity' sampler" in found.split.negatives


def _bias_note(found: ComparisonResults) -> str | None:
    if found.headline == "item_auc":
        return "AUC and GAUC also reward what a model knows about the user. Item AUC does not."
    if "debiased_rr" in found.models[found.baseline].metrics:
        return (
            "Top slots draw clicks whatever they hold, which flatters models that echo the order shown. "
            "Debiased RR takes that out, as 'auto' does when it chooses."
        )
    if handicaps_popular(found):
        return (
            "Negatives that are drawn by popularity hide most of what 'popular' knows, which inflates any "
            "gain over it. --catalogue does not."
        )
    return None
