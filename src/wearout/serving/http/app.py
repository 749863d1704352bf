"""The service's routes, and how errors become HTTP replies."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, HTMLResponse, Response
from starlette.routing import Route

from wearout.errors import InputError
from wearout.serving.http import openapi
from wearout.serving.http.access import check_access
from wearout.serving.http.background import BackgroundTasks
from wearout.serving.http.deployment import Deployment
from wearout.serving.http.event_monitor import EventMonitor
from wearout.serving.http.event_queue import EventQueue
from wearout.serving.http.health import Health, health_of
from wearout.serving.http.metrics import Metrics
from wearout.serving.http.openapi import ErrorReply
from wearout.serving.ingest import now
from wearout.serving.messages import MAX_BODY_BYTES, Receipt
from wearout.serving.stores.base import StoreUnavailable

Handler = Callable[[Request], Awaitable[Any]]

_WRITES_AT_ONCE = 32
_SMALL_BODY_BYTES = 32 << 10
_LARGE_BODY_BYTES = MAX_BODY_BYTES // _WRITES_AT_ONCE
_LARGE_WRITES_AT_ONCE = 2
"""Storing a body takes about 30 times its size in memory, so large ones take turns."""


class _AnyText(PathConvertor):
    regex = "(?s:.+)"  # Starlette's own pattern does not match an id with a line break.


register_url_convertor("any_text", _AnyText())


class Service:
    """The HTTP API of a `Reranker`.

    Ranks run on the event loop, which is faster than handing them to a thread. Writes wait for the disk, so
    they run in threads.
    """

    def __init__(self, deployment: Deployment, token: str | None):
        self._deployment, self._live = deployment, deployment.live
        self._metrics = Metrics()
        self._background = BackgroundTasks(deployment, self._metrics)
        self._event_monitor = EventMonitor(self._metrics)
        self._event_queue = EventQueue(self._live)
        self._large_writes = asyncio.Semaphore(_LARGE_WRITES_AT_ONCE)
        self._token = None if token is None else token.encode()

    def app(self) -> Starlette:
        routes = [
            self._route("POST", "/rank", self._rank),
            self._route("POST", "/events", self._events),
            self._route("PUT", "/items", lambda request: self._write("items", request)),
            self._route("PUT", "/users", lambda request: self._write("users", request)),
            self._route("POST", "/identities", lambda request: self._write("identities", request)),
            self._route("DELETE", "/users", self._delete),
            self._route("DELETE", "/users/{user_id:any_text}", self._delete),
            self._route("GET", "/metrics", self._prometheus),
            self._route("GET", "/healthz", self._health, public=True),
            self._route("GET", "/readyz", self._readiness, public=True),
            self._route("GET", "/openapi.json", self._description, public=True),
            self._route("GET", "/docs", _api_page, public=True),
            self._route("GET", "/docs/{name}", _api_page_file, public=True),
        ]
        return Starlette(
            routes=routes, lifespan=self._lifespan, exception_handlers={HTTPException: _no_route}
        )

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        with self._live, self._background.running(), ThreadPoolExecutor(_WRITES_AT_ONCE) as writers:
            asyncio.get_running_loop().set_default_executor(writers)
            yield

    def _route(self, method: str, path: str, handler: Handler, *, public: bool = False) -> Route:
        """A route whose requests are timed. A `public` one needs no token."""
        label = f"{method} {path.replace(':any_text', '')}"

        async def endpoint(request: Request) -> Response:
            started, status = time.perf_counter(), 500
            try:
                response = await self._answer(request, handler, public)
                status = response.status_code
                return response
            finally:
                self._metrics.answered(label, status, time.perf_counter() - started)

        return Route(path, endpoint, methods=[method])

    async def _answer(self, request: Request, handler: Handler, public: bool) -> Response:
        try:
            if not (public and self._token):
                check_access(request.scope, self._token)
            result = await handler(request)
        except HTTPException as error:
            return _json(ErrorReply(error.detail), error.status_code, error.headers)
        except InputError as error:
            return _json(ErrorReply(str(error)), 422)
        except StoreUnavailable as error:
            return _json(ErrorReply(str(error)), 503, {"Retry-After": "1"})
        except ClientDisconnect:
            return _json(ErrorReply("The request was cut off."), 400)
        return result if isinstance(result, Response) else _json(result)

    async def _rank(self, request: Request) -> Any:
        body = await _read_body(request)
        # Edits of the policy are left to a background thread, since taking one up may mean reading files.
        parsed = self._live.schema.rank(body, now())
        # A rank that reserves its items writes, and may have to wait for other writers.
        if any(reranker.policy.reserve for reranker in self._deployment.watchers):
            ranking = await asyncio.to_thread(self._live.answer_request, parsed)
        else:
            ranking = self._live.answer_request(parsed)
        self._metrics.count_held(ranking.held, ranking.arm)
        if experiment := self._deployment.experiment:
            self._metrics.arm_ranks.labels(ranking.arm).inc()
            if experiment.has_unsaved_assignments:
                self._background.new_assignments.set()
        if ranking.degraded:
            self._metrics.degraded.inc()
        for name in ranking.missing:
            self._metrics.missing.labels(name).inc()
        return ranking

    async def _events(self, request: Request) -> Receipt:
        try:
            receipt = await self._write("events", request)
        except InputError as error:
            self._event_monitor.refused(str(error))
            raise
        self._event_monitor.received(receipt)
        return receipt

    async def _write(self, what: str, request: Request) -> Receipt:
        body = await _read_body(request)
        if what == "events" and len(body) <= _SMALL_BODY_BYTES:
            return await self._event_queue.take(body)
        async with self._large_writes if len(body) > _LARGE_BODY_BYTES else nullcontext():
            return await asyncio.to_thread(self._live.take, what, body)

    async def _delete(self, request: Request) -> Receipt:
        user = request.path_params.get("user_id", request.query_params.get("user_id", ""))
        await asyncio.to_thread(self._live.delete_user, user)
        return Receipt(1)

    async def _health(self, _: Request) -> Health:
        return health_of(self._deployment)

    async def _readiness(self, _: Request) -> Response:
        store = self._live.store_health
        return _json(health_of(self._deployment), 200 if store.readable and store.writable else 503)

    async def _prometheus(self, _: Request) -> Response:
        self._metrics.set_store_health(self._live.store_health)
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _description(self, _: Request) -> dict[str, Any]:
        return openapi.document(self._live.schema.bodies, has_token=self._token is not None)


async def _read_body(request: Request) -> bytes:
    parts, size = [], 0
    async for part in request.stream():
        size += len(part)
        if size > MAX_BODY_BYTES:
            raise HTTPException(
                413, f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send it in several requests."
            )
        parts.append(part)
    return b"".join(parts)


def _json(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def _no_route(_: Request, error: Any) -> Response:
    return _json(ErrorReply(f"{error.detail}. /docs describes the API."), error.status_code, error.headers)


async def _api_page(_: Request) -> Response:
    return HTMLResponse(openapi.PAGE, headers={"X-Frame-Options": "DENY"})


async def _api_page_file(request: Request) -> Response:
    name, package = request.path_params["name"], find_spec("swagger_ui")
    if name not in openapi.PAGE_FILES or package is None or package.origin is None:
        raise HTTPException(404)
    return FileResponse(Path(package.origin).parent / "static" / name)
