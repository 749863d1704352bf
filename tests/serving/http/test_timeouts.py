"""Stalled requests. The limits are shortened, and the tests wait for the server to close, not for a time."""

import socket
import threading

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from benchmarks.serving_rig import Client, wait_until
from wearout.serving.http import timeouts
from wearout.serving.http.server import _config, listen

HEAD = b"POST /read HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000\r\n\r\n"


async def read(request):
    while (await request.receive()).get("more_body"):
        pass
    return Response()


@pytest.fixture
def port(monkeypatch):
    for name, seconds in {"_TICK_SECONDS": 0.02, "STALL_SECONDS": 0.2, "UPLOAD_SECONDS": 1e6}.items():
        monkeypatch.setattr(timeouts, name, seconds)
    server = uvicorn.Server(_config(lambda: Starlette(routes=[Route("/read", read, methods=["POST"])]), 1))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        wait_until(lambda: server.started)
        yield listener.getsockname()[1]
        server.should_exit = True
        thread.join()


def wait_for_close(connection):
    try:
        while connection.recv(1000):
            pass
    except ConnectionResetError:
        pass


@pytest.mark.parametrize(
    "sent",
    [b"", HEAD[:30], HEAD + b"half", b"GET /none HTTP/1.1\r\n\r\n" + HEAD[:30]],
    ids=["nothing", "headers", "body", "second request"],
)
def test_a_stalled_request_is_closed_and_an_idle_connection_is_not(port, sent):
    idle = Client(port)
    idle.ok("POST", "/read", b"first")
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        connection.sendall(sent)
        wait_for_close(connection)
    idle.ok("POST", "/read", b"second")


def test_a_request_that_trickles_in_for_ever_is_closed(port, monkeypatch):
    monkeypatch.setattr(timeouts, "STALL_SECONDS", 1e6)
    monkeypatch.setattr(timeouts, "UPLOAD_SECONDS", 0.2)
    with socket.create_connection(("127.0.0.1", port)) as connection, pytest.raises(ConnectionError):
        connection.sendall(HEAD)
        wait_until(lambda: connection.sendall(b" "), seconds=60)
