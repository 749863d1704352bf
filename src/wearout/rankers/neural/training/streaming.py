"""The corpus of a log that exceeds the memory: written to files a bucket at a time, then memory-mapped."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from wearout.data.build import stack
from wearout.data.log import NEVER, Log
from wearout.features.batch import UserSample
from wearout.rankers.base import Training
from wearout.rankers.neural.settings import NetworkSettings
from wearout.rankers.neural.side_inputs import NO_SIDE_INPUTS, SideInputs
from wearout.rankers.neural.training.corpus import Corpus, CorpusBuilder, CorpusVocabulary
from wearout.runtime.progress import notes, task


@contextmanager
def corpus_for(
    training: Training, settings: NetworkSettings, side_inputs: SideInputs = NO_SIDE_INPUTS
) -> Iterator[tuple[Corpus, CorpusVocabulary]]:
    """Yield the corpus to train on, and its vocabulary.

    If `training.log` is a sample of a log on disk, and is split into training and validation rows at one
    time, the corpus covers the whole log, split at that time. Any other split can only be applied to the
    sample.
    """
    log = training.log
    cut = int(log.time[training.validation].min(initial=NEVER))
    whole = log.whole if isinstance(log, UserSample) else None
    if whole is None or not np.array_equal(_cut_at(log, cut).train, training.train):
        yield Corpus.of(training, settings, side_inputs), CorpusVocabulary.of(log)
        return
    with TemporaryDirectory(prefix="wearout-", dir=whole.folder, ignore_cleanup_errors=True) as name:
        with task("Writing the log for the network"):
            vocabulary = _vocabulary_of(whole.buckets)
            builder = CorpusBuilder(vocabulary, side_inputs, log.embeddings)
            try:
                corpus = _write_corpus(whole.buckets, builder, cut, settings, Path(name))
            except OSError as error:
                raise OSError(
                    f"Cannot write the network's events to {whole.folder}: {error.strerror or error}. "
                    "Free some space, or name another folder with --spill-dir."
                ) from None
        notes.info("The network learns from all %s rows, which it reads from disk.", f"{len(corpus.time):,}")
        yield corpus, vocabulary


def _cut_at(log: Log, time: int) -> Training:
    return Training(log, log.shown & (log.time < time), log.shown & (log.time >= time))


def _vocabulary_of(buckets: Iterable[Log]) -> CorpusVocabulary:
    merged: list[CorpusVocabulary] = []
    for bucket in buckets:
        merged.append(CorpusVocabulary.of(bucket))
        # Merge only when the total has doubled. Merging after every bucket would take quadratic time.
        if sum(len(vocabulary.items) for vocabulary in merged) > 2 * len(merged[0].items):
            merged = [_union(merged)]
    return _union(merged)


def _union(parts: list[CorpusVocabulary]) -> CorpusVocabulary:
    items, first = np.unique(np.concatenate([vocabulary.items for vocabulary in parts]), return_index=True)
    ids: pl.DataFrame = stack(vocabulary.item_ids.to_frame("label") for vocabulary in parts)
    categories = np.unique(np.concatenate([vocabulary.categories for vocabulary in parts]))
    users = pl.Series(np.concatenate([vocabulary.users for vocabulary in parts])).unique().sort().to_numpy()
    return CorpusVocabulary(ids.to_series().gather(first), items, categories, users)


def _write_corpus(
    buckets: Iterable[Log], builder: CorpusBuilder, cut: int, settings: NetworkSettings, folder: Path
) -> Corpus:
    for bucket in buckets:
        builder.add_categories(bucket)
    lengths: dict[str, int] = {}
    for bucket in filter(len, buckets):
        events = builder.events(_cut_at(bucket, cut), settings)

        for name, rows in events.items():
            lengths[name] = lengths.get(name, 0) + len(rows)
            _append(folder / f"{name}.npy", rows, lengths[name])
    for name, value in builder.finish().items():
        np.save(folder / f"{name}.npy", value, allow_pickle=False)
    return Corpus.load(folder)


def _append(path: Path, rows: np.ndarray, total: int) -> None:
    """Append rows to a `.npy` file, which then has `total`. NumPy pads its header so that this can grow."""
    path.touch()
    with path.open("r+b") as file:
        header = {"descr": rows.dtype.str, "fortran_order": False, "shape": (total, *rows.shape[1:])}
        np.lib.format.write_array_header_1_0(file, header)
        file.seek(0, 2)
        file.write(np.ascontiguousarray(rows).ravel().data)
