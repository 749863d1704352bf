"""`Reranker`: a model and a policy that rank live, from the events in a store."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np

from wearout.data.log import DAY, MINUTE, Log
from wearout.data.scalars import id_text
from wearout.data.schema import SCHEMA, USER_ATTRIBUTES, Kind
from wearout.errors import InputError
from wearout.execution.budget import Budget
from wearout.execution.options import Resources
from wearout.features.batch import Candidates
from wearout.io.options import ReadKeywords, ReadOptions
from wearout.io.read import read_options
from wearout.io.side_tables import KEYS, Side
from wearout.policies.policy import Policy, as_policy
from wearout.policies.policy_file import PolicyFile, PolicyWatcher
from wearout.rankers.base import Ranker
from wearout.rankers.bundle import load_ranker
from wearout.runtime.keywords import documents_keywords
from wearout.runtime.progress import notes
from wearout.serving import export, loading
from wearout.serving.columns import Dialect, read_vectors
from wearout.serving.ingest import Body, ParsedEvents, RankRequest, RequestParser, now, request_parser
from wearout.serving.messages import Ranking, Receipt
from wearout.serving.migration import migrate, recover_deletions
from wearout.serving.online_features import OnlineFeatures
from wearout.serving.replies import ranking_of
from wearout.serving.served_model import ServedModel
from wearout.serving.state.health import StoreHealth
from wearout.serving.state.item_cache import ItemCache
from wearout.serving.state.layout import EMBEDDINGS, HEADER, SHARED, Needs, decode_header
from wearout.serving.state.reservations import new_reservations
from wearout.serving.state.state import State, item_attributes
from wearout.serving.stores import MEMORY, open_store
from wearout.serving.stores.base import LOG_END, Conflict, Store, StoreUnavailable

_MOST_WARNINGS = 100
_MOST_RESERVE_ATTEMPTS = 200
_RESERVE_LOCKS = 64

_Returned = tuple[Candidates, np.ndarray]
"""A request's candidates, and the rows of those that the reply returns."""


