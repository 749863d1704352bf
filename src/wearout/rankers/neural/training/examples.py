"""Sampling each training step's examples from a corpus. Histories are cut per step, to keep memory linear."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from wearout.data.log import NEVER, run_offsets
from wearout.data.sampling import draw_others
from wearout.features.windows import Windows, cut_windows
from wearout.rankers.neural.settings import NetworkSettings, SequenceSettings
from wearout.rankers.neural.training.corpus import ROW, START, STOP, Corpus

_MIN_STEPS_PER_EPOCH, _MIN_BATCH_SIZE = 16, 32


@dataclass(frozen=True, eq=False)
class MiniBatch:
    """One step's histories and candidates, in the corpus's codes."""

    windows: Windows
    user: np.ndarray
    item: np.ndarray
    """[examples, candidates], like `category`, `clicked` and `counted`."""
    category: np.ndarray
    clicked: np.ndarray
    counted: np.ndarray
    """Whether a candidate counts in the loss: false for padding, and for a negative equal to the positive."""
    source: np.ndarray | None = None
    """When training on every position: the slot of the flattened windows that each example follows."""
    shared: np.ndarray | None = None
    """Items that are negatives of every example. `clicked` and `counted` then have columns for them too."""
    row: np.ndarray | None = None
    """On an impression log: each candidate's row in the corpus."""

    def of_histories(self, span: slice) -> "MiniBatch":
        """The part of the batch that belongs to the histories in `span`."""
        windows = Windows(self.windows.event[span], self.windows.clicked[span], self.windows.age[span])
        examples, source, slots = span, self.source, windows.event.shape[1]
        if source is not None:
            examples = slice(*source.searchsorted((span.start * slots, span.stop * slots)))
            source = source[examples] - span.start * slots
        rows = {name: getattr(self, name)[examples] for name in ("item", "category", "clicked", "counted")}
        row = None if self.row is None else self.row[examples]
        return replace(self, windows=windows, user=self.user[span], source=source, row=row, **rows)


