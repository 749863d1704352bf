"""`Recorder`: storing events, attributes and links, whether they come as requests, rows, frames or files."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np

from wearout.data.log import Log
from wearout.errors import InputError
from wearout.execution.budget import Budget
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions
from wearout.io.side_tables import KEYS, Side
from wearout.runtime.progress import notes
from wearout.serving import loading
from wearout.serving.columns import read_vectors
from wearout.serving.ingest import Body, ParsedEvents
from wearout.serving.live_store import LiveStore
from wearout.serving.messages import Receipt
from wearout.serving.migration import recover_deletions
from wearout.serving.state.layout import Needs


class Recorder:
    """Sends each input to the parser of requests or to the readers of files, and then to the store.

    Args:
        live: The store.
        resources: The memory and the disk that loading a log may use.
        budget: That memory, as measured.
        expire_on_record: Whether storing events also removes the expired ones, when that is due.
    """

    def __init__(self, live: LiveStore, resources: Resources, budget: Budget, *, expire_on_record: bool):
        self._live, self._state, self._reading = live, live.state, live.reading
        self._resources, self._budget = resources, budget
        self._expire_on_record, self._expiring = expire_on_record, threading.Lock()
        self.follow_tables(live.reading)

    def load_sources(self, history: Any) -> None:
        """Load a history and the tables that the options name, unless the store has them already."""
        history = _listed(history)
        sources = {role: getattr(self._reading, role) for role in (*KEYS, "identities")}
        files = {
            role: loading.SourceFiles(self._state, role, source, self._reading)
            for role, source in (sources | {"history": history}).items()
            if source is not None
        }
        due = {role for role in files if not files[role].are_loaded}
        if "identities" in due:
            self.link(sources["identities"], skip_deleted=True)
        if "history" in due:
            receipt = self.record(history, is_history=True)
            notes.info(f"Stored {receipt.accepted:,} events.")
            if receipt.ignored:
                notes.warning(
                    f"Ignored {receipt.ignored:,} events of the history, such as expired ones and those of "
                    "deleted users. Load it with a longer --keep-days to keep older events."
                )
            if _is_read_with_tables(history):
                due.clear()
        elif history is not None:
            notes.info("The store already holds this history.")
        for side in KEYS:
            if side in due:
                self.put(side, sources[side], skip_unchanged=True)

        # A feature's kind is fixed for good, so it is guessed only after all models and files have had a say.
        known = dict(self._state.header.extra_columns)
        guessed = Needs(0, {name: "number" for name in self._reading.features if name not in known})
        self._state.require(guessed)
        for loaded in files.values():
            loaded.mark_loaded()

    def follow_tables(self, reading: ReadOptions) -> None:
        """Note the tables for `read_tables_again`."""
        self._tables = {side: table for side in KEYS if (table := getattr(reading, side)) is not None}

    def read_tables_again(self) -> None:
        """Load the start-up tables again, for the columns that are new to the store. No PUT is undone."""
        for side, table in self._tables.items():
            try:
                if loading.can_be_read_again(table):
                    self.put(side, table, skip_unchanged=True)
            except InputError as error:
                notes.warning(f"The table of {side} could not be read again for the new rules. {error}")

    def record(self, events: Any, *, is_history: bool = False) -> Receipt:
        """Store rows of events, or anything that `read_log` takes."""
        events = _listed(events)
        return self._record_rows(events) if _are_rows(events) else self._record_log(events, is_history)

    def put(self, side: Side, source: Any, *, skip_unchanged: bool = False) -> Receipt:
        """Store the attributes of items or users, as `State.put` does."""
        if _are_rows(source := _listed(source)):
            return self._put_body(side, {side: source}, skip_unchanged=skip_unchanged)
        rows = loading.load_table(self._state, side, source, self._reading, skip_unchanged=skip_unchanged)
        return Receipt(rows)

    def link(self, source: Any, *, skip_deleted: bool = False) -> Receipt:
        """Store links between ids, as `State.link` does."""
        if _are_rows(source := _listed(source)):
            return self._link_body({"identities": source}, skip_deleted=skip_deleted)
        return Receipt(loading.load_identities(self._state, source, self._reading, skip_deleted=skip_deleted))

    def take(self, what: str, body: Body) -> Receipt:
        """Store the body of a request with `events`, `items`, `users` or `identities`."""
        if what == "identities":
            return self._link_body(body)
        if what != "events":
            return self._put_body("items" if what == "items" else "users", body)
        (outcome,) = self.take_events([body])
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def take_events(self, bodies: Sequence[Body]) -> list[Receipt | InputError]:
        """Store several batches of events together. Returns a receipt for each, or why it is refused."""
        batches = self._live.parser.event_batches(
            bodies, bare_is_click=self._takes_bare_clicks, clicks_so_far=self._state.header.clicks_only
        )
        ignored = iter(self._state.add([each.events for each in batches if isinstance(each, ParsedEvents)]))
        self._expire_if_due()

        def receipt(parsed: ParsedEvents) -> Receipt:
            events = parsed.events
            missing = self._missing_from(events.columns) if np.count_nonzero(events.shown) else []
            return parsed.receipt(len(events) - next(ignored), missing)

        return [receipt(each) if isinstance(each, ParsedEvents) else each for each in batches]

    @property
    def _takes_bare_clicks(self) -> bool:
        """Whether a row that states no outcome is a click. In an experiment, the first arm decides."""
        return self._live.models()[0].ranker.clicks_only

    def _record_rows(self, rows: list[Any]) -> Receipt:
        receipt = self.take("events", {"events": rows})
        if receipt.rejected:
            first = receipt.rejected[0].reason
            notes.warning(f"Left out {receipt.rejected_count:,} bad events. The first is {first}")
        for name in receipt.unknown_events:
            self._live.warn_once(f"{name!r} events are ignored. Name them in shown_events or click_events.")
        return receipt

    def _record_log(self, source: Any, is_history: bool) -> Receipt:
        with loading.read_for(self._state, source, self._reading, self._resources) as log:
            outline = log.outline
            if len(outline) and not outline.has_non_clicks and not self._takes_bare_clicks:
                raise InputError("These events have no 'clicked' or 'event' column, and the model needs one.")
            if is_history:
                recover_deletions(self._state, log.buckets)
            accepted, ignored = loading.load_log(self._state, log, self._budget)
        self._expire_if_due()
        return Receipt(accepted, ignored, self._missing_from(outline.columns) if len(outline) else [])

    def _put_body(self, side: Side, body: Body, *, skip_unchanged: bool = False) -> Receipt:
        attributes = self._live.parser.attributes(side, body)
        if side == "items" and "embedding" not in dict(self._state.header.extra_columns):
            embeddings = read_vectors({item: row.pop("embedding", None) for item, row in attributes.items()})
            self._state.put_embeddings(*embeddings, skip_unchanged=skip_unchanged)
        self._state.put(side, attributes, skip_unchanged=skip_unchanged)
        return Receipt(len(attributes))

    def _link_body(self, body: Body, *, skip_deleted: bool = False) -> Receipt:
        links = self._live.parser.identities(body)
        self._state.link(links, skip_deleted=skip_deleted)
        return Receipt(len(links))

    def _expire_if_due(self) -> None:
        if self._expire_on_record and self._state.header.sweep_due and self._expiring.acquire(blocking=False):
            try:
                for _ in self._state.sweep():
                    pass
            finally:
                self._expiring.release()

    def _missing_from(self, columns: Iterable[str]) -> list[str]:
        """The models' inputs that events with these columns lack."""
        header = self._state.header
        wanted = {name for served in self._live.models() for name in served.past_inputs}
        missing = sorted(wanted.difference(columns, header.item_columns, header.user_columns))
        if missing:
            names = ", ".join(map(repr, missing))
            self._live.warn_once(f"Events lack {names}, which the model or a rule needs.")
        return missing


def is_table(source: Any) -> bool:
    """Whether it is a path as text, a `Log` or a frame of any kind, as opposed to a collection of rows."""
    # A lazy frame warns when it is asked for `columns`, so that comes last.
    return isinstance(source, str) or hasattr(source, "collect_schema") or hasattr(source, "columns")


def _listed(source: Any) -> Any:
    """A single row, or any collection, as a list. A path or a table stays as it is."""
    if isinstance(source, Mapping):
        return [source]
    return list(source) if isinstance(source, Iterable) and not is_table(source) else source


def _are_rows(source: Any) -> bool:
    """Whether the result of `_listed` is rows, some of which may be bad, and not paths or tables."""
    return isinstance(source, list) and (not source or any(isinstance(row, Mapping) for row in source))


def _is_read_with_tables(source: Any) -> bool:
    """Whether it is files or a frame, with which the readers also read `items` and `users`."""
    first = source[0] if isinstance(source, list) and source else source
    return isinstance(first, PathLike) or (is_table(first) and not isinstance(first, Log))
