"""The training log as flat arrays, which another process can memory-map from files."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from xxhash import xxh3_128

from wearout.data.labels import Labels
from wearout.data.log import Log
from wearout.errors import InputError
from wearout.features.batch import ItemVectors
from wearout.features.windows import HistoryRanges
from wearout.rankers.base import Training
from wearout.rankers.neural.settings import NetworkSettings
from wearout.rankers.neural.side_inputs import NO_SIDE_INPUTS, SideInputs

ROW, START, STOP = range(3)
"""The columns of a table of targets: the row to predict, and its history, the rows `[START, STOP)`."""


BLOCK = 4_000_000
"""The most targets that are shuffled together, and the most that are kept for validation."""


@dataclass(frozen=True, eq=False)
class CorpusVocabulary:
    """The ids that a corpus's integer codes stand for."""

    item_ids: pl.Series
    """The items' ids as they were in the log, in the order of `items`."""
    items: np.ndarray
    """Sorted keys, like `categories` and `users`. A code is an index into them."""
    categories: np.ndarray
    users: np.ndarray

    @classmethod
    def of(cls, log: Log) -> "CorpusVocabulary":
        items = log.item.vocabulary
        categories = np.empty(0, np.int64) if log.category is None else log.category.vocabulary.keys
        return cls(items.values, items.keys, categories, log.user.vocabulary.keys)


@dataclass(frozen=True, eq=False)
class Corpus:
    """A log's events, sorted by user and time, and the targets to train and validate on.

    Events hold vocabulary codes and not embedding rows, so that two items without an embedding still differ.
    """

    time: np.ndarray
    click_time: np.ndarray
    shown: np.ndarray
    user: np.ndarray
    item: np.ndarray
    category: np.ndarray
    """The category's code plus 1, or 0 if it is missing."""
    item_category: np.ndarray
    """Each item code's latest category, coded like `category`."""
    item_row: np.ndarray
    """Maps a code to its embedding row, or to 0 if it has none. So do `category_row` and `user_row`."""
    category_row: np.ndarray
    user_row: np.ndarray
    train: np.ndarray
    """int64 [targets, 3]; so is `validation`."""
    validation: np.ndarray
    impressions: bool
    """Whether there are ignored items to learn from."""
    item_content: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float32))
    """Each item code's `SideInputs.content`. Like `context`, it is empty if the ranker does not use it."""
    context: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float32))
    """Each event's `SideInputs.context`."""

    folder: Path | None = None
    """The folder that the arrays are mapped from, if any."""

    @classmethod
    def of(
        cls, training: Training, settings: NetworkSettings, side_inputs: SideInputs = NO_SIDE_INPUTS
    ) -> "Corpus":
        builder = CorpusBuilder(CorpusVocabulary.of(training.log), side_inputs, training.log.embeddings)
        builder.add_categories(training.log)
        return cls(**builder.events(training, settings), **builder.finish())

    @property
    def block_count(self) -> int:
        return math.ceil(len(self.train) / BLOCK)

    @property
    def blocks(self) -> list[np.ndarray]:
        """`train` in consecutive blocks. Shuffling one at a time keeps memory bounded."""
        return np.array_split(self.train, self.block_count)

    def save(self, folder: Path) -> None:
        for name in _STORED:
            np.save(folder / f"{name}.npy", getattr(self, name), allow_pickle=False)

    @classmethod
    def load(cls, folder: Path) -> "Corpus":
        """Memory-map the arrays that `save` wrote."""
        arrays = {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in folder.glob("*.npy")}
        values: dict[str, Any] = {
            name: array if array.ndim else array.item() for name, array in arrays.items()
        }
        return cls(**values, folder=folder)

    def fingerprint(self, context: str, *arrays: np.ndarray) -> str:
        """A hash of the corpus, the text `context` and the given arrays."""
        digest = xxh3_128(context.encode())
        for array in map(np.asarray, (*arrays, *(getattr(self, name) for name in _STORED))):
            digest.update(repr(array.shape).encode())
            digest.update(array.ravel().data)
        return digest.hexdigest()


_STORED = [column.name for column in fields(Corpus) if column.name != "folder"]


def unlink_mapped(folder: Path) -> None:
    """Delete files that are already mapped, so that a killed process leaves no copy of the log behind.

    The mappings stay valid. Windows refuses to delete such files, so there they go with their folder.
    """
    for path in folder.iterdir():
        with suppress(PermissionError):
            path.unlink()