class ExampleSource(ABC):
    """Divides targets into steps, and builds the mini-batch of a step.

    With `trim`, padding that no history of a step needs is dropped.
    """

    def __init__(self, corpus: Corpus, targets: np.ndarray, settings: NetworkSettings, trim: bool):
        self.corpus, self.targets, self.settings, self.trim = corpus, targets, settings, trim
        self.pool = corpus.item[targets[:, ROW]]
        """The item codes that negatives are drawn from. Repeats make popular items likelier."""
        if settings.sampler == "uniform":
            self.pool = np.flatnonzero(corpus.item_row).astype(np.int32)

    @abstractmethod
    def steps(self, rng: np.random.Generator) -> list[np.ndarray]:
        """The steps of one epoch, shuffled. Each is an array of indices that `sample` takes."""

    @abstractmethod
    def sample(self, step: np.ndarray, rng: np.random.Generator) -> MiniBatch: ...

    def _windows(self, targets: np.ndarray) -> Windows:
        corpus = self.corpus
        return cut_windows(
            *(corpus.time, corpus.click_time, corpus.shown),
            *(targets[:, START], targets[:, STOP], corpus.time[targets[:, ROW]]),
            self.settings.history_length,
            clicks_only=not corpus.impressions or self.settings.history == "clicks",
            trim=self.trim,
        )

    def _against_negatives(self, rows: np.ndarray, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """A mini-batch's `item`, `category`, `clicked` and `counted`: each positive, then its negatives."""
        positive = self.corpus.item[rows]
        item = np.column_stack((positive, draw_others(self.pool, positive, count, rng)))
        category = self.corpus.item_category[item]
        category[:, 0] = self.corpus.category[rows]
        clicked = np.zeros(item.shape, bool)
        clicked[:, 0] = True
        return [item, category, clicked, clicked | (item != positive[:, None])]


def _shuffled(examples: np.ndarray, size: float, rng: np.random.Generator) -> list[np.ndarray]:
    """Shuffle into near-equal steps of at least `size`. A last step of one example would break batch norm."""
    return np.array_split(examples[rng.permutation(len(examples))], max(int(len(examples) / max(size, 1)), 1))


class ClickExamples(ExampleSource):
    """For click-only logs: each click with its own history, against sampled negatives."""

    def steps(self, rng: np.random.Generator) -> list[np.ndarray]:
        return _shuffled(np.arange(len(self.targets)), self.settings.batch_size, rng)

    def sample(self, step: np.ndarray, rng: np.random.Generator) -> MiniBatch:
        targets = self.targets[step]
        rows = targets[:, ROW]
        item, category, clicked, counted = self._against_negatives(rows, self.settings.negatives, rng)
        return MiniBatch(self._windows(targets), self.corpus.user[rows], item, category, clicked, counted)


class SequenceExamples(ExampleSource):
    """For click-only logs: runs of a user's clicks that share one window, each predicted from a prefix."""

    settings: SequenceSettings

    def __init__(self, corpus: Corpus, targets: np.ndarray, settings: SequenceSettings, trim: bool):
        super().__init__(corpus, targets, settings, trim)
        stride = min(settings.stride or settings.history_length, settings.history_length)
        user, stop = corpus.user[targets[:, ROW]], targets[:, STOP]
        users = run_offsets(user)
        newest = np.repeat(stop[users[1:] - 1], np.diff(users))
        self.runs = run_offsets(user, (newest - stop) // stride)

    def steps(self, rng: np.random.Generator) -> list[np.ndarray]:
        count = len(self.runs) - 1
        return _shuffled(np.arange(count), self.settings.batch_size * count / len(self.targets), rng)

    def sample(self, step: np.ndarray, rng: np.random.Generator) -> MiniBatch:
        corpus, first, stop = self.corpus, self.runs[step], self.runs[step + 1]
        windows = self._windows(self.targets[stop - 1])
        sizes = stop - first
        owner = np.repeat(np.arange(len(step)), sizes)
        rows = self.targets[np.arange(len(owner)) + (stop - np.cumsum(sizes))[owner], ROW]
        # A slot's state may serve a target only if every click up to that slot came before the target.
        known = np.where(windows.event < 0, np.iinfo(np.int64).min, corpus.click_time[windows.event])
        slot = (np.maximum.accumulate(known, axis=1)[owner] < corpus.time[rows, None]).sum(axis=1) - 1
        usable = (slot >= 0) & (windows.event[owner, slot] >= 0)
        rows, source = rows[usable], (owner * known.shape[1] + slot)[usable]
        count = self.settings.shared_negatives
        item, category, clicked, counted = self._against_negatives(
            rows, 0 if count else self.settings.negatives, rng
        )
        shared = None
        if count:
            shared = self.pool[rng.integers(len(self.pool), size=count)]
            clicked = np.pad(clicked, ((0, 0), (0, count)))
            counted = np.column_stack((counted, item != shared))
        user = corpus.user[self.targets[first, ROW]]
        return MiniBatch(windows, user, item, category, clicked, counted, source, shared)


class ImpressionExamples(ExampleSource):
    """For impression logs: each slate, split anew in every epoch into groups of up to `1 + negatives`."""

    def __init__(self, corpus: Corpus, targets: np.ndarray, settings: NetworkSettings, trim: bool):
        super().__init__(corpus, targets, settings, trim)
        self.slates = run_offsets(targets[:, STOP])
        sizes = np.diff(self.slates)
        self.size = min(settings.negatives + 1, int(np.median(np.repeat(sizes, sizes))))

    def steps(self, rng: np.random.Generator) -> list[np.ndarray]:
        sizes = np.diff(self.slates)
        owner = np.repeat(np.arange(len(sizes)), sizes)
        shuffled = np.argsort(owner + rng.random(len(owner)) / 2)  # Shuffles within each slate.
        counts = -(-sizes // self.size)
        groups = np.full(counts.sum() * self.size, -1)
        # Each slate's rows move by this much, so that it starts a new group. The gaps keep -1, for padding.
        shift = (np.cumsum(counts) - counts) * self.size - self.slates[:-1]
        groups[np.arange(len(owner)) + shift[owner]] = shuffled
        return _shuffled(groups.reshape(-1, self.size), self.settings.batch_size, rng)

    def sample(self, step: np.ndarray, rng: np.random.Generator) -> MiniBatch:
        corpus, counted = self.corpus, step >= 0
        rows = self.targets[np.where(counted, step, step[:, :1]), ROW]
        windows, clicked = self._windows(self.targets[step[:, 0]]), corpus.click_time[rows] != NEVER
        user, item, category = corpus.user[rows[:, 0]], corpus.item[rows], corpus.category[rows]
        return MiniBatch(windows, user, item, category, clicked, counted, row=rows)


def training_examples(corpus: Corpus, settings: NetworkSettings, trim: bool) -> ExampleSource:
    """The training examples. A small log gets smaller batches, so that an epoch has enough steps."""
    count = len(corpus.train) // (1 + settings.negatives if corpus.impressions else 1)
    size = min(settings.batch_size, max(count // _MIN_STEPS_PER_EPOCH, _MIN_BATCH_SIZE))
    settings = settings.model_copy(update={"batch_size": size})
    if corpus.impressions:
        return ImpressionExamples(corpus, corpus.train, settings, trim)
    if isinstance(settings, SequenceSettings):
        return SequenceExamples(corpus, corpus.train, settings, trim)
    return ClickExamples(corpus, corpus.train, settings, trim)


def validation_examples(corpus: Corpus, settings: NetworkSettings, trim: bool) -> ExampleSource | None:
    """The validation examples, the same for every network and seed, or None if there are no usable ones."""
    targets, rng = corpus.validation, np.random.default_rng(0)
    limit = settings.validation_examples * (5 if corpus.impressions else 1)
    if len(targets) > limit:
        user_rank = rng.permutation(len(corpus.user_row))[corpus.user[targets[:, ROW]]]
        targets = targets[np.sort(np.argsort(user_rank, kind="stable")[:limit])]
    if corpus.impressions:
        clicked = corpus.click_time[targets[:, ROW]] != NEVER
        mixed = clicked.any() and not clicked.all()
        return ImpressionExamples(corpus, targets, settings, trim) if mixed else None
    if not len(targets):
        return None
    negatives = settings.validation_negatives
    size = max(min(settings.batch_size, 10_000 // negatives), 2)
    examples = ClickExamples(
        corpus, targets, settings.model_copy(update={"negatives": negatives, "batch_size": size}), trim
    )
    examples.pool = corpus.item
    if settings.sampler == "uniform":
        present = np.zeros(len(corpus.item_row), bool)
        present[corpus.item] = True
        examples.pool = np.flatnonzero(present).astype(np.int32)
    return examples
