import sys

import pytest

from wearout.runtime.memory import available_memory

MACHINE = {"proc/meminfo": "MemTotal: 16 kB\nMemAvailable: 8 kB\n"}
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
WITHOUT_STATISTICS = {name: text for name, text in V1.items() if not name.endswith("stat")}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(("files", "left"), [({}, 8192), (V2, 1500), (V1, 1500), (WITHOUT_STATISTICS, 1000)])
def test_a_containers_limit_is_heeded(tmp_path, files, left):
    write(tmp_path, MACHINE | files)
    assert available_memory(tmp_path) == left


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize(("limit", "left"), [("RLIMIT_AS", 1024), ("RLIMIT_DATA", 2560)])
def test_half_of_what_a_ulimit_leaves_is_available(tmp_path, monkeypatch, limit, left):
    import resource

    limits = {getattr(resource, limit): 6144}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits.get(kind, resource.RLIM_INFINITY), -1))
    write(tmp_path, MACHINE | {"proc/self/status": "Name: python\nGroups:\nVmSize: 4 kB\nVmData: 1 kB\n"})
    assert available_memory(tmp_path) == left
