"""Which of a table's columns is which of ours."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from wearout.data.schema import SCHEMA
from wearout.errors import InputError
from wearout.io.sources.table import Table, listed, quoted


@lru_cache(4096)
def normal(name: str) -> str:
    """A name without letter case, punctuation, RecBole's `:token` or the ` (2)` of a second copy."""
    return re.sub(r":(token|float)(_seq)?$| \(\d+\)$|[\W_]", "", name.casefold())


_TIERS = {
    ours: [set(map(normal, tier.split())) for tier in (ours, column.aliases, column.weak_aliases)]
    for ours, column in SCHEMA.items()
}


def named(columns: Sequence[str], name: str) -> list[str]:
    """The columns that a user's `name` means: that very one, or else any that is spelled much like it."""
    return [name] if name in columns else [c for c in columns if normal(c) == normal(name) != ""]


def candidates_for(
    ours: str, columns: Sequence[str], chosen: Mapping[str, str], preferred: Mapping[str, Sequence[str]]
) -> list[str]:
    """The columns that could be ours: `chosen` by the user, `preferred` by a format, or usually so named."""
    if chosen.get(ours) == "":
        return []
    if ours in chosen and (found := named(columns, chosen[ours])):
        return found
    taken = {column for name in chosen.values() for column in named(columns, name)}
    free = [column for column in columns if column not in taken]
    tiers = [{normal(name)} for name in preferred.get(ours, ())] + _TIERS.get(ours, [{normal(ours)}])
    if ours not in _TIERS and ours in columns:
        return [ours]
    return next(filter(None, ([column for column in free if normal(column) in tier] for tier in tiers)), [])


def map_columns(
    table: Table, wanted: Iterable[str], chosen: Mapping[str, str], preferred: Mapping[str, Sequence[str]]
) -> dict[str, str]:
    """Our name -> the table's, for those of `wanted` that it has."""
    mapping = {}
    for ours in wanted:
        found = candidates_for(ours, table.columns, chosen, preferred)
        if len(found) > 1:
            raise InputError(
                f"{table.name}: {ours} could be any of {listed(found)}. "
                f"Choose one, as in --column {ours}={_argument(found[0])}."
            )
        if found:
            mapping[ours] = found[0]
    return mapping


def require(table: Table, mapping: Mapping[str, str], required: Sequence[str]) -> None:
    if missing := [ours for ours in required if ours not in mapping]:
        flags = " ".join(f"--column {ours}=NAME" for ours in missing)
        raise InputError(
            f"{table.name} has no column for {' or '.join(missing)}; it has {listed(table.columns)}. Name "
            f"yours with {flags}. A public data set may need --format, and an unusual file --separator."
        )


def _argument(name: str) -> str:
    return name if re.fullmatch(r"[\w.:-]+", name) else quoted(name)
