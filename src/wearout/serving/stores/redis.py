"""A store in Redis or Valkey, for workers on many hosts.

Writers take no lock. A commit is one Lua script, which first checks that the watched values are unchanged.
"""

import random
import re
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import sha1
from itertools import count
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from wearout.errors import InputError
from wearout.runtime.progress import notes
from wearout.serving.stores.base import (
    LOG_END,
    LOG_ENTRY,
    Conflict,
    Result,
    Store,
    StoreUnavailable,
    Transaction,
    Values,
)

_DEFAULT_PREFIX = "wearout"
_QUICK_SECONDS = 0.5
"""How long a rank waits for Redis, unless the URL has a `socket_timeout`."""
_PATIENT_SECONDS = 10.0
_RECONNECT_SECONDS = 0.05

# ARGV holds the key prefix, the log entry and the number of watched keys; then each watched key with the
# digest of its value; then each written key with its value. The script returns -1 after a conflict, and
# otherwise the position of the log entry, or 0 without one.
_COMMIT = f"""
local prefix, entry, first_write = ARGV[1], ARGV[2], 4 + 2 * tonumber(ARGV[3])
for at = 4, first_write - 1, 2 do
    local value = redis.call('GET', prefix .. ARGV[at])
    if (value and redis.sha1hex(value) or '') ~= ARGV[at + 1] then return -1 end
end
for at = first_write, #ARGV, 2 do
    if ARGV[at + 1] == '' then redis.call('DEL', prefix .. ARGV[at])
    else redis.call('SET', prefix .. ARGV[at], ARGV[at + 1]) end
end
if entry == '' then return 0 end
local position = redis.call('INCR', prefix .. '{LOG_END.decode()}')
redis.call('SET', prefix .. '{LOG_ENTRY.decode()}' .. string.format('%d', position), entry)
return position
"""


