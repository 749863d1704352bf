"""How to read a log. Command options and Python keywords both derive from these fields."""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict

from wearout.data.schema import SCHEMA
from wearout.errors import InputError
from wearout.runtime.options import option


class ReadKeywords(TypedDict, total=False):
    """The fields of `ReadOptions`, for functions that take them as `**reading: Unpack[ReadKeywords]`."""

    format: str | None
    items: Any
    users: Any
    columns: Mapping[str, str]
    groups: Sequence[str]
    features: Sequence[str]
    label_features: Sequence[str]
    shown_events: Sequence[str]
    click_events: Sequence[str]
    timezone: str
    time_format: str | None
    ties: Literal["together", "file-order"]
    encoding: str | None
    separator: str | None
    skip_bad_rows: bool


@dataclass(frozen=True)
class ReadOptions:
    """The options for reading a log. `read_log` describes each."""

    format: str | None = option(
        None,
        "--format",
        "NAME",
        "A public format: kuairand, metarank, mind, ebnerd, taobao, recbole or personalize.",
    )
    items: Any = option(None, "--items", "FILE", "Item attributes: category, published, groups.")
    users: Any = option(None, "--users", "FILE", "User attributes: gender, age, arm.")
    columns: Mapping[str, str] = option(
        {}, "--column", "OURS=YOURS", "Name a column, as in user_id=uid; 'position=' ignores one. Repeatable."
    )
    groups: Sequence[str] = option(
        (), "--group", "COLUMN", "Something else that users tire of, such as author or brand. Repeatable."
    )
    features: Sequence[str] = option(
        (), "--feature", "COLUMN", "A further column for rankers to read. Repeatable."
    )
    label_features: Sequence[str] = option(
        (), "--label-feature", "COLUMN", "A --feature that holds labels, though they may look like numbers."
    )
    shown_events: Sequence[str] = option(
        (), "--shown-event", "NAME", "An 'event' value that means shown. Repeatable."
    )
    click_events: Sequence[str] = option(
        (), "--click-event", "NAME", "An 'event' value that means clicked. Repeatable."
    )
    timezone: str = option("UTC", "--timezone", "ZONE", "The zone of times that name none.")
    time_format: str | None = option(
        None, "--time-format", "FORMAT", "A pattern such as %d/%m/%Y, or s, ms, us, ns or spreadsheet."
    )
    ties: Literal["together", "file-order"] = option(
        "together", "--ties", "HOW", "'file-order' spreads out a user's events that share a time."
    )
    encoding: str | None = option(None, "--encoding", "NAME", "The text encoding, if the guess is wrong.")
    separator: str | None = option(None, "--separator", "CHAR", "The separator, if the guess is wrong.")
    skip_bad_rows: bool = option(False, "--skip-bad-rows", "", "Set unreadable rows aside and count them.")

    @property
    def named_columns(self) -> tuple[str, ...]:
        """Every name of a source's column that the user gave."""
        return (*filter(None, self.columns.values()), *self.groups, *self.features, *self.label_features)

    def checked(self) -> "ReadOptions":
        """These options in their one spelling, or an `InputError` for any that cannot be used."""
        lists: dict[str, Any] = {}
        for name in ("groups", "features", "label_features", "shown_events", "click_events"):
            given = getattr(self, name) or ()
            lists[name] = tuple(dict.fromkeys(map(str, [given] if isinstance(given, str | int) else given)))
        lists["features"] = tuple(dict.fromkeys((*lists["features"], *lists["label_features"])))
        extra = [*lists["groups"], *lists["features"]]
        for name in extra:
            is_reserved = name == "history" or (name in SCHEMA and not SCHEMA[name].may_be_extra)
            if is_reserved or extra.count(name) > 1:
                raise InputError(
                    f"'{name}' already has a meaning, so it cannot be a --group or --feature too."
                )
        columns = {
            ours: "" if theirs is None else str(theirs) for ours, theirs in (self.columns or {}).items()
        }
        if unknown := sorted(columns.keys() - {*SCHEMA, *extra}):
            raise InputError(
                f"--column takes OURS=YOURS, and '{unknown[0]}' is none of ours: {', '.join(SCHEMA)}."
            )
        if self.ties not in ("together", "file-order"):
            raise InputError(f"--ties takes 'together' or 'file-order', not '{self.ties}'.")
        separator = "\t" if self.separator in ("\\t", "tab") else self.separator
        if separator is not None and not re.fullmatch(r"[^\w\n\r\"\x80-\U0010ffff]", separator):
            raise InputError(f"--separator takes one ASCII mark, such as ';' or 'tab', not '{separator}'.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InputError(f"--encoding {self.encoding} is unknown. Try utf-8, utf-16 or cp1252.") from None
        return replace(self, columns=columns, separator=separator, encoding=self.encoding or None, **lists)
