"""`Reranker`: a model and a policy that rank live, from the events in a store.

This is the public interface, and it holds the model and the policy in use. `live_ranking` answers the
requests, and `recorder` stores what is reported.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self, Unpack

import polars as pl

from wearout.data.log import DAY, MINUTE, Log
from wearout.data.scalars import id_text
from wearout.data.schema import USER_ATTRIBUTES
from wearout.errors import InputError
from wearout.execution.budget import Budget
from wearout.execution.options import Resources
from wearout.io.options import ReadKeywords, ReadOptions
from wearout.io.read import read_options
from wearout.policies.policy import Policy, as_policy
from wearout.policies.policy_file import PolicyFile, PolicyWatcher
from wearout.rankers.base import Ranker
from wearout.rankers.bundle import load_ranker
from wearout.runtime.keywords import documents_keywords
from wearout.serving import export
from wearout.serving.ingest import Body, RankRequest, RequestParser, now
from wearout.serving.live_ranking import LiveRanking, RankObserver
from wearout.serving.live_store import LiveStore
from wearout.serving.messages import Ranking, Receipt
from wearout.serving.recorder import Recorder, is_table
from wearout.serving.served_model import ServedModel
from wearout.serving.state.health import StoreHealth
from wearout.serving.state.layout import SHARED
from wearout.serving.state.state import item_attributes
from wearout.serving.stores import MEMORY
from wearout.serving.stores.base import Store, StoreUnavailable


class Reranker:
    """Ranks a user's candidates by what that user has really been shown and has clicked so far.

    It gives the scores that `wearout rank` gives offline for the same events. It is safe to share between
    threads, and several processes may use one SQLite or Redis store. Use it as a context manager, or call
    `close`. Methods that write raise `StoreUnavailable`, an `OSError`, while the store is down; the call is
    then safe to repeat.
    """

    arm: str | None = None
    """Its name, if it is an arm of a `LiveExperiment`."""
    on_ranked: RankObserver | None = None
    """Called after each rank with the request, the model, its scores, and the rows that are returned."""

    @documents_keywords(ReadOptions)
    def __init__(
        self,
        model: Any,
        store: str | Path | Store | LiveStore = MEMORY,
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
        policy = PolicyFile(Path(policy)) if isinstance(policy, str | PathLike) else policy
        self._policy_watcher = None
        if isinstance(policy, PolicyFile):
            self._policy_watcher = PolicyWatcher(policy)
            policy = self._policy_watcher.first
        reading = read_options(reading, dict(options))
        self._served = ServedModel(open_ranker(model), as_policy(policy), reading.similar_threshold)
        self._switching = threading.Lock()
        resources, budget = Resources(memory, spill_dir), Budget.of(memory)

        if isinstance(store, LiveStore):
            live = store
        else:
            live = LiveStore(store, reading, keep_days, lambda: [self._served])
        self._live, self.store, self.state = live, live.store, live.state
        self._ranking = LiveRanking(live)
        self._recorder = Recorder(live, resources, budget, expire_on_record=expire_on_record)
        with live.closing_on_error():
            self.state.require(live.needs_of(self._served))
            if live is not store:  # An experiment starts its shared store once all arms are open.
                self._start(history)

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
        return self._live.parser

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
        ranking = self._ranking.answer(request, served, self.on_ranked)
        if self.arm is not None:
            ranking.arm = self.arm
            ranking.model, ranking.model_id = served.ranker.name, served.ranker.model_id
        return ranking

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
        return self._recorder.record(events)

    def put_items(self, items: Any) -> Receipt:
        """Replace all attributes of some items. An item keeps its `embedding` unless it is given another.

        Args:
            items: A list of mappings with `item_id`, a table, or files.

        Returns:
            A receipt whose `accepted` is the number of items.

        Raises:
            InputError: If a row cannot be read. Nothing is stored then.
        """
        return self._recorder.put("items", items)

    def put_users(self, users: Any) -> Receipt:
        """Replace all attributes of some users. They stay until `delete_user`.

        Args:
            users: A list of mappings with `user_id`, a table, or files.

        Returns:
            A receipt whose `accepted` is the number of users.

        Raises:
            InputError: If a row cannot be read. Nothing is stored then.
        """
        return self._recorder.put("users", users)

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
        return self._recorder.link(identities)

    def take(self, what: str, body: Body) -> Receipt:
        """Store the body of a write request. `what` is `events`, `items`, `users` or `identities`."""
        return self._recorder.take(what, body)

    def take_events(self, bodies: Sequence[Body]) -> list[Receipt | InputError]:
        """Store several batches of events together. Returns a receipt for each, or why it is refused."""
        return self._recorder.take_events(bodies)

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
        requested = self._live.requested_columns
        unknown = served.inputs.keys() - {*self._served.inputs, *requested, *stored}
        if requested and unknown:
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
        self._recorder.follow_tables(reading)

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
        return self._live.check()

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

    def _start(self, history: Any) -> None:
        """Apply `keep_days` and load the files. The store must know what every model needs by now."""
        if self._live.retention is not None:
            self.state.keep_for(self._live.retention)
        self._recorder.load_sources(history)
        self.state.monitor.read_succeeded(self.state.header.identity, 0)

    def _switch(self, **changes: Any) -> None:
        """Replace the `ranker` or the `policy`, once the store keeps what the new one needs."""
        with self._switching:
            served = replace(self._served, **changes)
            if (needs := self._live.needs_of(served)) != self._live.needs_of(self._served):
                self.state.require(needs)
            if served.policy.inputs.intersection(needs.extra_columns) - self._served.inputs.keys():
                self._recorder.read_tables_again()
            self._served = served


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


def _candidate_rows(candidates: Any) -> Iterable[Any]:
    if is_table(candidates):
        table = candidates.collect() if isinstance(candidates, pl.LazyFrame) else candidates
        for method, arguments in (("to_dicts", ()), ("to_pylist", ()), ("to_dict", ("records",))):
            if hasattr(table, method):
                return getattr(table, method)(*arguments)
    elif isinstance(candidates, Iterable) and not isinstance(candidates, Mapping):
        return candidates
    raise InputError("Candidates are a list of item ids or of mappings, or a table.")
