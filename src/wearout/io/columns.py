"""Which of a table's columns is which of ours."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from wearout.errors import InputError
from wearout.io.sources.table import Table, listed, quoted

REQUIRED = ("user_id", "item_id", "timestamp")
OUTCOMES = ("clicked", "click_time", "dwell")

_OTHER_NAMES = {
    # A name after `|` counts only where no name before it is there.
    "user_id": "user uid visitor_id member_id customer_id reader_id | visitor customer",
    "item_id": "item iid video_id article_id movie_id product_id object_id content_id news_id post_id "
    "track_id song_id ad_id doc_id sku asin | video article product",
    "timestamp": "ts time time_ms time_s timestamp_ms timestamp_us ts_ms datetime event_time event_timestamp "
    "event_ts impression_time shown_at view_time unix_time | date created_at event_date dt day",
    "clicked": "click is_click is_clicked was_clicked has_click clk label | clicks",
    "event": "event_type event_name | action behavior behaviour behavior_type action_type",
    "shown": "",
    "click_time": "clicked_at click_ts click_timestamp click_time_ms",
    "impression_id": "request_id slate_id list_id ranking_id imp_id",
    "position": "pos slot | rank",
    "category": "category_id cat cat_id cate_id categories genre genres | category_name topic tag tags",
    "base_score": "score",
    "dwell": "dwell_time dwell_ms dwell_seconds | play_time_ms watch_time",
    "gender": "sex user_gender",
    "age": "user_age",
    "published": "published_at published_time publish_time published_date publish_date upload_dt upload_time",
    "arm": "variant experiment_arm",
}
OURS = tuple(_OTHER_NAMES)


@lru_cache(4096)
def normal(name: str) -> str:
    """A name without letter case, punctuation, RecBole's `:token` or the ` (2)` of a second copy."""
    return re.sub(r":(token|float)(_seq)?$| \(\d+\)$|[\W_]", "", name.casefold())


_TIERS = {
    ours: [{normal(name) for name in tier.split()} for tier in (ours, *others.split("|"))]
    for ours, others in _OTHER_NAMES.items()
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
