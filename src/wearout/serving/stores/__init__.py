"""Key-value stores for live state: SQLite, Redis and memory. They hold bytes and know nothing of events."""

import os
import re
from contextlib import suppress
from pathlib import Path

from wearout.errors import InputError, require_extra
from wearout.serving.stores.base import Store
from wearout.serving.stores.memory import MemoryStore
from wearout.serving.stores.sqlite import SqliteStore, is_sqlite_file

MEMORY = ":memory:"

_REDIS_SCHEMES = {
    "redis": "redis",
    "rediss": "rediss",
    "valkey": "redis",
    "valkeys": "rediss",
    "unix": "unix",
}
_EXPLICIT_PATH = re.compile(r"[/\\~]|\.\.?[/\\]|[A-Za-z]:[/\\]")
_SIGN_OF_AN_ADDRESS = re.compile(
    r"[:@]|password=|^(rediss?|valkeys?)\W?//|^(localhost|[0-9]+(\.[0-9]+){3})(/[0-9]*)?$", re.IGNORECASE
)


def open_store(place: str | Path | Store, *, create: bool = True) -> Store:
    """Open a store.

    Args:
        place: The path of an SQLite file, a Redis or Valkey URL, `":memory:"`, or an open store.
        create: Whether to create an SQLite file that does not exist.

    Raises:
        InputError: If `place` is no usable store. The message never quotes an address that could hold a
            password.
        StoreUnavailable: If Redis does not answer.
    """
    if isinstance(place, Store):
        return place
    if place == MEMORY:
        return MemoryStore()
    if not isinstance(place, str | os.PathLike):
        raise InputError(
            f"A store is a file's path, a Redis URL or '{MEMORY}', not a {type(place).__name__}."
        )
    text = os.fspath(place)
    scheme, is_url, rest = text.partition("://")
    if is_url and scheme.lower() in _REDIS_SCHEMES:
        require_extra("redis", "A Redis or Valkey store", "redis")
        from wearout.serving.stores.redis import RedisStore

        return RedisStore(f"{_REDIS_SCHEMES[scheme.lower()]}://{rest}")
    if is_url or not text.strip() or _is_mistyped_address(text):
        raise InputError(
            "A store is a file's path, or a URL that starts with redis://, rediss:// or unix://. "
            "If you mean a file whose name looks like an address, start its path with ./"
        )
    return SqliteStore(Path(text).expanduser(), create=create)


def is_store(place: object) -> bool:
    """Whether something is an open store, a Redis or Valkey URL or an SQLite file, as opposed to a log."""
    if not isinstance(place, str | Path):
        return isinstance(place, Store)
    scheme, is_url, _ = str(place).partition("://")
    if is_url:
        return scheme.lower() in _REDIS_SCHEMES
    with suppress(OSError, ValueError):
        if (path := Path(place).expanduser()).is_file():
            return is_sqlite_file(path)
    return False


def _is_mistyped_address(text: str) -> bool:
    if _EXPLICIT_PATH.match(text) or not _SIGN_OF_AN_ADDRESS.search(text):
        return False
    return not os.path.isfile(text)  # noqa: PTH113 (`Path.is_file` may raise an error that quotes the text)
