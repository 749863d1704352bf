"""Closing connections whose requests stall. Uvicorn itself only times out between two requests."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STALL_SECONDS = 20
"""How long a request's headers or body may pause."""
UPLOAD_SECONDS = 120
"""How long a whole request may take to arrive, however steadily it trickles in."""
_IDLE_SECONDS = 600
"""Uvicorn's keep-alive timer does not run after a request that was answered before its body had arrived."""
_TICK_SECONDS = 5


class TimeoutProtocol(HttpToolsProtocol):
    """Uvicorn's HTTP protocol, with time limits for receiving a request.

    Time is counted in timer ticks. That keeps the clock off the path of a request, and a worker that was
    suspended does not blame its clients for the pause.
    """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._is_receiving = True  # A connection that never sends a request has stalled too.
        self._silent_seconds: float = 0
        self._receiving_seconds: float = 0
        self._schedule_tick()

    def connection_lost(self, exc: Exception | None) -> None:
        self._tick_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._is_receiving, self._silent_seconds = True, 0
        super().data_received(data)

    def on_message_begin(self) -> None:
        self._is_receiving = True  # One packet may end a request and begin the next.
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._is_receiving, self._receiving_seconds = False, 0
        super().on_message_complete()

    def _schedule_tick(self) -> None:
        self._tick_timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._silent_seconds += _TICK_SECONDS
        if self._is_receiving:
            self._receiving_seconds += _TICK_SECONDS
        longest_silence = STALL_SECONDS if self._is_receiving else _IDLE_SECONDS
        if self._silent_seconds > longest_silence or self._receiving_seconds > UPLOAD_SECONDS:
            self.transport.abort()
        else:
            self._schedule_tick()
