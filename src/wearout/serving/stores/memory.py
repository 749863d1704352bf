"""A store that lives and dies with its process: for notebooks, tests and simulations."""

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

    def update(self, work: Callable[[Transaction], Result], *, optional: bool = False) -> Result:
        values = self._values
        with self._lock:
            transaction = Transaction(self.read)
            result = work(transaction)
            transaction.number_notices()
            for key, value in transaction.sets.items():
                if value is None:
                    values.pop(key, None)
                else:
                    values[key] = value
            for key, value in (*transaction.appends.items(), *transaction.additions.items()):
                values[key] = values.get(key, b"") + value
            return result

    def keys(self, prefix: bytes) -> Iterator[bytes]:
        with self._lock:
            return iter([key for key in self._values if key.startswith(prefix)])
