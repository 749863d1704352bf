"""Group commit: threads that wait to write share one commit, because its cost is mostly fixed."""

import threading
from collections import deque
from collections.abc import Callable, Sequence, Sized
from concurrent.futures import Future
from typing import Generic, TypeVar

Part = TypeVar("Part", bound=Sized)
Result = TypeVar("Result")


class GroupCommit(Generic[Part, Result]):
    """Call it with some parts to commit them, perhaps with those of other threads, and get their results.

    Args:
        commit: Stores all of some parts or none, and returns a result for each.
        most_rows: The greatest total length of the parts in one commit. A longer part is committed alone.
    """

    def __init__(self, commit: Callable[[list[Part]], Sequence[Result]], most_rows: int):
        self._commit, self._most_rows, self._lock = commit, most_rows, threading.Lock()
        self._waiting: deque[tuple[Part, Future[Result]]] = deque()

    def __call__(self, parts: Sequence[Part]) -> list[Result]:
        outcomes: list[Future[Result]] = [Future() for _ in parts]
        self._waiting.extend(list(zip(parts, outcomes, strict=True)))
        with self._lock:
            while outcomes and not outcomes[-1].done():
                self._commit_waiting()
        return [outcome.result() for outcome in outcomes]

    def _commit_waiting(self) -> None:
        taken = [self._waiting.popleft()]
        rows = len(taken[0][0])
        while self._waiting and rows + len(self._waiting[0][0]) <= self._most_rows:
            rows += len(self._waiting[0][0])
            taken.append(self._waiting.popleft())
        try:
            results = self._commit([part for part, _ in taken])
        except BaseException as error:
            for _, outcome in taken:
                outcome.set_exception(error)
        else:
            for (_, outcome), result in zip(taken, results, strict=True):
                outcome.set_result(result)