class CorpusBuilder:
    """Builds a corpus's fields from a log that comes whole, or in consecutive parts of whole users.

    Call `add_categories` on every part, then `events` on every part, and then `finish`.
    """

    def __init__(self, vocabulary: CorpusVocabulary, side_inputs: SideInputs, embeddings: ItemVectors | None):
        self.vocabulary, self._side_inputs, self._embeddings = vocabulary, side_inputs, embeddings
        self._newest = np.full(len(vocabulary.items), np.iinfo(np.int64).min)
        self._item_category = np.zeros(len(vocabulary.items), np.int32)
        self._seen_item = np.zeros(len(vocabulary.items), bool)
        self._seen_user = np.zeros(len(vocabulary.users), bool)
        self._seen_category = np.zeros(len(vocabulary.categories) + 1, bool)
        self._rows = self._targets = self._validation_targets = self._clicks = 0
        self._impressions = False

    def add_categories(self, log: Log) -> None:
        """Record each item's category, from its newest row that has one."""
        category = self._categories(log)
        named = np.flatnonzero(category)
        item, time = _codes(log.item[named], self.vocabulary.items), log.time[named]
        np.maximum.at(self._newest, item, time)
        latest = time == self._newest[item]
        self._item_category[item[latest]] = category[named[latest]]

    def events(self, training: Training, settings: NetworkSettings) -> dict[str, Any]:
        """This part's share of the fields that have a row for each event or target."""
        log, self._impressions = training.log, training.log.has_non_clicks
        batch = training.history.own()
        histories = HistoryRanges.of(batch, settings.retention if log.has_non_clicks else None)
        sizes = np.diff(histories.offsets)
        start, stop = np.repeat(histories.start, sizes), np.repeat(histories.stop, sizes)
        usable = log.shown if log.has_non_clicks else stop > start

        def targets(mask: np.ndarray) -> np.ndarray:
            rows = np.flatnonzero(mask & usable)
            return np.column_stack((rows, start[rows], stop[rows])) + self._rows

        train = targets(training.train)
        # Users are ordered by a hash of their ids, so the first ones are a fair sample.
        validation = targets(training.validation)[: BLOCK - self._validation_targets]
        self._validation_targets += len(validation)
        user, item = _codes(log.user, self.vocabulary.users), _codes(log.item, self.vocabulary.items)
        category = self._categories(log)
        seen, fitted = training.train | ~training.validation, training.train & usable
        self._seen_item[item[seen]] = True
        self._seen_category[category[seen]] = True
        self._seen_user[user[fitted]] = True
        self._rows += len(log)
        self._targets += len(train)
        self._clicks += int(np.count_nonzero(log.clicked & fitted))
        return {
            "time": log.time,
            "click_time": log.click_time,
            "shown": log.shown,
            "user": user,
            "item": item,
            "category": np.where(category, category, self._item_category[item]),
            "train": train,
            "validation": validation,
            "context": self._side_inputs.context(batch.candidates),
        }

    def finish(self) -> dict[str, Any]:
        """The remaining fields. Raises `InputError` if there is nothing to learn from."""
        _check_learnable(self._clicks, self._targets, self._impressions)
        self._seen_category[0] = False
        seen = {"item_row": self._seen_item, "category_row": self._seen_category, "user_row": self._seen_user}
        rows = {name: np.cumsum(flags) * flags for name, flags in seen.items()}
        content = self._side_inputs.content(self._embeddings, self.vocabulary.items)
        items = {"item_category": self._item_category, "item_content": content}
        return {**rows, **items, "impressions": self._impressions}

    def _categories(self, log: Log) -> np.ndarray:
        if log.category is None:
            return np.zeros(len(log), np.int32)
        return _codes(log.category, self.vocabulary.categories) + 1


def _codes(labels: Labels, keys: np.ndarray) -> np.ndarray:
    """Each row's index in `keys`, which must include all the labels; -1 where the label is missing."""
    if labels.vocabulary.keys is keys:
        return labels.codes
    return np.append(keys.searchsorted(labels.vocabulary.keys), -1).astype(np.int32)[labels.codes]


def _check_learnable(clicks: int, targets: int, impressions: bool) -> None:
    if impressions and clicks in (0, targets):
        raise InputError(
            f"A network needs both clicked and ignored items, and {clicks:,} of the "
            f"{targets:,} training rows were clicked. Give a longer log."
        )
    if not targets:
        raise InputError(
            "A network learns each click from the ones before it, and no training click has an earlier one. "
            "Give a longer log, or use --ties file-order if each user's clicks all share a time."
        )
