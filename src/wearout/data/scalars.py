"""What a single id, label, flag or number means, whether it comes from a file, a frame or a request.

Requests are read by these functions. The readers of files and frames convert plain columns with Polars,
using the same constants, and call these functions for the rest. Each `parse_` function returns None for a
missing value and raises ValueError for one that it cannot read. Times are in `data.times`.
"""

import json
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any
from uuid import UUID

from wearout.data.schema import MOST_EMBEDDING_WIDTH, MOST_GROUP_VALUES

_DATABASE_NULLS = {"NULL", "null", r"\N", r"\\N", "(null)", "(NULL)", "[NULL]", "<null>"}
NULL_LABELS = frozenset({"", "N/A", "#N/A", "NaN", "nan", "<NA>", "(not set)", "[]", "{}", *_DATABASE_NULLS})
"""How databases and exports spell a missing label. `none` may be an experiment's arm, and `NA` a region."""
NULL_IDS = NULL_LABELS | {"None", "undefined"}
"""Python and JavaScript clients send these two for a visitor who is not logged in."""
_NULL_WORDS = "|".join(map(re.escape, sorted(NULL_IDS)))
NULL_MEASURE = rf"(?i)^({_NULL_WORDS}|#?na|nat|nil|-|0000-00-00.*)$"
"""A missing number, flag or time. The last spelling is MySQL's missing date."""

TRUE = r"(?i)^(1([.,]0+)?|t|true|y|yes)$"
FALSE = r"(?i)^(0([.,]0+)?|f|false|n|no)$"

LARGEST_NUMBER = 3e38
"""Numbers are held as float32."""
FLOAT_ID_TOO_LARGE = "is a float too large to be an exact id. Save ids as text or integers"
AMBIGUOUS_COMMA = "could hold a decimal comma or a mark between thousands. Write 1234.5"
TOO_MANY_VALUES = f"lists more than {MOST_GROUP_VALUES} values. Keep the most telling ones"
NOT_A_VECTOR = f"is not a list of 2 to {MOST_EMBEDDING_WIDTH:,} finite numbers"
VECTOR_ELEMENT = r"[^\s,;|\[\]{}()]+"
"""A vector as text may have any brackets, and commas, semicolons, bars or spaces between its numbers."""
THOUSANDS_SPACE = "[\\s'\u2019]([0-9]{3})"


def _decimal_mark_pattern(mark: str, other: str) -> str:
    """Matches the numbers in which `mark` must be the decimal mark: 0,125 and 12,5 but not 1,250."""
    thousands = f"{other}\\s'\u2019"
    three_decimals = f"(0?|[0-9]{{4,}}|[0-9]+[{thousands}][0-9{thousands}]+)[{mark}][0-9]{{3}}"
    other_decimals = f"[0-9{thousands}]*[{mark}]([0-9]{{1,2}}|[0-9]{{4,}}|[0-9]+[eE][-+]?[0-9]+)"
    return f"^[-+\u2212]?({three_decimals}|{other_decimals})$"


DECIMAL_COMMA = _decimal_mark_pattern(",", ".")
DECIMAL_POINT = _decimal_mark_pattern(".", ",") + r"|^[-+]?[0-9]{1,3}(,[0-9]{3}){2,}$"

GROUP_SEPARATOR = "|"
"""A group's several values are held as one label, joined by this."""
_BETWEEN_VALUES = re.compile(r"\||[,;](?=\S)")
"""Splits `a|b`, `a,b` and `a;b`, but not `Food, drink`."""
_LIST = re.compile(r"""(?s)\[.*\]|\{(?![0-9A-F-]{36}\}|.*["']\s*:)[^{}]*\}|\(["'].*,.*\)""")
"""A list, PostgreSQL's array, or Python's set or tuple, as text. A GUID in braces or an object is no list."""
_SPACED_INTEGERS = re.compile(r"[\s0-9-]+")
_LIST_ELEMENT = re.compile(r"""\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^,]+))\s*,?""")
"""An element of a list as JSON, Python or NumPy writes it: in either kind of quotes, or bare."""


