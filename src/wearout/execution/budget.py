"""How much memory there is, and how many rows it holds."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from wearout.errors import InputError
from wearout.runtime.threads import cores

MB, GB = 10**6, 10**9
_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}

CHECKING, DIAGNOSING, RANKING, FEATURES, TRAINING = 40, 80, 130, 400, 300
"""The bytes that each job needs for a row at its peak, besides the log itself."""

_FIXED = 700 * MB
"""The interpreter, its libraries, and the batches that are being read."""
_TREES, _TREES_A_ROW = 700 * MB, 350
"""What trees add to `TRAINING` until they reach their `max_rows`."""
_BUCKET_ROW = 900
_FEWEST_ROWS, _WORTH_A_THREAD, _MOST_ROWS = 100_000, 500_000, 2_000_000
_MOST_WORKERS = 32


@dataclass(frozen=True)
class Budget:
    total: int
    """Bytes, for the whole process."""

    @classmethod
    def of(cls, size: Any) -> "Budget":
        """`size` is bytes, text such as `6GB`, or None for a share of what is free."""
        if size is None:
            # In coarse steps, so that a machine usually gets the same budget, and with it the same sample.
            gigabytes = max(int(0.8 * free_memory() / GB), 1)
            power = 1 << gigabytes.bit_length() - 1
            return cls((power + power // 2 if gigabytes >= 1.5 * power else power) * GB)
        if isinstance(size, Real) and MB <= float(size) < 2**63:
            return cls(int(float(size)))
        found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([kmgt])(i?)b?", str(size).strip().lower())
        if not found or not float(found[1]):
            raise InputError(f"--memory takes a size with its unit, as in 6GB or 512MB; not '{size}'.")
        return cls(round(float(found[1]) * (1024 if found[3] else 1000) ** _UNITS[found[2]]))

    def __str__(self) -> str:
        return f"{self.total / GB:g}GB" if self.total >= GB else f"{self.total / MB:g}MB"

    @property
    def room(self) -> int:
        """What is left for rows."""
        return max(self.total - _FIXED, self.total // 4)

    def fits(self, rows: int, size: int, job: int) -> bool:
        """Whether a job can hold `rows` typed rows of `size` bytes in all."""
        trees = min(rows * _TREES_A_ROW, _TREES) if job == TRAINING else 0
        return rows * job + 2 * size + trees <= self.room

    def sample_rows(self, row_size: float) -> int:
        """The most rows to train on."""
        each = TRAINING + 2 * row_size
        return int(max((self.room - _TREES) / each, self.room / (each + _TREES_A_ROW), _FEWEST_ROWS))

    @property
    def workers(self) -> int:
        """How many buckets are worked on at once."""
        return max(min(self.room // (_WORTH_A_THREAD * _BUCKET_ROW), cores(), _MOST_WORKERS), 1)

    def bucket_rows(self, row_size: float) -> int:
        rows = self.room / self.workers / (_BUCKET_ROW + 3 * row_size)
        return int(min(max(rows, _FEWEST_ROWS), _MOST_ROWS))


def free_memory(root: Path = Path("/")) -> int:
    """The bytes that this process could still take, within the limits of its container."""
    with suppress(OSError, KeyError):
        return min([_fields(root / "proc/meminfo")["MemAvailable:"] * 1024, *_left_in_cgroups(root)])
    with suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return 5 * GB


def _left_in_cgroups(root: Path) -> Iterator[int]:
    """For the process's own group and each above it. Cached files count as free."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            mount, limit, usage, prefix = "sys/fs/cgroup", "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, prefix = "sys/fs/cgroup/memory", "total_"
            limit, usage = "memory.limit_in_bytes", "memory.usage_in_bytes"
        else:
            continue
        group = Path(name.lstrip("/"))
        for folder in (root / mount / each for each in (group, *group.parents)):
            with suppress(OSError, ValueError):  # No such level, or its limit is "max".
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stat = _fields(folder / "memory.stat")
                yield left + sum(stat.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))


def _fields(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
