"""Raw columns -> microseconds since 1970, UTC; null where a value is missing or unreadable."""

import re
from dataclasses import dataclass

import polars as pl

from wearout.data.log import DAY, MINUTE
from wearout.data.scalars import EPOCH_LIMITS, NANOSECONDS
from wearout.errors import InputError
from wearout.io.dates import COMPACT, parse_dates
from wearout.io.sources.table import POLARS_ERRORS
from wearout.io.values import ROUNDED_BY_SPREADSHEET, Survey, UnclearError, all_as, as_text, only

_YEAR_1000, _YEAR_9999 = -354_285 * DAY, 2_932_000 * DAY
_SPREADSHEET_EPOCH = -25_569 * DAY
_ISO = r"[0-9]{4}-[0-9-]{5}([ T])[0-9:]{8}(\.[0-9]+)?(Z|[-+][0-9:]+)?"
_DAY, _MONTH, _CLOCK = "(0[1-9]|[12][0-9]|3[01])", "(0[1-9]|1[0-2])", "([01][0-9]|2[0-3])([0-5][0-9]){2}"
_DATE_DIGITS = (
    f"^[0-9]{{2}}{_MONTH}{_DAY}([01][0-9]|2[0-3]|{_CLOCK})$"
    f"|^({_DAY}{_MONTH}|{_MONTH}{_DAY})20[0-9]{{2}}({_CLOCK})?$"
)
"""Such as 24031415 or 14032024150926. None has the length of a present-day epoch time."""


@dataclass(frozen=True)
class Clock:
    """How to read times that do not speak for themselves."""

    zone: str = "UTC"
    pattern: str | None = None
    """A strftime pattern, an epoch unit, or `spreadsheet` for days since 1900."""

    def __post_init__(self) -> None:
        try:
            pl.Series([0], dtype=pl.Datetime).dt.replace_time_zone(self.zone or "?")
        except pl.exceptions.PolarsError:
            raise InputError(
                f"--timezone {self.zone} is unknown. Name a zone such as Europe/Paris."
            ) from None
        if self.pattern not in (None, "spreadsheet", *NANOSECONDS) and "%" not in str(self.pattern):
            raise InputError(
                f"--time-format takes a pattern such as '%d/%m/%Y %H:%M', or s, ms, us, ns or spreadsheet, "
                f"not '{self.pattern}'."
            )

    def parse(self, column: pl.Series, survey: Survey) -> pl.Series:
        if column.dtype in (pl.Datetime, pl.Date):
            times = self._utc(column)
        elif self.pattern and "%" in self.pattern and (fitted := self._fitted(as_text(column))).count():
            times = fitted
        elif column.dtype.is_numeric():
            times = self._numbers(column, survey)
        else:
            times = self._text(as_text(column), survey)
        return _within(times, _YEAR_1000, _YEAR_9999)

    def _utc(self, times: pl.Series) -> pl.Series:
        if times.dtype == pl.Date:
            times = times.cast(pl.Datetime("us"), strict=False)
        if self.zone != "UTC" and getattr(times.dtype, "time_zone", None) is None:
            times = only(times, times.dt.epoch("us").is_between(_YEAR_1000, _YEAR_9999))
            times = times.dt.replace_time_zone(self.zone, ambiguous="earliest", non_existent="null")
        return times.dt.epoch("us")

    def _strptime(self, text: pl.Series, pattern: str) -> pl.Series:
        times = self._utc(text.str.to_datetime(pattern, time_unit="us", strict=False, cache=False))
        return _within(times, _YEAR_1000, _YEAR_9999)  # %Y also takes a year of two digits.

    def _fitted(self, text: pl.Series) -> pl.Series:
        pattern = str(self.pattern).replace(".%f", "%.f")
        if "%H" in pattern and "%M" not in pattern:  # Polars takes no hour without its minute.
            text, pattern = text + " 00", pattern + " %M"
        try:
            return self._strptime(text, pattern)
        except POLARS_ERRORS as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"Cannot use --time-format '{self.pattern}': {cause}") from None

    def _numbers(self, numbers: pl.Series, survey: Survey) -> pl.Series:
        if numbers.dtype == pl.Float32 and (rounded := numbers.abs() > 2**24).any():
            raise UnclearError(rounded, "is a 32-bit float, which has lost minutes. Save times as integers")
        if self.pattern == "spreadsheet" and (numbers < 1e6).all():  # Another column may hold epoch times.
            local = ((numbers * (DAY / 1000)).round() * 1000 + _SPREADSHEET_EPOCH).cast(
                pl.Int64, strict=False
            )
            return self._utc(local.cast(pl.Datetime("us")))
        if self.pattern not in NANOSECONDS:
            if survey.never(_not_compact, numbers):
                return self._spelled(as_text(numbers).str.strip_suffix(".0"), survey)
            if survey.never(_not_date_digits, numbers):
                raise UnclearError(
                    numbers.is_not_null(),
                    "could be the digits of a date. Give --time-format with a pattern such as '%y%m%d%H', "
                    "or with s or ms",
                )
            if survey.never(_not_serial, numbers) and (_named_as_date(survey) or survey.finds(_fractional)):
                raise UnclearError(
                    numbers.is_not_null(),
                    "could count days, as spreadsheets do. Give --time-format spreadsheet, or s for seconds",
                )
        whole = (numbers.floor() if numbers.dtype.is_float() else numbers).cast(pl.Int64, strict=False)
        return _from_epoch(whole, numbers - whole if numbers.dtype.is_float() else None, self.pattern)

    def _text(self, text: pl.Series, survey: Survey) -> pl.Series:
        times = pl.Series(dtype=pl.Int64).clear(len(text))
        if usual := re.fullmatch(_ISO, str(text.drop_nulls().first())):
            # Polars is fastest with a pattern of fixed width, so try the first value's very shape first.
            mark, fraction, zone = usual.groups("")
            clock = f"%Y-%m-%d{mark}%H:%M:%S"
            exact = clock + (
                f".%{len(fraction) - 1}f" if len(fraction) in (4, 7, 10) else "%.f" * bool(fraction)
            )
            if not zone.strip("Z+:0"):
                times = (Clock() if zone else self)._strptime(text, exact + zone)
            if times.null_count() > text.null_count():
                times = times.fill_null(
                    self._strptime(only(text, times.is_null()), clock + "%.f" + "%#z" * bool(zone))
                )
        if times.null_count() == text.null_count():
            return times
        rest = only(text, times.is_null())
        rounded = rest.str.contains(ROUNDED_BY_SPREADSHEET)
        if rounded.any() or (survey.never(_not_six_digits, rest) and (rounded := rest.is_not_null()).any()):
            raise UnclearError(rounded, "is a time that a spreadsheet has rounded. Export the column as text")
        numeric = rest.str.contains(r"^-?[0-9]+([.,][0-9]+)?([eE]\+?[0-9]+)?$")
        if numeric.any():
            digits = only(rest, numeric).str.replace(",", ".")
            integers = all_as(digits, pl.Int64)
            numbers = digits.cast(pl.Float64, strict=False) if integers is None else integers
            times = times.fill_null(self._numbers(numbers, survey))
        return times if numeric.all() else times.fill_null(self._spelled(only(rest, ~numeric), survey))

    def _spelled(self, text: pl.Series, survey: Survey) -> pl.Series:
        distinct = text.drop_nulls().unique(maintain_order=True)
        try:
            read = parse_dates(distinct, survey, self.pattern if self.pattern and "%" in self.pattern else "")
        except UnclearError as unclear:
            raise UnclearError(text == distinct[unclear.row], unclear.reason) from None
        zoned = read["local"].dt.epoch("us") - read["offset"] * MINUTE
        times = zoned.fill_null(self._utc(read["local"]))
        return text.replace_strict(distinct, times, default=None, return_dtype=pl.Int64)


