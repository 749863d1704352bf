"""Converting a raw column of times to microseconds since 1970, with null where a value is unreadable.

Polars converts datetimes, epoch numbers, ISO 8601 and the user's pattern. Any other text goes to
`data.times.parse_time`, which defines what a time means.
"""

import re
from dataclasses import replace
from functools import partial

import polars as pl

from wearout.data import times
from wearout.data.log import DAY, MINUTE
from wearout.data.times import EPOCH_LIMITS, EPOCH_UNITS, TIME_LIMIT, TimeFormat
from wearout.errors import InputError
from wearout.io.sources.table import POLARS_ERRORS
from wearout.io.values import (
    ROUNDED_BY_SPREADSHEET,
    ColumnScan,
    UnclearColumnError,
    as_text,
    cast_if_lossless,
    map_distinct,
    null_unless,
)

_YEAR_1000, _YEAR_1980, _YEAR_2100 = -354_285 * DAY, 3652 * DAY, 47_482 * DAY
_ISO = r"[0-9]{4}-[0-9-]{5}([ T])[0-9:]{8}(\.[0-9]+)?(Z|[-+][0-9:]+)?"
_DAY, _MONTH, _HOUR = "(0[1-9]|[12][0-9]|3[01])", "(0[1-9]|1[0-2])", "([01][0-9]|2[0-3])"
_DATE_DIGITS = (
    f"^[0-9]{{2}}{_MONTH}{_DAY}{_HOUR}([0-5][0-9][0-5][0-9])?$"
    f"|^(({_DAY}|[1-9]){_MONTH}|({_MONTH}|[1-9]){_DAY})20[0-9]{{2}}({_HOUR}[0-5][0-9][0-5][0-9])?$"
)
"""Such as 24031415 or 14032024150926, perhaps without a leading zero."""
_SERIAL_DAY = r"^(3[6-9]|4[0-9]|5[0-4])[0-9]{3}([.,][0-9]+)?$"
"""A spreadsheet's day from 1998 to 2050."""
_DAY_NAME = r"(?i:(^|[\W_])(days?|date|dt)($|[\W_]))|^day[A-Z]|[a-z]Day"
_DAY_NUMBER = r"^-?[12]?[0-9]{1,4}([.,][0-9]+)?$"
"""In a column with such a name, numbers this small count days: from a study's start, or from 1970."""
_POSITIVE = r"^[1-9][0-9.,]*$"
_NOT_EPOCH = r"^[1-9]([0-9]{0,7}|[0-9]{10,11}|[0-9]{13,14}|[0-9]{16,17})([.,][0-9]+)?$"
"""A positive number with too few or too many digits to be a present-day epoch time in any unit."""


def parse_times(column: pl.Series, time_format: TimeFormat, scan: ColumnScan) -> pl.Series:
    """Int64 microseconds. Raises `UnclearColumnError` if the column could be read in more than one way."""
    if column.dtype in (pl.Datetime, pl.Date):
        return _from_datetimes(column, time_format.zone)
    if time_format.bare_years and scan.all_match(times.YEAR, column):
        return map_distinct(as_text(column), partial(times.parse_time, time_format=time_format), pl.Int64)
    time_format = replace(time_format, bare_years=False)
    if column.dtype.is_numeric() and not time_format.pattern:
        return _from_numbers(column, time_format, scan)
    text = as_text(column)
    parsed = pl.Series(dtype=pl.Int64).clear(len(text))
    for pattern, zone in _likely_patterns(text, time_format):
        parsed = parsed.fill_null(_from_pattern(text, pattern, zone))
        if parsed.count() == column.count():
            return parsed
        text = null_unless(text, parsed.is_null())

    # R writes an exact 1.7e+09 now and then. Only a whole column of such times has been rounded.
    rounded = text.str.contains(ROUNDED_BY_SPREADSHEET)
    if rounded.any() or scan.all_match(f"(?i){ROUNDED_BY_SPREADSHEET}", text):
        rows = rounded if rounded.any() else text.is_not_null()
        raise UnclearColumnError(rows, "is a time that a spreadsheet has rounded. Export the column as text")
    if (numeric := text.str.contains(times.NUMBER)).any():
        digits = null_unless(text, numeric).str.replace(",", ".")
        integers = cast_if_lossless(digits, pl.Int64)
        numbers = digits.cast(pl.Float64, strict=False) if integers is None else integers
        parsed = parsed.fill_null(_from_numbers(numbers, time_format, scan))
    return parsed.fill_null(_from_text(null_unless(text, ~numeric), time_format, scan))


