"""Formats numbers, intervals, durations and names for the report and the terminal."""

import math
from collections.abc import Callable, Sequence

from wearout.metrics.intervals import Estimate

MINUS = "\N{MINUS SIGN}"
UNKNOWN = "Unknown"


NumberFormat = Callable[[float, int], str]
"""A function that formats a number. Its second argument is how many extra decimal places to show."""


def percent(share: float, extra_digits: int = 0) -> str:
    size = abs(share) * 100
    if size < 0.005:
        return "0%"
    digits = 0 if size >= 9.95 else 1 if size >= 0.095 else 2
    return f"{MINUS * (share < 0)}{size:,.{digits + extra_digits}f}%"


def signed(share: float, extra_digits: int = 0) -> str:
    return "+" * (share * 100 >= 0.005) + percent(share, extra_digits)


def change(ratio: float, extra_digits: int = 0) -> str:
    """A ratio as a signed percentage: 0.8 is a change of -20%."""
    return signed(ratio - 1, extra_digits)


def number(value: float, extra_digits: int = 0) -> str:
    return (
        f"{value:,.{extra_digits}f}" if abs(value) >= 99.95 else f"{value:#.{3 + extra_digits}g}"
    ).replace("-", MINUS)


def roughly(value: float, extra_digits: int = 0) -> str:
    """A number rounded to two significant digits."""
    places = 1 + extra_digits - math.floor(math.log10(max(abs(value), 1)))
    return f"{round(value, places) + 0.0:,.10g}".replace("-", MINUS)


def counted(count: int | str, noun: str) -> str:
    """A number, or a bin's label such as "6-7", before its noun."""
    label = count if isinstance(count, str) else f"{count:,}"
    return f"{label} {noun}{'' if label == '1' else 's'}"


def interval(estimate: Estimate, formatter: NumberFormat = percent) -> str:
    if estimate.low is None or estimate.high is None:
        return "too few users for an interval"
    extra_digits = _digits_to_add(estimate, formatter)
    return f"{formatter(estimate.low, extra_digits)} to {formatter(estimate.high, extra_digits)}"


def with_interval(estimate: Estimate | None, formatter: NumberFormat = percent) -> str:
    if estimate is None or math.isnan(estimate.value):
        return "\N{EN DASH}"
    value = formatter(estimate.value, _digits_to_add(estimate, formatter))
    return value if estimate.low is None else f"{value} ({interval(estimate, formatter)})"


def _digits_to_add(estimate: Estimate, formatter: NumberFormat) -> int:
    """How many extra digits, up to two, make the ends of an interval print differently."""
    low, high = estimate.low or 0, estimate.high or 0
    return next(
        (
            extra_digits
            for extra_digits in range(3)
            if formatter(low, extra_digits) != formatter(high, extra_digits)
        ),
        0,
    )


def listed(names: Sequence[str], conjunction: str = "and") -> str:
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}" if len(names) > 1 else "".join(names)


def capitalized(text: str) -> str:
    """Unlike `str.capitalize`, this leaves the other letters, which may be a name's, as they are."""
    return text[:1].upper() + text[1:]


def uncapitalized(text: str) -> str:
    return text[:1].lower() + text[1:]


def short(name: str) -> str:
    """A name from the log, cut to fit a page. Its end stays, since paths and long ids often differ there."""
    return name if len(name) <= 60 else f"{name[:35]}\N{HORIZONTAL ELLIPSIS}{name[-24:]}"


def quoted(name: str) -> str:
    return f"'{short(name)}'"


def sample_size(rows: int, users: int) -> str:
    return f"{counted(rows, 'row')}, {counted(users, 'user')}"


def needs(columns: Sequence[str]) -> str:
    return "needs " + listed([f"{'an' if name[0] in 'aeio' else 'a'} '{name}' column" for name in columns])


def period(minutes: int) -> str:
    for size, unit in ((1440, "day"), (60, "hour")):
        if minutes % size == 0:
            return counted(minutes // size, unit)
    return counted(minutes, "minute")


def outlier_warning(users: int, rows: int) -> str:
    return (
        f"Left out: {counted(users, 'user')} with {counted(rows, 'row')}, so busy that they would decide "
        "the result alone. They may be bots or a shared guest id."
    )