class RedisStore(Store):
    events_per_commit = 2_000  # Redis answers nobody while a script runs, and ranks must not time out.

    def __init__(self, url: str):
        self.name = _without_password(url)
        self._closed = threading.Event()
        self._outage: str | None = None
        self._replication_id: str | None = None
        self._was_read_only = False
        self._reconnecting, self._writing = threading.Lock(), threading.Lock()
        try:
            self._connect(url)
            self._check_server()
        except InputError:
            raise
        except (ValueError, TypeError):  # Their text may quote a part of the password.
            raise InputError(
                "The store's URL is not valid. Write it as redis://:PASSWORD@HOST:PORT/DATABASE, "
                "with any special characters in the password percent-encoded."
            ) from None
        except redis.AuthenticationError:
            raise InputError(f"{self.name} refused the user name or password.") from None
        except redis.ResponseError as error:
            raise InputError(
                f"Cannot use {self.name}; it takes Redis 7 or Valkey, without cluster mode. It said: {error}"
            ) from None
        except redis.RedisError as error:
            raise StoreUnavailable(self._describe(error)) from None

    def _connect(self, url: str) -> None:
        options: dict[str, Any] = dict(parse_url(url))
        prefix = options.pop("prefix", _DEFAULT_PREFIX).removesuffix(":")
        if not re.fullmatch(r"[\w.:-]+", prefix, re.ASCII):
            raise InputError("The store's prefix may hold only letters, digits and the marks _ . : -")
        self._prefix = f"{prefix}:".encode()
        if prefix != _DEFAULT_PREFIX:
            self.name += f"?prefix={prefix}"
        quick_seconds = options.pop("socket_timeout", _QUICK_SECONDS)
        self._quick = _client(options, quick_seconds)
        self._patient = _client(options, max(quick_seconds, _PATIENT_SECONDS))
        # With a '#!lua' line, a server that is full or read-only refuses a script before it starts.
        self._commit = self._patient.register_script(f"#!lua{_COMMIT}")
        self._commit_when_full = self._patient.register_script(f"#!lua flags=allow-oom{_COMMIT}")

    def _check_server(self) -> None:
        """Refuse a server that cannot hold a store, and warn about one that could lose events."""
        settings = {}
        # Hosted services often block CONFIG. INFO has all of these settings but for appendfsync.
        for ask in (self._patient.info, partial(self._patient.config_get, "appendfsync")):
            with suppress(redis.ResponseError):
                settings.update(ask())
        if settings.get("cluster_enabled"):
            raise InputError(f"{self.name} runs in cluster mode. Use a Redis with cluster mode disabled.")
        if settings.get("maxmemory_policy", "").startswith("allkeys"):
            raise InputError(
                f"{self.name} evicts keys when it is full, which would lose events unnoticed. "
                "Set maxmemory-policy noeviction."
            )
        self._patient.script_load(self._commit.script)  # This fails before Redis 7.
        if not settings.get("aof_enabled") or settings.get("appendfsync") != "always":
            notes.warning(
                f"{self.name} can lose acknowledged events in a crash, unless it has appendonly yes and "
                "appendfsync always. It does not report both."
            )
        if "maxmemory_policy" not in settings:
            notes.warning(f"{self.name} hides its settings. Check that it has maxmemory-policy noeviction.")

    def read(self, keys: Sequence[bytes], *, patient: bool = False) -> Values:
        client = self._patient if patient else self._quick
        with self._translating_errors():
            return client.execute_command("MGET", *[self._prefix + key for key in keys]) if keys else []

    def update(
        self, work: Callable[[Transaction], Result], *, durable: bool = True, frees_space: bool = False
    ) -> Result:
        commit = self._commit_when_full if frees_space else self._commit
        with self._writing:  # Writers of the same process would only conflict with each other.
            deadline = time.monotonic() + _PATIENT_SECONDS
            for attempt in count(1):
                started = time.monotonic()
                with suppress(Conflict):
                    transaction = Transaction(partial(self.read, patient=True))
                    result = work(transaction)
                    with self._translating_errors():
                        transaction.log_position = commit(args=self._arguments(transaction))
                    if transaction.log_position >= 0:
                        return result
                if started > deadline:
                    break
                time.sleep(random.random() * min(attempt, 4) * (time.monotonic() - started))
        raise Conflict(f"Other writers keep changing the same users in {self.name}. Try again.")

    def _arguments(self, transaction: Transaction) -> list[Any]:
        arguments: list[Any] = [self._prefix, transaction.log_entry, len(transaction.watched)]
        for key, value in transaction.watched.items():
            arguments += (key, sha1(value, usedforsecurity=False).hexdigest() if value else b"")
        for key, value in transaction.writes.items():
            arguments += (key, value or b"")
        return arguments

    def keys(self, prefix: bytes) -> Iterator[bytes]:
        with self._translating_errors():
            for key in self._patient.scan_iter(self._prefix + prefix + b"*", 1000):
                yield key.removeprefix(self._prefix)

    def probe_write(self) -> None:
        with self._translating_errors():
            self._commit(args=[self._prefix, b"", 0, b"probe", b""])  # It removes a key that never exists.
            replication = {}
            with suppress(redis.ResponseError):  # INFO may be blocked.
                replication = self._patient.info("replication")
        # A promoted replica takes a new replication id, and reports the old primary's as its second.
        was_promoted = replication.get("master_replid2", "") == self._replication_id
        self.failovers += was_promoted or self._was_read_only
        self._replication_id, self._was_read_only = replication.get("master_replid"), False

    def close(self) -> None:
        self._closed.set()
        for client in (self._quick, self._patient):
            client.connection_pool.disconnect()

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """During an outage, calls fail at once, and only a background thread waits on the network."""
        if outage := self._outage:
            raise StoreUnavailable(outage)
        try:
            yield
        except redis.RedisError as error:
            message = self._describe(error)
            if isinstance(error, redis.ReadOnlyError):
                # A failover has made this server a replica. New connections will reach the new primary.
                self._was_read_only = True
                for client in (self._quick, self._patient):
                    client.connection_pool.disconnect(inuse_connections=False)
            is_outage = isinstance(error, redis.ConnectionError | redis.TimeoutError)
            if is_outage and self._reconnecting.acquire(blocking=False):
                self._outage = message
                threading.Thread(target=self._reconnect, daemon=True).start()
            raise StoreUnavailable(message) from None

    def _reconnect(self) -> None:
        while self._outage and not self._closed.wait(_RECONNECT_SECONDS):
            with suppress(redis.RedisError):
                self._quick.exists(self._prefix + LOG_END)
                self._outage = None
        self._reconnecting.release()

    def _describe(self, error: redis.RedisError) -> str:
        cause = error.__cause__ or error.__context__
        if isinstance(error, redis.ResponseError | redis.BusyLoadingError):
            reason = str(error).removesuffix(".")
        elif isinstance(error, redis.AuthenticationError):
            reason = "it refused the user name or password"
        elif isinstance(cause, ssl.SSLCertVerificationError):
            reason = "its TLS certificate is not trusted for this host. Add ?ssl_ca_certs=FILE to the URL"
        else:  # Connection errors quote the host, and a password with a '/' or '#' is parsed as the host.
            reason = "it does not answer"
        return f"The store {self.name} is unavailable: {reason}."


def _client(options: dict[str, Any], seconds: float) -> Any:
    defaults: dict[str, Any] = {
        "socket_connect_timeout": seconds,
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
    }
    return redis.Redis(connection_pool=redis.ConnectionPool(**defaults | options, socket_timeout=seconds))


def _without_password(url: str) -> str:
    scheme, _, rest = url.partition("://")
    address = rest.rpartition("@")[2].partition("?")[0]
    # Anything but a plain host, port and database may be a misplaced password.
    plain = r"/[^:]*" if scheme == "unix" else r"([\w.-]*|\[[0-9a-fA-F:]+\])(:[0-9]+)?(/[0-9]*)?"
    if re.search(r"\?.*@", rest) or not re.fullmatch(plain, address):
        return f"{scheme}://..."
    return f"{scheme}://{address}"
