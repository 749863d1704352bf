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

_SHOWN = ("mrr", "debiased_rr", "map", "ndcg@4", "hr@4", "auc", "gauc", "list_auc", "log_loss")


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


def conclusion(found: ComparisonResults) -> str:
    """How the chosen model, or else the best, did against the baseline."""
    metric, baseline, clicks = found.headline, found.baseline, found.split.test_clicks
    title, values = metric_title(metric), {label: m.metrics[metric] for label, m in found.models.items()}
    others = [label for label in found.models if label != baseline]
    if values[baseline] is None:
        if not clicks:
            return "There are too few clicks to tell the rankers apart: the test rows have none."
        return "No test row was ignored, so there is nothing to rank clicks against."
    if not others:
        return f"{baseline} reaches {title} {values[baseline]:.3f} on the test rows."
    # `logged` cannot be deployed, and position bias flatters it.
    contenders = [label for label in others if label != "logged"] or others
    label = max(contenders, key=lambda label: values[label] or 0)
    if found.chosen in others:
        label = found.chosen
    elif found.challenger in contenders and found.best_baselines.get(metric) == baseline:
        label = found.challenger
    gain = found.models[label].gains[baseline][metric]
    change = gain.difference
    figures = f"{title} {values[label]:.3f} against {values[baseline]:.3f}"
    if change.low is not None:
        figures += f" ({change.value:+.3f}, 95% interval {change.low:+.3f} to {change.high:+.3f})"
    if gain.is_clear:
        share = "" if gain.relative is None else f"{abs(gain.relative):.1%} "
        side = "better" if change.value > 0 else "worse"
        sentence = f"{label} ranks {share}{side} than {baseline} on the test rows: {figures}."
    elif change.low is None and clicks >= FEW_CLICKS:
        sentence = f"There are too few users with test clicks to tell {label} from {baseline}: {figures}."
    elif gain.within_seed_noise and not (change.low or 0) <= 0 <= (change.high or 0):
        sentence = (
            f"{label} and {baseline} differ by no more than their seeds do "
            f"(p = {p_value(gain.seed_p_value)}): {title} {values[label]:.3f} against {values[baseline]:.3f}."
        )
    elif clicks < FEW_CLICKS:
        sentence = (
            f"The test rows have too few clicks to tell {label} from {baseline} ({clicks:,}): {figures}."
        )
    else:
        sentence = f"No clear difference between {label} and {baseline} on the test rows: {figures}."
    if found.chosen == baseline:
        sentence += f" Nothing clearly beat {baseline} on the validation rows, so it is the one saved."
    elif found.chosen == label and not (gain.is_clear and change.value > 0):
        sentence += _reason_for_choice(found, label, gain)
    return sentence


def _reason_for_choice(found: ComparisonResults, label: str, gain: Gain) -> str:
    """Why a model that is not clearly ahead was chosen, and what to do if it is clearly behind."""
    baseline, words = found.baseline, ""
    debiased = found.models[label].gains[baseline].get("debiased_rr")
    if debiased is not None and debiased.relative is not None:
        gain = debiased
        lead = f"{abs(debiased.relative):.1%} {'better' if debiased.relative > 0 else 'worse'}"
        words = (
            f" {metric_title(found.headline)} favours the order that was shown. Allowing for position, as "
            f"the choice did, {label} is {lead}{'' if debiased.is_clear else ', which may be luck'}."
        )
    if gain.is_clear and gain.difference.value < 0:
        words += f" It won on the validation rows. To save {baseline} instead, train with --model {baseline}."
    return words


def standard_tables(found: ComparisonResults) -> tuple[ResultsTable, ...]:
    """Every model's metrics, and its headline metric by user group."""
    headline, baseline, models = found.headline, found.baseline, found.models
    title = metric_title(headline)
    others = [name for name in _SHOWN if name != headline and any(name in m.metrics for m in models.values())]

    def gain(card: Scorecard) -> str:
        return percent(card.gains.get(baseline, {}).get(headline))

    def interval(card: Scorecard) -> str:
        return " to ".join(map(number, card.intervals[headline] or ())) or "n/a"

    def overall_row(label: str, model: ModelResult) -> tuple[str, ...]:
        headline_cells = number(model.metrics[headline]), interval(model), gain(model)
        other_cells = [number(model.metrics.get(name)) for name in others]
        return label, *headline_cells, *other_cells, f"{model.fit_seconds:.1f}"

    def group_row(label: str, model: ModelResult) -> tuple[str, ...]:
        cells = [label]
        for card in model.groups.values():
            cells += [number(card.metrics[headline]), gain(card)]
        return tuple(cells)

    overall = ResultsTable(
        "Rankers on the test rows",
        ("Model", title, "95% interval", f"Over {baseline}", *map(metric_title, others), "Fit, s"),
        tuple(overall_row(label, model) for label, model in models.items()),
        " ".join(filter(None, (split_note(found), STAR, _position_note(found)))),
    )
    by_group = ResultsTable(
        f"{title} by user group",
        ("Model", *(head for name in GROUP_NAMES for head in (name.capitalize(), f"Over {baseline}"))),
        tuple(group_row(label, model) for label, model in models.items()),
        "Light, medium and heavy users each make a third of all clicks.",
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


def _position_note(found: ComparisonResults) -> str | None:
    if any("debiased_rr" in model.metrics for model in found.models.values()):
        return (
            "Top slots draw clicks whatever they hold, which flatters models that echo the order shown. "
            "Debiased RR takes that out, as 'auto' does when it chooses."
        )
    if "logged" not in found.models:
        return None
    return "'logged' is the order shown: top slots draw clicks whatever they hold, which flatters it."
