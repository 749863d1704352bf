"""A job's memory budget: whether a log fits, how large its buckets are, and how many rows are trained on.

The default budget follows the machine, so it decides only where rows are kept. It never decides which rows
are used: only a `--memory` that the user gave may change a result.
"""

import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

import polars as pl

from wearout.data.scalars import GROUP_SEPARATOR
from wearout.errors import InputError
from wearout.runtime.memory import available_memory
from wearout.runtime.threads import cores

MB, GB = 10**6, 10**9
_UNIT_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}

CHECKING, DIAGNOSING, RANKING, FEATURES, TRAINING = 40, 80, 130, 400, 300
"""The bytes that each job needs for a row at its peak, besides the log itself."""

DEFAULT_SAMPLE_ROWS = 10_000_000
"""The most rows that rankers are trained on when no `--memory` is given."""

LOG_ROW_BYTES = 120
"""A typical row of a log, and one copy of it. Samples are sized by this constant, because a measured size
would depend on how the input was split into batches."""

_DEFAULT_SHARE = 0.8
_FIXED_BYTES = 700 * MB
"""The interpreter, its libraries, and the batches that are being read."""
_TREE_ROW_BYTES, _MOST_TREE_ROWS = 350, 2_000_000
"""What tree models add to `TRAINING` for each row, up to a log in which they reach their `max_rows`."""
_COLUMN_BYTES, _TREE_FEATURE_BYTES = 64, 4
"""What training adds for each row: for each of the `OwnColumns`, and for each feature that they give."""
_FEATURES_OF_A_KEY = 23
_BUCKET_ROW_BYTES = 900
"""What the most demanding pass needs for each row of the bucket that it works on."""
_LISTED_VALUE_BYTES, _SHORT_LIST = 70, 4
"""Each value of a list, such as an item's tags, is worked on like a row. Beyond the first few, which the
other constants allow for, each adds this much to its row's size."""
_FEWEST_ROWS = 100_000
"""No sample is planned to be smaller, whatever the budget, nor is a bucket unless its rows are very large."""
_LARGE_ROW_BYTES = 1000
_MOST_BUCKET_ROWS = 2_000_000
_ROWS_WORTH_A_THREAD = 500_000
_MOST_WORKERS = 32


@dataclass(frozen=True)
class OwnColumns:
    """How many columns of each kind the user has named. They make each row of training larger."""

    groups: int = 0
    outcomes: int = 0
    others: int = 0
    """Segments and features."""

    @property
    def row_bytes(self) -> int:
        """What training needs for a row, besides the log and the trees."""
        return TRAINING + _COLUMN_BYTES * (self.groups + self.outcomes + self.others)

    @property
    def tree_row_bytes(self) -> int:
        # A log that has groups often has `similar` too. An outcome is counted by user, item and each key.
        keys = self.groups + (self.groups > 0)
        features = _FEATURES_OF_A_KEY * keys + self.outcomes * (3 + keys) + self.others
        return _TREE_ROW_BYTES + _TREE_FEATURE_BYTES * features


