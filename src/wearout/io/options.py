"""How to read a log. Command options and Python keywords both derive from these fields."""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal, TypedDict

from wearout.data.schema import (
    LABEL_KINDS,
    MOST_GROUP_COLUMNS,
    MOST_OUTCOMES,
    MOST_SEGMENT_COLUMNS,
    OPTIONAL_COLUMNS,
    SCHEMA,
    SIMILAR,
)
from wearout.errors import InputError
from wearout.runtime.options import option

_LISTS = (
    "groups",
    "by",
    "outcomes",
    "features",
    "label_features",
    "shown_events",
    "click_events",
    "nothing_sent",
)


class ReadKeywords(TypedDict, total=False):
    """The fields of `ReadOptions`, for functions that take them as `**reading: Unpack[ReadKeywords]`."""

    format: str | None
    items: Any
    users: Any
    identities: Any
    columns: Mapping[str, str]
    groups: Sequence[str]
    by: Sequence[str]
    outcomes: Sequence[str]
    similar_threshold: float | None
    features: Sequence[str]
    label_features: Sequence[str]
    shown_events: Sequence[str]
    click_events: Sequence[str]
    nothing_sent: Sequence[str]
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
    items: Any = option(None, "--items", "FILE", "Item attributes: category, published, embedding, groups.")
    users: Any = option(None, "--users", "FILE", "User attributes: gender, age, arm.")
    identities: Any = option(None, "--identities", "FILE", "anonymous_id and user_id: ids of one person.")
    columns: Mapping[str, str] = option(
        {}, "--column", "OURS=YOURS", "Name a column, as in user_id=uid; 'position=' ignores one. Repeatable."
    )
    groups: Sequence[str] = option(
        (), "--group", "COLUMN", "Something else that users tire of, such as author or brand. Repeatable."
    )
    by: Sequence[str] = option((), "--by", "COLUMN", "A segment, such as country or device. Repeatable.")
    outcomes: Sequence[str] = option(
        (), "--outcome", "NAME", "A column or event that follows an impression, such as revenue. Repeatable."
    )
    similar_threshold: float | None = option(
        None,
        "--similar-threshold",
        "COSINE",
        "How alike near-duplicates' embeddings are. Default: from the data.",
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
    nothing_sent: Sequence[str] = option(
        (), "--nothing-sent", "ID", "An item_id that means no item was sent; '' for an empty one. Repeatable."
    )
    timezone: str = option("UTC", "--timezone", "ZONE", "The zone of times that name none.")
    time_format: str | None = option(
        None, "--time-format", "FORMAT", "A pattern such as %d/%m/%Y, or s, ms, us, ns, days or spreadsheet."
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
        return (
            *filter(None, self.columns.values()),
            *self.extra_inputs,
            *self.label_features,
            *self.outcomes,
        )

    @property
    def extra_inputs(self) -> tuple[str, ...]:
        """The groups, features and segments: the user's own columns that are known before an impression."""
        return tuple(dict.fromkeys((*self.groups, *self.features, *self.by)))

    def flag_of(self, name: str) -> str:
        """The option that named one of the user's own columns."""
        flags = {
            "--group": self.groups,
            "--feature": self.features,
            "--by": self.by,
            "--outcome": self.outcomes,
        }
        return next(flag for flag, names in flags.items() if name in names)

    def checked(self) -> "ReadOptions":
        """These options in their one spelling, or an `InputError` for any that cannot be used."""
        lists: dict[str, Any] = {}
        for name in _LISTS:
            given = getattr(self, name)
            given = () if given is None or (given == "" and name != "nothing_sent") else given
            lists[name] = tuple(dict.fromkeys(map(str, [given] if isinstance(given, str | int) else given)))
        lists["features"] = tuple(dict.fromkeys((*lists["features"], *lists["label_features"])))
        extra = [*lists["groups"], *lists["features"]]
        for name in extra:
            is_reserved = name == "history" or (name in SCHEMA and not SCHEMA[name].may_be_extra)
            if is_reserved or extra.count(name) > 1:
                raise InputError(
                    f"'{name}' already has a meaning, so it cannot be a --group or --feature too."
                )
        lists["by"] = tuple(name for name in lists["by"] if name != "surface")  # It is a segment anyway.
        _check_groups(lists["groups"])
        _check_segments(lists["by"])
        _check_outcomes(lists["outcomes"], [*extra, *lists["by"]])
        extra += [*lists["by"], *lists["outcomes"]]
        threshold = self.similar_threshold
        if threshold is not None and not (isinstance(threshold, Real) and 0 < threshold <= 1):
            raise InputError(f"--similar-threshold takes a cosine above 0 and up to 1, not {threshold!r}.")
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


def _check_groups(groups: Sequence[str]) -> None:
    count = len(set(groups) - {SIMILAR})  # A model or a policy may add `similar` to the user's own.
    if count > MOST_GROUP_COLUMNS:
        raise InputError(
            f"--group takes up to {MOST_GROUP_COLUMNS} columns, not {count}. Keep those that users may tire "
            "of, and name the rest with --label-feature."
        )


def _check_segments(by: Sequence[str]) -> None:
    if len(by) > MOST_SEGMENT_COLUMNS:
        raise InputError(f"--by takes up to {MOST_SEGMENT_COLUMNS} columns, not {len(by)}.")
    for name in by:
        if name in ("history", "week", SIMILAR) or (name in SCHEMA and SCHEMA[name].core):
            raise InputError(
                f"'{name}' already has a meaning, so it cannot be a --by too. To use your column under "
                f"another name: --by my_{name} --column my_{name}={name}"
            )
        if name in SCHEMA and SCHEMA[name].kind not in LABEL_KINDS:
            raise InputError(
                f"--by takes labels, and '{name}' is a {SCHEMA[name].kind}. Add a column of bands."
            )


def _check_outcomes(outcomes: Sequence[str], inputs: Sequence[str]) -> None:
    if len(outcomes) > MOST_OUTCOMES:
        raise InputError(f"--outcome takes up to {MOST_OUTCOMES} names, not {len(outcomes)}.")
    for name in outcomes:
        if name in inputs:
            raise InputError(
                f"'{name}' is an --outcome, which is not known when items are ranked. Leave it out of "
                "--feature, --group and --by."
            )
        is_free = name not in SCHEMA or (name in OPTIONAL_COLUMNS and SCHEMA[name].outcome)
        if name in ("history", SIMILAR) or not is_free:
            raise InputError(f"'{name}' already has a meaning, so it cannot be an --outcome too.")