def _likely_patterns(text: pl.Series, time_format: TimeFormat) -> list[tuple[str, str]]:
    """Patterns to try, each with its zone: the user's, or ISO 8601 as the first value spells it."""
    if time_format.pattern:
        return [(time_format.pattern.replace(".%f", "%.f"), time_format.zone)]
    if not (first := re.fullmatch(_ISO, str(text.drop_nulls().first()))):
        return []
    mark, fraction, offset = first.groups("")
    seconds, zone = f"%Y-%m-%d{mark}%H:%M:%S", "UTC" if offset else time_format.zone
    general = (seconds + "%.f" + ("%#z" if offset else ""), zone)
    if offset.strip("Z+:0") or len(fraction) not in (0, 4, 7, 10):
        return [general]
    # Polars is several times faster with a pattern of fixed width.
    return [(seconds + (f".%{len(fraction) - 1}f" if fraction else "") + offset, zone), general]


def _from_pattern(text: pl.Series, pattern: str, zone: str) -> pl.Series:
    padded = pattern
    if "%H" in pattern and "%M" not in pattern:  # Polars takes no hour without its minute.
        text, padded = text + " 00", pattern + " %M"
    try:
        parsed = _from_datetimes(
            text.str.to_datetime(padded, time_unit="us", strict=False, cache=False), zone
        )
    except POLARS_ERRORS as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"Cannot use --time-format '{pattern}': {cause}") from None
    return null_unless(parsed, parsed >= _YEAR_1000)  # Polars lets %Y take a year of two digits.


def _from_datetimes(column: pl.Series, zone: str) -> pl.Series:
    if column.dtype == pl.Date:
        column = column.cast(pl.Datetime("us"), strict=False)
    column = null_unless(column, column.dt.epoch("us").is_between(-TIME_LIMIT, TIME_LIMIT))
    if zone.upper() != "UTC" and getattr(column.dtype, "time_zone", None) is None:
        column = column.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
    return column.dt.epoch("us")


