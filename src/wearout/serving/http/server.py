"""Starting the service: load what was asked for, then run one worker or several."""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from uvicorn.supervisors import Multiprocess

from wearout.errors import InputError
from wearout.io.options import ReadOptions
from wearout.runtime.progress import notes
from wearout.serving.http.app import Service
from wearout.serving.http.background import Upkeep, fingerprint
from wearout.serving.http.metrics import SHARED_FOLDER, Metrics
from wearout.serving.http.settings import ServerSettings
from wearout.serving.reranker import Reranker


def serve(settings: ServerSettings, history: Sequence[str] = ()) -> None:
    """Serve until SIGINT or SIGTERM, then finish the requests in progress."""
    with listen(settings.host, settings.port) as listener:
        live, app = _open(settings, settings.reading, list(history) or None)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        address = f"http://{host}:{listener.getsockname()[1]}"
        notes.info(
            "Serving '%s' at %s with the store %s; see %s/docs",
            live.ranker.name,
            address,
            live.store.name,
            address,
        )
        if settings.workers == 1:
            run(app, listener)
            return
        live.close()
        with tempfile.TemporaryDirectory(prefix="wearout-metrics-") as folder:
            os.environ[SHARED_FOLDER] = folder
            Multiprocess(_config(partial(_worker, settings), settings.workers), sockets=[listener]).run()


def listen(host: str, port: int) -> socket.socket:
    """Take the port before any long work. Connections are refused until the server runs."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            "127.0.0.1" if host == "localhost" else host,
            port,
            type=socket.SOCK_STREAM,
            proto=socket.IPPROTO_TCP,
        )[0]
        listener = socket.socket(family, kind, protocol)
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen at {host}, port {port}: {error}. Choose another --port or --host."
        ) from None
    return listener


def run(app: Starlette, listener: socket.socket) -> None:
    """Run one worker in this process."""
    for stop in (signal.SIGINT, signal.SIGTERM):  # Uvicorn sends the signal again once it has shut down.
        signal.signal(stop, lambda *_: sys.exit(0))
    uvicorn.Server(_config(lambda: _tuned(app), 1)).run([listener])


def _config(factory: Callable[[], Starlette], workers: int) -> uvicorn.Config:
    return uvicorn.Config(
        factory, factory=True, workers=workers, lifespan="on", ws="none", log_level="warning",
        access_log=False, server_header=False, proxy_headers=False,
        timeout_keep_alive=75, timeout_graceful_shutdown=30, timeout_worker_healthcheck=60,
    )  # fmt: skip


def _tuned(app: Starlette) -> Starlette:
    gc.freeze()  # Or each full collection would walk Numba's objects, for tens of milliseconds.
    sys.setswitchinterval(0.0002)  # A rank gives up the interpreter lock often, and must get it back quickly.
    return app


def _open(
    settings: ServerSettings, reading: ReadOptions, history: list[str] | None
) -> tuple[Reranker, Starlette]:
    folder = Path(settings.model).expanduser()
    loaded = fingerprint(folder)
    live = Reranker(
        settings.model, settings.store, settings.policy,
        history=history, reading=reading, keep_days=settings.keep_days, expire_on_record=False,
    )  # fmt: skip
    live.warm_up()
    metrics = Metrics()
    upkeep = Upkeep(live, metrics, folder if folder.is_dir() else None, loaded)
    return live, Service(live, metrics, upkeep, settings.token).app()


def _worker(settings: ServerSettings) -> Starlette:
    notes.setLevel(logging.INFO)
    notes.addHandler(logging.StreamHandler())
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    loaded_already = replace(settings.reading, items=None, users=None)
    return _tuned(_open(settings, loaded_already, None)[1])


def _stop_with_parent() -> None:
    """A worker that outlived a killed parent would hold on to the port."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    signal.raise_signal(signal.SIGTERM)
