"""Each model's intervals, and tests between models, over the sampled users and over the training seeds."""

from collections.abc import Mapping, Sequence

import numpy as np

from wearout.evaluation.evaluators import Metrics
from wearout.evaluation.results import Gain, Scorecard
from wearout.metrics.intervals import t_quantile, t_test
from wearout.metrics.users import UserSums

Runs = Sequence[Metrics]
"""One model's metrics with each seed."""
RunsByMetric = Mapping[str, Sequence[UserSums]]
"""The same, by metric and then by seed."""


def seed_interval(runs: Sequence[UserSums]) -> tuple[float, float] | None:
    """Student's 95% interval of the mean over the seeds. None with one seed."""
    if (summary := _mean_and_variance(runs)) is None:
        return None
    mean, variance = summary
    margin = t_quantile(len(runs) - 1) * variance**0.5
    return mean - margin, mean + margin


def seed_p_value(ours: Sequence[UserSums], theirs: Sequence[UserSums]) -> float | None:
    """The p-value of Welch's t-test over the seeds. None with one seed, or if no seed changes a model."""
    first, second = _mean_and_variance(ours), _mean_and_variance(theirs)
    if first is None or second is None:
        return None
    (our_mean, our_variance), (their_mean, their_variance) = first, second
    variance = our_variance + their_variance
    if not variance:
        return None
    freedom = variance**2 / (our_variance**2 / (len(ours) - 1) + their_variance**2 / (len(theirs) - 1))
    return t_test(our_mean - their_mean, variance, freedom)


def gains(ours: RunsByMetric, theirs: RunsByMetric) -> dict[str, Gain]:
    """One model's gain over another, in each metric that both have on the same rows."""
    by_metric = {}
    for metric, runs in ours.items():
        if metric not in theirs:
            continue
        base = UserSums.mean(theirs[metric])
        difference = UserSums.mean(runs) - base
        relative = difference.value / base.value if difference.value is not None and base.value else None
        by_metric[metric] = Gain(
            difference.estimate(), relative, difference.p_value(), seed_p_value(runs, theirs[metric])
        )
    return by_metric


def scorecards(metrics: Mapping[str, Runs], rivals: Sequence[str]) -> dict[str, Scorecard]:
    """Each model's means over its seeds, and its gains over each of the `rivals`."""
    by_model = {label: _by_metric(runs) for label, runs in metrics.items()}
    cards = {}
    for label, own in by_model.items():
        means = {metric: UserSums.mean(runs) for metric, runs in own.items()}
        cards[label] = Scorecard(
            metrics={metric: mean.value for metric, mean in means.items()},
            intervals={metric: _user_interval(mean) for metric, mean in means.items()},
            seed_intervals={metric: seed_interval(runs) for metric, runs in own.items()},
            gains={rival: gains(own, by_model[rival]) for rival in rivals if rival != label},
        )
    return cards


def _by_metric(runs: Runs) -> RunsByMetric:
    shared = [metric for metric in runs[0] if all(metric in run for run in runs)]
    return {metric: [run[metric] for run in runs] for metric in shared}


def _user_interval(sums: UserSums) -> tuple[float, float] | None:
    estimate = sums.estimate(lowest=0)
    return None if estimate.low is None or estimate.high is None else (estimate.low, estimate.high)


def _mean_and_variance(runs: Sequence[UserSums]) -> tuple[float, float] | None:
    """The mean over the seeds, and the variance of that mean."""
    values = np.array([run.value for run in runs], float)
    if len(values) < 2 or np.isnan(values).any():
        return None
    # Subtracting the first value makes the variance of equal values exactly 0.
    return float(values.mean()), float((values - values[0]).var(ddof=1) / len(values))
