"""Starting the service: opening the model and the store, then running one worker process or several."""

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
from typing import Any

import uvicorn
from starlette.applications import Starlette
from uvicorn.supervisors import Multiprocess

from wearout.errors import InputError
from wearout.runtime.progress import notes
from wearout.serving.http.app import Service
from wearout.serving.http.deployment import Deployment, open_deployment
from wearout.serving.http.metrics import SHARED_FOLDER
from wearout.serving.http.settings import ServerSettings
from wearout.serving.http.timeouts import TimeoutProtocol


def serve(settings: ServerSettings, history: Sequence[str] = ()) -> None:
    """Serve until SIGINT or SIGTERM, then finish the requests in progress."""
    with listen(settings.host, settings.port) as listener:
        deployment = open_deployment(settings, settings.reading, list(history) or None)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        address = f"http://{host}:{listener.getsockname()[1]}"
        notes.info(
            "Serving %s at %s with the store %s; see %s/docs",
            _describe(deployment),
            address,
            deployment.live.store.name,
            address,
        )
        if settings.workers == 1:
            run(Service(deployment, settings.token).app(), listener)
            return
        deployment.live.close()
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
        factory,
        factory=True,
        workers=workers,
        http=TimeoutProtocol,
        ws="none",
        lifespan="on",
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=30,
        timeout_worker_healthcheck=60,
    )


def _tuned(app: Starlette) -> Starlette:
    """Tune this process's interpreter for low latency, and return the app unchanged."""
    gc.freeze()  # Otherwise each full collection walks Numba's objects, for tens of milliseconds.
    gc.set_threshold(10_000)  # A request makes many objects, and hardly any cycles.
    sys.setswitchinterval(0.0002)  # A rank releases the GIL often, and must get it back quickly.
    return app


def _describe(deployment: Deployment) -> str:
    if (experiment := deployment.experiment) is None:
        return f"'{deployment.live.ranker.name}'"
    arms = (
        f"'{name}' ({arm.ranker.name}, {experiment.shares[name]:.1%})"
        for name, arm in experiment.arms.items()
    )
    return f"the arms {', '.join(arms)}"


def _worker(settings: ServerSettings) -> Starlette:
    """The app of one of several worker processes. The parent has loaded the files already."""
    notes.setLevel(logging.INFO)
    notes.addHandler(logging.StreamHandler())
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    without_tables = replace(settings.reading, items=None, users=None, identities=None)
    app = Service(open_deployment(settings, without_tables, None), settings.token).app()
    notes.info("Worker %d is ready.", os.getpid())
    return _tuned(app)


def _stop_with_parent() -> None:
    """Stop this worker when its parent is killed, or it would go on holding the port."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    signal.raise_signal(signal.SIGTERM)
