"""What a comparison found: the contents of `results.json`."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import pydantic_core

from wearout.metrics.intervals import Estimate

_TITLES = {
    "list_auc": "List AUC",
    "log_loss": "Log loss",
    "debiased_rr": "Debiased RR",
    "item_auc": "Item AUC",
}

BaselineRole = Literal["production", "stand-in"]
NO_FORECAST = Estimate(math.nan)


def results_json(results: Any) -> str:
    """A dataclass as indented JSON, with null for NaN."""
    return pydantic_core.to_json(asdict(results), indent=1, inf_nan_mode="null").decode() + "\n"


def metric_title(name: str) -> str:
    return _TITLES.get(name, name.upper())


@dataclass(frozen=True)
class Gain:
    """One model's metric less another's, on the same rows, with users as the unit."""

    difference: Estimate
    relative: float | None
    """The difference as a share of the other model's value."""
    p_value: float | None
    """The p-value of the paired t-test over users, on the means over the seeds."""
    seed_p_value: float | None = None
    """The p-value of Welch's t-test over the seeds. None with one seed, or if no seed changes a model."""

    @property
    def is_clear(self) -> bool:
        """Whether neither another sample of users nor other seeds would explain it, at the 5% level."""
        low, high = self.difference.low, self.difference.high
        return low is not None and high is not None and (low > 0 or high < 0) and not self.within_seed_noise

    @property
    def within_seed_noise(self) -> bool:
        return self.seed_p_value is not None and self.seed_p_value >= 0.05


@dataclass(frozen=True)
class Scorecard:
    """One model's metrics on one set of users. A metric that the rows cannot give is None."""

    metrics: dict[str, float | None]
    intervals: dict[str, tuple[float, float] | None]
    """95% intervals over users."""
    seed_intervals: dict[str, tuple[float, float] | None]
    """95% intervals of the mean over the seeds; None with one seed."""
    gains: dict[str, dict[str, Gain]]
    """By the other model's name, then by metric."""


@dataclass(frozen=True)
class ModelResult(Scorecard):
    """The scorecard for all users, averaged over the seeds."""

    groups: dict[str, Scorecard]
    """The scorecards of light, medium and heavy users."""
    fit_seconds: float
    epochs: float | None
    """The mean number of epochs. This and the next two fields are None, except for networks."""
    epoch_seconds: float | None
    """The median time of an epoch, without its validation."""
    peak_memory: int | None
    """The training process's peak memory, in bytes."""
    seeds: list[dict[str, float | None]]
    """Each seed's metrics."""
    model: str
    """The ranker's name; for `auto`, the one that it chose."""
    settings: dict[str, Any]
    expected_change: Estimate = NO_FORECAST
    """The change in clicks from ordering the test slates by this model and not by the baseline."""


@dataclass(frozen=True)
class CalibrationBin:
    """Some rows with similar predictions, and their predicted and observed click rates."""

    rows: int
    predicted: float
    observed: float


@dataclass(frozen=True)
class Targeting:
    """How well the leading model tells whom to send to, on a surface that shows one item at a time."""

    auc: Estimate
    user_rate_auc: Estimate
    """The AUC of the user's own earlier click rate, which needs no model."""
    over_predicted: Estimate | None
    """Clicks over predicted clicks. None if the model gives no probabilities."""
    calibration: tuple[CalibrationBin, ...]


@dataclass(frozen=True)
class SurfaceResult:
    """The leading model against the baseline, on one surface's test rows."""

    rows: int
    clicks: int
    expected_change: Estimate
    """It has no value where slates hold one item."""
    metric: str
    """`debiased_rr`; `mrr` without positions; `item_auc` where slates hold one item."""
    values: dict[str, float | None]
    """Each model's value of `metric`."""
    gain: Gain | None
    """The leading model's gain in `metric`."""
    targeting: Targeting | None


@dataclass(frozen=True)
class SplitSummary:
    name: str
    train_rows: int
    validation_rows: int
    test_rows: int
    test_clicks: int
    test_users: int
    test_lists: int | None
    """The number of slates; None if the metrics are not computed within slates."""
    lists_skipped: dict[str, int]
    """Slates left out of `mrr` (and MAP, NDCG, HR) for having no click, and of `list_auc` for one outcome."""
    negatives: str
    """What a click is ranked against."""
    caveat: str | None
    core: int | None = None
    """The k of the k-core that was split."""
    seeds: tuple[int, ...] = (0,)


@dataclass(frozen=True)
class ResultsTable:
    """Ready to print: every cell is plain text."""

    title: str
    header: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    note: str = ""
    bold: tuple[tuple[int, int], ...] = ()
    """The (row, column) of each cell to print in bold. `underlined` has the same form."""
    underlined: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class ComparisonResults:
    models: dict[str, ModelResult]
    headline: str
    """The main ranking metric: `mrr`, or `item_auc` where slates hold one item."""
    baseline: str
    """The model that gains are stated against."""
    conclusion: str
    """The result in plain words."""
    split: SplitSummary
    chosen: str | None = None
    """The model that validation data picked, if one was picked."""
    tables: tuple[ResultsTable, ...] = ()
    """The metrics, the user groups, and any of the papers' tables."""
    notes: tuple[str, ...] = ()
    importance: dict[str, float] = field(default_factory=dict)
    """Each feature's share of how much the chosen trees' scores move when one is shuffled, largest first."""
    fatigue_gain: Gain | None = None
    """The chosen trees against the same without their fatigue features, in the headline metric."""
    challenger: str | None = None
    """The model that the others are baselines for: the chosen one, else `frec`, else the last one named."""
    best_baselines: dict[str, str] = field(default_factory=dict)
    """By metric, the best of the others. The challenger's `gains` hold its tests against them."""
    failures: dict[str, str] = field(default_factory=dict)
    """Why each model that is missing from `models` failed."""
    baseline_role: BaselineRole | None = None
    """What the baseline is. None in the papers' protocols, which leave the next fields empty."""
    leader: str | None = None
    """The model that the conclusion is about: the chosen one, else the best on the test rows."""
    expected_change: Estimate = NO_FORECAST
    """The leader's change in clicks over the baseline, from reordering what was shown; 0.1 means 10% more."""
    covers: str = ""
    """What `expected_change` covers, or why it has no value."""
    beats_baseline: bool = False
    """Whether the leader is clearly ahead: in clicks or, without a forecast, in the `headline` metric."""
    surfaces: dict[str, SurfaceResult] = field(default_factory=dict)
    """The largest surfaces, by name. A log without that column has one, named `all`."""

    @property
    def has_forecast(self) -> bool:
        """Whether the models have an expected change in clicks."""
        return not math.isnan(self.models[self.baseline].expected_change.value)

    def to_json(self) -> str:
        return results_json(self)
