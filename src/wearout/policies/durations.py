"""Reading and writing lengths of time as a policy file spells them, such as "10m" or "1d12h"."""

import re
from datetime import timedelta

_UNITS = {
    "w": timedelta(weeks=1),
    "d": timedelta(days=1),
    "h": timedelta(hours=1),
    "m": timedelta(minutes=1),
    "s": timedelta(seconds=1),
}
# Units are in lower case only, because "1M" might mean a month.
_PART = r"([0-9]{1,12}(?:\.[0-9]{1,12})?) *(weeks?|days?|hours?|minutes?|min|seconds?|[wdhms]) *"


def parse_duration(value: object, longest: timedelta) -> timedelta:
    """A positive length of time, from its text or from a `timedelta`.

    Raises:
        ValueError: If it is neither, or is not over zero and at most `longest`.
    """
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str) and len(value) < 100 and re.fullmatch(f" *({_PART})+", value):
        parts = re.findall(_PART, value)
        seconds = sum(float(count) * _UNITS[unit[0]].total_seconds() for count, unit in parts)
    else:
        raise ValueError('must be a number with a unit (s, m, h, d or w), in quotes, such as "7d"')
    if not 1e-6 <= seconds <= longest.total_seconds():
        raise ValueError(f"must be over zero and at most {longest.days:,} days")
    return value if isinstance(value, timedelta) else timedelta(seconds=seconds)


def duration_text(duration: timedelta) -> str:
    """The duration in the largest unit, up to days, of which it is a whole number."""
    for unit in "dhms":
        if not duration % _UNITS[unit]:
            return f"{duration // _UNITS[unit]}{unit}"
    return f"{duration.total_seconds():.6f}".rstrip("0") + "s"


def period_in_words(duration: timedelta) -> str:
    """The duration as it follows "per": "day", "28 days" or "30 minutes"."""
    text = duration_text(duration)
    unit = {"d": "day", "h": "hour", "m": "minute", "s": "second"}[text[-1]]
    return unit if text[:-1] == "1" else f"{text[:-1]} {unit}s"


def microseconds(duration: timedelta) -> int:
    return duration // timedelta(microseconds=1)
