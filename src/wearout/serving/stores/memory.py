"""A store in the memory of one process, for notebooks, tests and simulations."""

import threading
from collections.abc import Callable, Iterator, Sequence

from wearout.serving.stores.base import Result, Store, Transaction, Values


class MemoryStore(Store):
    name = "memory"

    def __init__(self) -> None:
        self._values: dict[bytes, bytes] = {}
        self._lock = threading.RLock()

    def read(self, keys: Sequence[bytes], *, patient: bool = False) -> Values:
        with self._lock:
            return list(map(self._values.get, keys))

    def update(
        self, work: Callable[[Transaction], Result], *, durable: bool = True, frees_space: bool = False
    ) -> Result:
        with self._lock:
            transaction = Transaction(self.read)
            result = work(transaction)
            transaction.assign_log_position()
            for key, value in transaction.writes.items():
                if value is None:
                    self._values.pop(key, None)
                else:
                    self._values[key] = value
            return result

    def keys(self, prefix: bytes) -> Iterator[bytes]:
        with self._lock:
            return iter([key for key in self._values if key.startswith(prefix)])
