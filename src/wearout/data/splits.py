"""Cutting a log into training, validation and test rows. No cut passes through a slate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from wearout.data.log import DAY, NEVER, Log, run_offsets
from wearout.errors import InputError

TRAIN, VALIDATION, TEST, UNUSED = range(4)

Fractions = tuple[float, float, float]


@dataclass(frozen=True, eq=False)
class Split:
    name: str
    parts: np.ndarray
    """int8 for each row of the log: `TRAIN`, `VALIDATION`, `TEST` or `UNUSED`."""
    caveat: str | None = None
    recut: Callable[[Log], np.ndarray] | None = None
    """Where each user has a cut of their own: the `parts` of any other whole users."""


def split_log(log: Log, name: str = "time", fractions: Sequence[float] | None = None) -> Split:
    """Split by one of `SPLITS`. `fractions` are the three parts' shares of the rows, in any unit."""
    if name not in SPLITS:
        raise InputError(f"There is no split named '{name}'. The splits are: {', '.join(SPLITS)}.")
    cut, default, by_user = SPLITS[name]
    if fractions is not None and default is None:
        raise InputError(
            f"The '{name}' split takes no fractions. Leave them out, or split by 'time' or 'per-user'."
        )
    if not log.shown.any():
        raise InputError("The log has no impressions to split.")
    shares = [] if default is None else [_shares(default if fractions is None else fractions)]
    parts = cut(log, *shares)
    for part, purpose in ((TRAIN, "train"), (TEST, "test")):
        if not (log.shown & (parts == part)).any():
            raise InputError(
                f"The '{name}' split leaves no rows to {purpose} on: the log is too short for it. "
                "Use more of the log, or another --split."
            )
    caveat = "Users are cut at different times, so one user's future helps to train another's past."
    return Split(name, parts, caveat, lambda others: cut(others, *shares)) if by_user else Split(name, parts)


def newest_rows(log: Log, share: float) -> np.ndarray:
    """A mask of about the newest `share` of the rows. The oldest impression is never among them."""
    return log.time >= _cuts(log.time[log.shown], [1 - share])[0]


def _shares(fractions: Sequence[float]) -> np.ndarray:
    shares = np.array(fractions, float)
    if shares.shape != (3,) or not np.isfinite(shares).all() or shares[1] < 0 or min(shares[::2]) <= 0:
        raise InputError(
            "Fractions are the shares for training, validation and test, as in 0.7,0.1,0.2; "
            f"not {tuple(fractions)}."
        )
    return np.cumsum(shares)[:2] / shares.sum()


def _cuts(times: np.ndarray, shares: Sequence[float] | np.ndarray) -> np.ndarray:
    """For each share, the time before which that share of `times` lies, kept after the earliest of them."""
    if not len(times):
        return np.full(len(shares), NEVER)
    places = np.minimum(np.round(np.multiply(shares, len(times))).astype(np.int64), len(times) - 1)
    return np.maximum(np.partition(times, places)[places], times.min() + 1)


def _parts(time: np.ndarray, *cuts: np.ndarray) -> np.ndarray:
    """How many of the ascending cuts each time has reached."""
    parts = np.zeros(len(time), np.int8)
    for cut in cuts:
        parts += time >= cut
    return parts


def _by_time(log: Log, shares: np.ndarray) -> np.ndarray:
    return _parts(log.time, *_cuts(log.time[log.shown], shares))


def _last_week(log: Log) -> np.ndarray:
    times = log.time[log.shown]
    test = times.max() - 7 * DAY + 1
    return _parts(log.time, min(_cuts(times[times < test], [7 / 8])[0], test), test)


def _per_user(log: Log, shares: np.ndarray) -> np.ndarray:
    users, times = log.user.codes[log.shown], log.time[log.shown]
    offsets = run_offsets(users)
    starts, sizes = offsets[:-1], np.diff(offsets)
    cuts = np.full((2, len(log.user.vocabulary)), NEVER)
    for cut, share in zip(cuts, shares, strict=True):
        places = np.floor(sizes * share + 1e-9).astype(np.int64)
        cut[users[starts]] = np.maximum(times[starts + np.minimum(places, sizes - 1)], times[starts] + 1)
    return _parts(log.time, *cuts[:, log.user.codes])


def _leave_one_out(log: Log) -> np.ndarray:
    slates = log.slate_offsets()
    slate_of = np.repeat(np.arange(len(slates) - 1), np.diff(slates))
    clicks = np.flatnonzero(log.clicked & log.shown)
    parts = np.full(len(log), TRAIN, np.int8)
    for part, later in ((TEST, UNUSED), (VALIDATION, VALIDATION)):
        last = clicks[run_offsets(log.user.codes[clicks])[1:] - 1]
        cut = np.full(len(log.user.vocabulary), NEVER)
        cut[log.user.codes[last]] = log.time[last]
        parts[(parts == TRAIN) & (log.time >= cut[log.user.codes])] = later
        parts[np.isin(slate_of, slate_of[last])] = part
        clicks = clicks[parts[clicks] == TRAIN]
    return parts


SPLITS: dict[str, tuple[Callable[..., np.ndarray], Fractions | None, bool]] = {
    # How to cut, the default fractions if it takes any, and whether each user has a cut of their own.
    "time": (_by_time, (7, 1, 2), False),
    "last-week": (_last_week, None, False),
    "leave-one-out": (_leave_one_out, None, True),
    "per-user": (_per_user, (8, 1, 1), True),
}
