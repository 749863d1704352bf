"""Finding stray timestamps, such as 0 or the year 9999 among real ones.

One such row would otherwise move every split, retention window and "now". The rule looks only at the number
of rows in each year, so it gives the same answer however the log is cut into batches, and on any day.
"""

from collections import Counter
from collections.abc import Mapping

import polars as pl

from wearout.data.log import DAY

YEAR = 365 * DAY
STRAY_GAP_YEARS = 5
"""Times that are further apart than this, with no row between them, belong to different periods."""
_PLAUSIBLE_YEARS = range(1980 - 1970, 2060 - 1970)
_SMALLEST_SHARE = 0.01


def count_years(times: pl.Series) -> Counter[int]:
    """The number of rows in each year since 1970. The counts of several batches add up."""
    first, last = times.min(), times.max()
    if isinstance(first, int) and isinstance(last, int) and (first - 1) // YEAR == (last - 1) // YEAR:
        return Counter({(first - 1) // YEAR: len(times)})
    return Counter(dict(_years(times).value_counts().iter_rows()))


def stray_years(counts: Mapping[int, int]) -> list[int]:
    """The years whose rows are strays, given `count_years` of a whole log.

    The years fall into periods. The main period has the most rows, not counting placeholders at or before
    time 0 or from 2060 on, so a log of small made-up times is a main period too. Any other period is a stray
    if it holds under 1% of the rows, or lies wholly outside 1980 to 2060.
    """
    periods: list[list[int]] = []
    for year in sorted(counts):
        if not periods or year - periods[-1][-1] > STRAY_GAP_YEARS:
            periods.append([])
        periods[-1].append(year)

    def rows(years: list[int]) -> int:
        return sum(counts[year] for year in years)

    def weight(period: list[int]) -> tuple[int, bool, int]:
        real_rows = rows([year for year in period if 0 <= year < _PLAUSIBLE_YEARS.stop])
        return real_rows, is_plausible(period), rows(period)

    def is_plausible(period: list[int]) -> bool:
        return any(year in _PLAUSIBLE_YEARS for year in period)

    fewest_rows = _SMALLEST_SHARE * sum(counts.values())
    others = sorted(periods, key=weight)[:-1]
    return [
        year for period in others if rows(period) < fewest_rows or not is_plausible(period) for year in period
    ]


def in_years(times: pl.Series, years: list[int]) -> pl.Series:
    """Which times lie in the given years."""
    return _years(times).is_in(years)


def _years(times: pl.Series) -> pl.Series:
    """Time 0 counts as the year before 1970, which parts that placeholder from small made-up times."""
    return (times - 1) // YEAR
