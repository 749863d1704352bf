"""Values as callers send them -> checked values -> the arrays that rankers read."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, tzinfo
from functools import cache, partial
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
from msgspec import UNSET

from wearout.data.labels import NO_KEY, keys_of
from wearout.data.log import NEVER
from wearout.data.scalars import first_label, parse_flag, parse_id, parse_time
from wearout.data.schema import Kind
from wearout.errors import InputError
from wearout.io.options import ReadOptions

MAX_ID_LENGTH = 256
_TOO_LARGE = 3e38
"""For a float32."""
_MOST_WORDS = 1 << 17

_FIRST_TIME, _LAST_TIME = parse_time("0001-01-01"), parse_time("9999-12-31")


@dataclass(frozen=True)
class Dialect:
    """How a caller spells times and names columns: as in the files that it has."""

    zone: tzinfo = UTC
    time_format: str | None = None
    names: tuple[tuple[str, str], ...] = ()
    """Pairs of our name for a column and the caller's."""

    @classmethod
    def of(cls, reading: ReadOptions) -> "Dialect":
        try:
            zone = UTC if reading.timezone == "UTC" else ZoneInfo(reading.timezone)
        except (KeyError, ValueError, OSError):
            raise InputError(
                f"--timezone {reading.timezone} is unknown. Name a zone such as Europe/Paris."
            ) from None
        return cls(zone, reading.time_format, tuple(reading.columns.items()))


PLAIN = Dialect()


def _bounded(text: str | None) -> str | None:
    if text is not None and len(text) > MAX_ID_LENGTH:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {MAX_ID_LENGTH}")
    if text is not None and not text.isascii():
        text.encode()  # Refuses half of a surrogate pair.
    return text


def _time(value: Any, dialect: Dialect) -> int:
    time = parse_time(value, dialect.zone, dialect.time_format)
    if not _FIRST_TIME <= time <= _LAST_TIME:
        raise ValueError(f"{value!r} is not within the years 1 to 9999")
    return time


def _number(value: Any) -> float | None:
    try:
        number = float(value)
    except ValueError:
        raise ValueError(f"{value!r} is not a number") from None
    if abs(number) >= _TOO_LARGE:
        raise ValueError(f"{value!r} is too large")
    return number if number == number else None


def _optional(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: (
        None if value is None or value is UNSET or value == "" or value != value else parse(value)
    )


_PARSERS: dict[Kind, Callable[[Any], Any]] = {
    "id": lambda value: _bounded(parse_id(None if value is UNSET else value)),
    "label": _optional(lambda value: _bounded(parse_id(value))),
    "group": _optional(lambda value: _bounded(first_label(value))),
    "number": _optional(_number),
    "flag": _optional(parse_flag),
}


def _parser(kind: Kind, dialect: Dialect) -> Callable[[Any], Any]:
    return _optional(partial(_time, dialect=dialect)) if kind == "time" else _PARSERS[kind]


def checked(raw: Sequence[Any], kind: Kind, place: str, dialect: Dialect = PLAIN) -> list[Any]:
    """Text, floats, microseconds or Booleans; None where missing. `place` names row `{}` in messages."""
    if len(raw) > 2 and (usual := _usual(raw, kind, dialect)) is not None:
        return usual
    parse, parsed = _parser(kind, dialect), dict.fromkeys(raw)
    for value in parsed:
        try:
            parsed[value] = parse(value)
        except (ValueError, OverflowError) as error:
            where = place.replace("{}", str(raw.index(value)), 1)
            raise InputError(f"{where}: {str(error)[:400]}.") from None
    return list(map(parsed.__getitem__, raw))


def _usual(raw: Sequence[Any], kind: Kind, dialect: Dialect) -> list[Any] | None:
    """The usual columns, checked without a Python call for each value. None for any other."""
    types = set(map(type, raw))
    if types == {str} and kind in ("id", "label"):  # The request's parser has checked their length.
        return list(raw) if all(raw) and "".join(raw).isascii() else None
    if types == {float} and kind == "number":
        return list(raw) if sum(map(abs, raw)) < _TOO_LARGE else None
    if types == {int} and (low := min(raw)) >= 0 and (high := max(raw)) < 2**63:
        if kind in ("id", "label"):
            return list(map(str, raw))
        if kind == "time" and low and dialect.time_format is None:
            scale, last = parse_time(low) // low, parse_time(high)
            if last == high * scale and last <= _LAST_TIME:  # All have one unit.
                return [value * scale for value in raw]
    return None


def as_array(values: Sequence[Any], kind: Kind) -> np.ndarray:
    """Checked values as keys, float32 or microseconds."""
    if kind == "number":
        return np.array(values, np.float32)
    if kind == "time":
        return np.array([NEVER if time is None else time for time in values], np.int64)
    return keys_of(values)


def checked_array(raw: Sequence[Any], kind: Kind, place: str, dialect: Dialect) -> np.ndarray:
    """`as_array(checked(...))`, but quick for numbers, and for values that come again and again."""
    with suppress(ValueError, OverflowError, TypeError):  # The careful way names the place.
        if kind == "number":
            numbers = np.fromiter(raw, np.float64, len(raw))
            if not np.count_nonzero(abs(numbers) >= _TOO_LARGE):
                return numbers.astype(np.float32)
        elif kind != "id":
            return np.fromiter(map(_words(kind, dialect), raw), np.int64, len(raw))
    return as_array(checked(raw, kind, place, dialect), kind)


class _Words(dict[Any, int]):
    """Raw values that have passed their checks -> what an array holds for them."""

    def __init__(self, kind: Kind, dialect: Dialect):
        self._kind, self._parse = kind, _parser(kind, dialect)

    def __missing__(self, value: Any) -> int:
        if len(self) >= _MOST_WORDS:
            self.clear()
        word = as_array([self._parse(value)], self._kind).item()
        if not isinstance(value, tuple):  # A list of labels may be of any size.
            self[value] = word
        return word


@cache
def _words(kind: Kind, dialect: Dialect) -> Callable[[Any], int]:
    return _Words(kind, dialect).__getitem__


def lacking(column: np.ndarray, kind: Kind) -> np.ndarray:
    return np.isnan(column) if kind == "number" else column == (NEVER if kind == "time" else NO_KEY)
