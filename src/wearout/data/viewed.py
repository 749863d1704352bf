"""Refusing a `viewed` column that is really the click, as in logs where a video is "viewed" when opened.

Read as "was on screen", such a column would set aside every impression that was ignored.
"""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from wearout.data.log import Log
from wearout.errors import InputError

_CLICKED, _IGNORED, _UNVIEWED = _STATES = ("viewed and clicked", "viewed and ignored", "not viewed")
_FEWEST_ROWS = 10
_MOST_CLICKED_SHARE = 0.9


def count_views(log: Log, viewed: np.ndarray) -> Counter[str]:
    """Each surface's impressions, by whether they were viewed and clicked. The counts of buckets add up."""
    names, codes = [], np.zeros(len(log), np.int32)
    if "surface" in log.segments:
        names, codes = log.segments["surface"].vocabulary.names.to_list(), log.segments["surface"].codes + 1
    cells = codes * len(_STATES) + np.where(viewed, ~log.clicked, _STATES.index(_UNVIEWED))
    counts = np.bincount(cells[log.shown], minlength=(len(names) + 1) * len(_STATES)).tolist()
    keys = (f"{state}:{name}" for name in ("", *names) for state in _STATES)
    return +Counter(dict(zip(keys, counts, strict=True)))


def refuse_click_as_viewed(counts: Mapping[str, int], column: str) -> None:
    """Raise `InputError` if, on some surface, nearly all viewed rows are clicked and many are not viewed."""
    surfaces = sorted(key.partition(":")[2] for key in counts if key.startswith(f"{_UNVIEWED}:"))
    for surface in surfaces:
        clicked, ignored, unviewed = (counts.get(f"{state}:{surface}", 0) for state in _STATES)
        if min(clicked, unviewed) >= _FEWEST_ROWS and clicked > _MOST_CLICKED_SHARE * (clicked + ignored):
            where = f" on the surface {surface!r}" if surface else ""
            raise InputError(
                f"The column {column!r} looks like the click: {clicked:,} of the {clicked + ignored:,} "
                f"viewed rows{where} are clicked. 'viewed' says whether a row was on screen, clicked or not. "
                "Leave it empty where that is not measured, or ignore it with --column viewed="
            )