@dataclass(frozen=True)
class Budget:
    total: int
    """Bytes, for the whole process."""
    available: int | None = None
    """For the default budget, the bytes that the machine had free. None if the user gave `--memory`."""
    columns: OwnColumns = OwnColumns()
    """Those of the job's log."""

    @classmethod
    def of(cls, size: Any) -> "Budget":
        """`size` is bytes, text such as `6GB`, or None for a share of the available memory."""
        if size is None:
            available = available_memory()
            return cls(_round_down(_DEFAULT_SHARE * available), available)
        if isinstance(size, Real) and MB <= float(size) < 2**63:
            return cls(int(float(size)))
        found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([kmgt])(i?)b?", str(size).strip().lower())
        if not found or not float(found[1]):
            raise InputError(f"--memory takes a size with its unit, as in 6GB or 512MB; not '{size}'.")
        number, unit, binary = found.groups()
        return cls(round(float(number) * (1024 if binary else 1000) ** _UNIT_POWERS[unit]))

    def __str__(self) -> str:
        return _size_text(self.total)

    @property
    def is_default(self) -> bool:
        return self.available is not None

    @property
    def room(self) -> int:
        """The bytes that are left for rows."""
        return max(self.total - _FIXED_BYTES, self.total // 4)

    def fits(self, rows: int, size: int, job: int) -> bool:
        """Whether a job can use a log in memory, given its `rows` and their `size` in bytes."""
        if job != TRAINING:
            return rows * job + 2 * size <= self.room
        # A log that is sampled stays in memory beside its sample, with the item counts of all its rows.
        beside = rows * DIAGNOSING + size if rows > self.sample_rows else 0
        return self.training_bytes(min(rows, self.sample_rows)) + beside + 2 * size <= self.room

    @property
    def sample_rows(self) -> int:
        """The most rows to train on. It is the same on every machine."""
        if self.is_default:
            return DEFAULT_SAMPLE_ROWS
        row_bytes, tree_row_bytes = self.columns.row_bytes + LOG_ROW_BYTES, self.columns.tree_row_bytes
        with_trees_at_their_limit = (self.room - _MOST_TREE_ROWS * tree_row_bytes) // row_bytes
        with_trees_still_growing = self.room // (row_bytes + tree_row_bytes)
        return max(with_trees_at_their_limit, with_trees_still_growing, _FEWEST_ROWS)

    def training_bytes(self, rows: int) -> int:
        """An estimate of what training on `rows` rows needs at its peak."""
        return rows * self.columns.row_bytes + min(rows, _MOST_TREE_ROWS) * self.columns.tree_row_bytes

    def require(self, needed: int, work: str) -> None:
        """Refuse `work` that needs more bytes than the machine has, unless the user chose the budget."""
        if self.available is not None and needed > self.available:
            raise InputError(
                f"{work} needs about {_size_text(needed)} of memory, but only {_size_text(self.available)} "
                f"is available. Free some memory, or give --memory {self} (in Python, memory='{self}') to "
                "use a sample of users that fits."
            )

    @property
    def workers(self) -> int:
        """How many buckets are worked on at once."""
        affordable = self.room // (_ROWS_WORTH_A_THREAD * _BUCKET_ROW_BYTES)
        return max(min(affordable, cores(), _MOST_WORKERS), 1)

    def bucket_rows(self, row_size: float) -> int:
        """How many rows of `row_size` bytes a bucket should hold."""
        rows = self.room / self.workers / (_BUCKET_ROW_BYTES + 3 * row_size)
        return int(min(max(rows, _FEWEST_ROWS // usual_rows(row_size)), _MOST_BUCKET_ROWS))


def usual_rows(row_size: float) -> int:
    """How many rows of a usual size one of `row_size` bytes stands for."""
    return max(int(row_size) // _LARGE_ROW_BYTES, 1)


def list_bytes(table: pl.DataFrame) -> int:
    """What long lists of values add to the size of the table's mean row, judged from a thousand rows."""
    texts = table.select(pl.selectors.string(include_categorical=True) | pl.selectors.enum())
    separators = pl.all().cast(pl.String).str.count_matches(GROUP_SEPARATOR, literal=True).fill_null(0)
    beyond = (separators + 1).clip(lower_bound=_SHORT_LIST) - _SHORT_LIST
    means = texts.gather_every(len(texts) // 1000 + 1).select(beyond.mean())
    return round(_LISTED_VALUE_BYTES * sum(column.sum() for column in means))


def _round_down(size: float) -> int:
    """To a multiple of 100 MB, and no less than that."""
    step = 100 * MB
    return max(int(size // step), 1) * step


def _size_text(size: int) -> str:
    return f"{round(size / GB, 2):g}GB" if size >= GB else f"{round(size / MB, 1):g}MB"
