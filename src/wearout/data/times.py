"""What a single time means: an epoch number, a datetime or text, as microseconds since 1970 in UTC.

The standard library does the parsing. This module adds the epoch's unit, which it tells from a number's
size, and the order of day, month and year, which it refuses to guess.
"""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import lru_cache
from zoneinfo import ZoneInfo

from wearout.data.scalars import is_null_measure
from wearout.errors import InputError

EPOCH_UNITS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1, "days": 86_400 * 10**9}
"""Each unit in nanoseconds."""
EPOCH_LIMITS = (10**11, 10**14, 10**17)
"""The sizes from which a number counts ms, us and ns. This is right for any time from 1974 to 5000."""
TIME_LIMIT = 253_402_400_000_000_000
"""Just past the end of the year 9999."""
SPREADSHEET_EPOCH, SPREADSHEET_LIMIT = datetime(1899, 12, 30), 2_958_466
"""Spreadsheets count days from this date, and stop short of this number."""
LONGEST_TEXT = 100

# Both `re` and Polars use the next five patterns, so they have no lookaround.
NUMBER = r"^-?[0-9]+([.,][0-9]+)?([eE]\+?[0-9]+)?$"
YEAR = r"^(18|19|20)[0-9]{2}(\.0)?$"
COMPACT = (
    r"^((?:19|20)[0-9]{2}(?:0[1-9]|1[0-2])[0-3][0-9])"
    r"(?:([0-2][0-9])([0-5][0-9])(?:([0-5][0-9])([0-9]{3})?)?)?(?:\.0)?$"
)
"""20240314, perhaps followed by hour and minute, second and millisecond."""
NUMERIC_DATE = r"^(?:[A-Za-z]+\.?,? )?([0-9]{1,2})([-/. ]) ?([0-9]{1,2})[-/. ] ?([0-9]{4}|[0-9]{2})"
"""A date that does not start with a full year, and so has no certain order."""
CLOCK = (
    r"^(?P<date>.*?[0-9].*?(?:[\sTt_]|[0-9]{4}:))(?P<hour>[0-9]{1,2})[:.](?P<minute>[0-5][0-9])"
    r"(?:[:.](?P<second>[0-5][0-9]|60)(?:[.,](?P<fraction>[0-9]+))?)?(?P<rest>[^0-9:.].*)?$"
)

