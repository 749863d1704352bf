import numpy as np
import polars as pl
import pytest

import wearout
from tests.execution.logs import T
from wearout.data.log import MINUTE
from wearout.execution import item_rates as items
from wearout.execution.local.partitions import DiskPartitions
from wearout.execution.local.spill_files import SpillStore
from wearout.features.items import ItemCounts

SPANS = (90, 20, 3)


def random_log(seed, rows, catalogue):
    random = np.random.default_rng(seed)
    time = T + random.integers(40_000, size=rows)
    columns = {"user_id": random.integers(30, size=rows), "item_id": random.zipf(1.2, rows) % catalogue}
    columns |= {"timestamp": time, "click_time": time + 200, "clicked": random.random(rows) < 0.3}
    return wearout.read_log(pl.DataFrame(columns | {"position": random.integers(9, size=rows)}))


def buckets(log):
    return [log.take(log.user.keys() % 3 == part) for part in range(3)]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("minutes", [1, 45, 10_000])
def test_answers_are_those_of_the_whole_log(monkeypatch, tmp_path, together, minutes):
    monkeypatch.setattr(items, "_CELLS_BEFORE_MERGING", 100)
    log, asked = random_log(0, 3000, 80), random_log(1, 200, 120)
    pairs = DiskPartitions.write(zip(buckets(log), buckets(asked), strict=True), SpillStore(tmp_path))
    answers = items.precompute_rates(pairs, minutes * MINUTE, SPANS, together=together)
    for found, rows in zip(answers, [asked] if together else buckets(asked), strict=True):
        question = rows.item.keys(), rows.time, minutes * MINUTE, SPANS
        rates, expected = found.rates(*question), ItemCounts.of(log).rates(*question)
        np.testing.assert_array_equal(rates.tallies, expected.tallies)
        np.testing.assert_array_equal(rates.first_shown, expected.first_shown)


def test_an_answer_grows_with_the_questions_and_not_with_the_log(tmp_path):
    log, asked = random_log(0, 20_000, 5), random_log(1, 6, 5)
    pairs = DiskPartitions.write(zip(buckets(log), buckets(asked), strict=True), SpillStore(tmp_path))
    (answers,) = items.precompute_rates(pairs, 300 * MINUTE, SPANS, together=True)
    assert len(answers.counts.minute) <= len(asked) * (len(SPANS) + 3) < len(ItemCounts.of(log).minute) / 50
