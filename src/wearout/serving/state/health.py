"""Whether a store can be read and written, and whether it has lost data."""

import threading
import time
from dataclasses import dataclass

from wearout.runtime.progress import notes
from wearout.serving.stores.base import Store, StoreUnavailable

_PROBE_SECONDS = 1.0
_WRITE_FAILURE_SECONDS = 5.0
"""How long a failed write counts although probes succeed, since a nearly full disk may still take a probe."""
_DATA_LOSS_SECONDS, _FAILOVER_SECONDS = 3600.0, 300.0


@dataclass(frozen=True)
class StoreHealth:
    """The state of a store, as one process sees it.

    Attributes:
        readable: Ranks can read users' histories.
        writable: Events can be stored.
        data_lost: Within the last hour, the store came back empty or without its newest writes.
        failed_over: Within the last five minutes, another Redis server took over. This alone is no problem.
        problem: What is wrong, for the operator; None if nothing is. It never holds a password.
    """

    readable: bool = True
    writable: bool = True
    data_lost: bool = False
    failed_over: bool = False
    problem: str | None = None

    @property
    def ok(self) -> bool:
        return self.problem is None


class HealthMonitor:
    """Keeps `health` up to date from the outcomes of reads and writes, and logs each change."""

    def __init__(self, store: Store):
        self._store, self._lock = store, threading.Lock()
        self.health = StoreHealth()
        self._read_error: str | None = None
        self._write_error: str | None = None
        self._loss: str | None = None
        self._next_probe = self._write_error_ends = self._loss_ends = self._failover_ends = 0.0
        self._probe_failed = False
        self._identity, self._log_end = "", 0

    def read_failed(self, error: Exception) -> None:
        self._read_error = str(error)
        self._publish()

    def read_recovered(self) -> None:
        if self._read_error:
            self._read_error = None
            self._publish()

    def write_failed(self, error: Exception) -> None:
        self._write_error, self._write_error_ends = str(error), time.monotonic() + _WRITE_FAILURE_SECONDS
        self._publish()

    def read_succeeded(self, identity: str, log_end: int) -> None:
        """Note the store's identity and log position. Calls must come in the order of their reads."""
        if self._identity and (identity != self._identity or log_end < self._log_end):
            what = "has come back empty" if identity != self._identity else "has lost its newest writes"
            self._loss = (
                f"The store {self._store.name} {what}. Caps and scores lack those events until they are "
                "loaded or sent again."
            )
            self._loss_ends = time.monotonic() + _DATA_LOSS_SECONDS
            notes.error(self._loss)
        self._identity, self._log_end, self._read_error = identity, log_end, None
        self._publish()

    def probe(self) -> None:
        """Try a write, unless one was tried within the last second."""
        if time.monotonic() < self._next_probe:
            return
        self._next_probe = time.monotonic() + _PROBE_SECONDS
        failovers = self._store.failovers
        try:
            self._store.probe_write()
        except StoreUnavailable as error:
            self._write_error, self._probe_failed = str(error), True
        else:
            # If probes saw the fault too, the first one that succeeds shows that it is over.
            if self._probe_failed or time.monotonic() >= self._write_error_ends:
                self._write_error = None
            self._probe_failed = False
        if self._store.failovers > failovers:
            self._failover_ends = time.monotonic() + _FAILOVER_SECONDS
            notes.warning(f"The store {self._store.name} has failed over.")
        self._publish()

    def _publish(self) -> None:
        with self._lock:
            loss = self._loss if time.monotonic() < self._loss_ends else None
            read_error, write_error, before = self._read_error, self._write_error, self.health
            readable = read_error is None
            writable = readable and write_error is None
            failed_over, problem = time.monotonic() < self._failover_ends, read_error or write_error or loss
            self.health = StoreHealth(readable, writable, loss is not None, failed_over, problem)
        if (readable, writable) == (before.readable, before.writable):
            return
        if not readable:
            notes.warning(f"{read_error} Ranking goes on without users' histories, so caps do not hold.")
        elif not writable:
            notes.warning(f"{write_error} New events cannot be stored, so caps will miss them.")
        else:
            notes.warning(f"The store {self._store.name} works again.")
