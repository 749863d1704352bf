"""Dates as people spell them. The whole column settles the order of day, month and year."""

import polars as pl

from wearout.io.values import Survey, UnclearError

COMPACT = (
    r"^((?:19|20)[0-9]{2})(0[1-9]|1[0-2])([0-3][0-9])"
    r"(?:[t_ ]?([0-2][0-9]):?([0-5][0-9])(?::?([0-5][0-9]))?)?"
)
_MONTHS = (
    "january", "february", "march", "april", "may", "june", "july", "august", "september", "october",
    "november", "december",
)  # fmt: skip
_MONTH_NUMBERS = {name[:size]: number for number, name in enumerate(_MONTHS, 1) for size in (3, 4, 9)}
_SPELLED = r"""(?x)^
    (?<a>[0-9]{1,4}|[a-z]{3,9}) (?:st|nd|rd|th)? (?<mark>[-/.\ ]) \ ?
    (?<b>[0-9]{1,2}|[a-z]{3,9}) (?:st|nd|rd|th)? [-/.,\ ] ,? \ ? (?<c>[0-9]{4}|[0-9]{1,2}) \.?
    (?: (?:[t_:]|,?\ (?:at\ )?) (?<hour>[0-9]{1,2})
        (?: [:.](?<minute>[0-9]{2}) (?: [:.](?<second>[0-9]{2}) (?:[.,](?<fraction>[0-9]+))? )? )?
        (?: \ ?(?<half>[ap])\.?m\.? )?
        \ ? (?<utc>z|utc|gmt)? (?: (?<sign>[-+]) (?<hours>[01]?[0-9]) (?: :?(?<minutes>[0-5][0-9]) )? )?
        (?:\ utc)?
    )?$"""


def parse_dates(text: pl.Series, survey: Survey, pattern: str) -> pl.DataFrame:
    """Each value's `local` time, and the `offset` from UTC that it names, in minutes. Null where unreadable.

    A strftime `pattern`, if not empty, gives the order of the date's parts.
    """
    parts = _parts(text)
    a, b, c = (pl.col(name) for name in "abc")
    short_ends = _either_order(parts) & (parts["c"].str.len_bytes() <= 2)
    if short_ends.any() and _year_first(short_ends, survey, pattern):
        parts = parts.with_columns(a=pl.when(short_ends).then(_full_year(a)).otherwise(a))
    either = _either_order(parts)
    named = a.is_in(list(_MONTH_NUMBERS))
    month_first = named
    if either.any() and not _day_first(either, parts, survey, pattern):
        month_first |= pl.lit(either)
    year_first = a.str.contains("^[0-9]{4}$")
    year = pl.when(year_first).then(a).when(c.str.len_bytes() == 4).then(c)
    # 24-01-02 could start with its year, so only other spellings may shorten it.
    short = (c.str.len_bytes() == 2) & ((pl.col("mark") != "-") | b.is_in(list(_MONTH_NUMBERS)) | named)
    year = year.when(short).then(_full_year(c))
    month = pl.when(month_first).then(a).otherwise(b).replace({k: str(n) for k, n in _MONTH_NUMBERS.items()})
    day = pl.when(year_first).then(c).when(month_first).then(b).otherwise(a)
    hour, half = pl.col("hour").cast(pl.Int64).fill_null(0), pl.col("half")
    hour = pl.when(half.is_null()).then(hour).when(hour <= 12).then(hour % 12 + 12 * (half == "p"))
    minute, second, fraction = (pl.col(name).fill_null("00") for name in ("minute", "second", "fraction"))
    offset = pl.col("hours").cast(pl.Int64) * 60 + pl.col("minutes").cast(pl.Int64).fill_null(0)
    return parts.select(
        local=pl.format("{}-{}-{} {}:{}:{}.{}", year, month, day, hour, minute, second, fraction.str.head(6))
        .str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False),
        offset=pl.when(pl.col("sign") == "-").then(-offset).when(pl.col("sign") == "+").then(offset)
        .when(pl.col("utc").is_not_null()).then(0),
    )  # fmt: skip