def _from_numbers(numbers: pl.Series, time_format: TimeFormat, scan: ColumnScan) -> pl.Series:
    if numbers.dtype == pl.Float32 and (rounded := numbers.abs() > 2**24).any():
        raise UnclearColumnError(rounded, "is a 32-bit float, which has lost minutes. Save times as integers")
    is_day = time_format.unit is None and any(re.search(_DAY_NAME, name) for _, name in scan.columns)
    if is_day and scan.all_match(_DAY_NUMBER, numbers):
        return _from_epoch(numbers, "days")
    parsed = _from_epoch(numbers, time_format.unit)
    if time_format.unit in EPOCH_UNITS:
        return parsed
    if time_format.unit == "spreadsheet":
        days = null_unless(numbers, numbers.is_between(0, times.SPREADSHEET_LIMIT, "left"))
        milliseconds = (days.cast(pl.Float64) * (DAY / 1000)).round().cast(pl.Int64)
        local = milliseconds.cast(pl.Duration("ms")) + times.SPREADSHEET_EPOCH
        parsed = _from_datetimes(local, time_format.zone).fill_null(parsed)

    # 20240314 is a date, unless other numbers show that the column counts up from a made-up start.
    odd = (numbers > 0) & ~parsed.is_between(_YEAR_1980, _YEAR_2100).fill_null(False)
    if scan.all_match(times.COMPACT, numbers.filter(odd), among=_NOT_EPOCH):
        parts = as_text(null_unless(numbers, odd)).str.extract_groups(times.COMPACT).struct.unnest()
        text = parts.select(pl.format("{} {}:{}:{}.{}", "1", *(pl.col(n).fill_null("00") for n in "2345")))
        return _from_text(text.to_series(), time_format, scan).zip_with(odd.fill_null(False), parsed)
    if scan.all_match(_DATE_DIGITS, numbers, among=_POSITIVE):
        raise UnclearColumnError(
            numbers > 0,
            "could be the digits of a date. Give --time-format with a pattern such as '%y%m%d%H', "
            "or with s or ms",
        )
    if time_format.unit is None and scan.all_match(_SERIAL_DAY, numbers, among=_POSITIVE):
        named_as_date = any(re.search("(?i)date|day|dt|publish|upload", name) for _, name in scan.columns)
        if named_as_date or scan.any_match("[.,][0-9]*[1-9]"):
            raise UnclearColumnError(
                numbers > 0,
                "could count days, as spreadsheets do. Give --time-format spreadsheet, or s for seconds",
            )
    return parsed


def _from_epoch(numbers: pl.Series, unit: str | None) -> pl.Series:
    """Each number has the epoch `unit`, if that is one, or else the unit that its size implies."""
    whole = (numbers.floor() if numbers.dtype.is_float() else numbers).cast(pl.Int64, strict=False)
    nanoseconds = pl.Series([EPOCH_UNITS.get(unit or "")], dtype=pl.Int64)
    if unit not in EPOCH_UNITS:
        sizes, limits = whole.abs(), pl.Series(EPOCH_LIMITS)
        units = limits.search_sorted(pl.Series([sizes.min() or 0, sizes.max() or 0]), "right").unique()
        if len(units) > 1:
            units = limits.search_sorted(sizes, "right")
        nanoseconds = pl.Series(EPOCH_UNITS.values()).gather(units)
    factor, scaled = (nanoseconds // 1000).clip(1), whole // (1000 // nanoseconds).clip(1)
    parsed = null_unless(scaled, scaled.abs() <= TIME_LIMIT // factor) * factor
    if numbers.dtype.is_float():
        parsed += ((numbers - whole) * (nanoseconds / 1000)).round().cast(pl.Int64, strict=False)
    return parsed


def _from_text(text: pl.Series, time_format: TimeFormat, scan: ColumnScan) -> pl.Series:
    """Minutes and seconds are split off here, so that `parse_time` runs only once for each hour of a log."""
    text = null_unless(text, text.str.len_chars() <= times.LONGEST_TEXT)
    if not text.count():
        return text.cast(pl.Int64)
    if time_format.date_order is None and (unordered := text.str.contains(times.NUMERIC_DATE)).any():
        try:
            time_format = replace(time_format, date_order=times.date_order(scan.matches(times.NUMERIC_DATE)))
        except times.AmbiguousDateError as error:
            raise UnclearColumnError(unordered, str(error)) from None
    distinct = text.drop_nulls().unique()
    clock = distinct.str.extract_groups(times.CLOCK).struct.unnest()
    hours = (clock["date"] + clock["hour"] + ":00" + clock["rest"].fill_null("")).fill_null(distinct)
    minute, second = (clock[name].cast(pl.Int64).fill_null(0) for name in ("minute", "second"))
    microsecond = clock["fraction"].str.head(6).str.pad_end(6, "0").cast(pl.Int64).fill_null(0)
    parsed = map_distinct(hours, partial(times.parse_time, time_format=time_format), pl.Int64)
    parsed += minute * MINUTE + second * 1_000_000 + microsecond
    return text.replace_strict(distinct, parsed, default=None, return_dtype=pl.Int64)
