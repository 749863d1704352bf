"""Derived columns over one partition's impressions: each one's past, and its place in a slate."""

from functools import cached_property

import numpy as np
import polars as pl

from wearout.data.labels import Labels, Vocabulary
from wearout.data.log import MINUTE, NEVER, Log
from wearout.diagnosis.bins import GAPS, VIEWS
from wearout.diagnosis.exposure import ITEM, VOLUME, Histories, Timeline
from wearout.diagnosis.log_counts import group_columns, impressions_of
from wearout.diagnosis.plan import Plan
from wearout.features.batch import Batch
from wearout.features.sweep import BASIC, DETAILED, exposure
from wearout.metrics.fatigue import previous_rows, user_sums
from wearout.metrics.groups import GROUP_NAMES, group_of
from wearout.metrics.intervals import tally
from wearout.runtime.compiled import kernel, reads


class Impressions:
    """Each column is computed when it is first used. Unless noted, it has one value for each impression."""

    def __init__(self, partition: Log, plan: Plan):
        self.plan, self.log = plan, impressions_of(partition)
        self.offsets = self.log.user_offsets
        self._partition = partition

    def __len__(self) -> int:
        return len(self.log)

    @cached_property
    def _batch(self) -> Batch:
        return Batch.between(self._partition, self.log)

    @cached_property
    def clicks(self) -> np.ndarray:
        return self.log.clicked.astype(np.float32)

    @cached_property
    def user_group(self) -> np.ndarray:
        """For each user, the index of light, medium or heavy."""
        return group_of(user_sums(self.offsets, self.log.clicked), self.plan.click_thresholds)

    @cached_property
    def surface(self) -> np.ndarray:
        """The index among the plan's surfaces."""
        return self.plan.segments.surfaces.codes(self.log)

    @cached_property
    def segment_codes(self) -> list[np.ndarray]:
        """The index on each axis of the plan's grid of segments."""
        return self.plan.segments.axis_codes(self.log, self.by_user(self.user_group))

    @cached_property
    def timeline(self) -> Timeline:
        log = self.log
        return Timeline(self.offsets, log.time, self.slate_index, log.item.codes, self.plan.clock_tick > 0)

    @cached_property
    def histories(self) -> dict[str, Histories]:
        """For each key, the rows grouped by user and value."""
        surfaces = np.arange(len(self.plan.segments.surfaces))
        surface_labels = Labels(self.surface.astype(np.int32), Vocabulary(pl.Series(surfaces), surfaces))
        columns = {**group_columns(self.log), ITEM: self.log.item, VOLUME: surface_labels}
        return {key.name: Histories.of(self.offsets, columns[key.name]) for key in self.plan.keys}

    @cached_property
    def states(self) -> dict[str, np.ndarray]:
        """For each key, each row's state of exposure."""
        pairs = zip(self.plan.keys, self.histories.values(), strict=True)
        return {key.name: each.by_row(each.states(key, self.timeline), len(self)) for key, each in pairs}

    @cached_property
    def item(self) -> dict[str, np.ndarray]:
        """The sweep's `DETAILED` features of the item."""
        keys = self._batch.past.item, self._batch.candidates.item
        columns = exposure(self._batch, *keys, self.plan.retention, detailed=True)
        return dict(zip(DETAILED, columns.T, strict=True))

    @cached_property
    def category(self) -> dict[str, np.ndarray]:
        """The sweep's `BASIC` features of the category."""
        keys = self._batch.past.category, self._batch.candidates.category
        return dict(zip(BASIC, exposure(self._batch, *keys, self.plan.retention).T, strict=True))

    @cached_property
    def views(self) -> np.ndarray:
        """The `VIEWS` bin of the item's earlier impressions."""
        return VIEWS(self.item["views_before"])

    @cached_property
    def gap(self) -> np.ndarray:
        """The `GAPS` bin of the time since the item's last impression."""
        return GAPS(self.item["time_since_last_view"])

    @cached_property
    def previous(self) -> np.ndarray:
        """The row of the item's last impression within the retention, or -1."""
        return np.where(self.views > 0, self.previous_ever, np.int32(-1))

    @cached_property
    def previous_ever(self) -> np.ndarray:
        """The row of the item's last impression, however old, or -1."""
        return previous_rows(self.offsets, self.log.item.codes, self.log.time)

    @cached_property
    def last_view_clicked(self) -> np.ndarray:
        return (self.previous >= 0) & (self.log.click_time[self.previous] < self.log.time)

    @cached_property
    def item_index(self) -> np.ndarray:
        """The item's index in the plan's `periods`."""
        return np.searchsorted(self.plan.periods.keys, self.log.item.vocabulary.keys)[self.log.item.codes]

    @cached_property
    def item_age(self) -> np.ndarray:
        """Minutes since the item was published, or else first shown."""
        born = self.plan.periods.first_shown[self.item_index]
        if self.log.published is not None:
            born = np.where(self.log.published == NEVER, born, self.log.published)
        return np.maximum((self.log.time - born).astype(np.float32) / np.float32(MINUTE), 0)

    @cached_property
    def slate_offsets(self) -> np.ndarray:
        return self.log.slate_offsets()

    @cached_property
    def slate_sizes(self) -> np.ndarray:
        """For each slate, its number of impressions."""
        return np.diff(self.slate_offsets)

    @cached_property
    def slate_index(self) -> np.ndarray:
        return self.by_slate(np.arange(len(self.slate_sizes), dtype=np.int32))

    @cached_property
    def slate_gaps(self) -> np.ndarray:
        """For each slate, the minutes since the user's last; NaN for their first."""
        gaps = (np.diff(self.log.time[self.slate_offsets[:-1]], prepend=0) / MINUTE).astype(np.float32)
        gaps[self.slate_index[self.offsets[:-1]]] = np.nan
        return gaps

    @cached_property
    def in_last_slate(self) -> np.ndarray:
        """Whether the user's last slate held the item."""
        return (self.previous_ever >= 0) & (self.slate_index[self.previous_ever] == self.slate_index - 1)

    def by_slate(self, values: np.ndarray) -> np.ndarray:
        """One value for each slate, repeated for each of its rows."""
        return np.repeat(values, self.slate_sizes)

    def by_user(self, values: np.ndarray) -> np.ndarray:
        """One value for each user, repeated for each of their rows."""
        return np.repeat(values, np.diff(self.offsets))

    def tally(self, cell: np.ndarray, cells: int, values: np.ndarray | None = None) -> np.ndarray:
        """The moments [user group, cell, 6] of the clicks, or of other values. Cell -1 is left out."""
        values = self.clicks if values is None else values
        return tally(self.offsets, self.user_group, len(GROUP_NAMES), cell, cells, values)


@kernel(reads(np.int32), reads(np.bool_))
def streak_lengths(previous: np.ndarray, continues: np.ndarray) -> np.ndarray:
    """How many steps each row can go back through `previous`, stopping where `continues` is false."""
    lengths = np.empty(len(previous))
    for row in range(len(previous)):
        lengths[row] = lengths[previous[row]] + 1 if previous[row] >= 0 and continues[row] else 0.0
    return lengths
