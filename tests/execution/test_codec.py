from collections import Counter
from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest

import wearout
from tests.execution.logs import events
from wearout.execution.codec import from_bytes, to_bytes
from wearout.features.items import ItemCounts


def test_values_come_back_as_they_were():
    grid, table = np.arange(12.0).reshape(3, 4)[:, ::2], pl.DataFrame({"a": ["x", None]})
    counts = ItemCounts.of(wearout.read_log(events()))
    found = from_bytes(
        to_bytes({(1, "k"): [grid, grid[:0], np.int8(3), None, float("inf")], "t": (table, counts)})
    )
    assert found[1, "k"][0].tolist() == grid.tolist()
    assert found[1, "k"][0].flags.writeable
    assert (found[1, "k"][1].shape, found[1, "k"][2].dtype, found[1, "k"][3:]) == (
        (0, 2),
        "i1",
        [None, np.inf],
    )
    assert found["t"][0].equals(table)
    assert found["t"][1].totals.tolist() == counts.totals.tolist()


def test_a_counter_can_still_be_added_to():
    assert from_bytes(to_bytes(Counter(a=2))) + Counter(a=1, b=1) == {"a": 3, "b": 1}


def test_only_wearouts_own_classes_are_rebuilt():
    @dataclass
    class Foreign:
        value: int

    with pytest.raises(TypeError, match="cannot hold"):
        from_bytes(to_bytes(Foreign(1)))
