"""Reading the rows of a request as columns, with the same names and value rules as a file has.

Ranking must stay fast, so no frame is built here: values go to the rules in `data.scalars` and `data.times`
one by one, with shortcuts for the usual columns.
"""

import re
import string
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from wearout.data import scalars
from wearout.data.clicks import EventNames
from wearout.data.labels import keys_of
from wearout.data.schema import LABEL_KINDS, MOST_EMBEDDING_WIDTH, MOST_GROUP_VALUES, SCHEMA, Kind
from wearout.data.similar.embeddings import unit_vectors
from wearout.data.times import TimeFormat, parse_time
from wearout.errors import InputError
from wearout.io.columns import match_names
from wearout.io.options import ReadOptions
from wearout.io.sources.nested import as_list, look_up, roots_of
from wearout.serving.messages import MAX_ID_LENGTH, Rejection
from wearout.serving.state.group_lists import PackedLists, packed_lists
from wearout.serving.state.records import as_array

MAX_FIELD_NAMES = 2000
"""Among all rows of one request, as for the columns of a file."""
MAX_SHAPES = 5000
"""Different lists of field names among those rows. Each must be matched to the schema."""
MAX_LISTED_ITEMS = 100_000
"""How many rows the lists of items in one batch of events may add."""
_MOST_VALUES_WITH_REPEATS = 10 * MOST_GROUP_VALUES

_PARSERS: dict[Kind, Callable[[Any], Any]] = {
    "id": scalars.parse_id,
    "label": scalars.parse_label,
    "category": scalars.parse_category,
    "group": scalars.parse_group,
    "outcome": scalars.parse_outcome,
    "number": scalars.parse_number,
    "flag": scalars.parse_flag,
}
_PLAIN_CHARACTERS = f"{string.ascii_letters}{string.digits}_.:/@+=#-".encode()
"""No rule changes text that has only these: it has no padding, accent or mark of a list."""
_PRESENT_DAY_EPOCHS = {10: 1_000_000, 13: 1000, 16: 1}
"""The digits of an epoch time in s, ms and us -> the microseconds in that unit."""


@dataclass(frozen=True)
class Dialect:
    """How a caller names columns and events and spells times, which is as in the files that it has."""

    time_format: TimeFormat
    columns: tuple[tuple[str, str], ...]
    """The `--column` choices: pairs of the schema's name and the caller's."""
    events: EventNames
    nothing_sent: frozenset[str] = frozenset()

    @classmethod
    def of(cls, reading: ReadOptions) -> "Dialect":
        return cls(
            TimeFormat.of(reading.timezone, reading.time_format),
            tuple(reading.columns.items()),
            EventNames().extended(reading.shown_events, reading.click_events),
            frozenset(reading.nothing_sent),
        )


