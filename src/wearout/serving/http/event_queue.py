"""Handing small batches of events to one thread together, which is much faster than a thread for each."""

import asyncio
from collections.abc import Sequence

from wearout.serving.messages import Receipt
from wearout.serving.reranker import Reranker

_MOST_BODIES_AT_ONCE = 64


class EventQueue:
    """Stores the batches that arrive during one commit with the next. Use it from the event loop only."""

    def __init__(self, live: Reranker):
        self._live = live
        self._waiting: list[tuple[bytes, asyncio.Future[Receipt]]] = []
        self._writer: asyncio.Task[None] | None = None

    def take(self, body: bytes) -> asyncio.Future[Receipt]:
        """The batch's receipt, once it is stored."""
        receipt = asyncio.get_running_loop().create_future()
        self._waiting.append((body, receipt))
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_waiting())
        return receipt

    async def _write_waiting(self) -> None:
        while taken := self._waiting[:_MOST_BODIES_AT_ONCE]:
            del self._waiting[: len(taken)]
            outcomes: Sequence[Receipt | Exception]
            try:
                outcomes = await asyncio.to_thread(self._live.take_events, [body for body, _ in taken])
            except Exception as error:
                outcomes = [error] * len(taken)
            for (_, receipt), outcome in zip(taken, outcomes, strict=True):
                if receipt.cancelled():
                    continue
                if isinstance(outcome, Receipt):
                    receipt.set_result(outcome)
                else:
                    receipt.set_exception(outcome)