class Reranker:
    """Ranks a user's candidates by what that user has really been shown and has clicked so far.

    It gives the scores that `wearout rank` gives offline for the same events. It is safe to share between
    threads, and several processes may use one SQLite or Redis store. Use it as a context manager, or call
    `close`. Methods that write raise `StoreUnavailable`, an `OSError`, while the store is down; the call is
    then safe to repeat.
    """

    arm: str | None = None
    """Its name, if it is an arm of a `LiveExperiment`."""
    on_ranked: Callable[[RankRequest, Ranker, np.ndarray, np.ndarray], None] | None = None
    """Called after each rank with the request, the model, its scores, and the rows that are returned."""

    @documents_keywords(ReadOptions)
    def __init__(
        self,
        model: Any,
        store: str | Path | Store = MEMORY,
        policy: Policy | PolicyFile | str | Path | None = None,
        *,
        history: Any = None,
        keep_days: float | None = None,
        expire_on_record: bool = True,
        memory: int | str | None = None,
        spill_dir: str | Path | None = None,
        reading: ReadOptions | None = None,
        **options: Unpack[ReadKeywords],
    ):
        """Open a model and a store, and load the history and tables that the store does not have yet.

        The further keywords are those of `read_log`. The tables `items`, `users` and `identities` are
        loaded into the store, and the others say how files and requests are read.

        Args:
            model: A saved model's folder, a trained model, or `"upstream"` to order candidates by their own
                `base_score`.
            store: An SQLite file, a Redis or Valkey URL, or `":memory:"`.
            policy: The rules to apply to the model's scores, or the path of their file. Edits of that file
                are picked up while ranking.
            history: Events to load first, in any form that `record` takes. Files that this store has already
                loaded are skipped.
            keep_days: How long the store keeps events. By default, as long as any model or policy that has
                opened it looks back.
            expire_on_record: Whether `record` removes expired events when that is due, about once a day.
                Otherwise call `expire` yourself.
            memory: The memory to stay within while a log is loaded, such as `"2GB"`. By default, most of
                what is free.
            spill_dir: Where a log that exceeds the memory is kept meanwhile.
            reading: The keywords below as one object. They override it.

        Raises:
            InputError: If the model, the store, an option or a file cannot be used.
        """
        if keep_days is not None and not 0 < keep_days <= 36_500:
            raise InputError(f"Events are kept over 0 and at most 36,500 days, not {keep_days}.")
        policy = PolicyFile(Path(policy)) if isinstance(policy, str | PathLike) else policy
        self._policy_watcher = None
        if isinstance(policy, PolicyFile):
            self._policy_watcher = PolicyWatcher(policy)
            policy = self._policy_watcher.first
        self._reading = read_options(reading, dict(options))
        self._served = ServedModel(open_ranker(model), as_policy(policy), self._reading.similar_threshold)
        self._resources, self._budget = Resources(memory, spill_dir), Budget.of(memory)
        self._switching = threading.Lock()
        self.follow_tables(self._reading)
        self._reserving = [threading.Lock() for _ in range(_RESERVE_LOCKS)]
        self._dialect = Dialect.of(self._reading)
        self._retention = None if keep_days is None else round(keep_days * DAY)
        self._expire_on_record = expire_on_record
        self._expiring, self._checking = threading.Lock(), threading.Lock()
        self._warned: set[str] = set()
        self._requested_columns: set[str] = set()
        self.store = open_store(store)
        try:
            migrate(self.store)
            self.state = State(self.store, self._needs(self._served))
            if self._retention is not None:
                self.state.keep_for(self._retention)
            self._load_sources(history)
        except BaseException:
            self.store.close()
            raise
        self.state.monitor.read_succeeded(self.state.header.identity, 0)
        self._cache = ItemCache(self.store)

    def __repr__(self) -> str:
        return f"<Reranker: '{self.ranker.name}', with the store {self.store.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def ranker(self) -> Ranker:
        """The model in use."""
        return self._served.ranker

    @property
    def policy(self) -> Policy:
        """The rules in use."""
        return self._served.policy

    @property
    def policy_refusal(self) -> str | None:
        """Why the latest edit of the policy file is not in use, as of the last rank or `check_policy`."""
        return self._policy_watcher.refusal if self._policy_watcher else None

    @property
    def schema(self) -> RequestParser:
        """The parser of requests, which knows the store's groups and features."""
        return request_parser(self.state.header.extra_columns, self._dialect)

    @property
    def store_health(self) -> StoreHealth:
        """The store's health as of the last `check_store`, or of a later read or write that failed."""
        return self.state.monitor.health

    def rank(
        self,
        user_id: str | int,
        candidates: Iterable[Any],
        *,
        timestamp: Any = None,
        surface: str | int | None = None,
        k: int | None = None,
        explain: bool = False,
        **columns: Any,
    ) -> Ranking:
        """Order a user's candidates, best first. No event is recorded: report what is shown with `record`.

        Args:
            user_id: The user.
            candidates: Item ids; or mappings with `item_id` and columns such as `category` and `base_score`;
                or a table of them. At most 10,000.
            timestamp: The time to rank for; now by default. Only earlier events count.
            surface: Where the items will be shown, such as `home` or `push`.
            k: How many items to return; all by default.
            explain: Whether to add the reasons for its rank to each item.
            **columns: Values that are the same for all candidates, such as the user's `gender`, `age` or
                features. They take the place of stored ones. Pass None for one that is unknown.

        Returns:
            The ranked items, without those that a rule `dropped`. Its `missing` names the inputs that were
            unknown, and `degraded` says that the store was down, so that the user's history did not count.

        Raises:
            InputError: If a value cannot be read, or a keyword is no known column.
        """
        rows = [row if isinstance(row, Mapping) else {"item_id": row} for row in _candidate_rows(candidates)]
        request = {"user_id": user_id, "candidates": rows, "timestamp": timestamp, "k": k, "explain": explain}
        if surface is not None:
            request["surface"] = surface
        return self.answer(request | columns)

    def answer(self, body: Body) -> Ranking:
        """`rank`, given the body of a `POST /rank` as JSON or as a dictionary."""
        self.check_policy()
        return self.answer_request(self.schema.rank(body, now()))

    def answer_request(self, request: RankRequest) -> Ranking:
        """`answer`, for a request that has been parsed. It does not look for edits of the policy file."""
        served = self._served
        ranking = self._answer(request, served)
        if self.arm is not None:
            ranking.arm = self.arm
            ranking.model, ranking.model_id = served.ranker.name, served.ranker.model_id
        return ranking

    def _answer(self, request: RankRequest, served: ServedModel) -> Ranking:
        if not request.item_ids:
            return Ranking([], False, [], [])
        self._requested_columns.update(("item_id",), request.columns)
        try:
            if served.policy.reserve:
                return self._rank_and_reserve(request, served)
            return self._rank_online(request, served)[0]
        except StoreUnavailable:
            return self._rank(request, served, OnlineFeatures(request, served, None, self._cache))[0]

    def record(self, events: Any) -> Receipt:
        """Store impressions, clicks and outcomes. They may come twice, late or out of order.

        Args:
            events: A log row as a mapping, a list of them, or anything that `read_log` takes.

        Returns:
            How many events were accepted, and how many were ignored because they have expired, are of
            another kind, or precede their user's deletion. Of a list, the bad events are left out and named.

        Raises:
            InputError: If a file or table cannot be read, or if every event of a list is bad.
        """
        if isinstance(events, Mapping) or (isinstance(events, Iterable) and not _is_table(events)):
            events = [events] if isinstance(events, Mapping) else list(events)
            if not events or isinstance(events[0], Mapping):
                return self._record_rows(events)
        return self._record_log(events)

    def put_items(self, items: Any) -> Receipt:
        """Replace all attributes of some items. An item keeps its `embedding` unless it is given another.

        Args:
            items: A list of mappings with `item_id`, a table, or files.

        Returns:
            A receipt whose `accepted` is the number of items.

        Raises:
            InputError: If a row cannot be read. Nothing is stored then.
        """
        return self._put("items", items)

    def put_users(self, users: Any) -> Receipt:
        """Replace all attributes of some users. They stay until `delete_user`.

        Args:
            users: A list of mappings with `user_id`, a table, or files.

        Returns:
            A receipt whose `accepted` is the number of users.

        Raises:
            InputError: If a row cannot be read. Nothing is stored then.
        """
        return self._put("users", users)

    def record_identities(self, identities: Any) -> Receipt:
        """Note that anonymous ids and user ids are one person, whose events then count together.

        A link may come before or after the events. An anonymous id that is linked to several people, such as
        a shared device's, stays a user of its own.

        Args:
            identities: A mapping with `anonymous_id` and `user_id`, a list of them, a table, or files.

        Returns:
            A receipt whose `accepted` is the number of links.

        Raises:
            InputError: If a row cannot be read. Nothing is stored then.
        """
        return self._link(identities)

    def take(self, what: str, body: Body) -> Receipt:
        """Store the body of a write request. `what` is `events`, `items`, `users` or `identities`."""
        if what == "identities":
            links = self.schema.identities(body)
            self.state.link(links)
            return Receipt(len(links))
        if what != "events":
            return self._put_rows("items" if what == "items" else "users", body)
        (outcome,) = self.take_events([body])
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def take_events(self, bodies: Sequence[Body]) -> list[Receipt | InputError]:
        """Store several batches of events together. Returns a receipt for each, or why it is refused."""
        batches = self.schema.event_batches(
            bodies, bare_is_click=self.ranker.clicks_only, clicks_so_far=self.state.header.clicks_only
        )
        ignored = iter(self.state.add([each.events for each in batches if isinstance(each, ParsedEvents)]))
        self._expire_if_due()

        def receipt(parsed: ParsedEvents) -> Receipt:
            events = parsed.events
            missing = self._missing_from(events.columns) if np.count_nonzero(events.shown) else []
            return parsed.receipt(len(events) - next(ignored), missing)

        return [receipt(each) if isinstance(each, ParsedEvents) else each for each in batches]

    def delete_user(self, user_id: str | int) -> None:
        """Remove a user's events and attributes for good, and take them out of the items' counts.

        This covers every id of the person, and the events of any device that they shared.
        If events dated before the deletion are sent or loaded again, they are ignored. Later ones are stored.

        Args:
            user_id: The user. It is no error if the store does not know them.

        Raises:
            InputError: If `user_id` is no valid id.
        """
        try:  # The length is not limited here, because a file may have brought an id that no request could.
            text = id_text(user_id)
            text.encode()
        except ValueError as error:
            raise InputError(f"user_id: {error}.") from None
        if not (text or user_id):
            raise InputError("user_id: it is empty. Name the user to delete.")
        self.state.delete_user(text or str(user_id))  # A migrated store may hold an id of spaces alone.

    def expire(self) -> None:
        """Free the space of the events that have expired. They count for nothing either way."""
        for _ in self.expiry_steps():
            pass

    def expiry_steps(self) -> Iterator[None]:
        """`expire` in small steps, for a caller that may want to stop. It yields nothing if none is due."""
        return self.state.sweep()

    def use(self, model: Any, check: Callable[[Ranker, Ranker], None] | None = None) -> None:
        """Switch to another model between two requests.

        Args:
            model: A saved model's folder, a trained model, or `"upstream"`.
            check: Called with the current and the new ranker before anything changes. It refuses the new
                one by raising `InputError`.

        Raises:
            InputError: If the model cannot be opened, cannot score, needs an input that neither the requests
                nor the store have had, or is refused by `check`. The current model then stays.
        """
        served, header = replace(self._served, ranker=open_ranker(model)), self.state.header
        of_events = header.event_columns & {*item_attributes(header), *USER_ATTRIBUTES}
        stored = header.item_columns | header.user_columns | of_events
        unknown = served.inputs.keys() - {*self._served.inputs, *self._requested_columns, *stored}
        if self._requested_columns and unknown:
            raise InputError(
                f"The new model needs '{min(unknown)}', which no request has had, nor the store."
            )
        _try_out(served)
        if check is not None:
            check(self.ranker, served.ranker)
        self._switch(ranker=served.ranker)

    def use_policy(self, policy: Policy) -> None:
        """Switch to other rules between two requests.

        Args:
            policy: The new rules. The store keeps events for as long as they look back, from now on. If they
                name a new column, the tables `items` and `users` are read again for it.

        Raises:
            InputError: If the store holds one of their columns as another kind. The current rules then stay.
        """
        self._switch(policy=as_policy(policy))

    def follow_tables(self, reading: ReadOptions) -> None:
        """Note the tables of items and users to read again when new rules name a further column.

        By default they are the tables that were given at the start.

        Args:
            reading: Options whose `items` and `users` the store has loaded.
        """
        self._tables = {side: table for side in KEYS if (table := getattr(reading, side)) is not None}

    def check_policy(self) -> None:
        """Take up an edit of the policy file, if there is one. `rank` and `answer` do this too."""
        if self._policy_watcher:
            # An edit that needs a change to the store is tried again once the store is back.
            with suppress(StoreUnavailable):
                self._policy_watcher.look(self.use_policy)

    def warm_up(self) -> None:
        """Compile what ranking needs and read the store's log, so that no request waits for that."""
        _try_out(self._served)
        if self._policy_watcher and not self.policy.named_rules:  # An edit may add rules.
            _try_out(replace(self._served, policy=Policy(cap=1)))
        self.check_store()

    def check_store(self) -> StoreHealth:
        """Try a read and a write, log any change in the store's health, and bring the caches up to date.

        It waits while the store hangs, so a server calls it from a background thread.

        Returns:
            The new `store_health`.
        """
        monitor = self.state.monitor
        with self._checking:
            try:
                stored_header, stored_end = self.store.read([HEADER, LOG_END])
                header, log_end = decode_header(stored_header), int(stored_end or 0)
                if not header.identity:  # The store was emptied, and must be set up again.
                    with suppress(StoreUnavailable):
                        self.state.require(Needs())
                        header = self.state.header
                self._cache.catch_up(header, log_end)
                self._follow_embeddings(header.identity)
            except (StoreUnavailable, InputError) as error:
                monitor.read_failed(error)
            else:
                monitor.read_succeeded(header.identity, log_end)
                monitor.probe()
        return monitor.health

    def recent_log(self, max_events: int = 200_000) -> Log:
        """The stored events of the most recently active users, each user's whole.

        Args:
            max_events: The most events to return.

        Returns:
            A log with the items' and users' attributes joined. It may be empty.
        """
        return export.recent_log(self.store, max_events, self._served.similar_threshold)

    def shared_value(self, name: str) -> bytes | None:
        """The value that `update_shared_value` last stored under this name, in any process; else None."""
        return self.store.read([SHARED + name.encode()], patient=True)[0]

    def update_shared_value(self, name: str, change: Callable[[bytes | None], bytes | None]) -> bytes | None:
        """Atomically change a small value that all processes with this store share.

        Args:
            name: The value's name.
            change: Returns the new value, given the current one. None stands for no value. It may be called
                more than once.

        Returns:
            The new value.
        """
        return self.state.update_shared_value(name, change)

    def close(self) -> None:
        """Close the store. A store in memory is lost."""
        self.store.close()

    def _load_sources(self, history: Any) -> None:
        """Load the history and the tables that were given at the start, unless the store has them already."""
        sources = {role: getattr(self._reading, role) for role in (*KEYS, "identities")} | {
            "history": history
        }
        files = {
            role: loading.SourceFiles(self.state, role, source, self._reading)
            for role, source in sources.items()
            if source is not None
        }
        due = {role for role in files if not files[role].are_loaded}
        if "identities" in due:
            self._link(sources["identities"], skip_deleted=True)
        if "history" in due:
            is_log = _is_read_with_tables(history)
            receipt = self._record_log(history, is_history=True) if is_log else self.record(history)
            notes.info(f"Stored {receipt.accepted:,} events.")
            if receipt.ignored:
                notes.warning(
                    f"Ignored {receipt.ignored:,} events of the history, such as expired ones and those of "
                    "deleted users. Load it with a longer --keep-days to keep older events."
                )
            if is_log:
                due.clear()
        elif history is not None:
            notes.info("The store already holds this history.")
        for side in KEYS:
            if side in due:
                self._put(side, sources[side], skip_unchanged=True)

        known = dict(self.state.header.extra_columns)
        self.state.require(Needs(0, {name: "number" for name in self._reading.features if name not in known}))
        for loaded in files.values():
            loaded.mark_loaded()

    def _needs(self, served: ServedModel) -> Needs:
        named: dict[str, Kind] = {
            **dict.fromkeys((name for name in self._reading.by if name not in SCHEMA), "label"),
            **dict.fromkeys(self._reading.label_features, "label"),
            **dict.fromkeys(self._reading.groups, "group"),
            **dict.fromkeys(self._reading.outcomes, "outcome"),
        }
        needs = Needs(0, named) | served.needs
        if needs.retention is None and self._retention is not None:
            # The model reads events of any age, so `keep_days` decides.
            return replace(needs, retention=max(self._retention, served.policy.memory))
        return needs

    def _switch(self, **changes: Any) -> None:
        """Replace the `ranker` or the `policy`, once the store keeps what the new one needs."""
        with self._switching:
            served = replace(self._served, **changes)
            if (needs := self._needs(served)) != self._needs(self._served):
                self.state.require(needs)
            if served.policy.inputs.intersection(needs.extra_columns) - self._served.inputs.keys():
                self._read_tables_again()
            self._served = served

    def _read_tables_again(self) -> None:
        """Load the start-up tables again, for the columns that are new to the store. No PUT is undone."""
        for side, table in self._tables.items():
            try:
                if loading.can_be_read_again(table):
                    self._put(side, table, skip_unchanged=True)
            except InputError as error:
                notes.warning(f"The table of {side} could not be read again for the new rules. {error}")

    def _follow_embeddings(self, identity: str) -> None:
        """Read and cluster the embeddings that are new, so that no rank has to."""
        served, cache = self._served, self._cache.embeddings
        if served.reads_embeddings:
            cache.catch_up(identity, self.store.read([EMBEDDINGS])[0])
        if served.clusters_items:
            cache.clustered(served.similar_threshold, online=True)

    def _rank_online(
        self, request: RankRequest, served: ServedModel
    ) -> tuple[Ranking, _Returned, OnlineFeatures]:
        """`_rank` with the store, and what was read from it."""
        try:
            features = OnlineFeatures(request, served, self.store, self._cache)
            if features.header.identity:
                self.state.header = features.header
            ranking, returned = self._rank(request, served, features)
        except StoreUnavailable as error:
            self.state.monitor.read_failed(error)
            raise
        self.state.monitor.read_recovered()
        return ranking, returned, features

    def _rank_and_reserve(self, request: RankRequest, served: ServedModel) -> Ranking:
        """Rank, and commit the reservations only if the user's record is still the one that the rank read."""
        policy = served.policy
        # The commit alone makes this atomic. The lock spares this process's threads a useless race.
        with self._reserving[hash(request.user) % _RESERVE_LOCKS]:
            for _ in range(_MOST_RESERVE_ATTEMPTS):
                ranking, returned, features = self._rank_online(request, served)
                new = new_reservations(*returned, policy.history_inputs, policy.reserve_time, now())
                if not new or self.state.reserve(features.person, features.stored_user, new):
                    return ranking
        raise Conflict("Other requests keep changing this user.")

    def _rank(
        self, request: RankRequest, served: ServedModel, features: OnlineFeatures
    ) -> tuple[Ranking, _Returned]:
        batch, outage = features.batch(), not features.online
        scores = served.ranker.score(batch)
        ordering = served.engine.apply(
            batch, batch.offsets, scores, reserved=features.reserved(), outage=outage
        )
        ranking, best = ranking_of(request, served, batch, scores, ordering)
        ranking.degraded, ranking.missing = outage, features.missing
        if warning := features.warning():
            ranking.warning = warning
            self._warn_once(warning)
        if self.on_ranked is not None:
            self.on_ranked(request, served.ranker, scores, best)
        return ranking, (batch.candidates, best)

    def _record_log(self, source: Any, *, is_history: bool = False) -> Receipt:
        with loading.read_for(self.state, source, self._reading, self._resources) as log:
            outline = log.outline
            if len(outline) and not outline.has_non_clicks and not self.ranker.clicks_only:
                raise InputError("These events have no 'clicked' or 'event' column, and the model needs one.")
            if is_history:
                recover_deletions(self.state, log.buckets)
            accepted, ignored = loading.load_log(self.state, log, self._budget)
        self._expire_if_due()
        return Receipt(accepted, ignored, self._missing_from(outline.columns) if len(outline) else [])

    def _record_rows(self, rows: list[Any]) -> Receipt:
        receipt = self.take("events", {"events": rows})
        if receipt.rejected:
            first = receipt.rejected[0].reason
            notes.warning(f"Left out {receipt.rejected_count:,} bad events. The first is {first}")
        for name in receipt.unknown_events:
            self._warn_once(f"{name!r} events are ignored. Name them in shown_events or click_events.")
        return receipt

    def _put(self, side: Side, source: Any, *, skip_unchanged: bool = False) -> Receipt:
        if isinstance(source, list | tuple) and all(isinstance(row, Mapping) for row in source):
            return self._put_rows(side, {side: source}, skip_unchanged=skip_unchanged)
        return Receipt(
            loading.load_table(self.state, side, source, self._reading, skip_unchanged=skip_unchanged)
        )

    def _link(self, source: Any, *, skip_deleted: bool = False) -> Receipt:
        rows = [source] if isinstance(source, Mapping) else source
        if not (isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows)):
            return Receipt(
                loading.load_identities(self.state, source, self._reading, skip_deleted=skip_deleted)
            )
        links = self.schema.identities({"identities": rows})
        self.state.link(links, skip_deleted=skip_deleted)
        return Receipt(len(links))

    def _put_rows(self, side: Side, body: Body, *, skip_unchanged: bool = False) -> Receipt:
        attributes = self.schema.attributes(side, body)
        if side == "items" and "embedding" not in dict(self.state.header.extra_columns):
            embeddings = read_vectors({item: row.pop("embedding", None) for item, row in attributes.items()})
            self.state.put_embeddings(*embeddings, skip_unchanged=skip_unchanged)
        self.state.put(side, attributes, skip_unchanged=skip_unchanged)
        return Receipt(len(attributes))

    def _expire_if_due(self) -> None:
        if self._expire_on_record and self.state.header.sweep_due and self._expiring.acquire(blocking=False):
            try:
                self.expire()
            finally:
                self._expiring.release()

    def _missing_from(self, columns: Iterable[str]) -> list[str]:
        """The model's inputs that events with these columns lack."""
        header = self.state.header
        missing = sorted(
            self._served.past_inputs.difference(columns, header.item_columns, header.user_columns)
        )
        if missing:
            self._warn_once(f"Events lack {', '.join(map(repr, missing))}, which the model or a rule needs.")
        return missing

    def _warn_once(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(message)
            notes.warning(message)


def open_ranker(model: Any) -> Ranker:
    """The ranker of a saved model's folder, of a trained model, or of `"upstream"`."""
    if model is None or isinstance(model, str | PathLike):
        return load_ranker("upstream" if model is None else fspath(model))
    ranker = getattr(model, "ranker", model)
    if not isinstance(ranker, Ranker):
        raise InputError(f"A model is a folder, a trained model or 'upstream', not a {type(model).__name__}.")
    return ranker


def _try_out(served: ServedModel) -> None:
    """Rank one candidate with a store in memory. That compiles the kernels and tests the model."""
    blank = dict.fromkeys(served.ranker.candidate_inputs)
    with Reranker(served.ranker, MEMORY, Policy(cap=1 if served.policy.named_rules else None)) as trial:
        time = now() - DAY
        trial.record(
            [{"user_id": "u", "item_id": "a", "timestamp": time, "clicked": 1, "position": 1} | blank]
        )
        ranking = trial.rank("u", [{"item_id": "a"} | blank], timestamp=time + 10 * MINUTE, explain=True)
    if not math.isfinite(ranking[0].score):
        raise InputError(
            f"The model '{served.ranker.name}' gives the score {ranking[0].score}. Train it again."
        )


def _is_read_with_tables(source: Any) -> bool:
    """Whether it is files or a frame, with which the readers also read `items` and `users`."""
    first = source[0] if isinstance(source, list | tuple) and source else source
    return isinstance(first, PathLike) or (_is_table(first) and not isinstance(first, Log))


def _is_table(source: Any) -> bool:
    """Whether it is a path or a frame of any kind, as opposed to a collection of rows."""
    return isinstance(source, str) or hasattr(source, "columns") or hasattr(source, "collect_schema")


def _candidate_rows(candidates: Any) -> Iterable[Any]:
    if isinstance(candidates, str | Mapping) or not (
        isinstance(candidates, Iterable) or _is_table(candidates)
    ):
        raise InputError("Candidates are a list of item ids or of mappings, or a table.")
    for method, arguments in (("to_dicts", ()), ("to_pylist", ()), ("to_dict", ("records",))):
        if _is_table(candidates) and hasattr(candidates, method):
            return getattr(candidates, method)(*arguments)
    return candidates
