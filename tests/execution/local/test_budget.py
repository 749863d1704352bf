import pytest

import wearout
from tests.execution.local.logs import events
from wearout.execution import budget
from wearout.execution.budget import GB, TRAINING, Budget, free_memory


@pytest.mark.parametrize(
    ("size", "total"), [("6GB", 6 * GB), ("1.5 g", 1.5 * GB), ("512MiB", 2**29), (2 * GB, 2 * GB)]
)
def test_sizes_are_read_with_their_units(size, total):
    assert Budget.of(size).total == total


@pytest.mark.parametrize("size", ["6", 6, "0GB", "-1GB", "lots", "", float("nan"), "6 GB please"])
def test_other_sizes_are_refused(size):
    with pytest.raises(wearout.InputError, match="as in 6GB"):
        Budget.of(size)


def test_the_default_stays_put_while_free_memory_wavers(monkeypatch):
    found = []
    for free in (0.2, 16, 19.9, 20.1):
        monkeypatch.setattr(budget, "free_memory", lambda free=free: free * GB)
        found.append(str(Budget.of(None)))
    assert found == ["1GB", "12GB", "12GB", "16GB"]


@pytest.mark.parametrize("size", ["1GB", "6GB", "64GB"])
def test_a_sample_is_the_most_that_fits(size):
    given = Budget.of(size)
    rows = given.sample_rows(60)
    assert given.fits(rows, 60 * rows, TRAINING)
    assert not given.fits(rows + 10, 60 * (rows + 10), TRAINING)


V2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/job/memory.max": "max\n",
    "sys/fs/cgroup/pod/memory.max": "4000\n",
    "sys/fs/cgroup/pod/memory.current": "3000\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 2500\nactive_file 200\ninactive_file 300\n",
}
V1 = {
    "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "4000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "3000\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 500\n",
}


@pytest.mark.parametrize(("files", "free"), [({}, 8192), (V2, 1500), (V1, 1500)])
def test_free_memory_heeds_a_containers_limit(tmp_path, files, free):
    for name, text in ({"proc/meminfo": "MemTotal: 16 kB\nMemAvailable: 8 kB\n"} | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(tmp_path) == free


def test_a_log_that_fits_touches_no_disk(monkeypatch):
    monkeypatch.delattr("wearout.execution.local.spill_files.SpillFile")
    assert len(wearout.fatigue_features(events(), memory="1GB")) > 2000