class RequestRows:
    """The rows of a request, read column by column. A row that cannot be read is noted in `faults`.

    Args:
        rows: What the caller sent; each should be a mapping.
        kinds: The columns to look for. Other fields are passed over, as a log's other columns are.
        dialect: The caller's names and spellings.
        label: What messages call a row, with `{}` for its index.

    Attributes:
        mappings: For each row, the schema's name for a column -> the row's own.
        raw: Each column that some row has, if only as null. A row that lacks it has None.
        faults: The first fault of each unreadable row, by its index.
    """

    def __init__(self, rows: Sequence[Any], kinds: Mapping[str, Kind], dialect: Dialect, label: str):
        self._kinds, self._dialect, self._label = kinds, dialect, label
        self.faults: dict[int, Rejection] = {}
        self._sent_as: Sequence[int] = range(len(rows))
        """For each row, its index among those that the caller sent. See `split_item_lists`."""
        if set(map(type, rows)) != {dict}:
            rows = [self._as_mapping(index, row) for index, row in enumerate(rows)]
        if nested := [own for _, own in dialect.columns if "." in own or "|" in own]:
            rows = [{**_nested_fields(row, nested), **row} for row in rows]
        shapes = set(map(tuple, rows))
        if len(shapes) > MAX_SHAPES or len(set().union(*shapes)) > MAX_FIELD_NAMES:
            raise InputError(
                f"A request may have {MAX_FIELD_NAMES:,} field names, in {MAX_SHAPES:,} different "
                "arrangements. Send only the log's columns, or smaller batches."
            )

        by_shape = {shape: self._match(shape) for shape in shapes}
        if len(shapes) == 1 and isinstance(mapping := by_shape[shapes.pop()], dict):
            self.mappings = [mapping] * len(rows)
            self.raw = {name: list(map(itemgetter(own), rows)) for name, own in mapping.items()}
        else:
            self.mappings = [self._mapping_of(index, by_shape[tuple(row)]) for index, row in enumerate(rows)]
            self.raw = {
                name: [
                    row[own[name]] if name in own else None
                    for row, own in zip(rows, self.mappings, strict=True)
                ]
                for name in sorted(set().union(*self.mappings))
            }

    def split_item_lists(self) -> list[int]:
        """Give each element of a list of items a row of its own, as a file's reader does.

        Any other list of the same length in that row is split with it, and all other values are repeated.

        Returns:
            The rows whose list was empty. They now have no item.
        """
        lists = list(map(as_list, self.raw.get("item_id", ())))
        if lists.count(None) == len(lists):
            return []
        sizes = [len(items) if items else 1 for items in lists]
        if sum(sizes) - len(sizes) > MAX_LISTED_ITEMS:
            raise InputError(f"The events list over {MAX_LISTED_ITEMS:,} items. Send smaller batches.")
        for index, clicked in enumerate(self.raw.get("clicked", ())):
            if sizes[index] > 1 and re.match(scalars.TRUE, str(clicked).strip()):
                self.reject(index, "clicked", "it does not say which item was clicked. Give a flag for each")

        def spread(value: Any, items: list[Any] | None) -> list[Any]:
            if not items:
                return [value]
            own = as_list(value)
            return own if own is not None and len(own) == len(items) else [value] * len(items)

        self.raw["item_id"] = [
            None if items == [] else item for item, items in zip(self.raw["item_id"], lists, strict=True)
        ]
        self.raw = {
            name: list(chain.from_iterable(map(spread, column, lists))) for name, column in self.raw.items()
        }
        self._sent_as = np.arange(len(sizes)).repeat(sizes).tolist()
        self.mappings = [self.mappings[sent] for sent in self._sent_as]
        self.faults = {
            row: self.faults[sent] for row, sent in enumerate(self._sent_as) if sent in self.faults
        }
        return [row for row, sent in enumerate(self._sent_as) if lists[sent] == []]

    def values(self, name: str, optional: Container[int] = ()) -> list[Any]:
        """A column as text, floats, microseconds or Booleans, with None where it is missing or unreadable.

        The rows in `optional` may lack an id.
        """
        raw, kind = self.raw.get(name) or [None] * len(self.mappings), self._kinds[name]
        if (usual := _usual_values(raw, kind, self._dialect.time_format)) is not None:
            return usual
        parse, values = _value_parser(name, kind, self._dialect.time_format), []
        for index, value in enumerate(raw):
            try:
                values.append(parse(value))
            except ValueError as error:
                values.append(None)
                if not (index in optional and is_missing_id(value)):
                    is_list = kind == "label" and name not in SCHEMA and isinstance(value, list)
                    advice = f", or name the column with --group {name} to allow lists" if is_list else ""
                    self.reject(index, name, f"{error}{advice}")
        return values

    def with_lists(self, name: str) -> tuple[np.ndarray, PackedLists]:
        """`array` for a group or a segment, and the values of those labels that list several."""
        kind = self._kinds[name]
        try:
            encoded = list(map(_list_encoder(kind), _hashable(self.raw[name])))
        except (ValueError, TypeError):
            labels = self.values(name)
            return keys_of(labels), packed_lists(labels, kind)
        keys = np.fromiter(map(itemgetter(0), encoded), np.int64, len(encoded))
        return keys, {key: values for key, values in encoded if values}

    def array(self, name: str) -> np.ndarray:
        """`as_array(self.values(name))`, but quick for numbers, and for values that come again and again."""
        raw, kind = self.raw.get(name, ()), self._kinds[name]
        with suppress(ValueError, OverflowError, TypeError):  # `values` will find the row at fault.
            if kind == "number":
                numbers = np.fromiter(raw, np.float64, len(raw))
                if not np.count_nonzero(abs(numbers) >= scalars.LARGEST_NUMBER):
                    return numbers.astype(np.float32)
            elif kind != "id":
                encode = _cached_encoder(name, kind, self._dialect.time_format)
                return np.fromiter(map(encode, _hashable(raw)), np.int64, len(raw))
        return as_array(self.values(name), kind)

    def reject(self, index: int, name: str, reason: str) -> None:
        """Note that a row cannot be used, because of the named column or, with no name, as a whole."""
        if index not in self.faults:
            sent = self._sent_as[index]
            place = f"{self._label.format(sent)}.{name}".strip(".")
            message = f"{place}: {reason[:400]}.".removeprefix(": ")
            self.faults[index] = Rejection(sent, name or "event", message.encode(errors="replace").decode())

    def raise_first_fault(self) -> None:
        if self.faults:
            raise InputError(self.faults[min(self.faults)].reason)

    def _as_mapping(self, index: int, row: Any) -> Mapping[str, Any]:
        if isinstance(row, Mapping):
            return row
        self.reject(index, "", f"expected an object of columns, not a {type(row).__name__}")
        return {}

    def _match(self, fields: tuple[Any, ...]) -> dict[str, str] | ValueError:
        """The mapping of all rows that have these fields, or why they have none."""
        names = tuple(name for name in fields if isinstance(name, str) and len(name) <= MAX_ID_LENGTH)
        try:
            return _match_fields(names, tuple(self._kinds), self._dialect.columns)
        except ValueError as error:
            return error

    def _mapping_of(self, index: int, match: dict[str, str] | ValueError) -> dict[str, str]:
        if isinstance(match, ValueError):
            self.reject(index, "", str(match))
            return {}
        return match


