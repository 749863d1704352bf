"""A ranker with live state."""

import math
import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

import numpy as np

from wearout.data.log import DAY, MINUTE, Log
from wearout.data.scalars import id_text
from wearout.data.schema import USER_ATTRIBUTES
from wearout.errors import InputError
from wearout.features import sweep
from wearout.features.batch import Batch
from wearout.io.options import ReadOptions
from wearout.io.read import read_options
from wearout.io.side_tables import Side
from wearout.policies.apply import Ordering, apply_policy, reason_names
from wearout.policies.policy import Policy
from wearout.rankers.base import Ranker
from wearout.rankers.bundle import load_ranker
from wearout.runtime.progress import notes
from wearout.serving import ingest as intake
from wearout.serving import loading
from wearout.serving.columns import Dialect
from wearout.serving.ingest import RankRequest, RequestParser, request_parser
from wearout.serving.messages import Explanation, RankedItem, Ranking, Receipt
from wearout.serving.online_features import OnlineFeatures, Served
from wearout.serving.state.items import ItemCaches
from wearout.serving.state.layout import HEADER, Header, Needs, decode_header
from wearout.serving.state.state import State, attribute_kinds
from wearout.serving.stores import MEMORY, open_store
from wearout.serving.stores.base import JOURNAL, Store, StoreUnavailable


