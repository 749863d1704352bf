"""`LiveStore`: a store that is open for serving, with all that the `Reranker`s on it share in one process."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from numbers import Real
from pathlib import Path

from wearout.data.log import DAY
from wearout.data.schema import SCHEMA, Kind
from wearout.errors import InputError
from wearout.io.options import ReadOptions
from wearout.runtime.progress import notes
from wearout.serving.columns import Dialect
from wearout.serving.ingest import RequestParser, request_parser
from wearout.serving.migration import migrate
from wearout.serving.served_model import ServedModel
from wearout.serving.state.health import StoreHealth
from wearout.serving.state.item_cache import ItemCache
from wearout.serving.state.layout import EMBEDDINGS, HEADER, Needs, decode_header
from wearout.serving.state.state import State
from wearout.serving.stores import open_store
from wearout.serving.stores.base import LOG_END, Store, StoreUnavailable

_MOST_WARNINGS = 100


class LiveStore:
    """Opens a store, and migrates it if need be. The arms of an experiment share one instance.

    Args:
        place: What `open_store` takes.
        reading: How files and requests are read.
        keep_days: How long the store is to keep events; None for as long as the models look back.
        models: Returns the models that are being served: one, or one for each arm.

    Attributes:
        retention: `keep_days` in microseconds.
        requested_columns: The columns that rank requests have had so far.
    """

    def __init__(
        self,
        place: str | Path | Store,
        reading: ReadOptions,
        keep_days: float | None,
        models: Callable[[], Sequence[ServedModel]],
    ):
        if keep_days is not None and not (isinstance(keep_days, Real) and 0 < keep_days <= 36_500):
            raise InputError(f"Events are kept over 0 and at most 36,500 days, not {keep_days!r}.")
        self.retention = None if keep_days is None else round(keep_days * DAY)
        self.reading, self.models, self._dialect = reading, models, Dialect.of(reading)
        self.requested_columns: set[str] = set()
        self._warned: set[str] = set()
        self._checking = threading.Lock()
        self.store = open_store(place)
        with self.closing_on_error():
            migrate(self.store)
            self.state = State(self.store, Needs())
        self.cache = ItemCache(self.store)

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.store.close()
            raise

    @property
    def parser(self) -> RequestParser:
        """The parser of requests, for the columns that the store has now."""
        return request_parser(self.state.header.extra_columns, self._dialect)

    def needs_of(self, served: ServedModel) -> Needs:
        """What the store must keep for a model, its policy and the columns that the options name."""
        reading = self.reading
        named: dict[str, Kind] = {
            **dict.fromkeys((name for name in reading.by if name not in SCHEMA), "label"),
            **dict.fromkeys(reading.label_features, "label"),
            **dict.fromkeys(reading.groups, "group"),
            **dict.fromkeys(reading.outcomes, "outcome"),
        }
        needs = Needs(0, named) | served.needs
        if needs.retention is None and self.retention is not None:
            # The model reads events of any age, so `keep_days` decides.
            return replace(needs, retention=max(self.retention, served.policy.memory))
        return needs

    def check(self) -> StoreHealth:
        """Try a read and a write, note the outcome in the store's health, and bring the caches up to date."""
        monitor = self.state.monitor
        with self._checking:
            try:
                stored_header, stored_end = self.store.read([HEADER, LOG_END])
                header, log_end = decode_header(stored_header), int(stored_end or 0)
                if not header.identity:  # The store was emptied, and must be set up again.
                    with suppress(StoreUnavailable):
                        self.state.require(Needs())
                        header = self.state.header
                self.cache.catch_up(header, log_end)
                self._follow_embeddings(header.identity)
            except (StoreUnavailable, InputError) as error:
                monitor.read_failed(error)
            else:
                monitor.read_succeeded(header.identity, log_end)
                monitor.probe()
        return monitor.health

    def warn_once(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(message)
            notes.warning(message)

    def _follow_embeddings(self, identity: str) -> None:
        """Read and cluster the embeddings that are new, so that no rank has to."""
        models, cache = self.models(), self.cache.embeddings
        if any(served.reads_embeddings for served in models):
            cache.catch_up(identity, self.store.read([EMBEDDINGS])[0])
        for served in models:
            if served.clusters_items:
                cache.clustered(served.similar_threshold, online=True)
