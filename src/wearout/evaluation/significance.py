"""Intervals and tests. Two things vary: which users were sampled, and which seed trained the model."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import stdtr, stdtrit

from wearout.evaluation.evaluators import Marks
from wearout.evaluation.results import Gain, Scorecard
from wearout.metrics.users import UserSums, estimates

Runs = Sequence[Marks]
"""One model's marks with each seed."""
Measured = Mapping[str, Sequence[UserSums]]
"""The same by metric, then by seed."""


def seed_interval(runs: Sequence[UserSums]) -> tuple[float, float] | None:
    """Student's 95% interval of the mean over the seeds."""
    if (spread := _spread(runs)) is None:
        return None
    mean, variance = spread
    half = float(stdtrit(len(runs) - 1, 0.975) * np.sqrt(variance))
    return mean - half, mean + half


def seed_p_value(ours: Sequence[UserSums], theirs: Sequence[UserSums]) -> float | None:
    """Of Welch's two-sided t-test over the seeds. None with one seed, or if no seed changes either model."""
    first, second = _spread(ours), _spread(theirs)
    if first is None or second is None or not (variance := first[1] + second[1]):
        return None
    freedom = variance**2 / (first[1] ** 2 / (len(ours) - 1) + second[1] ** 2 / (len(theirs) - 1))
    return float(2 * stdtr(freedom, -abs(first[0] - second[0]) / np.sqrt(variance)))


def gains(ours: Measured, theirs: Measured) -> dict[str, Gain]:
    """In each metric that two models have on the same rows."""
    bases = {metric: UserSums.mean(theirs[metric]) for metric in ours if metric in theirs}
    differences = {metric: UserSums.mean(ours[metric]) - base for metric, base in bases.items()}
    found = {}
    for metric, change in estimates(differences).items():
        base = bases[metric].value
        relative = change.value / base if change.value is not None and base else None
        p_values = differences[metric].p_value(), seed_p_value(ours[metric], theirs[metric])
        found[metric] = Gain(change, relative, *p_values)
    return found


def scorecards(marks: Mapping[str, Runs], rivals: Sequence[str]) -> dict[str, Scorecard]:
    """Each model's means over its seeds, and its gains over each of the `rivals`."""
    measured = {
        label: {m: [run[m] for run in runs] for m in runs[0] if all(m in run for run in runs)}
        for label, runs in marks.items()
    }
    cards = {}
    for label, own in measured.items():
        means = estimates({metric: UserSums.mean(runs) for metric, runs in own.items()})
        cards[label] = Scorecard(
            metrics={metric: mean.value for metric, mean in means.items()},
            intervals={
                m: None if e.low is None or e.high is None else (e.low, e.high) for m, e in means.items()
            },
            seed_intervals={metric: seed_interval(runs) for metric, runs in own.items()},
            gains={rival: gains(own, measured[rival]) for rival in rivals if rival != label},
        )
    return cards


def _spread(runs: Sequence[UserSums]) -> tuple[float, float] | None:
    """The mean over the seeds, and the variance of that mean."""
    values = np.array([run.value for run in runs], float)
    if len(values) < 2 or np.isnan(values).any():
        return None
    # Measured from the first value, so that equal values give exactly 0.
    return float(values.mean()), float((values - values[0]).var(ddof=1) / len(values))