def _from_epoch(whole: pl.Series, fraction: pl.Series | None, unit: str | None) -> pl.Series:
    """Each value has the `unit` given, or else the one that its size implies."""
    limits = (
        {unit: min(2**63 - 1, _YEAR_9999 * 1000 // NANOSECONDS[unit])}
        if unit in NANOSECONDS
        else EPOCH_LIMITS
    )
    times, rest = whole.clear(len(whole)), whole
    for name, limit in limits.items():
        fitting = _within(rest, 1 - limit, limit - 1)
        if fitting.count():
            scale = NANOSECONDS[name]
            scaled = (
                fitting // 1000 if name == "ns" else fitting if name == "us" else fitting * (scale // 1000)
            )
            if fraction is not None:
                scaled += (fraction * (scale / 1000)).round().cast(pl.Int64, strict=False)
            times = times.fill_null(scaled) if times.count() else scaled
            if fitting is rest:
                break
            rest = only(rest, fitting.is_null())
    return times


def _within(numbers: pl.Series, low: int, high: int) -> pl.Series:
    """Null outside the bounds. The extremes mostly settle it, with no pass that builds a column."""
    least, most = numbers.min(), numbers.max()
    if not (isinstance(least, int) and isinstance(most, int)) or low <= least <= most <= high:
        return numbers
    return numbers.clear(len(numbers)) if least > high else only(numbers, numbers.is_between(low, high))


def _not_compact(text: pl.Series) -> pl.Series:
    """Of numbers: other than 20240131 or 20240131235959."""
    return text.str.contains(r"^-?[0-9.]+$") & ~text.str.replace(r"^([0-9]{14})[0-9]{3}$", "$1").str.contains(
        COMPACT + r"(\.0)?$"
    )


def _not_date_digits(text: pl.Series) -> pl.Series:
    """A number has lost the zero before its day."""
    return ~(text.str.contains(_DATE_DIGITS) | ("0" + text).str.contains(_DATE_DIGITS))


def _not_six_digits(text: pl.Series) -> pl.Series:
    """R writes an exact 1.7e+09 now and then. Only a whole column of such times has been rounded."""
    return ~text.str.to_uppercase().str.contains(ROUNDED_BY_SPREADSHEET)


def _not_serial(text: pl.Series) -> pl.Series:
    """Of numbers: other than a spreadsheet's days from 2000 to 2050."""
    return ~text.str.replace(",", ".").cast(pl.Float64, strict=False).is_between(36_526, 55_000)


def _named_as_date(survey: Survey) -> bool:
    return any(re.search("date|day|dt|publish|upload", name.lower()) for _, name in survey.columns)


def _fractional(text: pl.Series) -> pl.Series:
    return text.str.contains(r"[.,][0-9]*[1-9]")
