import pytest

import wearout
from tests.execution.logs import events
from wearout.execution import budget
from wearout.execution.budget import GB, LOG_ROW_BYTES, TRAINING, Budget


@pytest.mark.parametrize(
    ("size", "total"), [("6GB", 6 * GB), ("1.5 g", 1.5 * GB), ("512MiB", 2**29), (2 * GB, 2 * GB)]
)
def test_sizes_are_read_with_their_units(size, total):
    assert Budget.of(size).total == total


@pytest.mark.parametrize("size", ["6", 6, "0GB", "-1GB", "lots", "", float("nan"), "6 GB please"])
def test_other_sizes_are_refused(size):
    with pytest.raises(wearout.InputError, match="as in 6GB"):
        Budget.of(size)


@pytest.mark.parametrize(("available", "total"), [(0, "100MB"), (0.7 * GB, "500MB"), (20 * GB, "16GB")])
def test_the_default_follows_the_machine_but_its_sample_does_not(monkeypatch, available, total):
    monkeypatch.setattr(budget, "available_memory", lambda: available)
    assert (str(Budget.of(None)), Budget.of(None).sample_rows) == (total, 10_000_000)


@pytest.mark.parametrize("size", ["1GB", "6GB", "64GB"])
def test_a_given_budget_samples_the_most_that_fits(size):
    given = Budget.of(size)
    rows = given.sample_rows
    assert given.fits(rows, LOG_ROW_BYTES // 2 * rows, TRAINING)
    assert budget.training_bytes(rows + 1) + LOG_ROW_BYTES * (rows + 1) > given.room


def test_a_log_that_fits_touches_no_disk(monkeypatch):
    monkeypatch.delattr("wearout.execution.local.spill_files.SpillFile")
    assert len(wearout.fatigue_features(events(), memory="1GB")) > 2000
