"""What is known about each showing of one bucket: its past, and its place in a list."""

from functools import cached_property

import numpy as np

from wearout.data.labels import Labels
from wearout.data.log import MINUTE, NEVER, Log
from wearout.diagnosis.bins import GAPS, VIEWS
from wearout.diagnosis.log_counts import impressions_of
from wearout.diagnosis.plan import Plan
from wearout.features.batch import Batch
from wearout.features.sweep import BASIC, DETAILED, exposure
from wearout.metrics.fatigue import previous_rows, user_sums
from wearout.metrics.groups import GROUP_NAMES, group_of
from wearout.metrics.intervals import tally
from wearout.runtime.compiled import kernel, reads


class Impressions:
    """Columns over a bucket's showings, each computed when it is first asked for."""

    def __init__(self, bucket: Log, plan: Plan):
        self.plan, self.log = plan, impressions_of(bucket)
        self.offsets = self.log.user_offsets
        self._batch = Batch.between(bucket, self.log)
        self._wider: dict[str, dict[str, np.ndarray]] = {}

    def __len__(self) -> int:
        return len(self.log)

    @cached_property
    def clicks(self) -> np.ndarray:
        return self.log.clicked.astype(np.float32)

    @cached_property
    def user_group(self) -> np.ndarray:
        """One for each user."""
        return group_of(user_sums(self.offsets, self.log.clicked), self.plan.click_thresholds)

    @cached_property
    def item(self) -> dict[str, np.ndarray]:
        """The sweep's `DETAILED` features of the item."""
        keys = self._batch.past.item, self._batch.candidates.item
        return dict(
            zip(DETAILED, exposure(self._batch, *keys, self.plan.retention, detailed=True).T, strict=True)
        )

    def recent_views(self, name: str, minutes: int) -> np.ndarray:
        """The views of the category, or of a group, in the last `minutes`."""
        return exposure(self._batch, *self._keys(name), min(minutes * MINUTE, self.plan.retention))[:, 0]

    def _keys(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        past, shown = self._batch.past, self._batch.candidates
        return (
            (past.groups[name], shown.groups[name])
            if name in past.groups
            else (past.category, shown.category)
        )

    def wider(self, name: str) -> dict[str, np.ndarray]:
        """The sweep's `BASIC` features of the category, or of a group."""
        if name not in self._wider:
            columns = exposure(self._batch, *self._keys(name), self.plan.retention).T
            self._wider[name] = dict(zip(BASIC, columns, strict=True))
        return self._wider[name]

    @cached_property
    def views(self) -> np.ndarray:
        """The `VIEWS` bin of the item's earlier views."""
        return VIEWS(self.item["views_before"])

    @cached_property
    def gap(self) -> np.ndarray:
        """The `GAPS` bin of the time since the item's last view."""
        return GAPS(self.item["time_since_last_view"])

    @cached_property
    def previous(self) -> np.ndarray:
        """The row of the item's last view within the retention, or -1."""
        return np.where(self.views > 0, self.previous_ever, np.int32(-1))

    @cached_property
    def previous_ever(self) -> np.ndarray:
        return previous_rows(self.offsets, self.log.item.codes, self.log.time)

    @cached_property
    def last_view_clicked(self) -> np.ndarray:
        return (self.previous >= 0) & (self.log.click_time[self.previous] < self.log.time)

    @cached_property
    def item_place(self) -> np.ndarray:
        """The item's place in the plan's cells."""
        return np.searchsorted(self.plan.cells.keys, self.log.item.vocabulary.keys)[self.log.item.codes]

    @cached_property
    def item_age(self) -> np.ndarray:
        """Minutes since the item was published, or else first shown."""
        born = self.plan.cells.first_shown[self.item_place]
        if self.log.published is not None:
            born = np.where(self.log.published == NEVER, born, self.log.published)
        return np.maximum((self.log.time - born).astype(np.float32) / np.float32(MINUTE), 0)

    @cached_property
    def list_offsets(self) -> np.ndarray:
        return self.log.list_offsets()

    @cached_property
    def list_sizes(self) -> np.ndarray:
        return np.diff(self.list_offsets)

    @cached_property
    def list_index(self) -> np.ndarray:
        return self.by_list(np.arange(len(self.list_sizes), dtype=np.int32))

    @cached_property
    def list_gaps(self) -> np.ndarray:
        """For each list, the minutes since the user's last; NaN for their first."""
        gaps = (np.diff(self.log.time[self.list_offsets[:-1]], prepend=0) / MINUTE).astype(np.float32)
        gaps[self.list_index[self.offsets[:-1]]] = np.nan
        return gaps

    @cached_property
    def in_last_list(self) -> np.ndarray:
        """Whether the user's last list held the item."""
        return (self.previous_ever >= 0) & (self.list_index[self.previous_ever] == self.list_index - 1)

    def by_list(self, values: np.ndarray) -> np.ndarray:
        """One value for each list, spread over its rows."""
        return np.repeat(values, self.list_sizes)

    def by_user(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, np.diff(self.offsets))

    def tally(self, cell: np.ndarray, cells: int, values: np.ndarray | None = None) -> np.ndarray:
        """Moments [user group, cell, 6] of the clicks, or of other values."""
        values = self.clicks if values is None else values
        return tally(self.offsets, self.user_group, len(GROUP_NAMES), cell, cells, values)


def places(labels: Labels, keys: np.ndarray) -> np.ndarray:
    """int16: where each row's label stands among a few keys, or -1."""
    table = np.full(len(labels.vocabulary) + 1, -1, np.int16)
    table[labels.vocabulary.codes_of(keys)] = np.arange(len(keys))
    table[-1] = -1
    return table[labels.codes]


@kernel(reads(np.int32), reads(np.float64), reads(np.bool_))
def chain_sums(previous: np.ndarray, values: np.ndarray, carried: np.ndarray) -> np.ndarray:
    """Each row's sum of `values` over its chain of `previous` rows, which breaks where `carried` is false."""
    sums = np.empty(len(previous))
    for row in range(len(previous)):
        other = previous[row]
        sums[row] = sums[other] + values[other] if other >= 0 and carried[row] else 0.0
    return sums