def _hashable(values: Sequence[Any]) -> Sequence[Any]:
    """The values with tuples in place of lists, so that they can be looked up in a cache."""
    if list not in set(map(type, values)):
        return values
    return [tuple(value) if type(value) is list else value for value in values]


def is_missing_id(value: Any) -> bool:
    value = scalars.python_value(value)
    return value is None or (isinstance(value, str) and value.strip() in scalars.NULL_IDS)


def read_vectors(values: Mapping[str, Any]) -> tuple[list[str], np.ndarray]:
    """The ids and unit vectors of those items whose raw `embedding` is not missing, empty or all zeros.

    Raises:
        InputError: A value is no vector, or the vectors differ in width.
    """
    vectors: dict[str, np.ndarray] = {}
    for item, value in values.items():
        value = scalars.python_value(value)
        if scalars.is_null_measure(value):
            continue
        try:
            with np.errstate(over="ignore"):
                vector = np.array(
                    re.findall(scalars.VECTOR_ELEMENT, value) if isinstance(value, str) else value, np.float32
                )
            if vector.ndim == 1 and not vector.any():
                continue
            if (
                vector.ndim != 1
                or not 2 <= len(vector) <= MOST_EMBEDDING_WIDTH
                or not np.isfinite(vector).all()
            ):
                raise ValueError
        except (ValueError, TypeError, OverflowError):
            raise InputError(f"The embedding of item {item!r} {scalars.NOT_A_VECTOR}.") from None
        vectors[item] = vector
    if len(widths := sorted(set(map(len, vectors.values())))) > 1:
        raise InputError(f"Some embeddings have {widths[0]} numbers, and others {widths[-1]}. Use one model.")
    if not vectors:
        return [], np.empty((0, 0), np.float32)
    return list(vectors), unit_vectors(np.array(list(vectors.values())))


