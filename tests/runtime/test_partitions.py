from dataclasses import replace

import numpy as np

from wearout.runtime.partitions import MemoryPartitions, by_sender
from wearout.runtime.threads import cores


def test_map_is_lazy_and_persist_computes_once():
    calls = []
    doubled = MemoryPartitions.of([1, 2, 3]).map(lambda value: calls.append(value) or 2 * value)
    assert not calls
    stored = doubled.persist()
    assert list(stored.zip(stored)) == [(2, 2), (4, 4), (6, 6)]
    assert sorted(calls) == [1, 2, 3]


def test_a_shuffle_delivers_each_message_to_its_receiver():
    inboxes = MemoryPartitions.of("abc").shuffle(lambda number, letter: [(number % 2, letter)], 3)
    assert inboxes.map(by_sender).collect() == {0: ["a", "c"], 1: ["b"], 2: []}


def test_sums_are_rounded_alike_on_any_number_of_threads():
    parts = MemoryPartitions.of(np.random.default_rng(0).normal(size=(50, 100)))
    sums = [replace(parts, workers=workers).reduce(np.exp) for workers in (1, 7)]
    np.testing.assert_array_equal(*sums)


def test_no_more_cores_are_used_than_polars_finds_allowed(monkeypatch):
    monkeypatch.setattr("polars.thread_pool_size", lambda: 1)
    assert cores() == 1
