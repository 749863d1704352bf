"""One commit for all the threads that are waiting for one, since a commit's cost is mostly fixed."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

Part = TypeVar("Part")
Result = TypeVar("Result")


class SharedCommit(Generic[Part, Result]):
    def __init__(self, commit: Callable[[list[Part]], Sequence[Result]]):
        """`commit` takes the parts all or none, and gives a result for each."""
        self._commit, self._lock = commit, threading.Lock()
        self._waiting: deque[tuple[Part, Future[Result]]] = deque()

    def __call__(self, part: Part) -> Result:
        outcome: Future[Result] = Future()
        self._waiting.append((part, outcome))
        with self._lock:
            if not outcome.done():
                taken = [self._waiting.popleft() for _ in range(len(self._waiting))]
                try:
                    results = self._commit([part for part, _ in taken])
                except BaseException as error:
                    for _, each in taken:
                        each.set_exception(error)
                else:
                    for (_, each), result in zip(taken, results, strict=True):
                        each.set_result(result)
        return outcome.result()
