"""The simulator's records as the tables that a feed team would have: a log, items and identities."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
import polars as pl

from wearout.simulation.model.catalogue import embeddings
from wearout.simulation.model.population import COUNTRIES
from wearout.simulation.model.records import NONE, SURFACES
from wearout.simulation.scenario import MAX_USERS, Scenario

START = int(datetime(2024, 3, 4, tzinfo=UTC).timestamp()) * 1_000_000
"""When every simulated feed begins, in microseconds since 1970."""

GENDERS, ARMS, KINDS = ("female", "male"), ("A", "B"), ("story", "music")
OUTCOMES = ("revenue", "hide", "unsubscribe")
TRUTH = ("probability", "position_free", "item_fatigue", "category_fatigue")
APP_TRUTH = ("similar_fatigue", "author_fatigue", "tags_fatigue", "volume_fatigue")
"""Each of these is a column, with `true_` in front."""
ANONYMOUS_OFFSET = 100 * MAX_USERS
"""A user's anonymous id is their `user_id` plus this."""

_TIME = pl.Datetime("us", "UTC")


def impression_id(user: Any, visit: Any) -> Any:
    """The id of a user's nth slate. Visits are a minute or more apart, so a year holds under a million."""
    return user * 1_000_000 + visit


class LogTables:
    """Makes the tables of one scenario. Its logs all have one schema."""

    def __init__(self, scenario: Scenario):
        self._scenario = scenario
        settings, items, users = scenario.settings, scenario.items, scenario.users
        self.item_columns = pl.DataFrame(
            {
                "category": _named(items["category"], _numbered("topic", settings.categories)),
                "author": _named(items["author"], _numbered("author", settings.authors)),
                "published": pl.Series(items["published"] + START).cast(_TIME),
            }
        )
        self._user_columns = pl.DataFrame({"gender": _named(users["gender"], GENDERS), "age": users["age"]})
        if settings.arms:
            self._user_columns = self._user_columns.with_columns(arm=_named(users["arm"], ARMS))
        if settings.is_app:
            self.item_columns = self.item_columns.with_columns(kind=_named(items["is_music"], KINDS))
            self._user_columns = self._user_columns.with_columns(country=_named(users["country"], COUNTRIES))

    def frame(self, rows: np.ndarray) -> pl.DataFrame:
        """`ROW` records as a log in the row layout, with the truth."""
        settings = self._scenario.settings
        fields = pl.DataFrame({name: np.ascontiguousarray(rows[name]) for name in rows.dtype.names or ()})
        time, clicked = pl.col("time") + START, pl.col("click_delay") > 0
        events = fields.select(
            user_id="user",
            item_id="item",
            timestamp=time.cast(_TIME),
            impression_id=impression_id(pl.col("user").cast(pl.Int64), pl.col("visit")),
            position="position",
            clicked=clicked.cast(pl.Int8),
            click_time=pl.when(clicked).then(time + pl.col("click_delay")).cast(_TIME),
            dwell="dwell",
        )
        truth = fields.select(pl.col(TRUTH).name.prefix("true_"))
        if settings.ranker == "personalised":
            events = events.with_columns(fields["base_score"])
        if settings.is_app:
            is_anonymous = rows["time"] < self._scenario.users["login"][rows["user"]]
            events = events.with_columns(
                *fields.select("viewed", "revenue", pl.col("hide", "unsubscribe").cast(pl.Int8)),
                user_id=np.where(is_anonymous, rows["user"] + ANONYMOUS_OFFSET, rows["user"]),
                surface=_named(rows["surface"], SURFACES),
            )
            truth = truth.with_columns(
                *fields.select(pl.col(APP_TRUTH).name.prefix("true_")),
                true_story=self._scenario.items["story"][rows["item"]],
                true_user_id=fields["user"],
            )
        attributes = [*self.item_columns[fields["item"]], *self._user_columns[fields["user"]]]
        return pl.DataFrame([*events, *attributes, *truth])

    def items(self) -> pl.DataFrame:
        """Every item with its attributes. In an app they include `tags` and `embedding`."""
        settings, items = self._scenario.settings, self._scenario.items
        table = self.item_columns.with_row_index("item_id").cast({"item_id": pl.Int32})
        if not settings.is_app:
            return table
        tags = pl.Series(np.ascontiguousarray(items["tags"])).arr.to_list()
        return table.with_columns(
            tags=tags.list.eval(pl.format("tag-{}", pl.element().filter(pl.element() != NONE))),
            embedding=pl.Series(embeddings(settings, items)),
        )

    def identities(self) -> pl.DataFrame:
        """The anonymous id of each user who logged in during the log."""
        users = self._scenario.users
        ids = users["id"][users["login"] > 0]
        return pl.DataFrame({"anonymous_id": ids + ANONYMOUS_OFFSET, "user_id": ids})


def _numbered(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number}" for number in range(count)]


def _named(codes: np.ndarray, names: Sequence[str]) -> pl.Series:
    return pl.Series(names, dtype=pl.Enum(names)).gather(codes.astype(np.uint32))
