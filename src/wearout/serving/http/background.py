"""What a worker does beside answering: it picks up new models, and frees the space of expired events."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import msgspec

from wearout.errors import InputError
from wearout.rankers.manifest import MANIFEST, model_folder
from wearout.runtime.progress import notes
from wearout.serving.http.metrics import Metrics
from wearout.serving.reranker import Reranker
from wearout.serving.state.health import StoreHealth
from wearout.serving.stores.base import StoreUnavailable

_LOOK_EVERY_SECONDS = 0.5


class Fingerprint(NamedTuple):
    """Changes whenever a file of a model does, but not with a store or a log that lies beside it."""

    model_id: str | None
    """The start of the manifest's SHA-256."""
    files: frozenset[tuple[str, int, int, int]]


class _Listing(msgspec.Struct):
    checksums: dict[str, str]


def fingerprint(path: Path) -> Fingerprint:
    model_id, found = None, {}
    with suppress(OSError, ValueError):  # What was found so far tells one damaged state from another.
        folder = model_folder(path)
        manifest = (folder / MANIFEST).read_bytes()
        model_id = sha256(manifest).hexdigest()[:12]
        for name in msgspec.json.decode(manifest, type=_Listing).checksums:
            found[name] = (folder / name).stat()
    files = frozenset((name, file.st_ino, file.st_size, file.st_mtime_ns) for name, file in found.items())
    return Fingerprint(model_id, files)


class Upkeep:
    def __init__(self, live: Reranker, metrics: Metrics, folder: Path | None, loaded: Fingerprint):
        """`loaded` is the folder's fingerprint from before its model was opened."""
        self._live, self._metrics, self._folder = live, metrics, folder
        self._tried = self._last_seen = loaded
        self._stopping = threading.Event()
        self.model_id = loaded.model_id
        self.refusal: str | None = None
        """Why the model that is now in the folder is not the one being served."""

    @contextmanager
    def running(self) -> Iterator[None]:
        threads = [threading.Thread(target=self._repeat, args=[chore]) for chore in (self.look, self.expire)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stopping.set()
            for thread in threads:
                thread.join()

    def _repeat(self, chore: Callable[[], None]) -> None:
        while not self._stopping.wait(_LOOK_EVERY_SECONDS):
            try:
                with suppress(StoreUnavailable):
                    chore()
            except Exception:
                notes.exception("Upkeep failed, and will be tried again in a minute.")
                self._stopping.wait(60)

    def look(self) -> None:
        """Take up the folder's model if it has changed, and has then been left alone since the last look."""
        if self._folder is None:
            return
        before, self._last_seen = self._last_seen, fingerprint(self._folder)
        if self._last_seen != before or self._last_seen == self._tried:
            return
        try:
            self._live.use(self._folder)
        except StoreUnavailable:
            raise
        except Exception as error:  # Whatever is wrong with a new model, the old one serves on.
            self.refusal = str(error) if isinstance(error, InputError) else repr(error)
        else:
            self.model_id, self.refusal = self._last_seen.model_id, None
        self._tried = self._last_seen
        self._metrics.reloads.labels("refused" if self.refusal else "taken").inc()
        message = (
            f"The new model was refused. {self.refusal}" if self.refusal else "Now serving the new model."
        )
        notes.log(logging.WARNING if self.refusal else logging.INFO, message)

    def expire(self) -> None:
        if self.check_store().readable:
            for _ in self._live.expiry_steps():
                if self._stopping.wait(0.005):
                    return

    def check_store(self) -> StoreHealth:
        health = self._live.check_store()
        self._metrics.store_up.set(health.writable)
        return health
