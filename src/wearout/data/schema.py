"""The columns that wearout understands, each declared once.

The readers of files, frames and requests, `Log`, `Batch`, the store, the leak check, attribute filling and
the table in docs/input.md all derive from `SCHEMA`. To add an optional column, add a `ColumnSpec` to it.

This module imports no array library, because the command line needs it before any heavy import.
"""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["id", "label", "category", "group", "number", "outcome", "time", "flag", "vector"]
"""How a column's values are read and held.

An `id` and a `label` are opaque text; an id must be present. A `group` is a label that may list several
values, and a `category` is the first value of such a list. A `number` is a float32, and an `outcome` is a
number or a flag held as one. A `time` is microseconds since 1970 in UTC, a `flag` is true or false, and a
`vector` is a list of numbers.
"""

LABEL_KINDS = ("id", "label", "category", "group")

Owner = Literal["impression", "item", "user"]
"""What a column describes. Gaps in an item's or user's column are filled from side tables and other rows."""

ExtraColumns = tuple[tuple[str, Kind], ...]
"""The name and kind of each column that a user adds to the schema with `--group`, `--by` and so on."""

SIMILAR = "similar"
"""The group that embeddings give: an item's cluster of near-duplicates."""
MESSAGE_SURFACES = r"(?i)push|notif|mail|sms|newsletter"
"""Matches the name of a surface whose items are sent to the user, who does not come for them."""

MOST_SEGMENT_COLUMNS, MOST_SEGMENTS, MOST_OUTCOMES = 8, 1000, 16
"""The limits on `--by` columns, on the values of one such column and on outcomes."""
MOST_GROUP_COLUMNS, MOST_GROUP_VALUES, MOST_EMBEDDING_WIDTH = 32, 100, 4096
"""The limits on `--group` columns, on the values in one cell of such a column and on an embedding's size."""


@dataclass(frozen=True)
class ColumnSpec:
    """The declaration of one column.

    Attributes:
        name: The column's name in a `Log`, a request and every output.
        kind: How its values are read and held.
        meaning: Its description in the docs.
        owner: Whether it describes the impression, the item or the user.
        aliases: Other names that it is found under, separated by spaces.
        weak_aliases: Names that often mean something else. They count only if no better name is present.
        required: Every log must have it.
        core: It is folded into the fixed fields of a `Log`. Any other column is optional, and is carried
            along under its name.
        outcome: It is known only after the impression, so it is never read from candidates.
        ranker_input: Rankers may read it from each candidate.
        in_history: Rankers and rules may read it from a user's past events too.
        per_request: It is the same for a whole slate, so a rank request may give it beside `user_id`.
        may_be_extra: A `--group` or `--feature` may have this name, and is then read as that option says.
            Set it for a new column, because users' scripts and saved models may already use the name so.
    """

    name: str
    kind: Kind
    meaning: str
    owner: Owner = "impression"
    aliases: str = ""
    weak_aliases: str = ""
    required: bool = False
    core: bool = False
    outcome: bool = False
    ranker_input: bool = False
    in_history: bool = False
    per_request: bool = False
    may_be_extra: bool = False