_AFTER_CLOCK = re.compile(
    r"""(?ix) \s* (?: (?P<half>[ap]) \.?m\b\.? )? \s* (?P<utc>z|utc|gmt)?
    (?: (?P<sign>[-+]) (?P<hours>[01]?[0-9]) (?: :?(?P<minutes>[0-5][0-9]) )? (?:\ [a-z]{3,4})? )?
    \s* (?: \[? (?P<zone>[a-z]+/[\w/+-]+|utc) \]? | (?P<remark>\(.*\)) )? (?P<year>\ ?[0-9]{4})?"""
)
_HOUR_ALONE = re.compile(r"(?i)((?:[0-9]{4}|[-/.][0-9]{1,2}),?\s(?:at )?[0-9]{1,2})(\s?[ap]\.?m\b.*)?$")
_FILLER_WORD = re.compile("(mon|tue|wed|thu|fri|sat|sun).*|st|nd|rd|th|at|t")
_CERTAIN_DATES = ("%Y %m %d", "%Y%m%d", "%Y %b %d", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y")
_ORDERED_DATES = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y"), "ymd": ("%y %m %d",)}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class AmbiguousDateError(ValueError):
    """Dates could be read in more than one order. The message completes a sentence about one of them."""


@dataclass(frozen=True)
class TimeFormat:
    """How to read times that do not describe themselves fully.

    Attributes:
        zone: The zone of times that name none.
        pattern: A strftime pattern, if the user gave one. Times that do not fit it are read without it.
        unit: A key of `EPOCH_UNITS`, or `spreadsheet`. By default a number's size implies its unit.
        date_order: `dmy`, `mdy` or `ymd`, if the pattern or the whole column has settled it.
        bare_years: Whether a number such as 1999 is a year, as it is in `published`.
    """

    zone: str = "UTC"
    pattern: str | None = None
    unit: str | None = None
    date_order: str | None = None
    bare_years: bool = False

    @classmethod
    def of(cls, zone: str, time_format: str | None) -> "TimeFormat":
        """From `--timezone` and `--time-format`. Raises `InputError` if either cannot be used."""
        try:
            _zone_named(zone)
        except ValueError:
            raise InputError(f"--timezone {zone} is unknown. Name a zone such as Europe/Paris.") from None
        if time_format is None or time_format in ("spreadsheet", *EPOCH_UNITS):
            return cls(zone, unit=time_format)
        if "%" not in time_format:
            raise InputError(
                "--time-format takes a pattern such as '%d/%m/%Y %H:%M', or s, ms, us, ns, days or "
                f"spreadsheet, not '{time_format}'."
            )
        order = "".join(re.findall("%-?([dmyY])", time_format)).lower()
        # Parsers of patterns skip a zone's name, so such times are read without the pattern.
        pattern = None if "%Z" in time_format else time_format
        return cls(zone, pattern, date_order=order if order in _ORDERED_DATES else None)

    def for_column(self, name: str) -> "TimeFormat":
        return replace(self, bare_years=True) if name == "published" else self


def parse_time(value: object, time_format: TimeFormat) -> int | None:
    """Microseconds since 1970, or None for a missing time. Raises ValueError for an unreadable one."""
    try:
        if isinstance(value, date):
            return _microseconds(datetime.fromisoformat(value.isoformat()), time_format.zone)
        if isinstance(value, str | int | float | Decimal) and len(text := str(value).strip()) <= LONGEST_TEXT:
            if re.match(NUMBER, text) and not time_format.pattern:
                return _from_number(text, time_format)
            return None if is_null_measure(text) else _from_text(text, time_format)
    except AmbiguousDateError as error:
        raise ValueError(f"{value!r} {error}") from None
    except (ValueError, OverflowError):
        pass
    if value is None:
        return None
    raise ValueError(
        f"{value!r} is not a time. Give ISO 8601, or a number of s, ms, us or ns since 1970, "
        "or describe it with --time-format"
    )


def date_order(dates: Iterable[str]) -> str:
    """The one order that fits some `NUMERIC_DATE`s. Raises `AmbiguousDateError` if they leave it open."""
    parts = [found.groups() for text in dates if (found := re.match(NUMERIC_DATE, text))]
    firsts, marks, middles, lasts = zip(*parts, strict=True)
    # In a log, days vary more than years. With dashes, a short year usually comes first.
    if max(map(int, lasts)) <= 31 and (len(set(lasts)) > len(set(firsts)) or "-" in marks):
        raise AmbiguousDateError(
            "could start or end with the year. Give --time-format '%y/%m/%d', '%d/%m/%y' or '%m/%d/%y'"
        )
    pairs = [(int(first), int(middle)) for first, middle in zip(firsts, middles, strict=True)]
    day_first = any(middle <= 12 < first <= 31 for first, middle in pairs)
    month_first = any(first <= 12 < middle <= 31 for first, middle in pairs)
    if day_first != month_first:
        return "dmy" if day_first else "mdy"
    if not month_first and (set(marks) == {"."} or all(first == middle for first, middle in pairs)):
        return "dmy"  # Dates with dots start with the day wherever they are used.
    mark = min(marks)
    raise AmbiguousDateError(
        f"could start with the day or the month{', and the column has both' if day_first else ''}. "
        f"Give --time-format '%d{mark}%m{mark}%Y' or '%m{mark}%d{mark}%Y'"
    )


def _from_number(text: str, time_format: TimeFormat) -> int:
    if time_format.bare_years and re.match(YEAR, text):
        return _microseconds(datetime(int(text[:4]), 1, 1), time_format.zone)
    if time_format.unit not in EPOCH_UNITS and (compact := re.match(COMPACT, text)):
        return _microseconds(
            datetime.fromisoformat("{}T{}{}{}.{}".format(*compact.groups("00"))), time_format.zone
        )
    number = int(text) if text.lstrip("-").isdigit() else float(text.replace(",", "."))
    if time_format.unit == "spreadsheet" and 0 <= number < SPREADSHEET_LIMIT:
        moment = SPREADSHEET_EPOCH + timedelta(milliseconds=round(number * 86_400_000))
        return _microseconds(moment, time_format.zone)
    whole = math.floor(number)
    implied = [*EPOCH_UNITS.values()][sum(abs(whole) >= limit for limit in EPOCH_LIMITS)]
    nanoseconds = EPOCH_UNITS.get(time_format.unit or "", implied)
    time = whole * nanoseconds // 1000 + round((number - whole) * (nanoseconds / 1000))
    if abs(whole) >= 2**63 or abs(time) > TIME_LIMIT:
        raise OverflowError
    return time


def _from_text(text: str, time_format: TimeFormat) -> int:
    if time_format.pattern:
        pattern = time_format.pattern.replace("%.f", ".%f")
        with suppress(ValueError, re.error):
            moment = datetime.strptime(text, pattern)
            # strptime lets each part be one digit short, and so would find a date in an epoch number.
            if not text.isdigit() or moment.strftime(pattern).lstrip("0") == text.lstrip("0"):
                return _microseconds(moment, time_format.zone)
        if re.match(NUMBER, text):
            return _from_number(text, time_format)
    if text[13:14] != ".":  # In ISO 8601, 15.30 would be a fraction and not half past three.
        with suppress(ValueError):
            return _microseconds(datetime.fromisoformat(text), time_format.zone)
    clock = re.match(CLOCK, text) or re.match(CLOCK, _HOUR_ALONE.sub(r"\1:00\2", text))
    if clock is None:
        return _microseconds(_midnight(text, time_format.date_order), time_format.zone)
    after = _AFTER_CLOCK.fullmatch(clock["rest"] or "")
    hour = int(clock["hour"])
    if (
        after is None
        or (after["half"] and hour > 12)
        or (after["remark"] and not (after["utc"] or after["sign"]))
    ):
        raise ValueError
    moment = _midnight(f"{clock['date']} {after['year'] or ''}", time_format.date_order).replace(
        hour=hour % 12 + 12 * (after["half"].lower() == "p") if after["half"] else hour,
        minute=int(clock["minute"]),
        microsecond=int((clock["fraction"] or "")[:6].ljust(6, "0")),
    )
    moment += timedelta(seconds=int(clock["second"] or 0))  # A leap second is the 60th.
    if after["sign"] or after["utc"]:
        offset = timedelta(hours=int(after["hours"] or 0), minutes=int(after["minutes"] or 0))
        moment = moment.replace(tzinfo=timezone(-offset if after["sign"] == "-" else offset))
    return _microseconds(moment, after["zone"] or time_format.zone)


@lru_cache(4096)
def _midnight(text: str, order: str | None) -> datetime:
    """The start of a date, in any punctuation, with or without a weekday."""
    if order is None and re.match(NUMERIC_DATE, text):
        order = date_order([text])
    words = [word for word in re.findall("[0-9]+|[a-z]+", text.lower()) if not _FILLER_WORD.fullmatch(word)]
    plain = " ".join(word if word.isdigit() else word[:3] for word in words)
    for pattern in (*_CERTAIN_DATES, *_ORDERED_DATES.get(order or "", ())):
        if pattern != "%Y%m%d" or len(plain) == 8:
            with suppress(ValueError):
                return datetime.strptime(plain, pattern)
    raise ValueError


def _microseconds(moment: datetime, zone: str) -> int:
    """A local time that occurs twice is the earlier one. One that the clocks skipped is refused."""
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=_zone_named(zone), fold=0)
        if zone != "UTC" and moment.replace(fold=1).timestamp() < moment.timestamp():
            raise ValueError
    return (moment - _EPOCH) // timedelta(microseconds=1)


def _zone_named(name: str) -> tzinfo:
    try:
        return UTC if name.upper() == "UTC" else ZoneInfo(name)
    except (KeyError, OSError):
        raise ValueError(name) from None
