"""How much more memory this process can take, within the limits of its machine, container and shell."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ASSUMED_MEMORY = 8 * 10**9
"""For a platform that does not report its memory."""

_ADDRESS_SPACE_PER_BYTE = 2
"""Thread stacks, allocators and mapped files reserve much more address space than they fill."""


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this process could still allocate. `root` is where `proc` and `sys` are mounted."""
    limits = [_left_on_machine(root), *_left_in_cgroups(root), *_left_under_ulimits(root)]
    return max(min(limits), 0)


def _left_on_machine(root: Path) -> int:
    if kilobytes := _counters(root / "proc/meminfo").get("MemAvailable"):
        return kilobytes * 1024
    try:  # Outside Linux only the total is known, so assume that half of it is free.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    except (AttributeError, ValueError, OSError):
        return _ASSUMED_MEMORY // 2


def _left_in_cgroups(root: Path) -> Iterator[int]:
    """What is left in the process's control group and in each of its parents. Cached files count as free."""
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, name = line.split(":", 2)
        if not controllers:  # cgroup v2
            mount, prefix = root / "sys/fs/cgroup", ""
            limit, usage = "memory.max", "memory.current"
        elif "memory" in controllers.split(","):  # cgroup v1
            mount, prefix = root / "sys/fs/cgroup/memory", "total_"
            limit, usage = "memory.limit_in_bytes", "memory.usage_in_bytes"
        else:
            continue
        group = Path(name.lstrip("/"))
        for folder in (mount / level for level in (group, *group.parents)):
            with suppress(OSError, ValueError):  # The level is not mounted, or its limit is "max".
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stat = _counters(folder / "memory.stat")
                yield left + stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)


def _left_under_ulimits(root: Path) -> Iterator[int]:
    """What `ulimit -v` and `ulimit -d` leave. Only Linux enforces them."""
    if sys.platform != "linux":
        return
    import resource

    kilobytes_used = _counters(root / "proc/self/status")
    for kind, counter in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            yield (limit - 1024 * kilobytes_used.get(counter, 0)) // _ADDRESS_SPACE_PER_BYTE


def _counters(path: Path) -> dict[str, int]:
    """The numbers in a kernel file whose lines read `name value` or `Name: value kB`."""
    rows = (line.split() for line in _lines(path))
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []
