"""Access control: a bearer token or, without one, only programs that call directly from this machine."""

import hmac
import re
from functools import lru_cache

from starlette.exceptions import HTTPException
from starlette.types import Scope

from wearout.serving.http.settings import TOKEN_VARIABLE, is_loopback

_PROXY_HEADERS = frozenset(
    {
        b"forwarded",
        b"via",
        b"x-forwarded-for",
        b"x-forwarded-host",
        b"x-forwarded-port",
        b"x-forwarded-proto",
        b"x-forwarded-scheme",
        b"x-forwarded-server",
        b"x-original-forwarded-for",
        b"x-real-ip",
        b"x-client-ip",
        b"true-client-ip",
        b"cf-connecting-ip",
        b"x-envoy-external-address",
    }
)


def check_access(scope: Scope, token: bytes | None) -> None:
    """Raise `HTTPException` unless the request may be served."""
    headers = dict(scope["headers"])
    if token is not None:
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        if not hmac.compare_digest(given.strip(), token) or scheme.lower() != b"bearer":
            message = "Send the token, as 'Authorization: Bearer TOKEN'."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
    elif _came_through_proxy(headers, scope["http_version"]):
        message = f"This request came through a proxy, so the server needs a token. Set {TOKEN_VARIABLE}."
        raise HTTPException(403, message)
    elif _came_from_web_page(headers):
        message = "Without a token, only programs on this machine are served, at a loopback name."
        raise HTTPException(403, message)


def _came_through_proxy(headers: dict[bytes, bytes], http_version: str) -> bool:
    """A proxy on this machine opens a loopback port to everyone who can reach the proxy.

    Most proxies add a header. A bare `proxy_pass` in nginx adds none, but has long sent HTTP/1.0 with
    `Connection: close`, which an HTTP/1.0 client has no need to say.
    """
    return not _PROXY_HEADERS.isdisjoint(headers) or (
        http_version == "1.0" and headers.get(b"connection") == b"close"
    )


def _came_from_web_page(headers: dict[bytes, bytes]) -> bool:
    """Any web page can make its visitor's browser send requests to loopback.

    Such a request names the page in `Origin` or, after DNS rebinding, in `Host`.
    """
    host = headers.get(b"host", b"localhost")
    return not _is_loopback_host(host) or headers.get(b"origin", b"http://" + host) != b"http://" + host


@lru_cache(16)
def _is_loopback_host(host: bytes) -> bool:
    return is_loopback(re.sub(r":\d+$", "", host.decode("latin-1")).strip("[]"))
