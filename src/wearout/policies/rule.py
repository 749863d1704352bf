"""`Rule`, the one form for caps, cooldowns, volume limits and negative feedback."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from numbers import Integral
from typing import Any, Literal

from wearout.data.scalars import parse_label
from wearout.data.schema import LABEL_KINDS, SCHEMA
from wearout.errors import InputError
from wearout.policies.durations import duration_text, parse_duration, period_in_words

ITEM, USER, CLICK = "item", "user", "click"
LONGEST_WINDOW = timedelta(days=36_500)
MAX_COUNT = 20_000
"""A candidate sees only this many of its user's newest events, so a higher `max` could never be reached."""
MAX_VALUES, MAX_NAME_LENGTH = 10_000, 256

Filter = Mapping[str, tuple[str, ...]]
"""The values that each of some columns may have. A row matches if it has one of them in every column."""

_SYNONYMS = {"item_id": ITEM, "user_id": USER, "clicked": CLICK}


@dataclass(frozen=True, init=False)
class Rule:
    """Holds a candidate once `max` counted events with its value of `by` lie within `per`."""

    by: str
    of: str | None
    max: int
    per: timedelta
    where: Filter = field(hash=False)
    count: Filter = field(hash=False)
    action: Literal["demote", "drop"]
    on_outage: Literal["allow", "drop"]
    name: str | None

    def __init__(
        self,
        *,
        max: int,
        per: str | timedelta,
        by: str = ITEM,
        of: str | None = None,
        where: Mapping[str, Any] | None = None,
        count: Mapping[str, Any] | None = None,
        action: Literal["demote", "drop"] = "demote",
        on_outage: Literal["allow", "drop"] = "allow",
        name: str | None = None,
    ):
        """Check and keep the fields, which are those of a `[[rule]]` in a policy file.

        Args:
            max: How many events are allowed. A cooldown is a rule with `max=1`.
            per: The window, such as "30m" or "7d". An event that is exactly this old no longer counts.
            by: The key: "item", "similar", "category", a group such as "creator", or "user" for any item.
            of: An outcome to count in place of impressions, such as "hide", or "click".
            where: The candidates that the rule may hold, as in `{"surface": ["home", "push"]}`. All if None.
            count: The events that the rule counts, in the same form. All if None.
            action: "demote" puts a held item last, and "drop" leaves it out.
            on_outage: With "drop", the candidates of `where` are left out while the store is down.
            name: What `held_by` and the metrics call the rule. By default its place, as in "rule 2".

        Raises:
            InputError: If a field is not valid. The message names it.
        """

        def keep(own_name: str, value: Any, check: Callable[[Any], Any]) -> None:
            try:
                object.__setattr__(self, own_name, check(value))
            except ValueError as error:
                raise InputError(f"'{own_name}' {error}, not {value!r:.80}.") from None

        keep("by", by, _label_column)
        keep("of", of, _outcome)
        keep("max", max, _limit)
        keep("per", per, lambda value: parse_duration(value, LONGEST_WINDOW))
        keep("where", where, _filter)
        keep("count", count, _filter)
        keep("action", action, _one_of("demote", "drop"))
        keep("on_outage", on_outage, _one_of("allow", "drop"))
        keep("name", name, lambda value: None if value is None else _name(value))

    def as_table(self) -> dict[str, Any]:
        """The fields as a policy file has them. `Rule(**rule.as_table())` equals the rule."""
        table = {
            "name": self.name,
            "by": self.by,
            "of": self.of,
            "max": self.max,
            "per": duration_text(self.per),
            "where": {column: list(values) for column, values in self.where.items()},
            "count": {column: list(values) for column, values in self.count.items()},
            "action": self.action if self.action == "drop" else None,
            "on_outage": self.on_outage if self.on_outage == "drop" else None,
        }
        return {name: value for name, value in table.items() if value}

    def in_words(self) -> str:
        """The rule for a reader, as in "at most 2 impressions of an item per day, where surface is home"."""
        keys = {ITEM: " of an item", "similar": " of an item and its near-duplicates", USER: ""}
        events = f"{self.max} {'impression' if self.of is None else repr(self.of)}"
        events += "s" if self.of is None and self.max > 1 else ""
        key = keys.get(self.by, f" of one {self.by}")
        limit = "at most" if self.of is None else "none after"
        parts = [f"{limit} {events}{key} per {period_in_words(self.per)}"]
        filters = {"where": self.where, "counting only where": self.count}
        if self.where == self.count:
            filters = {"among those where": self.where}
        for label, conditions in filters.items():
            if conditions:
                each = (f"{column} is {' or '.join(values)}" for column, values in conditions.items())
                parts.append(f"{label} {' and '.join(each)}")
        return ", ".join(parts)


def _name(value: Any) -> str:
    if not (isinstance(value, str) and 0 < len(value.strip()) <= MAX_NAME_LENGTH):
        raise ValueError(f"must be one name of 1 to {MAX_NAME_LENGTH} characters")
    return value.strip()


def _label_column(value: Any) -> str:
    name = _SYNONYMS.get(_name(value), _name(value))
    if name in SCHEMA and not (SCHEMA[name].kind in LABEL_KINDS and SCHEMA[name].ranker_input):
        raise ValueError("must name a column of labels that candidates have, such as category or surface")
    return name


def _outcome(value: Any) -> str | None:
    name = None if value is None else _SYNONYMS.get(_name(value), _name(value))
    if name in SCHEMA or name in (ITEM, USER):
        raise ValueError('must name an outcome, such as "hide" or "click"')
    return None if name in ("impression", "impressions") else name


def _limit(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= MAX_COUNT:
        raise ValueError(f"must be a whole number from 1 to {MAX_COUNT:,}")
    return int(value)


def _one_of(*choices: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if value not in choices:
            raise ValueError(f'must be "{choices[0]}" or "{choices[1]}"')
        return value

    return check


def _filter(value: Any) -> Filter:
    if not isinstance(value, Mapping | None):
        raise ValueError('must be a table of columns and their values, such as { surface = ["push"] }')
    conditions = {}
    for column, given in (value or {}).items():
        values = list(given) if isinstance(given, list | tuple) else [given]
        are_labels = all(isinstance(each, str | int | float) and parse_label(each) for each in values)
        if not (are_labels and 0 < len(values) <= MAX_VALUES):
            raise ValueError(f"must give '{column}' 1 to {MAX_VALUES:,} values, none of them empty or nested")
        if _label_column(column) == USER:
            raise ValueError("must name segments, such as surface or country, and not single users")
        conditions[_label_column(column)] = tuple(dict.fromkeys(str(parse_label(each)) for each in values))
    return conditions
