"""Redis or Valkey, for workers on many hosts. Writers take no lock: a commit checks what it had read."""

import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha1
from itertools import chain, count
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from wearout.errors import InputError
from wearout.runtime.progress import notes
from wearout.serving.stores.base import (
    JOURNAL,
    JOURNAL_LENGTH,
    Conflict,
    Result,
    Store,
    StoreUnavailable,
    Transaction,
    Values,
)

_PREFIX = b"wearout:"
_QUICK_SECONDS, _PATIENT_SECONDS, _PROBE_SECONDS = 0.25, 10.0, 0.05

# ARGV: three counts; that many pairs of key and digest, key and value, key and suffix; any notices.
# The first line makes a full server refuse the script before it has written anything.
_COMMIT = f"""#!lua
local prefix, at = '{_PREFIX.decode()}', 4
for _ = 1, tonumber(ARGV[1]) do
    local value = redis.call('GET', prefix .. ARGV[at])
    if (value and redis.sha1hex(value) or '') ~= ARGV[at + 1] then return 0 end
    at = at + 2
end
for _ = 1, tonumber(ARGV[2]) do
    if ARGV[at + 1] == '' then redis.call('DEL', prefix .. ARGV[at])
    else redis.call('SET', prefix .. ARGV[at], ARGV[at + 1]) end
    at = at + 2
end
for _ = 1, tonumber(ARGV[3]) do
    redis.call('APPEND', prefix .. ARGV[at], ARGV[at + 1])
    at = at + 2
end
for place = at, #ARGV do
    local journal = prefix .. '{JOURNAL.decode()}'
    local number = redis.call('INCR', journal)
    redis.call('SET', journal .. number % {JOURNAL_LENGTH}, string.format('%d:', number) .. ARGV[place])
end
return 1
"""


class RedisStore(Store):
    def __init__(self, url: str):
        self.name = _public_name(url)
        self._closed = threading.Event()
        self._outage: str | None = None
        self._probing, self._writing = threading.Lock(), threading.Lock()
        try:
            self._quick, self._patient = _client(url, _QUICK_SECONDS), _client(url, _PATIENT_SECONDS)
            self._commit = self._patient.register_script(_COMMIT)
            self._commit(args=[0, 0, 0])
        except (ValueError, TypeError):  # Their text may quote a part of the password.
            raise InputError(
                "The store's URL is not valid. Write it as redis://:PASSWORD@HOST:PORT/DATABASE, "
                "with any special characters in the password percent-encoded."
            ) from None
        except redis.AuthenticationError:
            raise InputError(f"{self.name} refused the user name or password.") from None
        except redis.ResponseError as error:
            if not isinstance(error, redis.OutOfMemoryError | redis.ReadOnlyError):
                raise InputError(
                    f"Cannot use {self.name}; it takes Redis 7 or Valkey. It said: {error}"
                ) from None
        except redis.RedisError as error:
            raise StoreUnavailable(self._describe(error)) from None
        self._check_durability()

    def read(self, keys: Sequence[bytes], *, patient: bool = False) -> Values:
        client = self._patient if patient else self._quick
        with self._reaching():
            return client.execute_command("MGET", *[_PREFIX + key for key in keys]) if keys else []

    def update(self, work: Callable[[Transaction], Result], *, optional: bool = False) -> Result:
        with self._writing:  # This process's own writers would only get in each other's way.
            deadline = time.monotonic() + _PATIENT_SECONDS
            for attempt in count(1):
                started = time.monotonic()
                with suppress(Conflict):
                    transaction = Transaction(lambda keys: self.read(keys, patient=True))
                    result = work(transaction)
                    with self._reaching():
                        if self._commit(args=_arguments(transaction)):
                            return result
                if optional or started > deadline:
                    break
                time.sleep(random.random() * min(attempt, 4) * (time.monotonic() - started))
        raise Conflict(f"Other writers keep changing the same users in {self.name}. Try again.")

    def keys(self, prefix: bytes) -> Iterator[bytes]:
        with self._reaching():
            for key in self._patient.scan_iter(_PREFIX + prefix + b"*", 1000):
                yield key.removeprefix(_PREFIX)

    def close(self) -> None:
        self._closed.set()
        self._quick.close()
        self._patient.close()

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        """During an outage, calls fail at once and only a background thread waits on the network."""
        if outage := self._outage:
            raise StoreUnavailable(outage)
        try:
            yield
        except redis.RedisError as error:
            message = self._describe(error)
            if isinstance(error, redis.ConnectionError | redis.TimeoutError) and self._probing.acquire(False):
                self._outage = message
                threading.Thread(target=self._probe, daemon=True).start()
            raise StoreUnavailable(message) from None

    def _probe(self) -> None:
        while self._outage and not self._closed.wait(_PROBE_SECONDS):
            with suppress(redis.RedisError):
                self._quick.exists(_PREFIX + JOURNAL)
                self._outage = None
        self._probing.release()

    def _describe(self, error: redis.RedisError) -> str:
        # A password with an unescaped '/' or '#' is parsed as the host, which connection errors quote.
        plain = isinstance(error, redis.ResponseError | redis.BusyLoadingError)
        return f"The store {self.name} is unavailable: {error if plain else 'it does not answer'}."

    def _check_durability(self) -> None:
        with suppress(redis.RedisError):  # Hosted services often hide their configuration.
            found: Any = self._patient.config_get("appendonly", "appendfsync", "maxmemory-policy")
            if found.get("appendonly") == "no" or found.get("appendfsync", "always") != "always":
                notes.warning(
                    "%s can lose acknowledged events in a crash. Set appendonly yes and appendfsync always.",
                    self.name,
                )
            if found.get("maxmemory-policy", "").startswith("allkeys"):
                raise InputError(
                    f"{self.name} evicts keys when it is full, which would lose events unnoticed. "
                    "Set maxmemory-policy noeviction."
                )


def _client(url: str, seconds: float) -> Any:
    return redis.Redis.from_url(
        url, socket_timeout=seconds, socket_connect_timeout=seconds, retry=Retry(NoBackoff(), 0), protocol=2
    )


def _public_name(url: str) -> str:
    scheme, _, rest = url.partition("://")
    if re.search(r"\?.*@", rest):  # Either side of the '@' might be a password.
        return f"{scheme}://..."
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"


def _arguments(transaction: Transaction) -> list[Any]:
    digests = [
        (key, sha1(value, usedforsecurity=False).hexdigest() if value else b"")
        for key, value in transaction.seen.items()
    ]
    sets = [(key, value or b"") for key, value in transaction.sets.items()]
    appends = [*transaction.appends.items(), *transaction.additions.items()]
    pairs = chain.from_iterable(chain(digests, sets, appends))
    return [len(digests), len(sets), len(appends), *pairs, *transaction.notices]