def python_value(value: Any) -> Any:
    """A NumPy or pandas scalar as the built-in value, and NaN as None. Anything else is unchanged."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if type(value).__name__ == "datetime64":
        value = value.astype("datetime64[us]")
    if hasattr(value, "tolist"):
        value = value.tolist()
    return None if isinstance(value, float | Decimal) and value != value else value


def is_null_measure(value: object) -> bool:
    """Whether a value stands for a missing number, flag or time."""
    return value is None or (isinstance(value, str) and re.match(NULL_MEASURE, value.strip()) is not None)


def id_text(value: object) -> str:
    """The text of an id or label, so that 42, 42.0 and "42" are the same. Null words are left as they are."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and abs(value) >= 2**53:
        raise ValueError(f"{value!r} {FLOAT_ID_TOO_LARGE}")
    if isinstance(value, float | Decimal):
        return re.sub(r"\.0*$|(\.[0-9]*[1-9])0+$", r"\1", f"{Decimal(str(value)):f}")
    if not isinstance(value, str | int | UUID):
        raise ValueError(f"{value!r} is not one id or label. Give text or an integer")
    return str(value).strip()


def parse_id(value: object) -> str:
    """A user's or item's id, which must not be missing."""
    if value is None or (text := id_text(value)) in NULL_IDS:
        raise ValueError(f"{value!r} is not an id. Give text or an integer")
    return text


def parse_label(value: object) -> str | None:
    """An opaque label, such as an experiment's arm."""
    return None if value is None or (text := id_text(value)) in NULL_LABELS else text


def group_values(value: object) -> list[str]:
    """The distinct labels in a list, or in text such as `a|b`, `{a,b}` or `["a"]`, with accents composed."""
    if isinstance(value, list | tuple):
        return list(dict.fromkeys(label for element in value for label in group_values(element)))
    text = parse_label(value) or ""
    elements = _list_elements(text) if _LIST.fullmatch(text) else [text]
    parts = (part for each in elements for part in _BETWEEN_VALUES.split(unicodedata.normalize("NFC", each)))
    return list(dict.fromkeys(filter(None, map(parse_label, parts))))


def segment_values(label: str) -> list[str]:
    """The values that a segment's label lists, which rules match too. Empty unless it looks like a list."""
    return group_values(label) if _LIST.fullmatch(label) or _BETWEEN_VALUES.search(label) else []


def _list_elements(text: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        return [id_text(element) for element in json.loads(text) if element is not None]
    if _SPACED_INTEGERS.fullmatch(text[1:-1]):  # NumPy writes [1 2].
        return text[1:-1].split()
    return ["".join(groups) for groups in _LIST_ELEMENT.findall(text[1:-1])]


def parse_category(value: object) -> str | None:
    """The first of a cell's `group_values`."""
    return next(iter(group_values(value)), None)


def parse_group(value: object) -> str | None:
    """All of a cell's `group_values`, joined by `GROUP_SEPARATOR`."""
    labels = group_values(value)
    if len(labels) > MOST_GROUP_VALUES:
        raise ValueError(TOO_MANY_VALUES)
    return GROUP_SEPARATOR.join(labels) or None


def parse_flag(value: object) -> bool | None:
    """0/1, true/false or yes/no."""
    text = str(value).strip()
    if re.match(TRUE, text):
        return True
    if re.match(FALSE, text):
        return False
    if is_null_measure(value):
        return None
    raise ValueError(f"{value!r} is not 0/1, true/false or yes/no")


def parse_number(value: Any) -> float | None:
    """A number. Text may have a decimal comma or marks between thousands, if it shows which is meant."""
    if is_null_measure(value):
        return None
    digits = value
    if isinstance(value, str):
        digits = re.sub(THOUSANDS_SPACE, r"\1", value.strip().replace("\u2212", "-"))
        if re.match(DECIMAL_COMMA, digits):
            digits = digits.replace(".", "").replace(",", ".")
        elif re.match(DECIMAL_POINT, digits):
            digits = digits.replace(",", "")
        elif re.fullmatch("[-+]?[0-9]+,[0-9]+", digits):
            raise ValueError(f"{value!r} {AMBIGUOUS_COMMA}")
    try:
        if abs(number := float(digits)) < LARGEST_NUMBER:
            return number
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"{value!r} is not a number") from None
    raise ValueError(f"{value!r} is too large")


def parse_outcome(value: object) -> float | None:
    """A number, or a flag as 0 or 1."""
    with suppress(ValueError):
        flag = parse_flag(value)
        return None if flag is None else float(flag)
    return parse_number(value)