_COLUMNS = (
    ColumnSpec(
        "user_id",
        "id",
        "Who was shown the item.",
        aliases="user uid visitor_id member_id customer_id reader_id",
        weak_aliases="visitor customer",
        required=True,
        core=True,
        per_request=True,
    ),
    ColumnSpec(
        "anonymous_id",
        "label",
        "It stands in for an empty `user_id`.",
        aliases="anon_id",
        core=True,
        per_request=True,
        may_be_extra=True,
    ),
    ColumnSpec(
        "item_id",
        "id",
        "What was shown.",
        aliases="item iid video_id article_id movie_id product_id object_id content_id news_id post_id "
        "track_id song_id ad_id doc_id sku asin",
        weak_aliases="video article product",
        required=True,
        core=True,
    ),
    ColumnSpec(
        "timestamp",
        "time",
        "When the item was shown.",
        aliases="ts time time_ms time_s timestamp_ms timestamp_us ts_ms datetime event_time event_timestamp "
        "event_ts impression_time shown_at view_time unix_time",
        weak_aliases="date created_at event_date dt day",
        required=True,
        core=True,
        per_request=True,
    ),
    ColumnSpec(
        "clicked",
        "flag",
        "Whether the item was clicked.",
        aliases="click is_click is_clicked was_clicked has_click clk label",
        weak_aliases="clicks",
        core=True,
        outcome=True,
    ),
    ColumnSpec(
        "event",
        "label",
        "Whether the row is an impression or a click.",
        aliases="event_type event_name",
        weak_aliases="action behavior behaviour behavior_type action_type",
        core=True,
    ),
    ColumnSpec(
        "shown",
        "flag",
        "False for a click or outcome that is reported on its own, or if nothing was sent.",
        core=True,
        outcome=True,
    ),
    ColumnSpec(
        "viewed",
        "flag",
        "False if the row was served but never on screen.",
        aliases="is_viewed was_viewed",
        core=True,
        outcome=True,
        may_be_extra=True,
    ),
    ColumnSpec(
        "click_time",
        "time",
        "When the click happened. It is `timestamp` by default, and never earlier.",
        aliases="clicked_at click_ts click_timestamp click_time_ms",
        core=True,
        outcome=True,
    ),
    ColumnSpec(
        "impression_id",
        "label",
        "A slate is the rows that share user, time and this id.",
        aliases="request_id slate_id list_id ranking_id imp_id",
        core=True,
        per_request=True,
    ),
    ColumnSpec(
        "position",
        "number",
        "The display slot. Row order never stands in for it.",
        aliases="pos slot",
        weak_aliases="rank",
        ranker_input=True,
        in_history=True,
    ),
    ColumnSpec(
        "surface",
        "label",
        "Where the item was shown, such as home, related or push.",
        aliases="surface_id surface_name",
        ranker_input=True,
        in_history=True,
        per_request=True,
        may_be_extra=True,
    ),
    ColumnSpec(
        "category",
        "category",
        "The item's category. Of several, the first counts.",
        owner="item",
        aliases="category_id cat cat_id cate_id categories genre genres",
        weak_aliases="category_name topic tag tags",
        ranker_input=True,
        in_history=True,
    ),
    ColumnSpec("base_score", "number", "Your recommender's score.", aliases="score", ranker_input=True),
    ColumnSpec(
        "dwell",
        "number",
        "The time spent on the item, in any unit.",
        aliases="dwell_time dwell_ms dwell_seconds",
        weak_aliases="play_time_ms watch_time",
        outcome=True,
    ),
    ColumnSpec(
        "gender",
        "label",
        "The user's gender.",
        owner="user",
        aliases="sex user_gender",
        ranker_input=True,
        per_request=True,
    ),
    ColumnSpec(
        "age",
        "number",
        "The user's age.",
        owner="user",
        aliases="user_age",
        ranker_input=True,
        per_request=True,
    ),
    ColumnSpec(
        "published",
        "time",
        "When the item appeared.",
        owner="item",
        aliases="published_at published_time publish_time published_date publish_date upload_dt upload_time",
        ranker_input=True,
    ),
    ColumnSpec(
        "embedding",
        "vector",
        "The item's vector, from which near-duplicates are found.",
        owner="item",
        aliases="item_embedding embeddings",
        core=True,
        may_be_extra=True,
    ),
    ColumnSpec(
        "arm",
        "label",
        "The user's arm in an experiment.",
        owner="user",
        aliases="variant experiment_arm",
        per_request=True,
    ),
)

SCHEMA = {column.name: column for column in _COLUMNS}

REQUIRED = tuple(column.name for column in _COLUMNS if column.required)
OPTIONAL_COLUMNS = tuple(column.name for column in _COLUMNS if not column.core)
OUTCOMES = tuple(column.name for column in _COLUMNS if column.outcome)
ITEM_ATTRIBUTES = tuple(column.name for column in _COLUMNS if column.owner == "item" and not column.core)
USER_ATTRIBUTES = tuple(column.name for column in _COLUMNS if column.owner == "user")
RANKER_INPUTS = tuple(column.name for column in _COLUMNS if column.ranker_input)
HISTORY_COLUMNS = tuple(column.name for column in _COLUMNS if column.in_history)
REQUEST_COLUMNS = tuple(column.name for column in _COLUMNS if column.per_request)

SHOWN_EVENTS = ("view", "impression", "shown", "show", "exposure")
CLICK_EVENTS = ("click", "clicked")


def kinds_of(extra_columns: ExtraColumns, *names: str) -> dict[str, Kind]:
    """The kinds of the named columns of the schema, followed by those of the extra columns."""
    return {name: SCHEMA[name].kind for name in names} | dict(extra_columns)