def _year_first(doubtful: pl.Series, survey: Survey, pattern: str) -> bool:
    """Whether 24/03/14 starts with its year. In a log, days vary more than years."""
    if pattern:
        return pattern.startswith("%y")
    pairs = survey.distinct(_outer_numbers)
    firsts, lasts = {pair[:2] for pair in pairs}, {pair[2:] for pair in pairs}
    if len(lasts) > len(firsts) and max(lasts) <= "31":
        raise UnclearError(
            doubtful,
            "could start or end with the year. Give --time-format '%y/%m/%d', '%d/%m/%y' or '%m/%d/%y'",
        )
    return False


def _day_first(doubtful: pl.Series, parts: pl.DataFrame, survey: Survey, pattern: str) -> bool:
    if "%d" in pattern and "%m" in pattern:
        return pattern.index("%d") < pattern.index("%m")
    day_first, month_first = survey.finds(_day_leads), survey.finds(_month_leads)
    if day_first != month_first:
        return day_first
    differing = doubtful & (parts["a"].str.zfill(2) != parts["b"].str.zfill(2))
    marks = parts["mark"].filter(doubtful)
    if not differing.any() or (not month_first and (marks == ".").all()):
        return True  # Dates with dots start with the day wherever they are used.
    mark = marks[0]
    raise UnclearError(
        differing,
        f"could start with the day or the month{', and the column has both' * day_first}. "
        f"Give --time-format '%d{mark}%m{mark}%Y' or '%m{mark}%d{mark}%Y'",
    )


def _parts(text: pl.Series) -> pl.DataFrame:
    return (
        text.str.to_lowercase()
        .str.replace_all(r"\s+", " ")
        .str.replace(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ", "")
        .str.replace(r"^([a-z]{3} [0-9]{1,2}) ([0-9:]{8}(?: utc| [-+][0-9]{4})?) ([0-9]{4})$", "$1 $3 $2")
        .str.replace(r"^([0-9]{4})年([0-9]+)月([0-9]+)日", "$1-$2-$3")
        .str.replace(r"(z|[-+][0-9:]{4,5}) ?(\(.*\)|\[.*\])$", "$1")
        .str.replace(r"^((?:19|20)[0-9]{12})([0-9]{3})$", "$1.$2")
        .str.replace(COMPACT, "$1-$2-$3 $4:$5:$6")
        .str.replace(r" ::$|:$", "")
        .str.extract_groups(_SPELLED)
        .struct.unnest()
    )


def _full_year(year: pl.Expr) -> pl.Expr:
    return pl.when(year < "69").then(pl.lit("20")).otherwise(pl.lit("19")) + year.str.zfill(2)


def _either_order(parts: pl.DataFrame) -> pl.Series:
    return (parts["a"].str.contains("^[0-9]{1,2}$") & parts["b"].str.contains("^[0-9]")).fill_null(False)


def _leads(text: pl.Series, day: str, month: str) -> pl.Series:
    parts = _parts(text)
    numbers = parts.filter(_either_order(parts)).select(day, month).cast(pl.Int64)
    return numbers[day].is_between(13, 31) & (numbers[month] <= 12)


def _day_leads(text: pl.Series) -> pl.Series:
    return _leads(text, "a", "b")


def _month_leads(text: pl.Series) -> pl.Series:
    return _leads(text, "b", "a")


def _outer_numbers(text: pl.Series) -> pl.Series:
    """Of dates such as 14/03/24: `1424`."""
    outer = text.str.extract_groups(r"^([0-9]{2})[/.][0-9]{1,2}[/.]([0-9]{2})\b").struct.unnest()
    return (outer.to_series(0) + outer.to_series(1)).drop_nulls()
