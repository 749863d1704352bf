"""What single values mean. The readers apply these rules to whole columns; the server, value by value.

Each parser raises ValueError for a value that it cannot read.
"""

import math
import re
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo

FLAGS = {
    **dict.fromkeys(("1", "1.0", "true", "t", "yes", "y"), True),
    **dict.fromkeys(("0", "0.0", "false", "f", "no", "n"), False),
}

EPOCH_LIMITS = {"s": 10**11, "ms": 10**14, "us": 10**17, "ns": 2**63}
"""An epoch time has the first unit whose limit it is below: right for any time from 1974 to 5000."""
NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}

SEVERAL_LABELS = r"""^\[\s*(?:"([^"]*)"|'([^']*)'|([^,\]]*))\s*(?:,.*)?\]$|^([^|,;]*)(?:\||[,;]\S)"""
"""`a|b`, `a,b`, `a;b` or `["a", "b"]`, but not `Food, drink`. One group holds the first label."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def parse_time(value: object, zone: tzinfo = UTC, time_format: str | None = None) -> int:
    """Microseconds since 1970, from an epoch number in s, ms, us or ns, ISO 8601 text or a datetime.

    `time_format` is the reading option: a unit, `spreadsheet`, or a pattern for the text that fits it.
    """
    moment = value
    if time_format and "%" in time_format and isinstance(value, str | int):
        with suppress(ValueError):
            moment = datetime.strptime(str(value).strip(), time_format.replace("%.f", ".%f"))
    if isinstance(moment, str):
        text = moment.strip()
        if number := _NUMBER.fullmatch(text):
            moment = float(text) if number[1] else int(text)
        else:
            try:
                moment = datetime.fromisoformat(text)
            except ValueError:
                moment = None
    is_number = isinstance(moment, int | float) and not isinstance(moment, bool)
    if time_format == "spreadsheet" and isinstance(moment, int | float) and is_number and abs(moment) < 1e5:
        moment = _SPREADSHEET_EPOCH + timedelta(milliseconds=round(moment * 86_400_000))
    if isinstance(moment, datetime):
        return (moment.replace(tzinfo=moment.tzinfo or zone) - _EPOCH) // timedelta(microseconds=1)
    if isinstance(moment, int | float) and is_number:
        limits = {time_format: 2**63} if time_format in NANOSECONDS else EPOCH_LIMITS
        for unit, limit in limits.items():
            if abs(moment) < limit:
                whole, scale = math.floor(moment), NANOSECONDS[unit]
                return whole * scale // 1000 + round((moment - whole) * (scale / 1000))
    raise ValueError(
        f"{value!r} is not a time: give ISO 8601, or a number of s, ms, us or ns since 1970, "
        "or describe it with --time-format"
    )


def parse_flag(value: object) -> bool:
    """0/1, true/false or yes/no."""
    flag = FLAGS.get(str(value).strip().lower())
    if flag is None:
        raise ValueError(f"{value!r} is not 0/1, true/false or yes/no")
    return flag


def parse_id(value: object) -> str:
    """An id as text, so that 42, 42.0 and "42" are the same. Text is taken as it is."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise ValueError(f"{value!r} is not an id: give text or an integer")
    return str(value)


def first_label(value: object) -> str | None:
    """The category that a value names: of several, the first. None if it names none."""
    if isinstance(value, list | tuple):
        value = value[0] if value else None
    if value is None or value == "":
        return None
    text = unicodedata.normalize("NFC", parse_id(value).strip())
    if several := re.match(SEVERAL_LABELS, text):
        text = several[several.lastindex or 0].strip()
    return text or None
