"""The NumPy record types in which the simulator's kernels hold users, items and their state.

Times are microseconds since the feed began. Fields named `level`, `appeal`, `interest` and `score` are
logarithms.
"""

from typing import Any

import numpy as np

SECOND = 1_000_000
MINUTE = 60 * SECOND
DAY = 1440 * MINUTE
NONE = -1
"""Stands for a visit that never comes, and for a tag or memory slot that an item does not have."""

POPULAR, PERSONALISED, RANDOM = range(3)
HOME, RELATED, PUSH = range(3)
SURFACES = ("home", "related", "push")

TASTE_DIMENSIONS = 4
MAX_TAGS = 3
MAX_PRODUCTION_CAP = 4


def _record(**fields: Any) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


PARAMETERS = _record(
    end="i8", stock_period="i8", ranker="i8", withdraw_clicked="?", level="f8", taste="f8", stay_odds="f8",
    slate_length=("i8", 3), position_bias=("f8", 3), surface_level=("f8", 3),
    ranker_noise="f8", ranker_error="f8", click_feedback="f8", production_cap="i8",
    early_rise="f8", item_strength="f8", item_recovery="f8", category_strength="f8", category_recovery="f8",
    similar_strength="f8", author_strength="f8", tag_strength="f8", push_strength="f8", fatigue_growth="f8",
    favourite_boost="f8", annoyance="f8", scroll_rate="f8", related_rate="f8", pushes_per_day="f8",
    hide_rate="f8", unsubscribe_rate="f8",
)  # fmt: skip
"""The settings as the kernels read them. The arrays of three have one value for each surface."""

USER = _record(
    key="u8", login="i8", id="i4", sessions="f4", level="f4", tiring="f4", push_share="f4",
    vector=("f4", TASTE_DIMENSIONS), age="u1", gender="u1", arm="u1", country="u1",
)  # fmt: skip
"""`key` seeds the user's random draws. Before `login`, the log shows the user under an anonymous id."""

ITEM = _record(
    published="i8", category="i4", author="i4", story="i4", tags=("i4", MAX_TAGS), price="f4",
    vector=("f4", TASTE_DIMENSIONS), is_music="?", has_tiring_author="?",
    slot="i4", category_slot="i4", author_slot="i4", story_slot="i4", tag_slots=("i4", MAX_TAGS),
)  # fmt: skip
"""`story` is the number of the item that this one reposts, or its own. The slots index a user's memory."""

STOCK = _record(item="i4", appeal="f4", popularity="f4")
"""A live item during one period. Each period's stock is sorted by popularity, the feed's guess at appeal."""

EXPOSURE = _record(time="i8", load="f8", owner="i4", recent=("i4", MAX_PRODUCTION_CAP), clicked="?")
"""One slot of a user's memory: their exposure to an item, category, author, story or tag.

`load` is the decayed count of impressions as of `time`. Items and stories reuse the slots of retired ones,
so `owner` says whose slot it is now. `recent` holds the seconds of the latest impressions, newest first.
"""

USER_STATE = _record(
    time="i8", surface="i8", visits="i8", home_time="i8", arrival="f8", session="i8", depth="i8", anchor="i8",
    push_time="i8", pushes="i8", push_load="f8", annoyance="f8", decayed_at="i8", unsubscribed="?",
)  # fmt: skip
"""When and where a user's next visit is, and what decides the ones after it.

`depth` counts the home slates of the current session. `anchor` is the item whose click opened a related
carousel. `push_load` and `annoyance` are decayed sums as of `decayed_at`.
"""

CANDIDATE = _record(score="f8", interest="f4", base_score="f4", item="i4")

ROW = _record(
    time="i8", user="i4", visit="i4", item="i4", position="i4", click_delay="i4", dwell="f4", base_score="f4",
    revenue="f4", probability="f4", position_free="f4", item_fatigue="f4", category_fatigue="f4",
    similar_fatigue="f4", author_fatigue="f4", tags_fatigue="f4", volume_fatigue="f4",
    surface="u1", viewed="?", hide="?", unsubscribe="?",
)  # fmt: skip
"""One served item, with what the user did and the true effects behind it."""