class Reranker:
    """Ranks a user's candidates by what was really shown and clicked so far. Safe to share between threads.

    `model` is a saved model's folder, a trained model, or `"upstream"` for the candidates' own `base_score`.
    `store` is an SQLite file, a Redis or Valkey URL, or `":memory:"`. `history` is a log to load first.
    Further keywords are those of `read_log`: `items` and `users` are loaded too, and the others say how files
    and requests are read. `keep_days` sets how long the store keeps events; otherwise that only ever grows,
    to what the longest memory among its models needs. Once a day of event time, `record` removes what has
    expired, unless `expire_on_record` is off.
    """

    def __init__(
        self,
        model: Any,
        store: str | Path | Store = MEMORY,
        policy: Policy | None = None,
        *,
        history: Any = None,
        keep_days: float | None = None,
        expire_on_record: bool = True,
        reading: ReadOptions | None = None,
        **options: Any,
    ):
        if keep_days is not None and not 0 < keep_days <= 36_500:
            raise InputError(f"Events are kept over 0 and at most 36,500 days, not {keep_days}.")
        self._served = Served(_ranker(model), policy or Policy())
        self._reading = read_options(reading, options)
        self._dialect = Dialect.of(self._reading)
        self._keep = None if keep_days is None else round(keep_days * DAY)
        self._expire_on_record, self._expiring = expire_on_record, threading.Lock()
        self._warned: set[str] = set()
        self._offered: set[str] = set()
        self.store = open_store(store)
        try:
            self.state = State(self.store, self._needs(self._served))
            if self._keep is not None:
                self.state.keep_for(self._keep)
            self._load(history)
        except BaseException:
            self.store.close()
            raise
        self._caches = ItemCaches(self.store)

    def __repr__(self) -> str:
        return f"<Reranker: '{self.ranker.name}', with the store {self.store.name}>"

    def _load(self, history: Any) -> None:
        reading = self._reading
        if history is not None:
            receipt = self.record(history)
            notes.info(f"Stored {receipt.accepted:,} events; {receipt.ignored:,} had expired.")
            header = self.state.header
            if (horizon := header.after(np.array([intake.now()])).horizon) > header.oldest_kept + DAY:
                notes.warning(
                    f"An event dated now will expire those from before {intake.dated(horizon)}. "
                    "--keep-days keeps them for longer."
                )
        if not _is_unread(history):  # The readers take a log together with its tables.
            for put, table in ((self.put_items, reading.items), (self.put_users, reading.users)):
                if table is not None:
                    put(table)
        known = dict(self.state.header.further)
        self.state.require(Needs(0, {name: "number" for name in reading.features if name not in known}))

    @property
    def ranker(self) -> Ranker:
        return self._served.ranker

    @property
    def schema(self) -> RequestParser:
        return request_parser(self.state.header.further, self._dialect)

    def rank(
        self,
        user_id: str | int,
        candidates: Iterable[Any],
        *,
        timestamp: Any = None,
        k: int | None = None,
        explain: bool = False,
        **user: Any,
    ) -> Ranking:
        """The best `k` candidates (all, by default) as of `timestamp` (now, by default). It records nothing.

        A candidate is an item's id, or a mapping with `item_id` and such columns as `category` and
        `base_score`; a table of them does too. Further keywords are the user's attributes, such as `age`.
        An input of the model that is unknown is scored as such, and named in the result's `missing`.
        """
        rows = [row if isinstance(row, Mapping) else {"item_id": row} for row in _rows(candidates)]
        request = {"user_id": user_id, "candidates": rows, "timestamp": timestamp, "k": k, "explain": explain}
        return self.answer(request | user)

    def answer(self, body: bytes | dict[str, Any]) -> Ranking:
        """`rank`, for the body of a `POST /rank`."""
        served, question = self._served, self.schema.rank(body, intake.now())
        if not question.item_ids:
            return Ranking([], False, [])
        self._offered.update(("item_id",), question.columns)
        try:
            return self._rank(question, served, self.store, question.k, question.explain)
        except StoreUnavailable as error:
            self._warn(f"{error} Ranking goes on without users' past.")
            return self._rank(question, served, None, question.k, question.explain)

    def _rank(
        self, question: RankRequest, served: Served, store: Store | None, k: int | None, explain: bool
    ) -> Ranking:
        gathering = OnlineFeatures(question, served, store, self._caches)
        if gathering.header.identity:
            self.state.header = gathering.header
        batch = gathering.batch()
        scores = served.ranker.score(batch)
        ordering = apply_policy(served.policy, batch, batch.offsets, scores)
        best = ordering.ranks.argsort()[:k]
        ids = map(question.item_ids.__getitem__, best.tolist())
        items = list(map(RankedItem, ids, ordering.scores[best].tolist(), range(1, len(best) + 1)))
        if explain:
            for item, why in zip(items, _explanations(served, batch, scores, ordering, best), strict=True):
                item.explain = why
        if warning := gathering.warning():
            self._warn(warning)
        return Ranking(items, store is None, gathering.missing, warning)

    def record(self, events: Any) -> Receipt:
        """Store showings and clicks: a list of log rows as mappings, or anything that `read_log` takes.

        They may come twice, late or out of order. Bad events in a list are named in the receipt.
        """
        if isinstance(events, Mapping) or (isinstance(events, Iterable) and not _is_table(events)):
            events = [events] if isinstance(events, Mapping) else list(events)
            if not events or isinstance(events[0], Mapping):
                receipt = self.take("events", {"events": events})
                if receipt.rejected:
                    first = receipt.rejected[0].reason
                    notes.warning(f"Left out {receipt.rejected_count:,} bad events. The first is {first}")
                for name in receipt.unknown_events:
                    self._warn(f"{name!r} events are ignored. Name them in shown_events or click_events.")
                return receipt
        log = loading.read_for(self.state, events, self._reading)
        if len(log) and not log.has_non_clicks and not self.ranker.clicks_only:
            raise InputError("These events have no 'clicked' or 'event' column, and the model needs one.")
        accepted = len(log) - loading.load_log(self.state, log)
        return self._receipt(accepted, len(log), log.columns if len(log) else self._served.past_inputs)

    def put_items(self, items: Any) -> Receipt:
        """Replace items' attributes: a list of mappings with `item_id`, a table or a file."""
        return self._put("items", items)

    def put_users(self, users: Any) -> Receipt:
        """Replace users' attributes: a list of mappings with `user_id`, a table or a file."""
        return self._put("users", users)

    def take(self, what: str, body: bytes | dict[str, Any]) -> Receipt:
        """Store the body of a `POST /events`, `PUT /items` or `PUT /users`."""
        if what != "events":
            side: Side = "items" if what == "items" else "users"
            if attributes := self.schema.attributes(side, body):
                self.state.put(side, attributes)
            return Receipt(len(attributes))
        served, header = self._served, self.state.header
        parsed = self.schema.events(
            body, bare_is_click=served.ranker.clicks_only, clicks_so_far=header.clicks_only
        )
        incoming = parsed.events
        accepted = len(incoming.time) - self.state.add(incoming) if len(incoming.time) else 0
        columns = incoming.columns if incoming.shown.any() else served.past_inputs
        return parsed.receipt(accepted, self._receipt(accepted, parsed.sent, columns).missing)

    def delete_user(self, user_id: str | int) -> None:
        """Remove a user's events and attributes, and their share of the items' counts."""
        try:  # Of any length, since a file may have brought an id that no request could.
            name = id_text(user_id).encode()
        except ValueError as error:
            raise InputError(f"user_id: {error}.") from None
        self.state.delete_user(name)

    def refresh(self) -> Header:
        """Follow what other writers have done, as each `rank` does. It keeps an idle worker's caches warm."""
        value, journal = self.store.read([HEADER, JOURNAL])
        self._caches.catch_up(header := decode_header(value), int(journal or 0))
        return header

    def expire(self) -> None:
        """Free the space of expired events now. They count for nothing either way."""
        for _ in self.state.sweep():
            pass

    def use(self, model: Any) -> None:
        """Go on with another model. If it cannot be opened or cannot score, the present one stays."""
        served = Served(_ranker(model), self._served.policy)
        header = self.state.header
        stored = (
            header.of_items | header.of_users | header.recorded & {*attribute_kinds(header), *USER_ATTRIBUTES}
        )
        if self._offered and (
            unknown := served.inputs.keys() - {*self._served.inputs, *self._offered, *stored}
        ):
            raise InputError(
                f"The new model needs '{min(unknown)}', which no request has had, nor the store."
            )
        self._try_out(served)
        self.state.require(self._needs(served))
        self._served = served

    def warm_up(self) -> None:
        """Compile what ranking needs now, so that the first request does not wait for it."""
        self._try_out(self._served)

    def _try_out(self, served: Served) -> None:
        blank = dict.fromkeys(served.inputs)
        with Reranker(served.ranker, MEMORY, served.policy) as trial:
            trial.record(
                [{"user_id": "u", "item_id": "a", "timestamp": 0, "clicked": 1, "position": 1} | blank]
            )
            ranking = trial.rank("u", [{"item_id": "a"} | blank], timestamp=600, explain=True)
        if not math.isfinite(ranking[0].score):
            raise InputError(
                f"The model '{served.ranker.name}' gives the score {ranking[0].score}. Train it again."
            )

    def close(self) -> None:
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _needs(self, served: Served) -> Needs:
        needs = Needs(0, dict.fromkeys(self._reading.groups, "group"))
        needs |= Needs(0, dict.fromkeys(self._reading.label_features, "label")) | served.needs
        # A model that reads any number of days takes the length that the user has set.
        if needs.retention is None and self._keep is not None:
            return replace(needs, retention=max(self._keep, round(served.policy.memory_minutes * MINUTE)))
        return needs

    def _put(self, side: Side, source: Any) -> Receipt:
        if isinstance(source, list | tuple) and all(isinstance(row, Mapping) for row in source):
            return self.take(side, {side: source})
        return Receipt(loading.load_table(self.state, side, source, self._reading))

    def _receipt(self, accepted: int, sent: int, columns: Iterable[str]) -> Receipt:
        header = self.state.header
        if self._expire_on_record and header.sweep_due and self._expiring.acquire(blocking=False):
            try:
                self.expire()
            finally:
                self._expiring.release()
        missing = sorted(self._served.past_inputs.difference(columns, header.of_items))
        if missing:
            self._warn(f"Events lack {', '.join(map(repr, missing))}, which the model was trained with.")
        return Receipt(accepted, sent - accepted, missing)

    def _warn(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < 100:
            self._warned.add(message)
            notes.warning(message)


def _ranker(model: Any) -> Ranker:
    if model is None or isinstance(model, str | PathLike):
        return load_ranker("upstream" if model is None else fspath(model))
    ranker = getattr(model, "ranker", model)
    if not isinstance(ranker, Ranker):
        raise InputError(f"A model is a folder, a trained model or 'upstream', not a {type(model).__name__}.")
    return ranker


def _is_unread(source: Any) -> bool:
    """Whether it is files or a frame, and neither rows nor a `Log`."""
    first = source[0] if isinstance(source, list | tuple) and source else source
    return isinstance(first, PathLike) or (_is_table(first) and not isinstance(first, Log))


def _is_table(source: Any) -> bool:
    """Whether it is for the log readers: a path, or a frame of any kind."""
    return isinstance(source, str) or hasattr(source, "columns") or hasattr(source, "collect_schema")


def _rows(candidates: Any) -> Iterable[Any]:
    if isinstance(candidates, str | Mapping) or (
        not isinstance(candidates, Iterable) and not _is_table(candidates)
    ):
        raise InputError("Candidates are a list of item ids or of mappings, or a table.")
    for method, arguments in (("to_dicts", ()), ("to_pylist", ()), ("to_dict", ("records",))):
        if _is_table(candidates) and hasattr(candidates, method):
            return getattr(candidates, method)(*arguments)
    return candidates


def _explanations(
    served: Served, batch: Batch, scores: np.ndarray, ordering: Ordering, rows: np.ndarray
) -> list[Explanation]:
    met = sweep.exposure(
        batch, batch.past.item, batch.candidates.item, served.needs.retention or sweep.RETENTION
    )
    factors = {name: met[:, place] for place, name in enumerate(sweep.BASIC[:3])} | served.ranker.explain(
        batch
    )
    values = {
        name: np.where(np.isnan(column), np.array(None), column)[rows].tolist()
        for name, column in factors.items()
    }
    plain = apply_policy(Policy(), batch, batch.offsets, scores).ranks
    return [
        Explanation(
            float(scores[row]),
            int(plain[row]),
            reason_names(ordering.reasons[row]),
            {name: column[place] for name, column in values.items()},
        )
        for place, row in enumerate(rows.tolist())
    ]