@lru_cache(256)
def _match_fields(
    names: tuple[str, ...], wanted: tuple[str, ...], choices: tuple[tuple[str, str], ...]
) -> dict[str, str]:
    """A field under the schema's very name is never ambiguous, though `--column` still overrules it."""
    chosen = dict(choices)
    exact = {name: name for name in names if name in SCHEMA and name not in chosen.values()}
    mapping = match_names(names, wanted, exact | chosen, {})
    # A rank request needs no time, so a feature called `day` must not be taken for one.
    if mapping.get("timestamp") in set(wanted) - {"timestamp", chosen.get("timestamp")}:
        del mapping["timestamp"]
    return mapping


def _nested_fields(row: Mapping[str, Any], dotted_names: Sequence[str]) -> dict[str, Any]:
    """The values that names such as `properties.sku` reach in a row. Of `a.b|c.d`, the first that it has."""
    found: dict[str, Any] = {}
    fields = [field for field in row if isinstance(field, str)]
    for name in dotted_names:
        for path, root in roots_of(name, fields).items():
            value = look_up(row[root], path[len(root) :].split(".")[1:])
            if value is not None and (is_missing_id(found.get(name)) or as_list(found[name]) == []):
                found[name] = value
    return found


@cache
def _value_parser(name: str, kind: Kind, time_format: TimeFormat) -> Callable[[Any], Any]:
    parse = (
        partial(parse_time, time_format=time_format.for_column(name)) if kind == "time" else _PARSERS[kind]
    )

    longest = MAX_ID_LENGTH * (MOST_GROUP_VALUES if kind == "group" else 1)

    def check_size(value: Any) -> None:
        if isinstance(value, str):
            if len(value) > longest:
                raise ValueError(f"it has {len(value):,} characters, and the limit is {longest:,}")
        elif isinstance(value, list | tuple) and len(value) > _MOST_VALUES_WITH_REPEATS:
            raise ValueError(scalars.TOO_MANY_VALUES)

    def parse_bounded(value: Any) -> Any:
        check_size(value)  # Before parsing, which would take seconds for the largest body.
        parsed = parse(value if type(value) in (str, int) else scalars.python_value(value))
        if isinstance(parsed, str):
            check_size(parsed)
            parsed.encode()  # Refuses half of a surrogate pair.
        return parsed

    return parse_bounded


@cache
def _cached_encoder(name: str, kind: Kind, time_format: TimeFormat) -> Callable[[Any], int]:
    """A raw label or time -> what an array holds for it. It raises TypeError for an unhashable value."""
    parse = _value_parser(name, kind, time_format)
    return lru_cache(1 << 16, typed=True)(lambda value: as_array([parse(value)], kind).item())


@cache
def _list_encoder(kind: Kind) -> Callable[[Any], tuple[int, bytes | None]]:
    """A raw label -> its key, and its packed values if it lists several."""
    parse = _value_parser("", kind, TimeFormat())

    @lru_cache(1 << 14, typed=True)
    def encode(value: Any) -> tuple[int, bytes | None]:
        label = parse(value)
        key = keys_of([label]).item()
        return key, packed_lists([label], kind).get(key)

    return encode


def _usual_values(raw: list[Any], kind: Kind, time_format: TimeFormat) -> list[Any] | None:
    """A column of plain values, checked without a Python call for each. None for any other column."""
    types = set(map(type, raw))
    if types == {str} and kind in LABEL_KINDS:
        plain = not "".join(raw).encode(errors="replace").translate(None, _PLAIN_CHARACTERS)
        plain = plain and max(map(len, raw)) <= MAX_ID_LENGTH
        return raw if plain and scalars.NULL_IDS.isdisjoint(raw) else None
    if types == {float} and kind == "number":
        return raw if sum(map(abs, raw)) < scalars.LARGEST_NUMBER else None
    if types == {int} and (low := min(raw)) >= 0 and (high := max(raw)) < 2**63:
        if kind == "flag":
            return list(map(bool, raw)) if high <= 1 else None
        if kind != "time":
            return list(map(float if kind == "number" else str, raw))
        digits = len(str(low))
        if (
            digits == len(str(high))
            and digits in _PRESENT_DAY_EPOCHS
            and not (time_format.unit or time_format.pattern)
        ):
            return [value * _PRESENT_DAY_EPOCHS[digits] for value in raw]
    return None
