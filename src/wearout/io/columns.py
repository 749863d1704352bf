"""Matching the column names of a table or a request to those of the schema."""

import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache

from wearout.data.schema import SCHEMA
from wearout.errors import InputError
from wearout.io.sources.table import Table, listed, quoted


@lru_cache(4096)
def normal(name: str) -> str:
    """A name without letter case, punctuation, RecBole's `:token` or the ` (2)` of a second copy."""
    return re.sub(r":(token|float)(_seq)?$| \(\d+\)$|[\W_]", "", name.casefold())


_NAMES_BY_STRENGTH = {
    name: [set(map(normal, names.split())) for names in (name, column.aliases, column.weak_aliases)]
    for name, column in SCHEMA.items()
}


def named(columns: Sequence[str], name: str) -> list[str]:
    """The columns that a user's `name` means: that very one, or else any that is spelled much like it."""
    return [name] if name in columns else [c for c in columns if normal(c) == normal(name) != ""]


def candidates_for(
    name: str, columns: Sequence[str], chosen: Mapping[str, str], preferred: Mapping[str, Sequence[str]]
) -> list[str]:
    """Those of `columns` that could be the schema's column `name`, or the extra column of that name.

    Args:
        name: The column to look for.
        columns: The source's column names.
        chosen: The user's `--column` choices, which come first. An empty choice ignores the column.
        preferred: A public format's names, which come before the schema's own.
    """
    if chosen.get(name) == "":
        return []
    if name in chosen and (found := named(columns, chosen[name])):
        return found
    if name not in SCHEMA and name in columns:
        return [name]
    taken = {column for choice in chosen.values() for column in named(columns, choice)}
    formats_names = [{normal(each)} for each in preferred.get(name, ())]
    for names in (*formats_names, *_NAMES_BY_STRENGTH.get(name, [{normal(name)}])):
        if found := [column for column in columns if normal(column) in names and column not in taken]:
            return found
    return []


def match_names(
    columns: Sequence[str],
    wanted: Iterable[str],
    chosen: Mapping[str, str],
    preferred: Mapping[str, Sequence[str]],
) -> dict[str, str]:
    """Each `wanted` name that is found -> its name among `columns`. Raises ValueError if it is unclear."""
    mapping = {}
    for name in wanted:
        found = candidates_for(name, columns, chosen, preferred)
        if len(found) > 1:
            example = found[0] if re.fullmatch(r"[\w.:-]+", found[0]) else quoted(found[0])
            raise ValueError(
                f"{name} could be any of {listed(found)}. Choose one, as in --column {name}={example}"
            )
        if found:
            mapping[name] = found[0]
    # Beside `clicked`, a column with a vague name such as `action` is something other than the event.
    is_vague = "event" not in chosen and not mapping.get("event", "event").lower().startswith("event")
    if is_vague and candidates_for("clicked", columns, chosen, {}):
        del mapping["event"]
    return mapping


def map_columns(
    table: Table,
    wanted: Iterable[str],
    required: Sequence[str],
    chosen: Mapping[str, str],
    preferred: Mapping[str, Sequence[str]],
) -> dict[str, str]:
    """`match_names` for a table. Raises `InputError` if a name is ambiguous or a `required` one is absent."""
    try:
        mapping = match_names(table.columns, wanted, chosen, preferred)
    except ValueError as error:
        raise InputError(f"{table.name}: {error}.") from None
    missing = [name for name in required if name not in mapping]
    for name in missing:
        if chosen.get(name):
            raise unknown_column(f"--column {name}=", chosen[name], table.name, table.columns)
    if missing:
        flags = " ".join(f"--column {name}=NAME" for name in missing)
        raise InputError(
            f"{table.name} has no column for {' or '.join(missing)}; it has {listed(table.columns)}. Name "
            f"yours with {flags}. A public data set may need --format, and an unusual file --separator."
        )
    return mapping


def unknown_column(option: str, name: str, source: str, columns: Sequence[str]) -> InputError:
    """The error for an `option` that gives a column `name` which the source lacks."""
    guess = "".join(f" Did you mean {quoted(close)}?" for close in get_close_matches(name, columns, 1))
    return InputError(f"{option}{name} names no column of {source}.{guess} There are {listed(columns, 40)}.")
